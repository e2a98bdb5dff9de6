"""From a request and its source to the Target: every table of the result, placed and filled.

The target is a new checkpoint, a copy of another (`--into`), a result to verify, or a running job.
Each kind places the edited tables in its own way, and all then pass through the same checks.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from reshard import formats
from reshard.errors import RefusedError, suggestion
from reshard.formats.base import Format
from reshard.layout.optimizers import PARAMETERS, identify
from reshard.layout.table import TableLayout, pad_width
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.job import Job
from reshard.model.names import Names, pair_up
from reshard.model.target import EditedTable, RowCounts, Stack
from reshard.remarks import Listed, Remarks, state
from reshard.remarks import edits as kinds
from reshard.resolve import followers, job_matching, placement, quantizing
from reshard.resolve.changed_rows import read_earlier
from reshard.resolve.changes import implied_by_job, note_changes
from reshard.resolve.contents import (
    TargetRules,
    chosen_slots,
    stored_slots,
    unchanged,
    with_contents,
)
from reshard.resolve.dense import Brought, bring
from reshard.resolve.dense_moves import DenseMove
from reshard.resolve.edits import apply_edits
from reshard.resolve.follower_moves import FollowerMove, follower_moves
from reshard.resolve.keys import Rekeyer, for_format
from reshard.resolve.look_alikes import LookAlikes, check_state_as_tables, kept_tensors
from reshard.resolve.matching import Placed, fit_into, make_stacks
from reshard.resolve.ownership import find_tensor
from reshard.resolve.request import Edits, Request
from reshard.resolve.sources import in_embedding, read_counterpart, select


@dataclass(frozen=True, kw_only=True)
class Target:
    format: Format
    """For a running job, the source's."""
    stacks: Sequence[Stack]
    source: Checkpoint
    selected: Sequence[Table]
    """The source's tables that were taken up, dropped ones included."""
    base: Checkpoint | None = None
    """The checkpoint of which all but `replaced` comes through: the source, or that of `--into`.
    None when only the tables cross to another format, or go to a job."""
    replaced: Sequence[Table] = ()
    removed: frozenset[str] = frozenset()
    """The keys that leave `base`."""
    keys_change: bool = False
    """Whether `--key` moves the tables within their checkpoint."""
    dense: Sequence[DenseMove] = ()
    """The tensors of `base` that get the source's dense weights, their state or its steps."""
    like: Checkpoint | None = None
    earlier: Checkpoint | None = None
    """That of `--changed-since`."""
    step: int = 0
    remarks: Remarks
    row_counts: list[RowCounts]

    @property
    def written(self) -> list[EditedTable]:
        """The tables of `stacks`."""
        return [table for stack in self.stacks for table, _ in stack.members]

    @property
    def tables(self) -> list[EditedTable]:
        """All tables that the result must hold, with those of `base` that are simply copied."""
        replaced, rules = set(self.replaced), TargetRules(self.format.initial_value)
        copied = [t for t in self.base.tables if t not in replaced] if self.base else []
        return self.written + [unchanged(table, rules) for table in copied]

    @cached_property
    def followers(self) -> list[FollowerMove]:
        """The followers that get new contents. Any others stay as they are stored."""
        return follower_moves(self.stacks, self.keys_change)

    @property
    def moves(self) -> list[FollowerMove | DenseMove]:
        """All tensors outside the stacks that get new contents."""
        return [*self.followers, *self.dense]


@dataclass(frozen=True)
class _Placing:
    """The tables in their layouts, and what they do to the checkpoint that is copied, if any."""

    placed: list[Placed]
    replaced: Sequence[Table] = ()
    removed: Sequence[str] = ()
    brought: Brought = field(default_factory=Brought)


def resolve(
    request: Request, source: Checkpoint, result: Checkpoint | None = None, job: Job | None = None
) -> Target:
    """Works out the target, and makes every refusal that needs no row of any table."""
    if job:
        return _for_job(request, source, job)
    resolver = _Resolver(request, source, result)
    selected = select(source, request)
    tables = resolver.with_slots(resolver.edit(selected), selected)
    placing = resolver.into_host(tables) if request.into else resolver.into_layouts(tables)
    return resolver.target(selected, placing)


