"""Accounts for the tensors that may be a table's, and that `ownership` could not give to it.

Such a tensor does not move with the table's rows. One that is very likely the table's is refused
until a flag settles it, and one that merely fits gets a warning.
"""

from __future__ import annotations

import functools
import re
import shlex
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence

from reshard.errors import RefusedError, suggestion
from reshard.layout.optimizers import KNOWN_SLOTS, PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.followers import Follower, Role, Slot
from reshard.model.names import Names
from reshard.model.target import EditedTable
from reshard.model.tensor import Tensor
from reshard.remarks import Remarks, state
from reshard.resolve.ownership import find_tensor

_MOST_NAMED = 8
_MOST_RESERVED_ROWS = 2
_IN_OPTIMIZER = re.compile(
    r"(^|[./:])(optim|\w*optimizer\w*|opt_state|state[./]\d+|_variables/\d+|slot(?![./]weight))[./:]",
    re.IGNORECASE,
)
_STATE_NAME = re.compile(r"exp_avg|moment|velocit|accumul", re.IGNORECASE)
_GENERIC_WORDS = {"", "attributes", "variable_value", "value", "table"}


def kept_tensors(checkpoints: Sequence[Checkpoint], keys: Iterable[str]) -> set[Tensor]:
    """Returns the tensors that `--keep` names, in any of the checkpoints."""
    kept: set[Tensor] = set()
    for key in sorted(keys):
        found = [tensor for each in checkpoints if (tensor := find_tensor(key, each.others))]
        if not found:
            known = list(dict.fromkeys(other for each in checkpoints for other in each.others))
            raise RefusedError(
                f"--keep: there is no tensor {key!r} outside the tables. {suggestion(key, known)}",
                code="unknown-tensor",
            )
        kept.update(found)
    return kept


