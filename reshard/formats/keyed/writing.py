"""Turns a write request into what a container needs: these tensors put, and those removed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard.containers.destinations import FileOutput, FolderOutput
from reshard.conventions.torchrec.collisions import buffer_prefix
from reshard.conventions.torchrec.names import TABLE_KEY
from reshard.errors import RefusedError, listing
from reshard.formats.keyed import record, staying, ties
from reshard.formats.keyed.naming import Naming, Style
from reshard.formats.keyed.reading import KeyedCheckpoint
from reshard.formats.keyed.record import HISTORY, RECORD, Recorded
from reshard.formats.keyed.row_order import in_stored_order
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.followers import Follower, Role
from reshard.model.output import Copy, NewTensor, Output, OutputFile, Part, Rows, WriteRequest
from reshard.model.quantizers import TorchRec
from reshard.model.target import EditedTable, Matrix, Stack
from reshard.model.tensor import Algorithm, Array, Tensor
from reshard.remarks.quantizing import NOT_TORCHREC
from reshard.remarks.torch import PUT_IN_ID_ORDER, UNTIED


def whole(matrix: Matrix) -> NewTensor:
    return NewTensor(matrix.shape, matrix.dtype, Rows(matrix, 0, matrix.shape[0]))


class Changes:
    """What a request does to the keys of its base, for all its tables that are not sharded."""

    def __init__(self, request: WriteRequest, style: Style) -> None:
        base = request.base
        assert base is None or isinstance(base, KeyedCheckpoint)
        self._request, self._style, self._naming = request, style, Naming(request, style)
        self.put: dict[str, NewTensor] = {}
        self.aliases: dict[str, str] = {}
        """In a format that shares storage: for each tied key, the key in `put` that it shares."""
        self.removed = {*request.removed, *request.put}
        """The keys whose old tensors are not copied, whether or not they get new ones."""
        self.table_keys: dict[str, str] = {}
        self.moved_keys: dict[str, str] = {}
        self._unplaced = dict(request.put)
        self._orders: dict[Matrix, Tensor] = {}
        self._shared: set[Matrix] = set()
        self._successors: dict[Table, tuple[Stack, str]] = {}
        self._written: list[str] = []
        new = [self._add_table(stack) for stack in request.stacks if not stack.topology]
        for key, tensor in self._unplaced.items():
            self._put(key, tensor)
        recorded = list(base.recorded if base else ())
        if not request.into:
            recorded = [old for old in recorded if old.keys[PARAMETERS] not in self.removed] + new
        elif quantized := {entry.keys[PARAMETERS]: entry for entry in new if entry.quantized}:
            recorded = [*({old.keys[PARAMETERS]: old for old in recorded} | quantized).values()]
        notes = {RECORD: record.serialize(recorded) if recorded else None, HISTORY: request.history}
        self.notes = {name: note for name, note in notes.items() if note}
        self._require_distinct(base)
        if base:
            self._keep_tables_tied(base)
            new_keys = {old: key for old, (_, key) in self._successors.items()}
            staying.check(request, base, self.removed, set(self._written), new_keys)

    def as_stored(self, stacks: Sequence[Stack]) -> list[Stack]:
        """Returns what the files hold: rows in their stored order, and shared storage once."""
        stored = []
        for stack in stacks:
            weights, (table, layout) = stack.matrices[0], stack.members[0]
            if order := self._orders.get(weights):
                stack = replace(stack, members=[(in_stored_order(table, order), layout)])
            if weights not in self._shared:
                stored.append(stack)
        return stored

    def _put(self, key: str, tensor: NewTensor) -> None:
        self.put[key] = tensor
        self._written.append(key)

    def _add_table(self, stack: Stack) -> Recorded:
        table, request = stack.first, self._request
        old = table.replaces
        keys = (
            self._keys_in_host(stack, old) if request.into and old else self._naming.keys_of(table)
        )
        for matrix in stack.matrices:
            self._put(keys[matrix.slot], whole(matrix))
        if table.rekeying and table.rekeying.buffers:
            self._add_buffers(table, keys[PARAMETERS], table.rekeying.buffers)
        entry = Recorded(table.embedding, table.name, keys)
        if table.coding and isinstance(quantizer := table.coding.quantizer, TorchRec):
            entry = replace(entry, quantized=(quantizer.dtype, table.shape[1]))
            if old and not (old.quantizer or TABLE_KEY.fullmatch(keys[PARAMETERS])):
                request.remarks.add(NOT_TORCHREC(table=table.name, tensor=keys[PARAMETERS]))
        if not old:
            return entry
        if old.row_index and not request.into:
            request.remarks.add(PUT_IN_ID_ORDER(table=old.name, tensor=old.row_index.key))
        self._successors[old] = stack, keys[PARAMETERS]
        followers = [
            self._add_follower(table, keys[PARAMETERS], follower)
            for follower in old.followers
            if follower.tensor.key in request.put or follower.tensor.key not in request.removed
        ]
        # What --follow names is not recorded: it would stop a later export of the tables alone.
        recorded = [follower for follower in followers if follower.role is not Role.WEIGHTS]
        return replace(entry, followers=recorded)

    def _add_buffers(self, table: EditedTable, key: str, buffers: Mapping[str, Array]) -> None:
        """Places the buffers of a table's collision module, whose keys follow from its own."""
        if not (prefix := buffer_prefix(key)):
            raise RefusedError(
                f"Table {table.name!r} has managed collisions, and no collision module has its "
                f"table at {key!r}. For a plain table, give its vocabulary with --tokens."
            )
        for name, values in buffers.items():
            extent = Tensor.in_memory(prefix + name, values).chunks[0].extent
            self._put(prefix + name, NewTensor(values.shape, values.dtype.name, Copy(extent)))

    def _keys_in_host(self, stack: Stack, old: Table) -> dict[str, str]:
        if old.plain:
            self.table_keys[stack.name] = old.tensors[PARAMETERS].key
        if old.row_index:
            self._orders[stack.matrices[0]] = old.row_index
        return {slot: tensor.key for slot, tensor in old.tensors.items()}

    def _add_follower(self, table: EditedTable, table_key: str, follower: Follower) -> Follower:
        """Places a follower that the result keeps, and returns it with the key that it gets."""
        assert table.replaces
        old_key, weights = follower.tensor.key, table.replaces.tensors[PARAMETERS]
        key, tensor = (
            self._naming.follower_key(table, table_key, follower),
            self._unplaced.pop(old_key, None),
        )
        if key != old_key:
            self.moved_keys[old_key] = key
        is_copy = follower.role is Role.COPY
        is_shared = is_copy and self._style.shares_storage
        is_reordered = (tensor or not self._request.into) and follower.role is not Role.WEIGHTS
        if table.replaces.row_index and is_reordered and not is_shared:
            raise RefusedError(
                f"The {follower} of table {table.name!r} is in the order of "
                f"{table.replaces.row_index.key!r}, and cannot be reordered. Save the table "
                "without it, or drop optimizer state with --drop-slots."
            )
        is_rewritten = tensor or ties.storage_of(weights) == ties.storage_of(follower.tensor)
        if is_copy and tensor and not ties.same_cells(weights, follower.tensor):
            raise RefusedError(
                f"{key!r} looks tied to table {table.name!r}, but some of its rows differ. "
                f"--keep {key} leaves it as it is, and --follow {table.name}={key} moves its own "
                "rows with the table's."
            )
        if is_shared and is_rewritten:
            self.aliases[key] = table_key
            self.removed.add(key)
        elif tensor:
            self._put(key, tensor)
        return replace(follower, tensor=replace(follower.tensor, key=key))

    def _require_distinct(self, base: KeyedCheckpoint | None) -> None:
        copied = base.tensors.keys() - self.removed if base else ()
        for key, uses in Counter([*self._written, *self.aliases, *copied]).items():
            if uses > 1:
                raise RefusedError(
                    f"Two tensors would have the key {key!r}. Put {{table}} in --key, or --rename "
                    "a table. To replace a tensor of another checkpoint, use --into."
                )

    def _keep_tables_tied(self, base: KeyedCheckpoint) -> None:
        """Raises if two tables in one storage would get different rows: a job loads just one."""
        groups: dict[object, list[Table]] = {}
        dropped = set(self._request.replaced) - self._successors.keys()
        # The tables of a stack share one tensor, but none of its rows.
        for table in (t for t in base.tables if t not in dropped and not t.layout.topology):
            groups.setdefault(ties.storage_of(table.tensors[PARAMETERS]), []).append(table)
        for tied in (group for group in groups.values() if len(group) > 1):
            new = [self._successors[table] for table in tied if table in self._successors]
            if not new:
                continue
            new.sort(key=lambda successor: -len(successor[0].matrices))
            first, *rest = (stack.first for stack, _ in new)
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
                self._request.remarks.add(UNTIED(tensors=keys, advice=advice))
            elif self._style.shares_storage:
                self._share(new[1:], new[0][1])

    def _share(self, successors: Sequence[tuple[Stack, str]], shared_key: str) -> None:
        for stack, key in successors:
            weights, *slots = stack.matrices
            if not slots:
                self._shared.add(weights)
                del self.put[key]
                self.aliases[key] = shared_key


