"""Makes the shards of one variable, as many at a time as the memory budget holds."""

from __future__ import annotations

import mmap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from reshard.model.job import RowSource
from reshard.model.tensor import Array, Tensor, numpy_dtype
from reshard.plan.work import Move
from reshard.restore.filling import Part, ShardFiller, unplaced
from reshard.restore.variables import Variable
from reshard.units import MIB, ceil_div

_TENSOR_ALIGNMENT = 64
_HUGE_PAGES_FROM = 4 * MIB
_LEAST_SPARE = MIB
_INITIALIZER_COPIES = 4


class Shards:
    """Hands out each device's rows. A framework asks for them in order, and each is then let go."""

    def __init__(self, variable: Variable, filler: ShardFiller, memory: int) -> None:
        self._variable, self._filler, self._memory = variable, filler, memory
        layout = variable.stack.layouts[0]
        self.shape = layout.stack_shape
        self.count = layout.topology.devices if layout.topology else 1
        self.depth = self.shape[0] // self.count
        self._cores = layout.cores // self.count
        self._shard_bytes = self.depth * variable.matrix.row_bytes
        self._held: dict[int, Array] = {}
        self._making: Iterator[dict[int, Array]] = iter(())
        self._coming: list[range] = []
        """The groups of shards that `_making` has yet to yield."""

    def holds(self, rows: range) -> bool:
        return all(shard in self._held for shard in self._covering(rows))

    def prepare(self, rows: range, handed: Mapping[Tensor, Tensor], ahead: bool) -> None:
        """Makes the shards with these rows and, if `ahead`, those that will be wanted next.

        `handed` replaces the stored tensors that we cannot read.
        """
        needed = self._covering(rows)
        self._held = {}
        groups, self._coming = self._coming, []
        if handed or not (groups and _holds(groups[0], needed)):
            all_fit = self.count * self._shard_bytes <= self._memory
            groups = self._groups(range(0 if all_fit else needed.start, self.count))
            if not (ahead and _holds(groups[0], needed)):
                groups = [needed]
            self._making = self._make(groups[:1] if handed else groups, handed)
        self._held = next(self._making)
        self._coming = [] if handed else groups[1:]

    def of_devices(self, devices: Iterable[int]) -> Iterator[tuple[int, Array]]:
        """Yields the shard of each of these devices. A plain table is all on device 0."""
        for made in self._make(self._groups(sorted(devices)), {}):
            for device in list(made):
                yield device, made.pop(device)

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

    def _groups(self, devices: Sequence[int]) -> list[range]:
        """Cuts the devices into runs whose shards fit in memory together."""
        all_fit = len(devices) * self._shard_bytes <= self._memory
        most = len(devices) if all_fit else self._memory * 3 // 4 // self._shard_bytes
        groups: list[range] = []
        for device in devices:
            joins = groups and groups[-1].stop == device and len(groups[-1]) < most
            groups.append(range(groups.pop().start if joins else device, device + 1))
        return groups

    def _make(
        self, groups: Sequence[range], handed: Mapping[Tensor, Tensor]
    ) -> Iterator[dict[int, Array]]:
        """Yields the shards of each group, by device."""
        if not groups:
            return
        matrix, rows = self._variable.matrix, range(self.depth // self._cores)
        parts = [Part(range(g.start * self._cores, g.stop * self._cores), rows) for g in groups]
        # The shard that the framework has asked for is outside the budget.
        memory = max(_LEAST_SPARE, self._memory - (max(map(len, groups)) - 1) * self._shard_bytes)
        made: dict[int, Array] = {}

        def room_for(part: Part) -> list[Array]:
            for core in part.cores[:: self._cores]:
                shape = (self.depth, self.shape[1])
                made[core // self._cores] = _aligned(shape, numpy_dtype(matrix.dtype))
            return [cells for shard in made.values() for cells in np.split(shard, self._cores)]

        moves = list(self._moves(handed))
        for _ in self._filler.fill(moves, parts, room_for, memory):
            for move in moves:
                if initializer := self._variable.initializers.get(move.target_layout.name):
                    self._initialize(initializer, move, made, memory)
            yield made
            made = {}

    def _moves(self, handed: Mapping[Tensor, Tensor]) -> Iterator[Move]:
        target = unplaced(self._variable.matrix)
        for table, layout in self._variable.stack.members:
            move = Move.of(table, self._variable.slot, target, layout)
            if source := move.contents.source:
                contents = replace(move.contents, source=handed.get(source, source))
                move = replace(move, contents=contents)
            yield move

    def _initialize(
        self, initializer: RowSource, move: Move, shards: Mapping[int, Array], memory: int
    ) -> None:
        """Takes the new rows from the job's initializer.

        It is asked for the whole table if that fits, since its values may depend on the shape.
        """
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


def _holds(group: range, shards: range) -> bool:
    return group.start <= shards.start and shards.stop <= group.stop


def _aligned(shape: tuple[int, int], dtype: np.dtype[np.generic]) -> Array:
    """Returns an empty array, aligned as a framework's tensors are, so that it is not copied."""
    size = shape[0] * shape[1] * dtype.itemsize
    if size + _TENSOR_ALIGNMENT >= _HUGE_PAGES_FROM:
        # NumPy would ask for huge pages, which a virtual machine can take far longer to find.
        return np.frombuffer(mmap.mmap(-1, size, mmap.MAP_PRIVATE), dtype).reshape(shape)
    room = np.empty(size + _TENSOR_ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _TENSOR_ALIGNMENT
    return room[start : start + size].view(dtype).reshape(shape)