class _Resolver:
    """The steps towards a stored target. `result` is that checkpoint, if it is to be verified."""

    def __init__(self, request: Request, source: Checkpoint, result: Checkpoint | None) -> None:
        self._source, self._result = source, result
        self._host = host = (
            read_counterpart(request.into, source, request) if request.into else None
        )
        self._like = read_counterpart(request.like, source, request) if request.like else None
        self._remarks = Remarks([*source.notes, *(host.notes if host else ())])
        self._where: placement.Where = None
        self._format = format = (
            formats.named(result.format)
            if result
            else placement.choose_format(request, source, host)
        )
        self._request = request = for_format(request, format)
        self._earlier = earlier = read_earlier(request, source)
        if earlier:
            self._remarks.extend(earlier.notes)
            request = replace(request, layouts=None)
        if not result:
            if not host:
                self._where = placement.choose_place(
                    request, source, self._like, format, self._remarks
                )
            placement.require_possible(request, self._where, format)
        is_rewritten = source.format == format.container and not format.stores_keys
        self._base = host or (source if is_rewritten else None)

    def edit(self, selected: Sequence[Table]) -> Sequence[EditedTable]:
        """Applies the edits to the source's tables."""
        edited = apply_edits(self._source, selected, self._request.edits, self._remarks)
        for name in self._request.table_keys:
            Names(edited).find(name, "--key")
        if not self._result or self._host or self._request.has_edits:
            quantizing.require_floats(edited)
        return Rekeyer(self._request, self._source, selected, self._remarks).for_checkpoint(
            edited,
            self._format,
            in_place=self._base is self._source and not self._is_sharded(edited),
            host=self._host,
            like=self._like,
            result=self._result,
            earlier=self._earlier,
        )

    def with_slots(
        self, edited: Sequence[EditedTable], peers: Sequence[Table]
    ) -> list[EditedTable]:
        """Gives each table the slots that it has in the target, and their contents."""
        source, edits, remarks = self._source, self._request.edits, self._remarks
        known, sharded = _counterparts(self._result or self._host, edited), self._is_sharded(edited)
        if self._base is source and not sharded and source.optimizer_is_closed:
            peers = []
            if added := [table.name for table in edited if table.source is None]:
                remarks.add(kinds.NOT_IN_OPTIMIZER(tables=added))
        tables, hosts = [], _counterparts(self._host, edited)
        for index, table in enumerate(edited):
            is_sharded = bool(known[index].layout.topology) if index in known else sharded
            if index in hosts or not self._host:
                theirs = hosts.get(index)
                quantizing.require_place(table, edits.dtype, self._format, is_sharded, theirs)
            rules = _rules(source, self._format, is_sharded, edits)
            filled = _filled(table, peers, self._edits_of(table), rules, remarks)
            takes_any_slots = self._base is source or (is_sharded and index not in known)
            if not (takes_any_slots or edits.optimizer):
                heard = None if self._format.serves else remarks
                filled = followers.leave_optional_slots(filled, known.get(index), heard)
            tables.append(filled)
        return tables

    def _edits_of(self, table: EditedTable) -> Edits:
        if self._base is self._source and self._format.lists_state:
            return followers.edits_in_list(table, self._request.edits, self._remarks)
        return self._request.edits

    def _is_sharded(self, tables: Sequence[EditedTable]) -> bool:
        if stored := self._result or self._host:
            return any(table.layout.topology for table in _counterparts(stored, tables).values())
        return placement.is_sharded(self._where)

    def into_host(self, tables: Sequence[EditedTable]) -> _Placing:
        """Puts the tables, and what comes with them, in the place of those of `--into`."""
        host, request, remarks = self._host, self._request, self._remarks
        assert host
        rules = _rules(self._source, self._format, self._is_sharded(tables), request.edits)
        drops_state = self._format.serves or self._result is not None
        tables = _in_named_embeddings(tables, host, request)
        fitted = {
            theirs: replace(ours, replaces=theirs)
            for theirs, ours in fit_into(tables, host, request.edits, rules, drops_state).items()
        }
        brought = bring(self._source, host, [*fitted.values()], request, drops_state, remarks)
        placed = {
            theirs: followers.carry_into_host(
                ours, request.edits, drops_state, remarks, brought.followers.get(theirs, {})
            )
            for theirs, ours in fitted.items()
        }
        # An embedding is written as a whole, unless each of its tables is a tensor by itself.
        rewritten = {t.embedding for t in placed if t.layout.topology or not host.loose_tables}
        for table in host.tables:
            if table not in placed:
                remarks.add(kinds.TABLE_KEPT(table=table.name, path=host.path))
                if table.embedding in rewritten and not table.plain:
                    placed[table] = replace(unchanged(table, rules), replaces=table)
        return _Placing(
            [(ours, theirs.layout) for theirs, ours in placed.items()],
            replaced=list(placed),
            removed=[
                *(tensor.key for table in placed for tensor in table.tensors.values()),
                *(key for old, table in placed.items() for key in _leaving_buffers(old, table)),
            ],
            brought=brought,
        )

    def into_layouts(self, tables: Sequence[EditedTable]) -> _Placing:
        """Lays the tables out in the source rewritten, or by themselves in another format."""
        source, request, format, remarks = self._source, self._request, self._format, self._remarks
        sharded = self._is_sharded(tables)
        if sharded or format.prefers_stacks:
            tables = _rehomed(tables, format, source, request)
        if self._base:
            tables = [replace(table, replaces=table.source) for table in tables]
        placed = placement.place(tables, self._where, format, source, request, remarks)
        placed = _as_in(self._result, placed)
        if self._base:
            placed = [(followers.carry_in_place(t, at, self._edits_of(t)), at) for t, at in placed]
            replaced = list(in_embedding(source, request))
            return _Placing(placed, replaced, _leaving_keys(replaced, placed))
        for table, _ in placed:
            followers.leave_behind(table, request.edits, remarks)
            if sharded and format.prefers_stacks and not identify(table.slots):
                remarks.add(kinds.UNKNOWN_OPTIMIZER(table=table.name, slots=Listed(table.slots)))
        return _Placing(placed)

    def target(self, selected: Sequence[Table], placing: _Placing) -> Target:
        """Checks the placed tables and all other tensors, and notes what changes."""
        source, request, remarks = self._source, self._request, self._remarks
        placed, base = placing.placed, self._base
        selected = placing.replaced or selected if base is source else selected
        ours, dtype = {None, *selected}, request.edits.dtype
        placed = [
            (quantizing.quantized(t, dtype) if t.source in ours else t, at) for t, at in placed
        ]
        written = [table for table, _ in placed if table.source in ours]
        _require_known_slots(request.edits, written)
        stacks = make_stacks(_unsharded(placed) if self._result and not self._host else placed)
        row_counts = note_changes(selected, written, request.edits, remarks)
        _account_for_others(request, source, base, placing, self._format.serves, remarks)
        if base is not source:
            _note_left_behind(source, selected, written, placing.brought, remarks)
        steps = request.step, placing.brought.step, (self._host or source).step, source.step
        return Target(
            format=self._format,
            stacks=stacks,
            source=source,
            selected=selected,
            base=base,
            replaced=placing.replaced,
            removed=frozenset(placing.removed),
            keys_change=request.key is not None or bool(request.table_keys),
            dense=placing.brought.moves,
            like=self._like,
            earlier=self._earlier,
            step=next((step for step in steps if step is not None), 0),
            remarks=remarks,
            row_counts=row_counts,
        )