def _same_old_rows(first: EditedTable, second: EditedTable) -> bool:
    def summary(table: EditedTable) -> object:
        weights, row_map = table.contents[PARAMETERS], table.row_map
        source = weights.source and ties.storage_of(weights.source)
        return source, table.shape, table.kept_rows, weights.dtype, row_map and row_map.shape

    if summary(first) != summary(second):
        return False
    return not (first.row_map and second.row_map) or ties.same_cells(first.row_map, second.row_map)


def _same_new_cells(first: EditedTable, second: EditedTable) -> bool:
    """Tells whether two tables' new cells agree. Each table's random ones have their own seed."""
    fills = {table.contents[PARAMETERS].new_rows for table in (first, second)}
    return len(fills) == 1 or not (first.may_have_new_rows or first.is_widened)


class KeyedOutput(Output):
    """An output that tells the engine and `verify` where `Changes` has put things."""

    _changes: Changes

    def adopt(self, changes: Changes) -> None:
        self._changes, self.matrix_keys = changes, [*changes.put, *changes.aliases]
        self.table_keys, self.moved_keys = changes.table_keys, changes.moved_keys

    def as_stored(self, stacks: Sequence[Stack]) -> Sequence[Stack]:
        return self._changes.as_stored(stacks)


class KeyedFile(KeyedOutput, FileOutput):
    def __init__(
        self, path: str, changes: Changes, parts: Sequence[Part], algorithm: Algorithm | None = None
    ) -> None:
        super().__init__(path)
        self.adopt(changes)
        self.files = [OutputFile(self.draft, parts, algorithm)]


class KeyedFolder(KeyedOutput, FolderOutput):
    def __init__(self, path: str, marker: str, changes: Changes) -> None:
        super().__init__(path, marker)
        self.adopt(changes)
