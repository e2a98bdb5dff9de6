"""Presents a follower as a plain table with its table's row map, which is all that the mover knows.

A tensor of shape (A, ids, B) is a matrix of A x ids rows and B columns, in which the row map
repeats A times.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from reshard.engine.reader import Reader
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Table
from reshard.model.followers import Follower, Role
from reshard.model.output import NewTensor, Rows
from reshard.model.target import EditedTable, Initializer, SlotSource, Stack
from reshard.model.tensor import Blob, Chunk, Extent, Tensor

_ID_BYTES = 8


@dataclass(frozen=True)
class FollowerMove:
    """A follower on its way to `key`, where it has `shape`."""

    key: str
    shape: tuple[int, ...]
    leader: EditedTable
    follower: Follower
    table: EditedTable
    """The follower as a plain table. Its bytes in C order are those of the new tensor."""

    @property
    def stack(self) -> Stack:
        layout = TableLayout.unsharded(self.key, self.table.shape)
        return Stack(self.table.embedding, [(self.table, layout)])

    @property
    def new_tensor(self) -> NewTensor:
        (matrix,) = self.stack.matrices
        rows = Rows(matrix, 0, matrix.shape[0])
        return NewTensor(self.shape, matrix.dtype, rows, (self.leader, self.follower))


def follower_moves(stacks: Iterable[Stack], keys_change: bool) -> list[FollowerMove]:
    """Returns a move for each follower that cannot simply be copied where it is."""
    moves = []
    for table in (table for stack in stacks for table, _ in stack.members):
        old = table.source
        is_altered = not old or table.ids_change or table.is_widened or table.name != old.name
        in_host = table.replaces not in (None, old)
        for key, follower in table.followers.items():
            is_known = follower.role is not Role.UNKNOWN_STATE
            # Ranks share out row-wise state as they do its table, and both are written whole.
            always = follower.role in (Role.COPY, Role.ROWWISE)
            if in_host or always or (is_known and (is_altered or keys_change)):
                moves.append(_move(table, key, follower))
    return moves


def _move(table: EditedTable, key: str, follower: Follower) -> FollowerMove:
    weights, followers = (
        table.contents[PARAMETERS],
        table.replaces.followers if table.replaces else (),
    )
    stored = next((each.tensor for each in followers if each.tensor.key == key), follower.tensor)
    label = f"follower of {table.embedding}:{table.name}"
    if follower.role is Role.COPY:
        copy = replace(table, embedding=label, name=key, contents={PARAMETERS: weights})
        return FollowerMove(key, table.shape, table, follower, replace(copy, followers={}))
    if follower.role is Role.SCALES:
        assert weights.coding
        assert table.replaces
        coding = replace(weights.coding, part=1 + table.replaces.scales.index(stored))
        contents = {PARAMETERS: replace(weights, coding=coding)}
        scales = replace(table, embedding=f"{label}, {key}", contents=contents, followers={})
        return FollowerMove(key, stored.shape, table, follower, scales)
    assert table.source
    tensor, shape = follower.tensor, table.shape_of(follower)
    axis = len(shape) if follower.axis is None else follower.axis
    old = Table.viewing(key, tensor, math.prod(tensor.shape[axis + 1 :]))
    new_rows = Initializer("constant", follower.initial)
    if follower.role is Role.AVERAGE:
        new_rows = weights.new_rows
    width = math.prod(shape[axis + 1 :])
    rows = math.prod(shape[: axis + 1])
    kept_rows, row_map = rows, None
    if follower.axis is not None and table.ids_change:
        kept_rows, row_map = table.kept_rows, table.row_map
        if rows != table.shape[0]:
            extent = Extent(_RepeatedRowMap(key, table), 0, rows * _ID_BYTES)
            row_map = Tensor.of(key, "int64", _ID_BYTES, (rows,), [Chunk((0,), (rows,), extent)])
            kept_rows = rows
    contents = {PARAMETERS: SlotSource(old.tensors[PARAMETERS], stored.dtype, new_rows)}
    plain = EditedTable(label, key, (rows, width), old, kept_rows, contents, row_map)
    plain = replace(plain, ignores_new_rows=table.ignores_new_rows)
    return FollowerMove(key, shape if stored is tensor else stored.shape, table, follower, plain)


class _RepeatedRowMap(Blob):
    """A table's row map again and again, each time for the next run of the follower's old ids."""

    def __init__(self, key: str, table: EditedTable) -> None:
        assert table.source
        self.name = f"the row map of {key}"
        self._row_map, self._kept_rows = table.row_map, table.kept_rows
        self._old_rows, self._new_rows = table.source.shape[0], table.shape[0]

    def read_into(self, offset: int, buffer: memoryview) -> None:
        origins = np.frombuffer(buffer, "<i8")
        runs, ids = np.divmod(offset // _ID_BYTES + np.arange(len(origins)), self._new_rows)
        ids[ids >= self._kept_rows] = -1
        if self._row_map:
            with Reader() as reader:
                ids[ids >= 0] = reader.take(self._row_map, ids[ids >= 0])
        origins[:] = np.where(ids < 0, -1, ids + runs * self._old_rows)