def _for_job(request: Request, source: Checkpoint, job: Job) -> Target:
    remarks, format = Remarks(source.notes), formats.named(source.format)
    edits = job_matching.applicable_edits(job, request, remarks)
    selected = job_matching.with_loaded_slots_following(job, edits, format)
    edited = apply_edits(source, selected, edits, remarks)
    quantizing.require_floats(edited)
    edited = Rekeyer(replace(request, edits=edits), source, selected, remarks).for_job(edited, job)
    placed = job_matching.fit_job(
        edited, job, edits, request.allow_shrink, format.zero_accumulators
    )
    written = [table for table, _ in placed]
    _require_known_slots(edits, [*written, *job.stored])
    stacks = make_stacks(placed)
    wanted = [table for table in written if table.source or not request.only]
    remarks.extend(implied_by_job(edited, wanted, edits, source.path))
    by_name = {table.layout.name: table for table in job.tables}
    self_initializing = {
        table.name
        for table in written
        if job_matching.job_initializes(table, by_name[table.name], PARAMETERS, edits)
        and not table.is_widened
    }
    row_counts = note_changes(selected, written, edits, remarks, self_initializing)
    kept = kept_tensors([source], request.reading.keep)
    unloaded = {tensor for key, tensor in source.others.items() if key not in job.loads}
    loaded = LookAlikes(source, kept | unloaded, remarks)
    loaded.check_moves(placed)
    loaded.check_hash_tables(written)
    if not edits.drop_slots:
        # A tensor that is not loaded matters only where it could be a slot that the job now lacks.
        lacking = [(t, at) for t, at in placed if not all(c.source for c in t.contents.values())]
        LookAlikes(source, kept | (set(source.others.values()) - unloaded), remarks).check_moves(
            lacking
        )
    return Target(
        format=format,
        stacks=stacks,
        source=source,
        selected=selected,
        remarks=remarks,
        row_counts=row_counts,
    )


