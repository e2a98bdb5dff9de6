"""Predicts the layouts that a TorchRec job will choose, from what the source gives away."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from reshard.conventions.torchrec.marker import Lookup
from reshard.errors import RefusedError, listing
from reshard.formats.dcp.reader import DcpCheckpoint
from reshard.layout import jax_stacking
from reshard.layout.stacking import Candidate
from reshard.layout.table import TableLayout, by_stack, pad_width
from reshard.layout.topology import Topology
from reshard.layout.torchrec_stacking import auto_stack, stack_name
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.target import EditedTable, StackingHints
from reshard.remarks import Remarks

_WARNING = (
    "These layouts are predicted, and dcp.load does not check them: if the job's differ, it fails "
    "or, with the same shapes, misplaces rows. --into, --like and --layouts are exact."
)


@dataclass(frozen=True)
class _Stack:
    name: str
    tables: Sequence[str]
    step: int | None = None
    """How much further each table is rotated, if the job chose that itself."""


def predict(
    tables: Sequence[EditedTable],
    topology: Topology,
    hints: StackingHints,
    source: Checkpoint,
    remarks: Remarks,
) -> list[TableLayout]:
    if hints.library_version:
        raise RefusedError("--tf-version is for TensorFlow targets, and this one is TorchRec.")
    if _stays_plain(tables, source) and not (hints.stacks or hints.no_stacking):
        remarks.assumptions.append(
            f"{tables[0].embedding!r} is an ordinary collection beside one on SparseCore, and "
            "stays so (--stack, --key)."
        )
        return [TableLayout.unsharded(table.name, table.shape) for table in tables]
    job = _Job(tables, hints, source, remarks)
    layouts = []
    for stack in job.stacks(topology):
        shapes = {name: job.tables[name].shape for name in stack.tables}
        step = topology.cores_per_device if stack.step is None else stack.step
        rotations = (index * step for index in range(len(shapes)))
        layouts += jax_stacking.lay_out(stack.name, shapes, topology, rotations)
    remarks.warnings.append(_WARNING)
    return layouts


def _stays_plain(tables: Sequence[EditedTable], source: Checkpoint) -> bool:
    if not (isinstance(source, DcpCheckpoint) and source.collections):
        return False
    homes = {(t.source.embedding, t.source.layout.topology) for t in tables if t.source}
    return homes == {(tables[0].embedding, None)}


class _Job:
    def __init__(
        self,
        tables: Sequence[EditedTable],
        hints: StackingHints,
        source: Checkpoint,
        remarks: Remarks,
    ) -> None:
        self._hints, self._source, self._remarks = hints, source, remarks
        homes = {table.source.embedding for table in tables if table.source}
        self._stacked = [t for t in source.tables if t.embedding in homes and t.layout.topology]
        # Only TorchRec's own stacks tell in which order a TorchRec job lists its tables.
        self._history = self._stacked if isinstance(source, DcpCheckpoint) else []
        offsets: dict[Table | None, int] = {t: t.layout.offset for t in self._history}

        def place(table: EditedTable) -> tuple[bool, bool, int, str]:
            first, known = table.name == hints.first_table, table.source in offsets
            return not first, not known, offsets.get(table.source, 0), table.name

        self.tables = {table.name: table for table in sorted(tables, key=place)}

    def stacks(self, topology: Topology) -> list[_Stack]:
        hints = self._hints
        if hints.no_stacking:
            return [_Stack(name, [name]) for name in self.tables]
        chosen = {name for names in hints.stacks for name in names}
        rest = [name for name in self.tables if name not in chosen]
        return [_Stack(stack_name(names), names) for names in hints.stacks] + (
            self._predicted(rest, topology) if rest else []
        )

    def _predicted(self, names: list[str], topology: Topology) -> list[_Stack]:
        old = self._old_stacks(self._history)
        if self._never_stacks():
            self._assume("The job does not stack its tables, as the source did not (--stack).")
            # A table by itself may still have been given a stack's name.
            return self._as_before(old, names, automatic=False)
        automatic = all(map(_is_automatic, old))
        if old and not (automatic and self._hints.batch_size):
            self._assume("The job stacks its tables as the source did (--stack, --batch-size).")
            return self._as_before(old, names, automatic)
        if len(names) > 1:
            self._assume(
                "The job has auto_stack=True, and lists its tables in the order "
                f"{listing(names)} (--stack, --no-stacking)."
            )
            if not self._hints.batch_size:
                self._assume("The batch is too small to split a stack (--batch-size).")
        candidates = [self._candidate(name) for name in names]
        made = auto_stack(candidates, topology.cores_per_device)
        return [_Stack(stack_name(members), members) for members in made]

    def _assume(self, sentence: str) -> None:
        self._remarks.assumptions.append(sentence)

    def _old_stacks(self, tables: Sequence[Table]) -> list[list[Table]]:
        stacks = []
        for embedding in dict.fromkeys(table.embedding for table in tables):
            own = {table.name: table for table in tables if table.embedding == embedding}
            for layouts in by_stack(table.layout for table in own.values()).values():
                stacks.append([own[layout.name] for layout in layouts])
        return stacks

    def _never_stacks(self) -> bool:
        """Whether no tables of the source share a stack, though some could have."""
        kinds = {(t.embedding, *self._kind(t.shape[1], t), *t.slots) for t in self._stacked}
        alone = len(self._old_stacks(self._stacked)) == len(self._stacked)
        return alone and len(kinds) < len(self._stacked)

    def _lookup(self, table: Table | None) -> Lookup:
        known = table and isinstance(self._source, DcpCheckpoint) and self._source.lookup(table)
        if not known and self._history and table is not self._history[0]:
            usual = self._lookup(self._history[0])
            return Lookup(("",), usual.pooling, usual.length)
        return known or Lookup(("",))

    def _kind(self, width: int, table: Table | None) -> tuple[Hashable, ...]:
        lookup = self._lookup(table)
        return pad_width(width), lookup.pooling, lookup.length

    def _candidate(self, name: str) -> Candidate:
        table = self.tables[name]
        samples = self._lookup(table.source).samples * (self._hints.batch_size or 0)
        return Candidate(name, table.shape, self._kind(table.shape[1], table.source), samples)

    def _as_before(
        self, old: Sequence[Sequence[Table]], names: Sequence[str], automatic: bool
    ) -> list[_Stack]:
        """Each table stays in its stack. Under automatic stacking, one that is new or has another
        width joins the first stack of its kind."""
        homes: dict[Table | None, int] = {t: at for at, stack in enumerate(old) for t in stack}
        kinds = [self._kind(stack[0].shape[1], stack[0]) for stack in old]
        members: dict[Hashable, list[str]] = {}
        for name in names:
            kind, home = self._candidate(name).group, homes.get(self.tables[name].source)
            if automatic and (home is None or kinds[home] != kind):
                home = next((at for at, other in enumerate(kinds) if other == kind), None)
            alone = kind if automatic else name
            members.setdefault(alone if home is None else home, []).append(name)
        for tables in members.values():
            if len(tables) > 1 and len({homes.get(self.tables[t].source, t) for t in tables}) > 1:
                self._assume(f"The job lists its tables in the order {listing(tables)} (--stack).")
        return [
            self._successor(old[home], tables, automatic)
            if isinstance(home, int)
            else _Stack(stack_name(tables) if automatic else tables[0], tables)
            for home, tables in members.items()
        ]

    def _successor(self, old: Sequence[Table], tables: Sequence[str], automatic: bool) -> _Stack:
        """A stack that was named after its tables still is, after some are dropped or renamed."""
        name, layouts = old[0].layout.stack, [table.layout for table in old]
        if automatic:
            return _Stack(stack_name(tables), tables)
        before, after = _namings([table.name for table in old]), _namings(tables)
        name = next((after[rule] for rule in before if before[rule] == name), name)
        if len(old) < 2 or _has_default_rotations(layouts):
            return _Stack(name, tables)
        step = jax_stacking.rotation_step(layouts)
        if step is None:
            raise RefusedError(
                f"The tables of stack {old[0].layout.stack!r} are rotated in a way that cannot be "
                "carried to another topology. Give the target with --layouts or --like."
            )
        self._assume(f"The job stacks {name!r} with rotation={step}, as the source (--layouts).")
        return _Stack(name, tables, step)


def _namings(tables: Sequence[str]) -> Mapping[str, str]:
    return {
        "in the job's order": "_".join(tables),
        "long": "_".join(sorted(tables)),
        "automatic": stack_name(tables),
    }


def _has_default_rotations(stack: Sequence[TableLayout]) -> bool:
    topology = stack[0].topology
    assert topology
    step = topology.cores_per_device
    return all((at.rotation - i * step) % topology.cores == 0 for i, at in enumerate(stack))


def _is_automatic(stack: Sequence[Table]) -> bool:
    layouts = [table.layout for table in stack]
    return (
        layouts[0].stack == stack_name(table.name for table in stack)
        and len({pad_width(table.shape[1]) for table in stack}) == 1
        and _has_default_rotations(layouts)
    )
