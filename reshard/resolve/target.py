"""From a request and its source to the Target: every table of the result, placed and filled."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from reshard import formats
from reshard.errors import RefusedError, listing, suggestion
from reshard.formats.base import Format
from reshard.layout.optimizers import ROWWISE_ADAGRAD, identify
from reshard.layout.table import pad_width
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.names import pair_up
from reshard.model.target import EditedTable, RowCounts, Stack
from reshard.remarks import Remarks
from reshard.resolve import placement
from reshard.resolve.changes import note_changes
from reshard.resolve.contents import (
    TargetRules,
    chosen_slots,
    stored_slots,
    unchanged,
    with_contents,
)
from reshard.resolve.edits import apply_edits
from reshard.resolve.look_alikes import (
    account_for_look_alikes,
    kept_tensors,
    unmoved,
    warn_of_lookups,
    warn_of_lost_state,
    warn_of_stale_state,
    warn_of_state_as_tables,
)
from reshard.resolve.matching import Placed, fit_into, make_stacks
from reshard.resolve.named_slots import find_tensor
from reshard.resolve.request import Edits, Request
from reshard.resolve.sources import in_embedding, read_counterpart, select


@dataclass(frozen=True, kw_only=True)
class Target:
    format: Format
    stacks: Sequence[Stack]
    source: Checkpoint
    selected: Sequence[Table]
    """The source's tables that were taken up, dropped ones included."""
    base: Checkpoint | None
    """The checkpoint of which all but `replaced` comes through: the source, or that of `--into`.
    None when only the tables cross to another format."""
    replaced: Sequence[Table]
    like: Checkpoint | None
    step: int
    remarks: Remarks
    row_counts: list[RowCounts]

    @property
    def tables(self) -> list[EditedTable]:
        """All that the result must hold, with those of `base` that are simply copied."""
        replaced, rules = set(self.replaced), TargetRules(self.format.initial_value)
        copied = [t for t in self.base.tables if t not in replaced] if self.base else []
        written = [table for stack in self.stacks for table, _ in stack.members]
        return written + [unchanged(table, rules) for table in copied]


def resolve(request: Request, source: Checkpoint, result: Checkpoint | None = None) -> Target:
    """Reads no row of any table. With a `result` to compare, layouts are left open."""
    host = read_counterpart(request.into, source, request) if request.into else None
    like = read_counterpart(request.like, source, request) if request.like else None
    remarks = Remarks([*source.notes, *(host.notes if host else ())])
    where: placement.Where = None
    if result:
        format, sharded = formats.named(result.format), result.sharded
    else:
        format = placement.choose_format(request, source, host)
        if not host:
            where = placement.choose_place(request, source, like, format, remarks)
        placement.require_possible(request, where, format)
        sharded = host.sharded if host else placement.is_sharded(where)
    selected, rules = select(source, request), _rules(source, format, sharded, request.edits)
    edited = apply_edits(selected, request.edits)
    base = host or (source if source.format == format.container else None)
    peers = selected
    if base is source and not sharded and source.optimizer_is_closed:
        peers = []
        _warn_of_unlisted(edited, remarks)
    tables = [_filled(table, peers, request.edits, rules, remarks) for table in edited]
    if host:
        drops_slots = format.serves or result is not None
        placed, replaced = _into(host, tables, request, rules, drops_slots, remarks)
    else:
        if sharded or format.prefers_stacks:
            tables = list(format.rehome(tables, source, request.key))
        if base:
            tables = [replace(table, replaces=table.source) for table in tables]
        placed = placement.place(tables, where, format, source, request, remarks)
        replaced = list(in_embedding(source, request)) if base else []
        selected = replaced or selected
    ours = {None, *selected}
    written = [table for table, _ in placed if table.source in ours]
    _require_known_slots(request.edits, written)
    if base is None and sharded and format.prefers_stacks:
        _warn_of_strange_slots(written, remarks)
    stacks = make_stacks(placed)
    row_counts = note_changes(selected, written, request.edits, remarks)
    if host and request.with_dense:
        pairs = zip((table.source for table, _ in placed), replaced, strict=True)
        moved = [(old, theirs) for old, theirs in pairs if old and old in ours]
        base = format.with_dense(host, source, moved, remarks)
    _account_for_others(request, format, source, base, replaced, _as_in(result, placed), remarks)
    if base is not source:
        _note_left_behind(source, selected, base, remarks)
    steps = request.step, (host or source).step, source.step
    return Target(
        format=format,
        stacks=stacks,
        source=source,
        selected=selected,
        base=base,
        replaced=replaced,
        like=like,
        step=next((step for step in steps if step is not None), 0),
        remarks=remarks,
        row_counts=row_counts,
    )