def _rehomed(
    tables: Sequence[EditedTable], format: Format, source: Checkpoint, request: Request
) -> list[EditedTable]:
    """Moves the tables to the embeddings that their `--key`, or the format, calls for."""
    by_key: dict[str | None, list[EditedTable]] = {}
    for table in tables:
        by_key.setdefault(request.table_keys.get(table.name, request.key), []).append(table)
    return [table for key, group in by_key.items() for table in format.rehome(group, source, key)]


def _counterparts(checkpoint: Checkpoint | None, tables: Sequence[EditedTable]) -> dict[int, Table]:
    """Returns the checkpoint's table for each of ours that it has, by the position of ours."""
    theirs = checkpoint.tables if checkpoint else ()
    return {ours: theirs[index] for ours, index in pair_up(tables, theirs).items()}


def _as_in(result: Checkpoint | None, placed: list[Placed]) -> list[Placed]:
    """Gives the tables the layouts that they turn out to have, where there is a result."""
    known = _counterparts(result, [table for table, _ in placed])
    layouts = {index: table.layout for index, table in known.items()}
    return [(table, layouts.get(index, layout)) for index, (table, layout) in enumerate(placed)]


def _unsharded(placed: Iterable[Placed]) -> list[Placed]:
    """A comparison needs no stacks, and a result that differs may not make whole ones."""
    return [(table, TableLayout.unsharded(table.name, table.shape)) for table, _ in placed]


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
    table: EditedTable, peers: Sequence[Table], edits: Edits, rules: TargetRules, remarks: Remarks
) -> EditedTable:
    """Gives a table its slots. A new one gets those of the most similar of its `peers`."""
    model = table.source
    if model is None and not (edits.optimizer or edits.drop_slots):
        neighbours = (peer for peer in peers if peer.embedding == table.embedding)
        width = pad_width(table.shape[1])
        model = min(
            neighbours, key=lambda t: (pad_width(t.shape[1]) != width, t.name), default=None
        )
        if model:
            remarks.add(kinds.OPTIMIZER_OF_PEER(table=table.name, peer=model.name))
    slots, carried = chosen_slots(stored_slots(model, edits) if model else [], edits)
    return with_contents(table, slots, carried, edits, rules)


def _in_named_embeddings(
    tables: Sequence[EditedTable], host: Checkpoint, request: Request
) -> list[EditedTable]:
    """Moves each table to the host's embedding that its `--key` names, if it names one."""
    embeddings, moved = host.layouts(), []
    for table in tables:
        key = request.table_keys.get(table.name, request.key) or ""
        path = key.removesuffix("{table}").strip("/")
        moved.append(replace(table, embedding=path) if path and path in embeddings else table)
    return moved


def _leaving_keys(replaced: Sequence[Table], placed: Sequence[Placed]) -> list[str]:
    """Returns the keys that leave a source which is rewritten."""
    successors, keys = {table.source: table for table, _ in placed}, []
    for old in replaced:
        keys += [tensor.key for tensor in (*old.tensors.values(), old.row_index) if tensor]
        keys += followers.leaving_keys(old, successors.get(old))
        keys += _leaving_buffers(old, successors.get(old))
    return keys


