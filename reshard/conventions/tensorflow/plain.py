"""Finds tables among the tensors outside any embedding, and the second copies of tables."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from reshard.conventions.tensorflow import graph as graphs
from reshard.conventions.tensorflow.graph import Graph
from reshard.errors import RefusedError, listing
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import pad_width
from reshard.model.checkpoint import ReadOptions, Table
from reshard.model.followers import Claim, Evidence, Follower, Role
from reshard.model.tensor import Tensor
from reshard.remarks import Remark
from reshard.remarks.tensorflow import FROM_SAVER, MODEL_IS_ROOT, PARTITIONED

# What Keras 2, Keras 3 and feature columns call an embedding's matrix.
_MATRIX_NAMES = ("embeddings", "_embeddings", "embedding_weights")
_SECOND_COPIES = "_all_variables"
_POSITION = re.compile(r"(layer(_with_weights)?-)?\d*")


def find_tables(
    tensors: Mapping[str, Tensor], graph: Graph, options: ReadOptions
) -> tuple[list[Table], list[Remark]]:
    """Returns the tables that `--table` names, with remarks on the order of their rows."""
    tables, notes, nodes = [], list[Remark](), graph.variables()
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
            notes += _order_remarks(name, tensor, graph)
    return tables, notes


def _key_at(path: str, graph: Graph, is_target: bool, notes: list[Remark]) -> str | None:
    """Returns the key of the variable at an object path. A SavedModel's keys are only numbers."""
    path = path.removesuffix(graphs.VALUE_SUFFIX)
    node = graph.node_at(path)
    # A training checkpoint holds the model, where a SavedModel is the model.
    if node is None and is_target and "signatures" in graph.children(0):
        model, _, inner = path.partition("/")
        if (node := graph.node_at(inner)) and graph.value_key(node):
            notes.append(MODEL_IS_ROOT(model=model, path=path, inner=inner))
    return None if node is None else graph.value_key(node)


def why_out_of_order(tensor: Tensor, full_name: str, tensors: Mapping[str, Tensor]) -> str | None:
    """Returns why a tensor cannot be taken for a plain table, if its rows are not in id order."""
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


def _order_remarks(name: str, tensor: Tensor, graph: Graph) -> Iterator[Remark]:
    """Says what is assumed about the rows of a tensor that belongs to no object."""
    if savers := {node.registered_saver.name for node in graph.nodes} - {""}:
        yield FROM_SAVER(table=name, tensor=tensor.key, saver=min(savers), name=name)
    elif (count := len({chunk.start[0] for chunk in tensor.chunks})) > 1:
        rows = tensor.shape[0]
        yield PARTITIONED(table=name, tensor=tensor.key, count=count, name=name, rows=rows)


def copy_claims(
    tables: Iterable[Table], others: Mapping[str, Tensor], graph: Graph
) -> Iterator[Claim]:
    """Claims the second copy of each table, and of each other weight, in a Keras export.

    Some releases of Keras store a weight both as `variables/N` and as `_all_variables/M`, under
    one name. `tf.saved_model.load` serves the first, and a session serves the second.
    """
    if (holder := graph.children(0).get(_SECOND_COPIES)) is None:
        return
    seconds = {graph.value_key(node) for node in graph.children(holder).values()}
    names = {key: graph.full_name(node) for key, node in graph.variables().items()}
    by_kind: dict[object, list[Tensor]] = {}
    for key, tensor in others.items():
        by_kind.setdefault((names.get(key), tensor.shape, tensor.dtype), []).append(tensor)
    matrices = [table.tensors[PARAMETERS] for table in tables if not table.layout.topology]
    for weights in (*matrices, *others.values()):
        namesakes = by_kind.get((names.get(weights.key), weights.shape, weights.dtype), ())
        alike = [each for each in namesakes if (each.key in seconds) != (weights.key in seconds)]
        # Two layers may have one name. Their values then tell them apart.
        equal = [tensor for tensor in alike if tensor.checksums == weights.checksums]
        evidence = Evidence.PROVEN if len(equal or alike) == 1 else Evidence.LIKELY
        for tensor in equal or alike:
            yield Claim(weights, Follower(tensor, Role.COPY), evidence)


def table_hints(others: Mapping[str, Tensor], graph: Graph, taken: set[str]) -> dict[str, str]:
    """Returns the key of each Keras Embedding or feature column, by a name that is still free."""
    hints: dict[str, str] = {}
    for key, layer in _layers(others, graph).items():
        if others[key].is_float_matrix:
            base = name = re.sub(r"\W+", "_", layer).strip("_") or "table"
            number = len(hints)
            while name in hints or name in taken:
                number += 1
                name = f"{base}_{number}"
            hints[name] = key.removesuffix(graphs.VALUE_SUFFIX)
    return hints


def _layers(others: Mapping[str, Tensor], graph: Graph) -> dict[str, str]:
    """Returns the name of the layer that owns each embedding matrix, by the matrix's key."""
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
            elif _POSITION.fullmatch(name) and (key := graph.value_key(child) or "") in others:
                # A Keras 3 export lists all variables, and only their own names tell the layers.
                owner, _, own_name = graph.full_name(child).rpartition("/")
                if own_name in _MATRIX_NAMES and key.startswith("variables/"):
                    layers.setdefault(key, owner.rpartition("/")[2])
    return layers