def _rules(source: Checkpoint, format: Format, sharded: bool, edits: Edits) -> TargetRules:
    if sharded and edits.dtype not in (None, "float32"):
        raise RefusedError(f"--dtype {edits.dtype} is for exports: SparseCore tables are float32.")
    return TargetRules(
        initial_value=format.initial_value,
        sharded=sharded,
        wants_float32=format.prefers_stacks and format.container != source.format,
        lacks_epsilon=sharded and not format.zero_accumulators,
        source_starts_at_zero=formats.named(source.format).zero_accumulators,
    )


def _filled(
    table: EditedTable, stored: Sequence[Table], edits: Edits, rules: TargetRules, remarks: Remarks
) -> EditedTable:
    model, slots_are_chosen = table.source, edits.optimizer or edits.drop_slots
    if model and model.foreign_state and not slots_are_chosen:
        _require_expanded(model, edits)
    if model is None and not slots_are_chosen:
        peers = (peer for peer in stored if peer.embedding == table.embedding)
        width = pad_width(table.shape[1])
        model = min(peers, key=lambda t: (pad_width(t.shape[1]) != width, t.name), default=None)
        if model:
            remarks.assumptions.append(
                f"New table {table.name!r} has the optimizer of {model.name!r} (--optimizer)."
            )
    return with_contents(
        table, *chosen_slots(stored_slots(model, edits) if model else [], edits), edits, rules
    )


def _warn_of_unlisted(tables: Sequence[EditedTable], remarks: Remarks) -> None:
    if new := [table.name for table in tables if table.source is None]:
        remarks.warnings.append(
            f"The stored optimizer does not list {listing(new)}, so its state will not load into "
            "one that does. Load the model, and start a new optimizer."
        )


def _require_expanded(table: Table, edits: Edits) -> None:
    if stored_slots(table, edits) == table.slots:
        states = " and ".join(table.foreign_state)
        expand = " --expand-rowwise makes a full accumulator of it." * (ROWWISE_ADAGRAD in states)
        raise RefusedError(
            f"Table {table.name!r} has {states}, which no slot can hold. Leave it behind with "
            f"--drop-slots, or start an optimizer afresh with --optimizer NAME.{expand}"
        )


def _into(
    host: Checkpoint,
    tables: Sequence[EditedTable],
    request: Request,
    rules: TargetRules,
    drops_slots: bool,
    remarks: Remarks,
) -> tuple[list[Placed], list[Table]]:
    """Our tables in the host's layouts, and the host's tables that they replace."""
    path = (request.key or "").removesuffix("{table}").strip("/")
    if path and path in host.layouts():
        tables = [replace(table, embedding=path) for table in tables]
    placed = fit_into(tables, host, request.edits, rules, drops_slots)
    # An embedding is written as a whole, unless each of its tables is a tensor by itself.
    rewritten = {t.embedding for t in placed if t.layout.topology or not host.loose_tables}
    for table in host.tables:
        if table not in placed:
            remarks.changes.append(f"Table {table.name!r} keeps its values from {host.path}.")
            if table.embedding in rewritten and not (table.plain or table.foreign_state):
                placed[table] = unchanged(table, rules)
    successors = [
        (replace(ours, replaces=theirs), theirs.layout) for theirs, ours in placed.items()
    ]
    return successors, list(placed)