def _leaving_buffers(old: Table, successor: EditedTable | None) -> list[str]:
    """Returns the keys of a collision module's buffers, unless they stay just as they are."""
    stays = successor and not successor.rekeying
    return [] if stays or not old.keys else [tensor.key for tensor in old.keys.tensors.values()]


def _require_known_slots(edits: Edits, tables: Sequence[EditedTable | Table]) -> None:
    known = sorted({slot for table in tables for slot in table.slots})
    if unknown := sorted(edits.slot_init.keys() - known):
        raise RefusedError(
            f"--slot-init: there is no slot {unknown[0]!r}. {suggestion(unknown[0], known)}",
            code="unknown-slot",
        )


def _account_for_others(
    request: Request,
    source: Checkpoint,
    base: Checkpoint | None,
    placing: _Placing,
    serves: bool,
    remarks: Remarks,
) -> None:
    """Judges the tensors that are no table's, by what becomes of them."""
    placed, replaced, pairs = placing.placed, placing.replaced, placing.brought.pairs
    kept = kept_tensors([source, base or source], request.reading.keep)
    resets = request.edits.drop_slots or request.edits.optimizer
    tables = [table for table, _ in placed]
    taken = {table.source for table in tables}
    unmoved = [t.source for t, layout in placed if t.source and not t.moves_to(layout)]
    if base is source:
        copied = LookAlikes(source, kept, remarks)
        copied.check_moves(placed)
        copied.check_hash_tables(tables)
        fates = {table: "is dropped" for table in replaced if table not in taken}
        if resets:
            fates |= {table: "gets other slots" for table in unmoved if not table.slots}
        copied.check_stale_state(fates)
    else:
        # What `--with-dense` brings along is copied as it is, just as within one checkpoint.
        brought = {source.others[key] for key in source.others.keys() & pairs.values()}
        ours = set(source.tables)
        moves = [(table, layout) for table, layout in placed if table.source in ours]
        if brought:
            copied = LookAlikes(source, kept | (set(source.others.values()) - brought), remarks)
            copied.check_moves(moves)
            copied.check_hash_tables(tables)
        if not (resets or (serves and request.with_dense)):
            left = LookAlikes(source, kept | brought, remarks)
            left.check_moves(moves)
            if not serves:
                left.check_lost_state(table for table in unmoved if table in ours)
    if base and base is not source and not serves:
        fates = {table: "takes the source's values" for table in replaced if table not in taken}
        filled = {tensor for key, tensor in base.others.items() if key in pairs}
        LookAlikes(base, kept | filled, remarks).check_stale_state(fates)
        _note_named_slots(request.reading.slots, base, replaced, remarks)
    check_state_as_tables(tables, remarks)


def _note_named_slots(
    slots: Mapping[tuple[str, str], str],
    host: Checkpoint,
    replaced: Sequence[Table],
    remarks: Remarks,
) -> None:
    """A number means the same state only in an optimizer that lists the same parameters."""
    stored = {t.tensors[slot].key: t.tensors[slot] for t in replaced for slot in t.slots}
    if keys := [key for key in slots.values() if find_tensor(key, stored)]:
        remarks.add(state.SAME_SLOT_IN_HOST(tensors=keys, path=host.path))


def _note_left_behind(
    source: Checkpoint,
    selected: Sequence[Table],
    written: Sequence[EditedTable],
    brought: Brought,
    remarks: Remarks,
) -> None:
    taken, carried = set(selected), brought.counters.union(brought.pairs.values())
    tables = [f"{t.embedding}:{t.name}" for t in source.tables if t not in taken]
    keys = [key for key in source.others if key not in carried]
    moved = {follower for table in written for follower in table.followers.values()}
    for follower in (follower for table in selected for follower in table.followers):
        if not (follower in moved or follower.role.is_state or follower.tensor.key in carried):
            keys.append(follower.tensor.key)
    if tables or keys:
        names = Listed([*tables, *keys], most=None)
        remarks.add(kinds.LEFT_BEHIND(tables=tables, tensors=keys, names=names))
