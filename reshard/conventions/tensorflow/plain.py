"""Tensors outside any embedding: which look like tables, and which `--table` must not take."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from reshard.conventions.tensorflow import graph as graphs
from reshard.conventions.tensorflow.graph import Graph
from reshard.errors import RefusedError, listing
from reshard.layout.table import pad_width
from reshard.model.checkpoint import ReadOptions, Table
from reshard.model.tensor import FLOAT_DTYPES, Tensor

# What Keras 2, Keras 3 and feature columns call an embedding's matrix.
_MATRIX_NAMES = ("embeddings", "_embeddings", "embedding_weights")
_POSITION = re.compile(r"(layer(_with_weights)?-)?\d*")


def find_tables(
    tensors: Mapping[str, Tensor], graph: Graph, options: ReadOptions
) -> tuple[list[Table], list[str]]:
    """The tables that `--table` names, and what must be said about the order of their rows."""
    tables, notes, nodes = [], list[str](), graph.variables()
    keys = dict(options.tables)
    for name, path in options.tables.items():
        if path not in tensors and path + graphs.VALUE_SUFFIX not in tensors:
            keys[name] = _key_at(path, graph, options.tables_optional, notes) or path
    found = replace(options, tables=keys).find_tables(tensors, graphs.VALUE_SUFFIX)
    if len(set(found.values())) < len({options.tables[name] for name in found}):
        raise RefusedError(f"--table: two of {listing(found)} are one and the same tensor.")
    for name, tensor in found.items():
        tables.append(Table.from_tensor(name, tensor))
        full_name = graph.full_name(nodes[tensor.key]) if tensor.key in nodes else ""
        if reason := why_out_of_order(tensor, full_name, tensors):
            raise RefusedError(f"--table {name}: {reason}")
        if tensor.key not in nodes:
            notes += _doubts(name, tensor, graph)
    return tables, notes


def _key_at(path: str, graph: Graph, is_target: bool, notes: list[str]) -> str | None:
    """The key of the variable at an object path. A SavedModel's keys only number its variables."""
    path = path.removesuffix(graphs.VALUE_SUFFIX)
    node = graph.node_at(path)
    # A training checkpoint holds the model, where a SavedModel is the model.
    if node is None and is_target and "signatures" in graph.children(0):
        model, _, inner = path.partition("/")
        if (node := graph.node_at(inner)) and graph.value_key(node):
            notes.append(
                f"The SavedModel is taken to be the source's {model!r}, so that {path!r} is its "
                f"{inner!r} (--key)."
            )
    return None if node is None else graph.value_key(node)


def why_out_of_order(tensor: Tensor, full_name: str, tensors: Mapping[str, Tensor]) -> str | None:
    if tensor.key.endswith("-values") and f"{tensor.key.removesuffix('values')}keys" in tensors:
        return (
            f"{tensor.key!r} holds the values of a hash table, which lie in no order of ids. "
            "Look the ids up in TensorFlow, and save the result as a variable."
        )
    # TPUEmbeddingV2 names each device's share STACK/N, and the whole goes by the first's name.
    if full_name.endswith("/0") and all(size == pad_width(size) for size in tensor.shape):
        return (
            f"{tensor.key!r} is the SparseCore stack {full_name.removesuffix('/0')!r}, whose rows "
            "are dealt over the cores. Save the embedding itself, which stores its layouts, and "
            "not only its variables."
        )
    return None


def _doubts(name: str, tensor: Tensor, graph: Graph) -> Iterator[str]:
    """For a tensor that no object accounts for."""
    if savers := {node.registered_saver.name for node in graph.nodes} - {""}:
        yield (
            f"{tensor.key!r} belongs to no variable, and may come from the saver {min(savers)!r}. "
            f"Its rows are taken to be in the order of their ids (--row-map {name}=FILE)."
        )
    elif (count := len({chunk.start[0] for chunk in tensor.chunks})) > 1:
        yield (
            f"{tensor.key!r} is stored in {count} partitions, which are taken to hold consecutive "
            'ids, as with partition_strategy="div". The file cannot tell. If the job used "mod", '
            "the default of tf.compat.v1.nn.embedding_lookup, put the rows in the order of their "
            f"ids with --row-map {name}=mod.npy, after: numpy.save('mod.npy', "
            f"(numpy.arange({tensor.shape[0]}) % {count}).argsort(kind='stable').argsort())"
        )


def table_hints(others: Mapping[str, Tensor], graph: Graph, taken: set[str]) -> dict[str, str]:
    """The matrix of each Keras Embedding or feature column, by a name that is not yet taken."""
    hints: dict[str, str] = {}
    for key, layer in _layers(others, graph).items():
        if len(others[key].shape) == 2 and others[key].dtype in FLOAT_DTYPES:
            base = name = re.sub(r"\W+", "_", layer).strip("_") or "table"
            number = len(hints)
            while name in hints or name in taken:
                number += 1
                name = f"{base}_{number}"
            hints[name] = key.removesuffix(graphs.VALUE_SUFFIX)
    return hints


def _layers(others: Mapping[str, Tensor], graph: Graph) -> dict[str, str]:
    """The name of the layer that owns each such matrix, by the matrix's key."""
    layers = {}
    for key in others:
        owner, _, name = key.rpartition("/")
        if name in _MATRIX_NAMES:
            layers[key] = owner.rpartition("/")[2]
    for node in graph.reachable():
        for name, child in graph.children(node).items():
            if name in _MATRIX_NAMES and (key := graph.value_key(child) or "") in others:
                layer = graphs.unescape(graph.path_to(node).rpartition("/")[2])
                # A layer in a list has only a number, but its variable bears the layer's name.
                if _POSITION.fullmatch(layer):
                    layer = graph.full_name(child).rpartition("/")[0].rpartition("/")[2]
                layers.setdefault(key, layer)
    return layers
