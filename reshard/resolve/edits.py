"""Applies the user's edits to the source's tables. Nothing is dropped unless a flag says so."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from reshard import limits
from reshard.errors import RefusedError, listing, suggestion
from reshard.layout import optimizers
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS
from reshard.layout.table import Shape, pad_width
from reshard.model.checkpoint import DEFAULT_EMBEDDING, Table
from reshard.model.names import Names
from reshard.model.target import EditedTable, Initializer, Remarks, SlotSource
from reshard.model.tensor import Tensor

InitialValue = Callable[[str, Iterable[str]], float]
"""A slot's initial value, given all the slots of its table."""


@dataclass(frozen=True)
class RowMap:
    tensor: Tensor
    highest: int
    fresh_rows: int


@dataclass(frozen=True)
class Edits:
    """Tables go by the source's names. The fields are in the order in which they apply."""

    drop: Sequence[str] = ()
    row_map: Mapping[str, RowMap] = field(default_factory=dict)
    resize: Mapping[str, int] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
    add: Mapping[str, Shape] = field(default_factory=dict)
    optimizer: str | None = None
    drop_slots: bool = False
    dtype: str | None = None
    init: str | None = None
    """zeros, mean or normal. None is TensorFlow's truncated normal."""
    init_deviation: float | None = None
    seed: int = 0
    slot_init: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class TargetRules:
    """What the target demands of the values that reach it."""

    sharded: bool
    enters_sparsecore_format: bool
    """The format changes, to one whose frameworks keep float32 tables."""
    zero_accumulators: bool
    """The source's framework starts accumulators at zero."""
    initial_value: InitialValue


def unchanged(table: Table, initial_value: InitialValue) -> EditedTable:
    """A table that is to be written again as it is."""
    rules, bare = TargetRules(False, False, False, initial_value), replace(table, foreign_state={})
    return _Editor(Edits(), rules, Remarks()).fill(_start(bare), table.slots)


def apply_edits(
    tables: Sequence[Table], edits: Edits, rules: TargetRules, remarks: Remarks
) -> list[EditedTable]:
    return _Editor(edits, rules, remarks).apply(tables)


def with_slots(
    table: EditedTable, slots: Iterable[str], edits: Edits, rules: TargetRules, remarks: Remarks
) -> EditedTable:
    """The table with fresh slots for those of `slots` that it lacks."""
    editor, wanted = _Editor(edits, rules, remarks), list(slots)
    fresh = {s: editor.new_slot(table, s, wanted) for s in wanted if s not in table.contents}
    return replace(table, contents={**table.contents, **fresh})


def _start(table: Table) -> EditedTable:
    return EditedTable(table.embedding, table.name, table.shape, table, table.shape[0], {})


