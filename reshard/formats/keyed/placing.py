"""Settles which matrix goes to which key, and what leaves the checkpoint to make room."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from reshard.conventions import colossal
from reshard.conventions.torchrec.names import TABLE_KEY
from reshard.errors import RefusedError, listing
from reshard.formats.keyed import leftovers, record, ties
from reshard.formats.keyed.finding import KeyedCheckpoint
from reshard.formats.keyed.naming import Naming, Style
from reshard.formats.keyed.record import Recorded
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.output import Output, WriteRequest
from reshard.model.target import EditedTable, Matrix, Stack
from reshard.model.tensor import Tensor

__all__ = ["KeyedOutput", "Placement", "Style"]


class Placement:
    def __init__(self, request: WriteRequest, style: Style) -> None:
        base = request.base
        assert base is None or isinstance(base, KeyedCheckpoint)
        self._request, self._style = request, style
        self.keys: dict[Matrix, str] = {}
        self.aliases: dict[str, str] = {}
        """In a format that shares storage: for each tied key, the key in `keys` that it shares."""
        self.removed = request.keys_leaving()
        self._note_id_order()
        self.table_keys: dict[str, str] = {}
        self._orders: dict[Matrix, Tensor] = {}
        self._shared: set[Matrix] = set()
        self._repeats: dict[Matrix, Sequence[str]] = {}
        self._successors: dict[Table, tuple[Stack, str]] = {}
        recorded = list(base.recorded if base else ())
        if not request.into:
            recorded = [old for old in recorded if old.keys[PARAMETERS] not in self.removed]
        naming = Naming(request, style)
        homes = {(table.embedding, table.name): table for table in request.replaced}
        home: Table | None
        for stack in request.stacks:
            table = stack.members[0][0]
            if request.into:
                home = homes[table.embedding, table.name]
                keys = self._keys_in_host(stack, home)
            else:
                home, keys = table.source if base else None, naming.keys_of(table)
            self.keys |= {matrix: keys[matrix.slot] for matrix in stack.matrices}
            copies = base.copies.get(home.tensors[PARAMETERS].key, ()) if base and home else ()
            self._add_copies(stack, keys[PARAMETERS], copies)
            if home:
                self._successors[home] = stack, keys[PARAMETERS]
            if not request.into:
                recorded.append(Recorded(table.embedding, table.name, keys, copies))
        self.record = record.serialize(recorded) if recorded else None
        self._require_distinct(base)
        if base:
            self._keep_tables_tied(base)
            tables = {old: stack.members[0][0] for old, (stack, _) in self._successors.items()}
            leftovers.check(request, base, tables, self.removed, set(self.keys.values()))
            new_keys = {old: key for old, (_, key) in self._successors.items()}
            leftovers.warn_of_swapped_keys(request, base, new_keys)

    def as_stored(self, stacks: Sequence[Stack]) -> list[Stack]:
        """What the files hold: rows in their stored order, and each tied copy that has bytes."""
        stored = []
        for stack in stacks:
            weights, (table, layout) = stack.matrices[0], stack.members[0]
            if order := self._orders.get(weights):
                stack = replace(stack, members=[(colossal.in_stored_order(table, order), layout)])
            stored += [] if weights in self._shared else [stack]
            stored += [_repeated(stack, key) for key in self._repeats.get(weights, ())]
        return stored

    def _require_distinct(self, base: KeyedCheckpoint | None) -> None:
        staying = base.tensors.keys() - self.removed if base else ()
        for key, uses in Counter([*self.keys.values(), *self.aliases, *staying]).items():
            if uses > 1:
                raise RefusedError(
                    f"Two tensors would have the key {key!r}. Put {{table}} in --key, or --rename "
                    "a table. To replace a tensor of another checkpoint, use --into."
                )

    def _note_id_order(self) -> None:
        self._request.remarks.changes += [
            f"Put table {table.name!r} in id order, and dropped {table.row_index.key!r}."
            for table in self._request.replaced
            if table.row_index and not self._request.into
        ]

    def _keys_in_host(self, stack: Stack, home: Table) -> dict[str, str]:
        if home.plain:
            self.table_keys[stack.name] = home.tensors[PARAMETERS].key
        if home.row_index:
            self._orders[stack.matrices[0]] = home.row_index
        return {slot: tensor.key for slot, tensor in home.tensors.items()}

    def _add_copies(self, stack: Stack, key: str, copies: Sequence[str]) -> None:
        if not copies:
            return
        self.removed.update(copies)
        if self._style.shares_storage:
            self.aliases |= dict.fromkeys(copies, key)
        else:
            self._repeats[stack.matrices[0]] = copies
            self.keys |= {_repeated(stack, copy).matrices[0]: copy for copy in copies}
        self._request.remarks.changes.append(
            f"Wrote table {stack.name!r} to {listing(copies)} too, which is tied to it."
        )

    def _keep_tables_tied(self, base: KeyedCheckpoint) -> None:
        """Two tables that are one storage must keep the same rows, since a job loads just one."""
        groups: dict[object, list[Table]] = {}
        dropped = set(self._request.replaced) - self._successors.keys()
        # The tables of a stack share one tensor, but none of its rows.
        for table in (t for t in base.tables if t not in dropped and not t.layout.topology):
            groups.setdefault(ties.place_of(table.tensors[PARAMETERS]), []).append(table)
        for tied in (group for group in groups.values() if len(group) > 1):
            new = [self._successors[table] for table in tied if table in self._successors]
            if not new:
                continue
            new.sort(key=lambda successor: -len(successor[0].matrices))
            first, *rest = (stack.members[0][0] for stack, _ in new)
            keys = [table.tensors[PARAMETERS].key for table in tied]
            flag = "--key " if self._request.into else "--table NAME="
            leader = next(filter(TABLE_KEY.fullmatch, keys), keys[0])
            advice = f"Name just one of them, as {flag}{leader}, and the others follow it."
            if len(new) < len(tied) or not all(_same_old_rows(first, other) for other in rest):
                raise RefusedError(
                    f"{listing(keys)} are tied, and would get different rows. {advice} "
                    "--keep KEY unties one."
                )
            if not all(_same_new_cells(first, other) for other in rest):
                self._request.remarks.warnings.append(
                    f"{listing(keys)} were tied, but are stored apart, and any new rows of theirs "
                    f"differ. {advice}"
                )
            elif self._style.shares_storage:
                self._share(new[1:], new[0][1])

    def _share(self, successors: Sequence[tuple[Stack, str]], shared_key: str) -> None:
        for stack, key in successors:
            weights, *slots = stack.matrices
            if not slots:
                self._shared.add(weights)
                del self.keys[weights]
                self.aliases[key] = shared_key


def _repeated(stack: Stack, key: str) -> Stack:
    """The weights of a table once more, as a matrix of their own."""
    table, layout = stack.members[0]
    weights = replace(table, contents={PARAMETERS: table.contents[PARAMETERS]})
    return Stack(f"tied to {key}", [(weights, layout)])


def _same_old_rows(first: EditedTable, second: EditedTable) -> bool:
    def summary(table: EditedTable) -> object:
        weights, row_map = table.contents[PARAMETERS], table.row_map
        source = weights.source and ties.place_of(weights.source)
        return source, table.shape, table.kept_rows, weights.dtype, row_map and row_map.shape

    if summary(first) != summary(second):
        return False
    return not (first.row_map and second.row_map) or ties.same_cells(first.row_map, second.row_map)


def _same_new_cells(first: EditedTable, second: EditedTable) -> bool:
    """Each table's random values have a seed of their own."""
    fills = {table.contents[PARAMETERS].new_rows for table in (first, second)}
    return len(fills) == 1 or not (first.may_have_new_rows or first.is_widened)


class KeyedOutput(Output):
    _placement: Placement | None = None

    def adopt(self, placement: Placement) -> None:
        """A subclass that uses a Placement must call this."""
        self.table_keys, self._placement = placement.table_keys, placement
        self.matrix_keys = [*placement.keys.values(), *placement.aliases]

    def as_stored(self, stacks: Sequence[Stack]) -> Sequence[Stack]:
        return self._placement.as_stored(stacks) if self._placement else stacks
