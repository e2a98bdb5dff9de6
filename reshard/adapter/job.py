"""The tables of the embedding that is being restored."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from reshard.adapter import internals
from reshard.errors import RefusedError
from reshard.layout import messages
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout, by_stack
from reshard.protos.layouts_pb2 import Layout, Layouts


@dataclass(frozen=True)
class JobTable:
    layout: TableLayout
    initializers: Mapping[str, Any]
    """TensorFlow's initializer for PARAMETERS and for each slot. None where it is not known."""


def variable_name(stack: str, slot: str) -> str:
    """The name under which an embedding tracks a variable."""
    return stack if slot == PARAMETERS else f"{stack}/{slot}"


def is_sharded(embedding: Any) -> bool:
    return bool(getattr(embedding, "embedding_layouts", None))


def from_messages(layouts: Iterable[Any]) -> list[TableLayout]:
    """Layouts from TensorFlow's own messages."""
    tables = [Layout.FromString(layout.SerializeToString()) for layout in layouts]
    try:
        return messages.deserialize(Layouts(tables=tables).SerializeToString())
    except ValueError as error:
        raise RefusedError(f"The layouts contradict each other: {error}.") from error


def tables_of(embedding: Any) -> list[JobTable]:
    configs = {config.name: config for config in internals.table_configs(embedding)}
    if is_sharded(embedding):
        layouts = from_messages(embedding.embedding_layouts.values())
    else:
        layouts = [TableLayout.unsharded(n, (c.vocabulary_size, c.dim)) for n, c in configs.items()]
    built, tables = internals.built_variables(embedding), []
    for stack, members in by_stack(layouts).items():
        # A stack takes its optimizer from the table that comes first by name.
        slots = internals.slot_initializers(configs[min(layout.name for layout in members)])
        if built is not None:
            slots = {slot: slots[slot] for slot in slots if slot in built[stack]}
        for layout in members:
            tables.append(JobTable(layout, {PARAMETERS: configs[layout.name].initializer, **slots}))
    return tables


def makes_own_slots(embedding: Any) -> bool:
    optimizers = (config.optimizer for config in internals.table_configs(embedding))
    return any(optimizer and optimizer.slot_variable_creation_fn for optimizer in optimizers)
