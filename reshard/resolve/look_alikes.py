"""Accounts for the tensors that look like a moved table's, and that no reader gave to it.

Such a tensor would be copied as it is, and its rows would then belong to other ids.
"""

from __future__ import annotations

import functools
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from reshard.errors import RefusedError, listing, suggestion
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.names import Names
from reshard.model.target import EditedTable
from reshard.model.tensor import Tensor
from reshard.remarks import Remarks
from reshard.resolve.named_slots import find_tensor

_MOST_NAMED = 8
_STATE_KEY = re.compile(
    r"optim|opt_state|state[./]\d|(^|/)_variables/\d|slot|exp_avg|moment|velocit|accumul", re.I
)
_GENERIC_WORDS = {"", "attributes", "variable_value", "value", "table"}


def kept_tensors(checkpoints: Sequence[Checkpoint], keys: Iterable[str]) -> set[Tensor]:
    """Those that `--keep` names, in any of the checkpoints."""
    kept: set[Tensor] = set()
    for key in sorted(keys):
        found = [tensor for each in checkpoints if (tensor := find_tensor(key, each.others))]
        if not found:
            raise RefusedError(
                f"--keep: there is no tensor {key!r} outside the tables. "
                + suggestion(key, [other for each in checkpoints for other in each.others])
            )
        kept.update(found)
    return kept


def account_for_look_alikes(
    source: Checkpoint,
    placed: Sequence[tuple[EditedTable, TableLayout]],
    kept: set[Tensor],
    remarks: Remarks,
) -> None:
    """Refuses a tensor that is surely a table's, and warns of one that may be."""
    free = _FreeTensors(source, kept)
    moved = [(table, table.source) for table, at in placed if table.source and _moves(table, at)]
    claimed: dict[Tensor, Table] = {}
    for weights, old in {old.tensors[PARAMETERS]: old for _, old in moved}.items():
        alike = free.with_rows(weights.shape[0])
        if old.layout.topology:
            alike = [tensor for tensor in alike if tensor.shape == weights.shape]
        claimed |= {tensor: old for tensor in alike if _belongs_to(tensor, old)}
        if doubtful := [tensor.key for tensor in alike if tensor not in claimed]:
            remarks.warnings.append(
                f"The rows of table {old.name!r} move, but not those of {listing(doubtful)}, "
                "with as many rows. If that is its optimizer state, name it with "
                f"--slot {shlex.quote(old.name)}:SLOT=KEY. If not, --keep KEY says so."
            )
        if parts := free.like_parts_of(old):
            remarks.warnings.append(
                f"The rows of table {old.name!r} move, but not those of {listing(parts)}, which "
                "are shaped like its partitions. If an optimizer keeps them, restore without that "
                "optimizer. If not, --keep KEY says so."
            )
    if claimed:
        raise RefusedError(_refusal(claimed, Names(source.tables)))
    for table, old in moved:
        if table.row_map and (by_id := free.indexed_by_ids(old)):
            remarks.warnings.append(
                f"The ids of table {old.name!r} change, but {listing(by_id)}, with a row or a "
                "column for each, stays in the old order. If it goes by those ids, as a bias or "
                "an output layer does, map it too. If not, --keep KEY says so."
            )


class _FreeTensors:
    """Those of a checkpoint that are no table's, and that `--keep` does not name."""

    def __init__(self, checkpoint: Checkpoint, kept: set[Tensor]) -> None:
        self._by_rows: dict[int, list[Tensor]] = {}
        for tensor in checkpoint.others.values():
            if tensor.shape and tensor not in kept:
                self._by_rows.setdefault(tensor.shape[0], []).append(tensor)

    def with_rows(self, rows: int) -> list[Tensor]:
        return self._by_rows.get(rows, [])

    def _shaped(self, shape: tuple[int, ...]) -> list[Tensor]:
        return [tensor for tensor in self.with_rows(shape[0]) if tensor.shape == shape]

    def like_parts_of(self, table: Table) -> list[str]:
        """Keras keeps state for each shard of a ShardedVariable, and the shard itself again."""
        parts = Counter(chunk.shape for chunk in table.tensors[PARAMETERS].chunks)
        found = {shape: self._shaped(shape) for shape in parts}
        if not table.plain or parts.total() < 2 or any(len(found[s]) < parts[s] for s in parts):
            return []
        return [tensor.key for tensors in found.values() for tensor in tensors]

    def indexed_by_ids(self, table: Table) -> list[str]:
        """Leaves out those with as many rows as a plain table, which may be its slots."""
        (rows, width), weights = table.shape, table.tensors[PARAMETERS]
        found = self.with_rows(rows) if table.layout.topology else []
        found = found + (self._shaped((width, rows)) if width != rows else [])
        return [tensor.key for tensor in found if tensor.shape != weights.shape]

    def possible_state(self, table: Table) -> list[str]:
        """State that a reader has given to a table is all that its optimizer keeps for it."""
        weights, is_known = table.tensors[PARAMETERS], table.slots or table.foreign_state
        rows = weights.shape[0]
        alike = [t for t in self.with_rows(rows) if t.shape in (weights.shape, (rows, 1))]
        named = [tensor.key for tensor in alike if _is_named_after(tensor, table)]
        # An optimizer that names this table's state names that of the others too.
        if is_known or any(map(_STATE_KEY.search, named)):
            return named
        return named + [tensor.key for tensor in alike if _STATE_KEY.search(tensor.key)]


