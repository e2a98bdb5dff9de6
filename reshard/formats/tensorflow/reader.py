"""Describes a TensorFlow checkpoint: its tables, their slots, and all that is left."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from reshard.containers.bundle import paths
from reshard.containers.bundle.reader import Bundle, has_unknown_fields, read_bundle
from reshard.conventions.tensorflow import graph as graphs
from reshard.conventions.tensorflow import plain
from reshard.conventions.tensorflow.embeddings import Scan, StoredEmbedding
from reshard.conventions.tensorflow.graph import Graph
from reshard.conventions.tensorflow.slots import OptimizerState
from reshard.errors import RefusedError
from reshard.model.checkpoint import Checkpoint, ReadOptions
from reshard.model.tensor import Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class BundleCheckpoint(Checkpoint):
    bundle: Bundle
    graph: bytes | None
    """None in a name-based checkpoint."""
    embeddings: Mapping[str, StoredEmbedding]
    not_understood: Mapping[str, str]
    """Why an embedding is stored in no known way, by its path."""
    optimizer_state: OptimizerState

    @cached_property
    def variable_names(self) -> Mapping[str, str]:
        """What its program called each variable, by key."""
        graph = Graph(self.graph or b"", self.path)
        return {key: graph.full_name(node) for key, node in graph.variables().items()}


def read(path: str, options: ReadOptions) -> BundleCheckpoint:
    resolved = paths.resolve(path)
    if resolved is None:
        raise RefusedError(f"There is no TensorFlow checkpoint at {path}.")
    prefix, notes = resolved
    return describe(prefix, read_bundle(prefix), options, notes)


def describe(
    prefix: str, bundle: Bundle, options: ReadOptions, notes: Sequence[str] = ()
) -> BundleCheckpoint:
    has_graph = graphs.GRAPH_KEY in bundle.tensors
    stored_graph = bundle.read_string(graphs.GRAPH_KEY) if has_graph else None
    graph = Graph(stored_graph or b"", prefix)
    scan = Scan(prefix, bundle, graph, options)
    for embedding, node in graph.embeddings().items():
        scan.read_embedding(embedding, node)
    bookkeeping = [tensor for stored in scan.embeddings.values() for tensor in stored.bookkeeping]
    bookkeeping += [bundle.tensors[graphs.GRAPH_KEY]] if has_graph else []

    def all_but(used: set[Tensor]) -> dict[str, Tensor]:
        used = used.union(bookkeeping)
        return {key: tensor for key, tensor in bundle.tensors.items() if tensor not in used}

    unclaimed = all_but({tensor for table in scan.tables for tensor in table.all_tensors})
    named, plain_notes = plain.find_tables(unclaimed, graph, options)
    # What a flag says of a tensor overrides what the file says.
    flagged = {*options.slots.values(), *options.keep}
    flagged |= {key + graphs.VALUE_SUFFIX for key in flagged}
    flagged |= {tensor.key for table in named for tensor in table.all_tensors}
    free = {key: tensor for key, tensor in unclaimed.items() if key not in flagged}
    state = OptimizerState(graph, bundle, free)
    tables = [state.attach(table) for table in (*scan.tables, *named)]
    in_tables = {tensor for table in tables for tensor in table.all_tensors}
    _require_known_encoding(prefix, bundle, in_tables)
    others = all_but(in_tables)
    return BundleCheckpoint(
        format="tf",
        path=prefix,
        tables=tables,
        others=others,
        files=bundle.files,
        bookkeeping=bookkeeping,
        notes=[*notes, *scan.notes, *plain_notes],
        obstacles=[*scan.not_understood.values(), *scan.obstacles],
        used_given_layouts=scan.used_given_layouts,
        table_hints=plain.table_hints(others, graph, {table.name for table in tables}),
        bundle=bundle,
        graph=stored_graph,
        embeddings=scan.embeddings,
        not_understood=scan.not_understood,
        optimizer_state=state,
    )


def _require_known_encoding(prefix: str, bundle: Bundle, tensors: set[Tensor]) -> None:
    """Other tensors are copied with their entries, so only the tables' must be understood."""
    for key in sorted(tensor.key for tensor in tensors):
        if any(has_unknown_fields(bundle.entries[name]) for name in bundle.entry_keys(key)):
            raise RefusedError(
                f"{prefix}.index describes {key!r} with fields that this tool does not know, so "
                "its rows cannot be read."
            )