class LookAlikes:
    """Judges the other tensors of one checkpoint, except those that are `settled`."""

    def __init__(
        self, checkpoint: Checkpoint, settled: Container[Tensor], remarks: Remarks
    ) -> None:
        self._names, self._remarks = Names(checkpoint.tables), remarks
        self._free = {key: t for key, t in checkpoint.others.items() if t not in settled}
        self._by_length: dict[int, list[Tensor]] = {}
        self._by_shape: dict[tuple[int, ...], list[Tensor]] = {}
        for tensor in self._free.values():
            self._by_shape.setdefault(tensor.shape, []).append(tensor)
            for length in set(tensor.shape):
                self._by_length.setdefault(length, []).append(tensor)
        self._claimed: dict[Tensor, dict[Tensor, Slot | Follower]] = {}
        for claim in checkpoint.claims:
            if claim.part.tensor not in settled:
                self._claimed.setdefault(claim.weights, {})[claim.part.tensor] = claim.part

    def check_moves(self, placed: Sequence[tuple[EditedTable, TableLayout]]) -> None:
        """Refuses or warns of each tensor that stays in place while a table's rows move."""
        moved = {t.source: t for t, layout in placed if t.source and t.moves_to(layout)}
        stacks = {old.tensors[PARAMETERS]: old for old in moved}
        doubtful: dict[Tensor, str] = {}
        for old, table in moved.items():
            doubtful |= self._likely_parts(
                old, table.ids_change, old is stacks[old.tensors[PARAMETERS]]
            )
        if doubtful:
            raise RefusedError(_refusal(doubtful), code="unsettled-tensor")
        by_shape: dict[tuple[int, ...], list[Table]] = {}
        for weights, old in stacks.items():
            by_shape.setdefault(weights.shape, []).append(old)
            if parts := self._like_partitions(old):
                self._remarks.add(state.LIKE_PARTITIONS(table=old.name, tensors=parts))
        for shape, tables in by_shape.items():
            can_follow = any(moved[old].ids_change and old.shape == shape for old in tables)
            self._warn_of_shape(shape, tables, can_follow)
        by_rows: dict[int, list[Table]] = {}
        for old in (old for old, table in moved.items() if table.ids_change):
            by_rows.setdefault(old.shape[0], []).append(old)
        for rows, tables in by_rows.items():
            self._warn_of_length(rows, tables, by_shape)

    def check_hash_tables(self, tables: Iterable[EditedTable]) -> None:
        """Warns of TensorFlow's hash tables, whose restore brings the old vocabulary back."""
        mapped = [table.name for table in tables if table.row_map]
        lookups = [
            key
            for key, tensor in self._free.items()
            if key.endswith("-values") and tensor.dtype.startswith("int")
            # Keras counts tokens there for `adapt`.
            if "/token_counts/" not in key and f"{key.removesuffix('values')}keys" in self._free
        ]
        if mapped and lookups:
            self._remarks.add(state.HASH_TABLE(tables=mapped, tensors=lookups))

    def check_new_vocabulary(self, tables: Iterable[Table]) -> None:
        """Warns of what may go by the old ids of these tables, whose lookup gets other tokens."""
        for table in tables:
            if keys := [tensor.key for tensor in self._by_length.get(table.shape[0], ())]:
                rows, label = table.shape[0], self._label([table])
                self._remarks.add(
                    state.IN_OLD_ORDER(table=table.name, tensors=keys, rows=rows, label=label)
                )

    def check_stale_state(self, fates: Mapping[Table, str]) -> None:
        """Warns of state that outlives its table's values. `fates` says what happens to each."""
        for table in {table.tensors[PARAMETERS]: table for table in fates}.values():
            if keys := self._possible_state(table):
                self._remarks.add(
                    state.STALE_STATE(table=table.name, tensors=keys, fate=fates[table])
                )

    def check_lost_state(self, tables: Iterable[Table]) -> None:
        """Warns of state that stays behind while its table leaves the checkpoint."""
        for table in tables:
            if not (table.slots or table.layout.topology) and (keys := self._possible_state(table)):
                label = self._label([table])
                self._remarks.add(
                    state.STATE_LEFT_BEHIND(table=table.name, tensors=keys, label=label)
                )

    def _label(self, tables: Sequence[Table]) -> str:
        return shlex.quote(self._names.label(tables[0])) if len(tables) == 1 else "TABLE"

    def _likely_parts(
        self, table: Table, ids_change: bool, speaks_for_stack: bool
    ) -> dict[Tensor, str]:
        """Returns the tensors that are very likely the table's, each with the flag that says so."""
        weights, label = table.tensors[PARAMETERS], self._names.label(table)
        parts = dict(self._claimed.get(weights, {}))
        for tensor in self._by_shape.get(weights.shape, ()) if speaks_for_stack else ():
            if _is_named_after(tensor, table) or _is_sliced_alike(tensor, weights):
                parts.setdefault(tensor, Slot(tensor, "SLOT"))
        flags = {}
        for tensor, part in parts.items():
            is_weights = isinstance(part, Follower) and not part.role.is_state
            if tensor.shape == weights.shape and not (is_weights and table.shape == tensor.shape):
                slot = part.name if isinstance(part, Slot) else "SLOT"
                flags[tensor] = "--slot " + shlex.quote(f"{label}:{slot}={tensor.key}")
            elif ids_change and table.shape[0] in tensor.shape:
                flags[tensor] = "--follow " + shlex.quote(f"{label}={tensor.key}")
            elif isinstance(part, Follower) and (
                part.role is Role.UNKNOWN_STATE or (ids_change and part.axis is not None)
            ):
                flags[tensor] = ""
        return flags

    def _warn_of_shape(self, shape: tuple[int, ...], tables: list[Table], can_follow: bool) -> None:
        if keys := [tensor.key for tensor in self._by_shape.get(shape, ())]:
            label, names = self._label(tables), [table.name for table in tables]
            advice = (
                f" If it is weights that go by the same ids, move it with --follow {label}=KEY."
            )
            follow = advice if can_follow else ""
            self._remarks.add(
                state.SAME_SHAPE(tables=names, tensors=keys, label=label, follow=follow)
            )

    def _warn_of_length(
        self, rows: int, tables: list[Table], told: Container[tuple[int, ...]]
    ) -> None:
        """One warning stands for all, since the number of rows may well be some layers' width."""
        names = [table.name for table in tables]
        exact = [tensor for tensor in self._by_length.get(rows, ()) if tensor.shape not in told]
        # A square matrix most likely has a hidden size twice, so those come last.
        exact.sort(key=lambda tensor: tensor.shape.count(rows))
        if keys := [tensor.key for tensor in exact]:
            label = self._label(tables)
            self._remarks.add(state.SAME_LENGTH(tables=names, tensors=keys, rows=rows, label=label))
        lengths = range(max(2, rows - _MOST_RESERVED_ROWS), rows)
        nearly = [tensor for length in lengths for tensor in self._by_length.get(length, ())]
        if keys := [tensor.key for tensor in dict.fromkeys(nearly) if rows not in tensor.shape]:
            self._remarks.add(state.NEARLY_SAME_LENGTH(tables=names, tensors=keys, rows=rows))

    def _like_partitions(self, table: Table) -> list[str]:
        """Keras keeps state for each shard of a ShardedVariable, and the shard itself again."""
        parts = Counter(chunk.shape for chunk in table.tensors[PARAMETERS].chunks)
        found = {shape: self._by_shape.get(shape, []) for shape in parts}
        if not table.plain or parts.total() < 2 or any(len(found[s]) < parts[s] for s in parts):
            return []
        return [tensor.key for tensors in found.values() for tensor in tensors]

    def _possible_state(self, table: Table) -> list[str]:
        """Returns the keys of the tensors that an optimizer may keep for the table."""
        weights = table.tensors[PARAMETERS]
        shapes = dict.fromkeys([weights.shape, (weights.shape[0], 1)])
        alike = [tensor for shape in shapes for tensor in self._by_shape.get(shape, ())]
        keys = [tensor.key for tensor in self._claimed.get(weights, ())]
        keys += [tensor.key for tensor in alike if _is_named_after(tensor, table)]
        # An optimizer that shows some of this table's state shows all of it.
        is_known = table.slots or any(follower.role.is_state for follower in table.followers)
        if not (is_known or any(map(_is_state, keys))):
            keys += [tensor.key for tensor in alike if _is_state(tensor.key)]
        return list(dict.fromkeys(keys))


