"""Describes a TensorFlow checkpoint: its tables, their slots, and all that is left."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from reshard.containers.bundle import paths, saved_model
from reshard.containers.bundle.reader import Bundle, has_unknown_fields, read_bundle
from reshard.conventions.keras import optimizers as keras
from reshard.conventions.tensorflow import graph as graphs
from reshard.conventions.tensorflow import plain
from reshard.conventions.tensorflow.checkpoint import BundleCheckpoint
from reshard.conventions.tensorflow.embeddings import EmbeddingFinder
from reshard.conventions.tensorflow.graph import Graph
from reshard.conventions.tensorflow.slots import OptimizerState
from reshard.errors import RefusedError
from reshard.formats.describer import Describer
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import ReadOptions, Table
from reshard.model.followers import Claim, Slot
from reshard.model.tensor import Tensor
from reshard.remarks.requests import LATEST_CHOSEN


def read(path: str, options: ReadOptions) -> BundleCheckpoint:
    found = paths.find_prefix(path)
    if found is None:
        raise RefusedError(f"There is no TensorFlow checkpoint at {path}.")
    prefix, folder = found
    checkpoint = describe(prefix, read_bundle(prefix), options)
    chosen = [LATEST_CHOSEN(path=prefix, folder=folder)] if folder else []
    return replace(
        checkpoint, notes=[*chosen, *checkpoint.notes], assets=saved_model.assets_beside(prefix)
    )


def describe(prefix: str, bundle: Bundle, options: ReadOptions) -> BundleCheckpoint:
    """Finds the tables of an open bundle, and claims for them what is stored elsewhere in it."""
    has_graph = graphs.GRAPH_KEY in bundle.tensors
    stored_graph = bundle.read_string(graphs.GRAPH_KEY) if has_graph else None
    graph, describer = Graph(stored_graph or b"", prefix), Describer(prefix, options)
    found = EmbeddingFinder(prefix, bundle.tensors, graph, bundle.read_string, describer.layouts)
    bookkeeping = [tensor for stored in found.embeddings.values() for tensor in stored.bookkeeping]
    bookkeeping += [bundle.tensors[graphs.GRAPH_KEY]] if has_graph else []

    def outside(tables: Sequence[Table]) -> dict[str, Tensor]:
        used = {tensor for table in tables for tensor in table.all_tensors}.union(bookkeeping)
        return {key: tensor for key, tensor in bundle.tensors.items() if tensor not in used}

    named, plain_notes = plain.find_tables(outside(found.tables), graph, options)
    tables = [*found.tables, *named]
    others, state = outside(tables), OptimizerState(graph, bundle.tensors, bundle.parts)
    one_per_stack = {table.tensors[PARAMETERS]: table for table in tables}.values()
    claims = [c for table in one_per_stack for c in state_claims(table, state, bundle, others)]
    claims += plain.copy_claims(one_per_stack, others, graph)
    in_tables = [tensor for table in one_per_stack for tensor in table.all_tensors]
    _require_known_encoding(prefix, bundle, [*in_tables, *(claim.part.tensor for claim in claims)])
    return BundleCheckpoint(
        format="tf",
        path=prefix,
        tables=tables,
        others=others,
        claims=claims,
        files=bundle.files,
        history=bundle.history,
        bookkeeping=bookkeeping,
        notes=[*found.notes, *describer.notes, *plain_notes],
        obstacles=[*found.not_understood.values(), *found.obstacles, *describer.obstacles],
        used_given_layouts=describer.used_given_layouts,
        table_hints=plain.table_hints(others, graph, {table.name for table in tables}),
        bundle=bundle,
        graph=stored_graph,
        embeddings=found.embeddings,
        not_understood=found.not_understood,
        optimizer_state=state,
    )


def state_claims(
    table: Table, state: OptimizerState, bundle: Bundle, others: Mapping[str, Tensor]
) -> Iterator[Claim]:
    """Claims those of the `others` that optimizers keep for a table's stack."""
    weights, taken = table.tensors[PARAMETERS], set(table.tensors)
    for kept in state.kept_for(weights):
        if table.layout.topology and not kept.names:
            continue
        optimizer = keras.Optimizer(kept.kind, kept.variables)
        named = kept.names or keras.name_state(weights, optimizer, bundle.first_rows)
        alike = {tensor: name for tensor, name in named.items() if tensor.shape == weights.shape}
        # A follower is in id order, so all that lies like a sharded stack must be a slot.
        is_in_order = table.plain or (kept.variables and not table.layout.topology)
        claims = keras.claims(weights, optimizer, alike, other_slots=bool(kept.names))
        parts = {claim.part.tensor: claim.part for claim in claims}
        for tensor in dict.fromkeys([*parts, *named]):
            part = parts.get(tensor)
            if part is None or not (is_in_order or isinstance(part, Slot)):
                part = Slot(tensor, named.get(tensor, tensor.key))
            if tensor.key not in others:
                continue
            if isinstance(part, Slot):
                choices = (part.name, f"{part.name}@{kept.path}", tensor.key)
                part = replace(part, name=next(name for name in choices if name not in taken))
                taken.add(part.name)
            # State that only its shape or position shows does not hold up an export of the table.
            yield Claim(weights, replace(part, may_stay_behind=tensor not in kept.names))


def _require_known_encoding(prefix: str, bundle: Bundle, tensors: Iterable[Tensor]) -> None:
    """Raises if an entry has unknown fields. That only matters for tensors that are rewritten."""
    for key in sorted({tensor.key for tensor in tensors}):
        if any(has_unknown_fields(bundle.entries[name]) for name in bundle.entry_keys(key)):
            raise RefusedError(
                f"{prefix}.index describes {key!r} with fields that this tool does not know, so "
                "its rows cannot be read."
            )