def warn_of_stale_state(
    base: Checkpoint, fates: Mapping[Table, str], kept: set[Tensor], remarks: Remarks
) -> None:
    """For tables of `base` whose own state would not come through. `fates` says why of each."""
    free = _FreeTensors(base, kept)
    for table in {table.tensors[PARAMETERS]: table for table in fates}.values():
        if state := free.possible_state(table):
            remarks.warnings.append(
                f"Table {table.name!r} {fates[table]}, but {listing(state)} is copied as it is, "
                "since the file does not show whose optimizer state that is. If it is this "
                "table's, start a new optimizer. If not, --keep KEY says so."
            )


def warn_of_lost_state(
    source: Checkpoint, tables: Iterable[Table], kept: set[Tensor], remarks: Remarks
) -> None:
    """For tables that leave the rest of their checkpoint behind."""
    free = _FreeTensors(source, kept)
    for table in tables:
        if not (table.slots or table.layout.topology) and (state := free.possible_state(table)):
            remarks.warnings.append(
                f"Table {table.name!r} has no slots, and {listing(state)} is left behind. If that "
                f"is its optimizer state, name it with --slot {shlex.quote(table.name)}:SLOT=KEY, "
                "or do without it with --drop-slots."
            )


def warn_of_lookups(
    source: Checkpoint, tables: Iterable[EditedTable], kept: set[Tensor], remarks: Remarks
) -> None:
    """A restore fills the job's hash tables too, and so brings the old vocabulary back."""
    mapped = [table.name for table in tables if table.row_map]
    lookups = [
        key
        for key, tensor in source.others.items()
        if key.endswith("-values") and tensor.dtype.startswith("int") and tensor not in kept
        # Keras counts tokens there for `adapt`.
        if "/token_counts/" not in key and f"{key.removesuffix('values')}keys" in source.others
    ]
    if mapped and lookups:
        remarks.warnings.append(
            f"The ids of {listing(mapped)} change, but the hash table {listing(lookups)} is "
            "copied as it is. If it holds those ids, fill it anew after restoring. If not, "
            "--keep KEY says so."
        )


def unmoved(placed: Sequence[tuple[EditedTable, TableLayout]]) -> list[Table]:
    """The sources of the tables that `account_for_look_alikes` says nothing about."""
    return [table.source for table, at in placed if table.source and not _moves(table, at)]


def _moves(table: EditedTable, layout: TableLayout) -> bool:
    assert table.source

    def place(at: TableLayout) -> object:
        return at.cores, at.shape, at.stack_shape, at.offset, at.rotation

    return table.may_have_new_rows or place(table.source.layout) != place(layout)


def _belongs_to(tensor: Tensor, table: Table) -> bool:
    """Whether it has the stack's shape, and is sliced like it or named after it."""
    weights = table.tensors[PARAMETERS]
    if tensor.shape != weights.shape:
        return False
    cuts = [[chunk.start for chunk in each.chunks] for each in (tensor, weights)]
    return _is_named_after(tensor, table) or (cuts[0] == cuts[1] and len(cuts[0]) > 1)


def _is_named_after(tensor: Tensor, table: Table) -> bool:
    # In a Keras file, the first variable of every layer has this ending.
    key = table.tensors[PARAMETERS].key.removesuffix("/vars/0")
    name = _words(table.layout.stack) if table.layout.topology else _words(key, last=2)
    return name != "//" and name in _words(tensor.key)


@functools.lru_cache(maxsize=1 << 16)
def _words(key: str, last: int = 0) -> str:
    """Between slashes. Cached, since each table is held against every tensor of its shape."""
    words = [word for word in re.split(r"\.S|[./:]", key) if word.lower() not in _GENERIC_WORDS]
    return f"/{'/'.join(words[-last:])}/"


def _refusal(claimed: Mapping[Tensor, Table], names: Names[Table]) -> str:
    lines = [
        "These tensors have the shape of a table whose rows move, and are named or sliced like it. "
        "Copied as they are, their rows would belong to other ids. Say which slot each is "
        "(accumulators, momenta, velocities, linears or a name of your own), or keep it as it is:"
    ]
    for tensor, table in list(claimed.items())[:_MOST_NAMED]:
        slot = shlex.quote(f"{names.label(table)}:SLOT={tensor.key}")
        lines.append(f"  --slot {slot}  or  --keep {shlex.quote(tensor.key)}")
    if len(claimed) > _MOST_NAMED:
        lines.append(f"  ... and {len(claimed) - _MOST_NAMED:,} more")
    return "\n".join(lines)


def warn_of_state_as_tables(tables: Sequence[EditedTable], remarks: Remarks) -> None:
    """Optimizer state that `--table` names gets a table's new rows, which ruins training."""
    for table in tables:
        old, filled = table.source, table.contents[PARAMETERS].new_rows.kind != "constant"
        if not (old and old.plain and filled and (table.may_have_new_rows or table.is_widened)):
            continue
        key = old.tensors[PARAMETERS].key
        if _STATE_KEY.search(key):
            remarks.warnings.append(
                f"{key!r} looks like optimizer state, but as a table it gets random new values, "
                "and a negative second moment makes training give NaN. Name it with "
                "--slot TABLE:SLOT=KEY instead of --table."
            )
