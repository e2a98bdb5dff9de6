"""Makes the shards of one variable, as many at a time as the memory budget holds."""

from __future__ import annotations

import inspect
import mmap
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from reshard.adapter.internals import ShardInfo, tf
from reshard.adapter.job import JobTable
from reshard.adapter.matching import DTYPE, Variable
from reshard.model.tensor import Array, Chunk, Extent, Memory, Tensor
from reshard.plan.work import Move
from reshard.restore.filling import Movers
from reshard.units import MIB, ceil_div

_ITEM_BYTES = np.dtype(DTYPE).itemsize
_TENSOR_ALIGNMENT = 64
_HUGE_PAGES_FROM = 4 * MIB
_LEAST_SPARE = MIB
_INITIALIZER_COPIES = 4


class Shards:
    """A shard is one device's rows. TensorFlow asks for them in order, and each is then let go."""

    def __init__(self, variable: Variable, movers: Movers, memory: int) -> None:
        self._variable, self._movers, self._memory = variable, movers, memory
        layout = variable.stack.layouts[0]
        self.shape = layout.stack_shape
        self.count = layout.topology.devices if layout.topology else 1
        self.depth = self.shape[0] // self.count
        self._cores = layout.cores // self.count
        self._shard_bytes = self.depth * self.shape[1] * _ITEM_BYTES
        self._held: dict[int, Array] = {}

    def holds(self, rows: range) -> bool:
        return all(shard in self._held for shard in self._covering(rows))

    def prepare(self, rows: range, handed: Mapping[Tensor, Tensor], ahead: bool) -> None:
        """Makes the shards with these rows and, if `ahead`, those that will be wanted next.
        `handed` replaces the stored tensors that we cannot read."""
        shards = self._covering(rows)
        if ahead and self.count * self._shard_bytes <= self._memory:
            shards = range(self.count)
        elif ahead:
            room = max(len(shards), self._memory * 3 // 4 // self._shard_bytes)
            shards = range(shards.start, min(self.count, shards.start + room))
        # One shard is not ours to count: TensorFlow has asked for it.
        spare = max(_LEAST_SPARE, self._memory - (len(shards) - 1) * self._shard_bytes)
        self._held = {}
        made = {shard: _aligned((self.depth, self.shape[1])) for shard in shards}
        cores = range(shards.start * self._cores, shards.stop * self._cores)
        moves = list(self._moves(self._as_tensor(made), handed))
        self._movers.fill(moves, None if len(shards) == self.count else cores, spare)
        for move in moves:
            self._initialize(self._variable.job[move.target_layout.name], move, made, spare)
        self._held = made

    def take(self, rows: range) -> Array:
        parts = []
        for shard in self._covering(rows):
            top = shard * self.depth
            parts.append(self._held[shard][max(0, rows.start - top) : rows.stop - top])
            if rows.stop >= top + self.depth:
                del self._held[shard]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    def _covering(self, rows: range) -> range:
        return range(rows.start // self.depth, ceil_div(rows.stop, self.depth))

    def _as_tensor(self, shards: Mapping[int, Array]) -> Tensor:
        chunks = tuple(
            Chunk((at * self.depth, 0), rows.shape, Extent(Memory(str(at), rows), 0, rows.nbytes))
            for at, rows in shards.items()
        )
        return Tensor(self._variable.stack.name, DTYPE, _ITEM_BYTES, self.shape, chunks)

    def _moves(self, target: Tensor, handed: Mapping[Tensor, Tensor]) -> Iterator[Move]:
        for table, layout in self._variable.stack.members:
            move = Move.of(table, self._variable.slot, target, layout)
            if source := move.contents.source:
                contents = replace(move.contents, source=handed.get(source, source))
                move = replace(move, contents=contents)
            yield move

    def _initialize(
        self, table: JobTable, move: Move, shards: Mapping[int, Array], memory: int
    ) -> None:
        """Takes new rows from the job's initializer: asked for the whole table if that fits, since
        its values may depend on the shape or on the row."""
        initializer, layout = table.initializers[self._variable.slot], table.layout
        (rows, width), whole = layout.shape, layout.padded_shape
        if initializer is None or move.kept_rows >= rows:
            return
        step = max(1, memory // (_INITIALIZER_COPIES * move.target.row_bytes))
        for top in range(move.kept_rows // step * step, rows, step):
            shape = (min(step, whole[0] - top), whole[1])
            if "shard_info" in inspect.signature(initializer).parameters:
                part = ShardInfo(shape=shape, offset=(top, 0))
                values = np.asarray(initializer(whole, dtype=tf.float32, shard_info=part))
            else:
                values = np.asarray(initializer(shape, dtype=tf.float32))
            new = max(top, move.kept_rows), min(rows, top + step)
            for lane, depth, count, row in layout.runs(1, 0, *new):
                shard, place = divmod(row, self.depth)
                if shard in shards:
                    dealt = values[lane + depth * layout.cores - top :: layout.cores]
                    shards[shard][place : place + count, :width] = dealt[:count, :width]


def _aligned(shape: tuple[int, int]) -> Array:
    """TensorFlow copies an array that is not aligned as its own tensors are."""
    size = shape[0] * shape[1] * _ITEM_BYTES
    if size + _TENSOR_ALIGNMENT >= _HUGE_PAGES_FROM:
        # NumPy would ask for huge pages, which a virtual machine can take far longer to find.
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), DTYPE).reshape(shape)
    room = np.empty(size + _TENSOR_ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _TENSOR_ALIGNMENT
    return room[start : start + size].view(DTYPE).reshape(shape)
