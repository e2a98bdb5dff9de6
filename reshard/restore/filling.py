"""Fills parts of a job's variables in host memory, and holds what it reads to the checksums."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from reshard.engine import executors
from reshard.engine.checksums import Ledger, require_intact
from reshard.engine.reader import Reader
from reshard.engine.row_transform import transform
from reshard.engine.run import DEFAULT_MEMORY, Execution, Resources
from reshard.engine.sinks import Sink
from reshard.engine.temporary import TemporaryScratch
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Table
from reshard.model.target import Initializer, Matrix
from reshard.model.tensor import Array, Chunk, Extent, Memory, Tensor, numpy_dtype
from reshard.plan import seeking
from reshard.plan.budget import phase_of
from reshard.plan.checking import Checker
from reshard.plan.shuffling import with_shuffles
from reshard.plan.steps import Scan, Step
from reshard.plan.work import Move, Phase, Plan
from reshard.units import MIB, ceil_div

_SWEEP_BYTES = 8 * MIB
_DISTANT_SWEEP_BYTES = 64 * MIB
_DEALT_BYTES = MIB
_COPIES_WHILE_DEALING = 4
_PHASES_PER_PART = 2

Draw = tuple[Tensor, str]
"""The rows of one table, by its stored name, in one stored tensor."""


class Part(NamedTuple):
    """The same rows of each of some cores of a stack. A plain table is all on core 0."""

    cores: range
    rows: range


class ShardFiller:
    """Fills the variables of one embedding.

    A checksum covers a device's share of a whole stored stack, which may feed several variables.
    So the sums add up from one variable to the next, and are judged once every table has gone by.
    """

    def __init__(self, stored: Iterable[Table] = (), promised: Iterable[Draw] = ()) -> None:
        """It checks the `stored` tables, and defers a checksum only for those in `promised`."""
        self._promised = set(promised)
        self._read = Ledger()
        self._touched: set[Tensor] = set()
        self._unsummed: dict[Tensor, dict[str, TableLayout]] = {}
        self._partial: set[Tensor] = set()
        """The tensors that are only part of what a checksum covers, as in an archive."""
        self._checker = Checker()
        for table in stored:
            for tensor in table.tensors.values():
                if not any(chunk.extent.checksum for chunk in tensor.chunks):
                    continue
                if all(map(tensor.fills_extent, tensor.chunks)):
                    self._unsummed.setdefault(tensor, {})[table.name] = table.layout
                else:
                    self._partial.add(tensor)

    def fill(
        self,
        moves: Sequence[Move],
        parts: Sequence[Part],
        room_for: Callable[[Part], Sequence[Array] | Array],
        memory: int,
    ) -> Iterator[Part]:
        """Fills one part of the moves' stack after another, and yields each when it is full.

        `room_for` returns the array for each core of a part, just before that part is filled.
        `memory` is for buffers, on top of those arrays. The parts share one shuffle, if any.
        """
        sources = dict.fromkeys(filter(None, (move.contents.source for move in moves)))
        self.check([tensor for tensor in sources if tensor in self._partial], memory)
        checked = [tensor for tensor in sources if tensor in self._unsummed]
        left = [(tensor, name) for tensor in checked for name in self._unsummed[tensor]]
        summing: dict[Draw | None, Move] = {}
        if parts == [_whole(moves[0].target_layout)]:
            # Only a move that takes all of a table's rows in order can add up its checksums.
            summing = {_draw(move): move for move in moves if move.in_order and _draw(move) in left}
            later = self._promised.difference(map(_draw, moves))
            left = [draw for draw in left if draw not in later]
            moves = [replace(move, checks=move in summing.values()) for move in moves]
        apart = {(t, self._unsummed[t][name]): None for t, name in left if (t, name) not in summing}
        resources = _resources(sources, memory)
        targets = [_Target(moves[0].target, moves[0].target_layout, part) for part in parts]
        phases = [phase for target in targets for phase in target.phases(moves, resources)]
        with TemporaryScratch(memory - resources.memory) as scratch, Reader() as reader:
            passes, phases = with_shuffles(
                phases, apart, scratch, resources.memory, resources.workers, reader
            )
            plan = Plan([*passes, *phases], scratch.extents)
            scratch.create_files(plan)
            run = Execution(plan, resources, Sink())
            run.advance(len(passes))
            for target in targets:
                target.hold(room_for(target.part))
                run.advance(_PHASES_PER_PART)
                target.hold(())
                if target is targets[0]:
                    self._add_up(run.read, left, checked)
                if target is not targets[-1]:
                    yield target.part
        yield from parts[-1:]

    def check(self, tensors: Iterable[Tensor], memory: int) -> None:
        """Reads these tensors apart from any move, and raises if a checksum is wrong."""
        # Compressed chunks are checked as they are decoded.
        plain = [tensor for tensor in tensors if not tensor.packed]
        if steps := self._checker.check(plain):
            require_intact(self._checker.checked, self._run_apart(steps, plain, memory))

    def finish(self, memory: int) -> None:
        """Checks the tensors that were left waiting for a variable that never asked."""
        waiting = [tensor for tensor in self._touched if self._unsummed[tensor]]
        draws = [(tensor, name) for tensor in waiting for name in self._unsummed[tensor]]
        steps = [step for t, name in draws for step in seeking.checking(t, self._unsummed[t][name])]
        self._run_apart(steps, waiting, memory)
        self._add_up(Ledger(), draws, waiting)

    def _run_apart(self, steps: Sequence[Step], sources: Iterable[Tensor], memory: int) -> Ledger:
        """Runs steps that only add up checksums, and returns all the sums so far."""
        resources = _resources(sources, memory)
        run = Execution(Plan([_phase(steps, resources)]), resources, Sink())
        run.execute()
        self._read.merge(run.read.shares())
        return self._read

    def _add_up(self, read: Ledger, summed: Iterable[Draw], tensors: Iterable[Tensor]) -> None:
        """Takes in the sums of some tables, and judges those of `tensors` that are now complete."""
        self._read.merge(read.shares())
        for tensor, name in summed:
            self._touched.add(tensor)
            del self._unsummed[tensor][name]
        complete = [tensor for tensor in tensors if not self._unsummed[tensor]]
        require_intact((chunk.extent for tensor in complete for chunk in tensor.chunks), self._read)


def unplaced(matrix: Matrix) -> Tensor:
    """Returns the target for the moves that `fill` takes, which then places it part by part."""
    return Tensor(matrix.stack, matrix.dtype, matrix.itemsize, matrix.shape, ())


def _whole(layout: TableLayout) -> Part:
    return Part(range(layout.cores), range(layout.stack_rows_per_core))


def _draw(move: Move) -> Draw | None:
    tensor, layout = move.contents.source, move.source_layout
    return (tensor, layout.name) if tensor and layout else None


def _resources(sources: Iterable[Tensor], memory: int) -> Resources:
    distant = any(tensor.distant for tensor in sources)
    return Resources(min(memory, DEFAULT_MEMORY), executors.default_workers(distant))


def _phase(steps: Sequence[Step], resources: Resources) -> Phase:
    return phase_of(seeking.pack(steps), resources.memory, resources.workers)


class _Target:
    """One part as a tensor. It has memory only while it is being filled."""

    def __init__(self, like: Tensor, layout: TableLayout, part: Part) -> None:
        self.part, self._is_whole = part, part == _whole(layout)
        self._cores = {core: Memory(f"core {core}", np.empty(0)) for core in part.cores}
        shape, size = (len(part.rows), like.shape[1]), len(part.rows) * like.row_bytes
        chunks = tuple(
            Chunk((core * layout.stack_rows_per_core + part.rows.start, 0), shape, extent)
            for core, place in self._cores.items()
            for extent in [Extent(place, 0, size)]
        )
        self._tensor = replace(like, chunks=chunks)

    def hold(self, arrays: Sequence[Array] | Array) -> None:
        """Takes an array for each core, or none to let go of them."""
        for index, place in enumerate(self._cores.values()):
            place.bytes = Memory("", arrays[index] if len(arrays) else np.empty(0)).bytes

    def phases(self, moves: Sequence[Move], resources: Resources) -> list[Phase]:
        """Returns the sweeps, and then the deals, which may overwrite what the sweeps wrote."""
        sweeps: list[Step] = []
        deals: list[Step] = []
        for move in (replace(move, target=self._tensor) for move in moves):
            layout, depths = move.target_layout, self.depths(move.target_layout)
            if move.decodes:
                deals += self._deals(move, depths)
                blank = replace(move.contents, source=None)
                if move.kept_rows == move.shape[0]:
                    # The deals fill every row, and no mean was worked out for such a table.
                    blank = replace(blank, new_rows=Initializer("constant"))
                depths = range(max(depths.start, move.kept_rows // layout.cores), depths.stop)
                move = replace(move, contents=blank, source_layout=None, kept_rows=0)
            elif self._is_whole:
                sweeps += seeking.sweeps(move)
                continue
            distant = move.contents.source and move.contents.source.distant
            size = _DISTANT_SWEEP_BYTES if distant else _SWEEP_BYTES
            sweeps += seeking.partial_sweeps(move, self.part.cores, depths, size)
        return [_phase(sweeps, resources), _phase(deals, resources)]

    def depths(self, layout: TableLayout) -> range:
        """Returns which of the table's rows on each core are in the part."""
        top, bottom = self.part.rows.start - layout.offset, self.part.rows.stop - layout.offset
        return range(max(0, top), min(bottom, layout.rows_per_core))

    def lane(self, layout: TableLayout, lane: int) -> Array | None:
        """Returns the part's cells for the table's ids that equal `lane` modulo the cores."""
        place = self._cores.get((lane + layout.rotation) % layout.cores)
        if place is None:
            return None
        cells = place.bytes.view(numpy_dtype(self._tensor.dtype)).reshape(len(self.part.rows), -1)
        depths, shift = self.depths(layout), layout.offset - self.part.rows.start
        return cells[depths.start + shift : depths.stop + shift]

    def _deals(self, move: Move, depths: range) -> Iterator[_Deal]:
        old, new, source = move.source_layout, move.target_layout, move.contents.source
        assert old and source
        # Two cores share rows only if their ids are equal modulo this.
        classes = math.gcd(old.cores, new.cores)
        wanted = {(core - new.rotation) % classes for core in self.part.cores}
        ids = depths.start * new.cores, min(depths.stop * new.cores, move.kept_rows)
        for lane, depth, count, row in old.runs(1, 0, *ids) if source.row_bytes else ():
            if lane % classes in wanted:
                starts = {chunk.start[0] for chunk in source.chunks_in_rows(row, row + count)}
                cuts = sorted({max(start, row) for start in starts})
                for top, bottom in zip(cuts, [*cuts[1:], row + count], strict=True):
                    first_id = lane + (depth + top - row) * old.cores
                    yield _Deal(move, range(top, bottom), first_id, self)


