"""Makes the shards of one variable, as many at a time as the memory budget holds."""

from __future__ import annotations

import mmap
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from reshard.model.job import RowSource
from reshard.model.tensor import Array, Chunk, Extent, Memory, Tensor, numpy_dtype
from reshard.plan.work import Move
from reshard.restore.filling import Movers
from reshard.restore.variables import Variable
from reshard.units import MIB, ceil_div

_TENSOR_ALIGNMENT = 64
_HUGE_PAGES_FROM = 4 * MIB
_LEAST_SPARE = MIB
_INITIALIZER_COPIES = 4


class Shards:
    """A shard is one device's rows. A framework asks for them in order, and each is then let go."""

    def __init__(self, variable: Variable, movers: Movers, memory: int) -> None:
        self._variable, self._movers, self._memory = variable, movers, memory
        layout = variable.stack.layouts[0]
        self.shape = layout.stack_shape
        self.count = layout.topology.devices if layout.topology else 1
        self.depth = self.shape[0] // self.count
        self._cores = layout.cores // self.count
        self._shard_bytes = self.depth * variable.matrix.row_bytes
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
        # One shard is not ours to count: the framework has asked for it.
        spare = max(_LEAST_SPARE, self._memory - (len(shards) - 1) * self._shard_bytes)
        self._held = {}
        self._held = self.make(shards, handed, spare)

    def make(self, shards: range, handed: Mapping[Tensor, Tensor], memory: int) -> dict[int, Array]:
        """These shards, by device. `memory` is for buffers, on top of the shards themselves."""
        dtype = numpy_dtype(self._variable.matrix.dtype)
        made = {shard: _aligned((self.depth, self.shape[1]), dtype) for shard in shards}
        cores = range(shards.start * self._cores, shards.stop * self._cores)
        moves = list(self._moves(self._as_tensor(made), handed))
        self._movers.fill(moves, None if len(shards) == self.count else cores, memory)
        for move in moves:
            if initializer := self._variable.initializers.get(move.target_layout.name):
                self._initialize(initializer, move, made, memory)
        return made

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
        matrix = self._variable.matrix
        chunks = tuple(
            Chunk((at * self.depth, 0), rows.shape, Extent(Memory(str(at), rows), 0, rows.nbytes))
            for at, rows in shards.items()
        )
        return Tensor(matrix.stack, matrix.dtype, matrix.itemsize, self.shape, chunks)

    def _moves(self, target: Tensor, handed: Mapping[Tensor, Tensor]) -> Iterator[Move]:
        for table, layout in self._variable.stack.members:
            move = Move.of(table, self._variable.slot, target, layout)
            if source := move.contents.source:
                contents = replace(move.contents, source=handed.get(source, source))
                move = replace(move, contents=contents)
            yield move

    def _initialize(
        self, initializer: RowSource, move: Move, shards: Mapping[int, Array], memory: int
    ) -> None:
        """Takes new rows from the job's initializer: asked for the whole table if that fits, since
        its values may depend on the shape or on the row."""
        layout = move.target_layout
        rows, width = layout.shape
        if move.kept_rows >= rows:
            return
        step = max(1, memory // (_INITIALIZER_COPIES * move.target.row_bytes))
        for top in range(move.kept_rows // step * step, rows, step):
            values = initializer(range(top, min(top + step, layout.padded_shape[0])))
            new = max(top, move.kept_rows), min(rows, top + step)
            for lane, depth, count, row in layout.runs(1, 0, *new):
                shard, place = divmod(row, self.depth)
                if shard in shards:
                    dealt = values[lane + depth * layout.cores - top :: layout.cores]
                    shards[shard][place : place + count, :width] = dealt[:count, :width]


def _aligned(shape: tuple[int, int], dtype: np.dtype[np.generic]) -> Array:
    """A framework copies an array that is not aligned as its own tensors are."""
    size = shape[0] * shape[1] * dtype.itemsize
    if size + _TENSOR_ALIGNMENT >= _HUGE_PAGES_FROM:
        # NumPy would ask for huge pages, which a virtual machine can take far longer to find.
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype).reshape(shape)
    room = np.empty(size + _TENSOR_ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _TENSOR_ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)