def _require_known_slots(edits: Edits, tables: Sequence[EditedTable]) -> None:
    known = sorted({slot for table in tables for slot in table.slots})
    for slot in edits.slot_init.keys() - known:
        raise RefusedError(f"--slot-init: there is no slot {slot!r}. {suggestion(slot, known)}")


def _warn_of_strange_slots(tables: Sequence[EditedTable], remarks: Remarks) -> None:
    for table in (table for table in tables if not identify(table.slots)):
        remarks.warnings.append(
            f"Table {table.name!r} has the slots {listing(table.slots)}, which are those of no "
            "SparseCore optimizer, so the job may leave them unread. --optimizer NAME gives it "
            "the job's."
        )


def _as_in(result: Checkpoint | None, placed: list[Placed]) -> list[Placed]:
    """With the layouts that the tables turn out to have, where there is a result."""
    if result is None:
        return placed
    pairs = pair_up((table for table, _ in placed), result.tables)
    return [(placed[ours][0], result.tables[theirs].layout) for ours, theirs in pairs.items()]


def _account_for_others(
    request: Request,
    format: Format,
    source: Checkpoint,
    base: Checkpoint | None,
    replaced: Sequence[Table],
    placed: list[Placed],
    remarks: Remarks,
) -> None:
    kept = kept_tensors([source, base or source], request.reading.keep)
    resets = request.edits.drop_slots or request.edits.optimizer
    tables = [table for table, _ in placed]
    taken = {table.source for table in tables}
    if base is source:
        account_for_look_alikes(source, placed, kept, remarks)
        warn_of_lookups(source, tables, kept, remarks)
        fates = {table: "is dropped" for table in replaced if table not in taken}
        if resets:
            fates |= {table: "gets other slots" for table in unmoved(placed) if not table.slots}
        warn_of_stale_state(source, fates, kept, remarks)
    elif base and request.with_dense:
        # What it brings along is copied as it is, just as within one checkpoint.
        brought = {t.chunks for t in base.others.values()}
        brought &= {t.chunks for t in source.others.values()}
        stays = {t for t in source.others.values() if t.chunks not in brought}
        account_for_look_alikes(source, placed, kept | stays, remarks)
        warn_of_lookups(source, tables, kept | stays, remarks)
        kept |= {t for t in base.others.values() if t.chunks in brought}
    elif not resets:
        account_for_look_alikes(source, placed, kept, remarks)
        if not format.serves:
            ours = set(source.tables).intersection(unmoved(placed))
            warn_of_lost_state(source, (t for t in source.tables if t in ours), kept, remarks)
    if base and base is not source and not format.serves:
        fates = {table: "gets new rows" for table in replaced if table not in taken}
        warn_of_stale_state(base, fates, kept, remarks)
        _note_named_slots(request, base, replaced, remarks)
    warn_of_state_as_tables(tables, remarks)


def _note_named_slots(
    request: Request, host: Checkpoint, replaced: Sequence[Table], remarks: Remarks
) -> None:
    """A number means the same state only in an optimizer that lists the same parameters."""
    stored = {t.tensors[slot].key: t.tensors[slot] for t in replaced for slot in t.slots}
    if keys := [key for key in request.reading.slots.values() if find_tensor(key, stored)]:
        remarks.assumptions.append(
            f"In {host.path} too, {listing(keys)} is the state that --slot says, as it is if both "
            "optimizers list their parameters alike (--into)."
        )


def _note_left_behind(
    source: Checkpoint, selected: Sequence[Table], base: Checkpoint | None, remarks: Remarks
) -> None:
    taken, carried = set(selected), {t.chunks for t in base.others.values()} if base else set()
    left = [f"{t.embedding}:{t.name}" for t in source.tables if t not in taken]
    left += [key for key, t in source.others.items() if not t.chunks or t.chunks not in carried]
    if left:
        remarks.changes.append(f"Left behind, in the source only: {listing(left, len(left))}.")