@dataclass(frozen=True, eq=False)
class _Deal(Scan):
    """Decodes consecutive rows of one source core, and deals them out to the part's cores.

    A sweep would need a decoder for each core that feeds a target core. Memory, unlike a file, can
    be written a row here and a row there, so this needs only one.
    """

    move: Move
    rows: range
    first_id: int
    target: _Target

    @property
    def nbytes(self) -> int:
        return len(self.rows) * self.move.source_row_bytes

    def compressed_rows(self) -> Sequence[tuple[Tensor, range]]:
        assert self.move.contents.source
        return [(self.move.contents.source, self.rows)]

    def run(self, reader: Reader, budget: int) -> None:
        move, old, new = self.move, self.move.source_layout, self.move.target_layout
        assert old and move.contents.source
        size = min(_DEALT_BYTES, budget // _COPIES_WHILE_DEALING)
        step = ceil_div(size, max(move.source_row_bytes, move.target.row_bytes))
        period, top_depth = math.lcm(old.cores, new.cores), self.target.depths(new).start
        for top in self.rows[::step]:
            stored = reader.rows(move.contents.source, top, min(top + step, self.rows.stop))
            ids = self.first_id + old.cores * (top - self.rows.start + np.arange(len(stored)))
            rows = transform(move, stored, ids, np.zeros(len(ids), bool))
            for start, row_id in enumerate(ids[: period // old.cores].tolist()):
                if (lane := self.target.lane(new, row_id % new.cores)) is not None:
                    dealt = rows[start :: period // old.cores]
                    places = lane[row_id // new.cores - top_depth :: period // new.cores]
                    places[: len(dealt)] = dealt