def check_state_as_tables(tables: Sequence[EditedTable], remarks: Remarks) -> None:
    """Warns where `--table` names optimizer state, which a table's new rows would ruin."""
    for table in tables:
        old, filled = table.source, table.contents[PARAMETERS].new_rows.kind != "constant"
        if old and old.plain and filled and (table.may_have_new_rows or table.is_widened):
            key = old.tensors[PARAMETERS].key
            if _is_state(key):
                remarks.add(state.STATE_AS_TABLE(table=table.name, tensor=key))


def _is_state(key: str) -> bool:
    """Whether a key is that of optimizer state. A Keras optimizer lists the weights as well."""
    last_word = _words(key, last=1)
    in_optimizer = _IN_OPTIMIZER.search(key) and "/_trainable_variables/" not in key
    return bool(in_optimizer or _STATE_NAME.search(last_word))


def _is_sliced_alike(tensor: Tensor, weights: Tensor) -> bool:
    cuts = [[chunk.start for chunk in each.chunks] for each in (tensor, weights)]
    return cuts[0] == cuts[1] and len(cuts[0]) > 1


def _is_named_after(tensor: Tensor, table: Table) -> bool:
    # In a Keras file, the first variable of every layer has this ending.
    key = table.tensors[PARAMETERS].key.removesuffix("/vars/0")
    name = _words(table.layout.stack) if table.layout.topology else _words(key, last=2)
    return name != "//" and name in _words(tensor.key)


@functools.lru_cache(maxsize=1 << 16)
def _words(key: str, last: int = 0) -> str:
    """Returns the telling words of a key, or the `last` of them, each between slashes."""
    words = [word for word in re.split(r"\.S|[./:]", key) if word.lower() not in _GENERIC_WORDS]
    return f"/{'/'.join(words[-last:])}/"


def _refusal(flags: Mapping[Tensor, str]) -> str:
    lines = [
        "These tensors are named, sliced or stored like a part of a table whose rows move. Copied "
        "as they are, their rows would belong to other ids. Say what each is, or keep it as it is. "
        f"A SLOT is {', '.join(KNOWN_SLOTS)} or a name of your own:"
    ]
    for tensor, flag in list(flags.items())[:_MOST_NAMED]:
        choices = filter(None, [flag, f"--keep {shlex.quote(tensor.key)}"])
        lines.append(f"  {'  or  '.join(choices)}")
    if len(flags) > _MOST_NAMED:
        lines.append(f"  ... and {len(flags) - _MOST_NAMED:,} more")
    return "\n".join(lines)
