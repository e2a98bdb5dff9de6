"""Decides what becomes of each follower of a table: it comes along, leaves, or needs a flag."""

from __future__ import annotations

import shlex
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace

from reshard.errors import RefusedError
from reshard.layout.optimizers import SLOTS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Table
from reshard.model.followers import Follower, Role
from reshard.model.job import JobTable
from reshard.model.target import EditedTable
from reshard.remarks import Remarks, state
from reshard.resolve.request import Edits


def edits_in_list(table: EditedTable, edits: Edits, remarks: Remarks) -> Edits:
    """Returns the edits for a table whose optimizer finds its state by position in a list.

    No entry can leave such a list, so state that the edits would drop follows its rows instead.
    """
    old = table.source
    if not (old and old.plain) or set(old.slots) - old.optional_slots:
        return edits
    keys = [old.tensors[slot].key for slot in old.slots]
    keys += [follower.tensor.key for follower in old.followers if follower.role.is_state]
    wants_none = not SLOTS[edits.optimizer] if edits.optimizer else edits.drop_slots
    if not (keys and wants_none):
        return edits
    remarks.add(state.STATE_IN_LIST(table=table.name, tensors=keys))
    return replace(edits, drop_slots=False, optimizer=None)


def carry_in_place(table: EditedTable, layout: TableLayout, edits: Edits) -> EditedTable:
    """Keeps the followers at their keys, for a result that is the source rewritten."""
    wanted = _wanted(table, edits)
    _require_decision(table, [each for each in wanted if not _can_stay(each, table, layout)])
    return replace(table, followers={follower.tensor.key: follower for follower in wanted})


def carry_into_host(
    table: EditedTable, edits: Edits, serves: bool, remarks: Remarks, paired: Mapping[str, Follower]
) -> EditedTable:
    """Gives each follower of the host's table the source's counterpart, if it has one.

    `paired` has the followers that `--with-dense` has found a place for, by the host's keys.
    """
    assert table.replaces
    carried, taken = dict(paired), {follower.tensor.key for follower in paired.values()}
    spare = [follower for follower in _wanted(table, edits) if follower.tensor.key not in taken]
    for theirs in (each for each in table.replaces.followers if each.tensor.key not in paired):
        ours = next((each for each in spare if _is_counterpart(each, theirs, table)), None)
        if theirs.role in (Role.COPY, Role.SCALES):
            carried[theirs.tensor.key] = theirs
        elif ours:
            carried[theirs.tensor.key] = ours
            spare.remove(ours)
        elif theirs.twin in carried:
            carried[theirs.tensor.key] = carried[theirs.twin]
        elif not serves:
            key, role = theirs.tensor.key, theirs.role.value
            remarks.add(state.HOST_STATE_KEPT(table=table.name, tensor=key, role=role))
    spare = _indispensable(table, spare, None if serves else remarks)
    _require_place(table, spare, "the checkpoint of --into has no such tensor of its new shape")
    _require_decision(table, [] if serves else spare)
    return replace(table, followers=carried)


def leave_behind(table: EditedTable, edits: Edits, remarks: Remarks) -> EditedTable:
    """Refuses to lose a follower that matters, where only the tables cross to another format."""
    wanted = _indispensable(table, _wanted(table, edits), remarks)
    _require_place(table, wanted, "only tables cross to another format")
    _require_decision(table, wanted)
    return table


def leave_optional_slots(
    table: EditedTable, theirs: Table | None, remarks: Remarks | None
) -> EditedTable:
    """Exports a plain table without the optional slots that its counterpart `theirs` lacks."""
    optional = (
        table.source.optional_slots - set(theirs.slots if theirs else ()) if table.source else ()
    )
    lost = {
        slot: old.key
        for slot, c in table.contents.items()
        if slot in optional and (old := c.source)
    }
    if not lost:
        return table
    if remarks is not None:
        remarks.add(state.STATE_STAYS(table=table.name, tensors=lost.values()))
    return replace(table, contents={s: c for s, c in table.contents.items() if s not in lost})


