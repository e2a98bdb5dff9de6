"""Settles which slots a table has, and which values go into it and into them."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

from reshard.errors import RefusedError
from reshard.layout import optimizers
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.followers import Role
from reshard.model.quantizers import BITS
from reshard.model.target import EditedTable, Initializer, SlotSource
from reshard.model.tensor import Tensor, as_matrix
from reshard.resolve.edits import unedited
from reshard.resolve.request import Edits


@dataclass(frozen=True)
class TargetRules:
    """What the target demands of the values that reach it."""

    initial_value: Callable[[str, Iterable[str]], float]
    """That of a slot, given all the slots of its table."""
    sharded: bool = False
    wants_float32: bool = False
    lacks_epsilon: bool = False
    """Whether its Adagrad would divide by a zero accumulator."""
    source_starts_at_zero: bool = False
    """Whether the source's framework starts accumulators at zero."""


def unchanged(table: Table, rules: TargetRules) -> EditedTable:
    """Returns a table that is to be written again as it is."""
    as_stored = TargetRules(rules.initial_value)
    return with_contents(unedited(table), table.slots, table.slots, Edits(), as_stored)


def stored_slots(table: Table, edits: Edits) -> list[str]:
    """Returns the slots that a table has values for, with that which `--expand-rowwise` makes."""
    return [*table.slots, *([ACCUMULATORS] if _rowwise_state(table, edits) else [])]


def _rowwise_state(table: Table, edits: Edits) -> Tensor | None:
    """Returns the table's row-wise state as a matrix of one column, if it is to be expanded."""
    states = [follower for follower in table.followers if follower.role.is_state]
    if not (edits.expand_rowwise and [state.role for state in states] == [Role.ROWWISE]):
        return None
    state = states[0].tensor
    if math.prod(state.shape) == table.layout.shape[0]:
        return as_matrix(state, 1)
    if edits.optimizer or edits.drop_slots:
        return None
    raise RefusedError(
        f"--expand-rowwise: table {table.name!r} was sharded by columns, so {state.key!r} has "
        "several values for each row. Add --optimizer adagrad, which starts such state afresh.",
        code="state-has-no-place",
    )


def chosen_slots(stored: Sequence[str], edits: Edits) -> tuple[Sequence[str], set[str]]:
    """Returns the slots that the edits give a table, and those that keep their stored values."""
    carried = () if edits.drop_slots else stored
    if edits.optimizer:
        return optimizers.SLOTS[edits.optimizer], optimizers.shared_slots(carried, edits.optimizer)
    return carried, set(carried)


def with_contents(
    table: EditedTable,
    slots: Sequence[str],
    carried: Collection[str],
    edits: Edits,
    rules: TargetRules,
) -> EditedTable:
    """Says what goes into the table and each slot. One that is not `carried` starts afresh."""
    stored = dict(table.source.tensors) if table.source else {}
    if rowwise := table.source and _rowwise_state(table.source, edits):
        stored[ACCUMULATORS] = rowwise
    dtype = edits.dtype or _dtype(table, stored.get(PARAMETERS), edits, rules)
    # Rows are finished in float32, and `quantizing` then says how they are stored.
    dtype = "float32" if dtype in BITS else dtype
    contents = {PARAMETERS: SlotSource(stored.get(PARAMETERS), dtype, _initializer(table, edits))}
    for slot in slots:
        tensor = stored.get(slot) if slot in carried else None
        stated = table.source.initial_values if table.source and tensor else {}
        value = edits.slot_init.get(slot, stated.get(slot, rules.initial_value(slot, slots)))
        floor = _floor(table.source, slot, slots, rules) if tensor and table.source else 0.0
        if slot in stated and slot not in edits.slot_init:
            value = max(value, floor)
        contents[slot] = SlotSource(
            source=tensor,
            dtype=_dtype(table, tensor, edits, rules),
            new_rows=Initializer("constant", value),
            padding=value,
            repeats_column=tensor is not None and tensor is rowwise,
            floor=floor,
        )
    return replace(table, contents=contents)


def _dtype(table: EditedTable, stored: Tensor | None, edits: Edits, rules: TargetRules) -> str:
    was_sharded = table.source and table.source.layout.topology
    if stored and not (rules.wants_float32 or (rules.sharded and not was_sharded)):
        return stored.dtype
    if stored and stored.itemsize > 4 and edits.dtype != "float32":
        raise RefusedError(
            f"Table {table.name!r} holds {stored.dtype}, and the target holds float32. "
            "--dtype float32 rounds it."
        )
    return "float32"


def _floor(source: Table, slot: str, slots: Sequence[str], rules: TargetRules) -> float:
    divides = slot == ACCUMULATORS and optimizers.identify(slots) in optimizers.WITHOUT_EPSILON
    # A plain table may have come from any framework, whatever format it is in now.
    may_be_zero = (
        rules.source_starts_at_zero
        or not source.layout.topology
        or optimizers.identify(source.slots) in optimizers.STARTING_AT_ZERO
    )
    return optimizers.ACCUMULATOR_FLOOR if rules.lacks_epsilon and divides and may_be_zero else 0.0


def _initializer(table: EditedTable, edits: Edits) -> Initializer:
    if edits.init == "zeros":
        return Initializer("constant")
    if edits.init == "mean" and table.source:
        return Initializer("row")
    digest = hashlib.sha256(f"{edits.seed or 0}:{table.name}".encode()).digest()
    deviation = edits.init_deviation
    return Initializer(
        "normal" if edits.init == "normal" else "truncated_normal",
        1 / math.sqrt(max(1, table.shape[1])) if deviation is None else deviation,
        int.from_bytes(digest[:8], "little"),
    )