class _Editor:
    def __init__(self, edits: Edits, rules: TargetRules, remarks: Remarks) -> None:
        self.edits, self.rules, self.remarks = edits, rules, remarks

    def apply(self, tables: Sequence[Table]) -> list[EditedTable]:
        edits, names = self.edits, Names(tables)
        edited = {table: _start(table) for table in tables}

        def kept(label: str, flag: str) -> Table:
            if (table := names.find(label, flag)) not in edited:
                raise RefusedError(f"{flag}: table {label!r} is also dropped.")
            return table

        for label in dict.fromkeys(edits.drop):
            del edited[kept(label, "--drop")]
            self._changed(f"Dropped table {label!r} and its slots.")
        for label, row_map in edits.row_map.items():
            table = kept(label, "--row-map")
            edited[table] = self._map_rows(edited[table], row_map)
        for label, rows in edits.resize.items():
            table = kept(label, "--resize")
            edited[table] = self._resize(edited[table], rows)
        for label, name in edits.rename.items():
            table = kept(label, "--rename")
            edited[table] = replace(edited[table], name=name.removeprefix(f"{table.embedding}:"))
            self._changed(f"Renamed table {label!r} to {name!r}.")
        result = [self.fill(new, old.slots) for old, new in edited.items()]
        result += [self._add(label, shape, tables) for label, shape in edits.add.items()]
        for new in result:
            limits.require(new.shape[0], limits.ROWS, f"Rows of table {new.name!r}")
            limits.require(new.shape[1], limits.WIDTH, f"Width of table {new.name!r}")
        Names(result)
        return result

    def _changed(self, change: str) -> None:
        self.remarks.changes.append(change)

    def _map_rows(self, table: EditedTable, row_map: RowMap) -> EditedTable:
        if row_map.highest >= table.shape[0]:
            raise RefusedError(
                f"--row-map: {row_map.tensor.key} names row {row_map.highest:,}, "
                f"but table {table.name!r} has {table.shape[0]:,} rows."
            )
        rows = row_map.tensor.shape[0]
        self._changed(
            f"Mapped the {table.shape[0]:,} rows of table {table.name!r} to {rows:,}, of which "
            f"{row_map.fresh_rows:,} are new. Rows that the map does not name are dropped."
        )
        return replace(table, shape=(rows, table.shape[1]), kept_rows=rows, row_map=row_map.tensor)

    def _resize(self, table: EditedTable, rows: int) -> EditedTable:
        old = table.shape[0]
        if rows != old:
            verb = "Added" if rows > old else "Dropped the last"
            self._changed(
                f"{verb} {abs(rows - old):,} rows of table {table.name!r}: {old:,} to {rows:,}."
            )
        return replace(table, shape=(rows, table.shape[1]), kept_rows=min(rows, old))

    def _add(self, label: str, shape: Shape, tables: Sequence[Table]) -> EditedTable:
        paths = sorted({table.embedding for table in tables}, key=len, reverse=True)
        embedding = next((path for path in paths if label.startswith(f"{path}:")), None)
        name = label if embedding is None else label[len(embedding) + 1 :]
        if embedding is None and len(paths) > 1:
            raise RefusedError(
                f"--add {label}: say PATH:{label}, with one of the embeddings {listing(paths)}."
            )
        if embedding is None:
            embedding = paths[0] if paths else DEFAULT_EMBEDDING
        peers = [table for table in tables if table.embedding == embedding]
        peers.sort(key=lambda t: (pad_width(t.layout.shape[1]) != pad_width(shape[1]), t.name))
        self._changed(f"Added table {name!r} of {shape[0]:,} x {shape[1]}.")
        if peers and not (self.edits.optimizer or self.edits.drop_slots):
            self.remarks.assumptions.append(
                f"New table {name!r} has the optimizer of {peers[0].name!r} (--optimizer)."
            )
        table = EditedTable(embedding, name, shape, None, 0, {})
        return self.fill(table, peers[0].slots if peers else [])

    def fill(self, table: EditedTable, old_slots: Sequence[str]) -> EditedTable:
        """Settles which slots the table has, and what goes into it and into them."""
        source, edits = table.source, self.edits
        slots, shared = list(old_slots), set(old_slots)
        if edits.drop_slots:
            slots, shared = [], set()
        if edits.optimizer:
            slots = list(optimizers.SLOTS[edits.optimizer])
            shared &= optimizers.shared_slots(old_slots, edits.optimizer)
        if source:
            self._account_for_lost_state(source, shared)
        stored = source.tensors[PARAMETERS] if source else None
        dtype = edits.dtype or self._dtype(table, stored)
        if stored and dtype != stored.dtype:
            self._changed(f"Cast table {table.name!r} from {stored.dtype} to {dtype}.")
        contents = {PARAMETERS: SlotSource(stored, dtype, self._initializer(table))}
        for slot in slots:
            if source and slot in shared:
                contents[slot] = self._kept_slot(table, source, slot, slots)
            else:
                contents[slot] = self.new_slot(table, slot, slots)
        return replace(table, contents=contents)

    def _account_for_lost_state(self, source: Table, shared: set[str]) -> None:
        if source.foreign_state and not (self.edits.drop_slots or self.edits.optimizer):
            raise RefusedError(
                f"Table {source.name!r} has {' and '.join(source.foreign_state)}, which no slot "
                "can hold. Leave it behind with --drop-slots, or start an optimizer afresh with "
                "--optimizer NAME."
            )
        for slot in sorted(set(source.slots) - shared):
            self._changed(f"Dropped slot {slot!r} of table {source.name!r}.")
        for state in source.foreign_state:
            self._changed(f"Dropped the {state} of table {source.name!r}.")

    def _dtype(self, table: EditedTable, stored: Tensor | None) -> str:
        was_sharded = table.source and table.source.layout.topology
        widens = self.rules.enters_sparsecore_format or (self.rules.sharded and not was_sharded)
        if stored is None or (widens and stored.itemsize <= 4):
            return "float32"
        if widens and self.edits.dtype != "float32":
            raise RefusedError(
                f"Table {table.name!r} holds {stored.dtype}, and the target holds float32. "
                "--dtype float32 rounds it."
            )
        return "float32" if widens else stored.dtype

    def _initial_value(self, slot: str, slots: Sequence[str]) -> float:
        return self.edits.slot_init.get(slot, self.rules.initial_value(slot, slots))

    def _kept_slot(
        self, table: EditedTable, source: Table, slot: str, slots: list[str]
    ) -> SlotSource:
        value, stored = self._initial_value(slot, slots), source.tensors[slot]
        dtype = self._dtype(table, stored)
        if dtype != stored.dtype:
            self._changed(f"Cast slot {slot!r} of table {table.name!r} to {dtype}.")
        if (table.row_map or table.kept_rows < table.shape[0]) and slot not in self.edits.slot_init:
            self.remarks.assumptions.append(
                f"New rows of table {table.name!r} start slot {slot!r} at {value:g} (--slot-init)."
            )
        may_be_zero = (
            self.rules.zero_accumulators or optimizers.identify(source.slots) == "adagrad_momentum"
        )
        divides = slot == ACCUMULATORS and optimizers.identify(slots) in ("adagrad", "ftrl")
        floor = optimizers.ACCUMULATOR_FLOOR * (self.rules.sharded and may_be_zero and divides)
        if floor:
            self._changed(
                f"Raised any zero accumulators of table {table.name!r} to a floor of {floor:g}, "
                "since SparseCore would divide by them."
            )
        return SlotSource(stored, dtype, Initializer("constant", value), value, floor)

    def new_slot(self, table: EditedTable, slot: str, slots: Sequence[str]) -> SlotSource:
        value = self._initial_value(slot, slots)
        self._changed(f"Added slot {slot!r} to table {table.name!r}, filled with {value:g}.")
        return SlotSource(None, "float32", Initializer("constant", value), value)

    def _initializer(self, table: EditedTable) -> Initializer:
        edits = self.edits
        if edits.init == "zeros":
            return Initializer("constant")
        if edits.init == "mean" and table.source:
            return Initializer("row")
        if not edits.init and (table.row_map or table.kept_rows < table.shape[0]):
            self.remarks.assumptions.append(
                f"New rows of table {table.name!r} come from TensorFlow's default initializer, "
                f"with seed {edits.seed} (--init, --seed)."
            )
        if edits.init == "mean":
            self.remarks.warnings.append(
                f"New table {table.name!r} has no rows to average, so it gets TensorFlow's "
                "default initializer instead of --init mean."
            )
        digest = hashlib.sha256(f"{edits.seed}:{table.name}".encode()).digest()
        deviation = edits.init_deviation
        return Initializer(
            "normal" if edits.init == "normal" else "truncated_normal",
            1 / math.sqrt(max(1, table.shape[1])) if deviation is None else deviation,
            int.from_bytes(digest[:8], "little"),
        )


def require_known_slots(edits: Edits, tables: Sequence[EditedTable]) -> None:
    known = sorted({slot for table in tables for slot in table.slots})
    for slot in edits.slot_init:
        if slot not in known:
            raise RefusedError(f"--slot-init: there is no slot {slot!r}. {suggestion(slot, known)}")