def carry_into_job(
    table: EditedTable, job_table: JobTable, loads: Container[str], edits: Edits
) -> EditedTable:
    """Keeps the followers that the job has a place for."""

    def has_place(follower: Follower) -> bool:
        return follower.tensor.key in loads or (follower.role is Role.ROWWISE and job_table.rowwise)

    wanted = _wanted(table, edits)
    _require_place(
        table,
        (f for f in wanted if not (has_place(f) or f.may_stay_behind)),
        "this restore does not load it",
    )
    kept = (f for f in wanted if has_place(f) and _can_stay(f, table, job_table.layout))
    return replace(table, followers={follower.tensor.key: follower for follower in kept})


def leaving_keys(old: Table, successor: EditedTable | None) -> list[str]:
    """Returns the keys of the followers that leave a rewritten source with their table."""
    staying = successor.followers if successor else {}
    if successor is None and (copies := [f for f in old.followers if f.role is Role.COPY]):
        key = copies[0].tensor.key
        raise RefusedError(
            f"Table {old.name!r} is dropped, but {key!r} is tied to it. --keep {shlex.quote(key)} "
            "leaves that in the checkpoint."
        )
    leaving = (follower for follower in old.followers if follower.role is not Role.WEIGHTS)
    return [follower.tensor.key for follower in leaving if follower.tensor.key not in staying]


def _wanted(table: EditedTable, edits: Edits) -> list[Follower]:
    """Returns the source's followers, without the state that a flag drops or expands."""
    followers = table.source.followers if table.source else ()
    if edits.drop_slots or edits.optimizer or table.expands_rowwise:
        return [follower for follower in followers if not follower.role.is_state]
    return list(followers)


def _indispensable(
    table: EditedTable, homeless: Sequence[Follower], remarks: Remarks | None
) -> list[Follower]:
    """Returns the followers that cannot simply stay behind, and warns of the state that does."""
    if remarks and (lost := [f for f in homeless if f.may_stay_behind and f.role.is_state]):
        remarks.add(state.STATE_STAYS(table=table.name, tensors=[f.tensor.key for f in lost]))
    return [follower for follower in homeless if not follower.may_stay_behind]


def _can_stay(follower: Follower, table: EditedTable, layout: TableLayout) -> bool:
    """Whether the follower is still good for its table, once it has moved with the ids."""
    assert table.source
    if not follower.role.is_state:
        return True
    if follower.role is Role.UNKNOWN_STATE:
        return not (table.moves_to(layout) or table.is_widened)
    goes_by_width = follower.axis is None and table.source.shape[1] in follower.tensor.shape
    enters_sparsecore = layout.topology and not table.source.layout.topology
    return not (enters_sparsecore or (goes_by_width and table.is_widened))


def _is_counterpart(ours: Follower, theirs: Follower, table: EditedTable) -> bool:
    assert table.replaces
    # Only these roles mean the same under every optimizer. Others need the same key.
    by_role = ours.role in (Role.ROWWISE, Role.AVERAGE)
    same = ours.role is theirs.role and (by_role or ours.tensor.key == theirs.tensor.key)
    shapes = [table.shape_of(ours), theirs.tensor.shape]
    if ours.role is Role.ROWWISE:
        shapes = [tuple(size for size in shape if size != 1) for shape in shapes]
    return same and shapes[0] == shapes[1] and _can_stay(ours, table, table.replaces.layout)


def _require_place(table: EditedTable, homeless: Iterable[Follower], reason: str) -> None:
    if named := [follower.tensor.key for follower in homeless if follower.role is Role.WEIGHTS]:
        raise RefusedError(
            f"--follow: {named[0]!r} cannot come along with table {table.name!r}, since {reason}.",
            code="follower-has-no-place",
        )


def _require_decision(table: EditedTable, homeless: Sequence[Follower]) -> None:
    if lost := [follower for follower in homeless if follower.role.is_state]:
        advice = (
            "Leave it behind with --drop-slots, or start an optimizer afresh with --optimizer NAME."
        )
        if any(follower.role is Role.ROWWISE for follower in lost):
            advice += " --expand-rowwise makes a full accumulator of it."
        raise RefusedError(
            f"Table {table.name!r} has {' and '.join(map(str, lost))}, which no slot can hold, and "
            f"which cannot follow it to this target. {advice}",
            code="state-has-no-place",
        )
