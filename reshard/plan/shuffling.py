"""Plans the passes that fetch scattered rows of a large table in sequential reads and writes.

A step that follows a row map wants rows from all over its table, so each of its tiles would read
the whole table again. A shuffle reads the table once instead:

1. `Sort` groups each tile's request by the block of the table that has the row.
2. `Gather` reads each block, and writes the rows that were asked of it.
3. The step reads one run from each block's output, and puts the rows in order.

Those runs get shorter as the table grows. Before they get too short, the blocks are grouped into
regions. The requests for one region are then a shuffle of their own, which `Merge` completes.

Planning reads the map once, because the sizes of the scratch files depend on it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from reshard.errors import listing
from reshard.layout.table import TableLayout
from reshard.model.output import OutputFile
from reshard.model.tensor import Array, Tensor
from reshard.plan import seeking, streaming
from reshard.plan.budget import phase_of
from reshard.plan.scratch_passes import Scratch
from reshard.plan.shuffle_steps import (
    Blocks,
    Gather,
    Merge,
    Reply,
    Runs,
    ShuffleStep,
    Sort,
    may_be_shuffled,
)
from reshard.plan.steps import Ids, Picks, StoredTable, gap_rows, row_spans
from reshard.plan.work import Phase, Task
from reshard.units import KIB, MIB, ceil_div, round_up

if TYPE_CHECKING:
    from reshard.engine.reader import Reader

# Beside reading the table once, a shuffle costs as much as reading the wanted rows this often.
_SHUFFLE_COST = 1.5
_BLOCK_SHARE = 1 / 2
_CACHED_BLOCK_BYTES = 4 * MIB
_LONG_RUN_BYTES = 256 * KIB
_MOST_SORTED_KEYS = 1 << 22
_LOCAL_TASK_BYTES = 32 * MIB
_DISTANT_TASK_BYTES = 128 * MIB
_MOST_TASKS = 2_000
# With less memory, an object must be so small that it goes up in one piece.
_MEMORY_FOR_PARTS = 12 * MIB


@dataclass(frozen=True)
class _FanOut:
    """Bounds the number of runs that one request reads."""

    shortest_run_bytes: int
    least: int
    most: int

    def limit(self, request_bytes: int) -> int:
        return max(self.least, min(request_bytes // self.shortest_run_bytes, self.most))


_LOCAL_FAN_OUT = _FanOut(4 * KIB, 256, 1024)
_DISTANT_FAN_OUT = _FanOut(MIB, 8, 256)


def with_shuffles(
    phases: Sequence[Phase],
    to_check: Collection[StoredTable],
    scratch: Scratch,
    memory: int,
    workers: int,
    reader: Reader,
) -> tuple[list[Phase], list[Phase]]:
    """Returns the passes that must come first, and the phases as they run after those.

    The passes also add up the checksums of the tables in `to_check`, shuffled or not.
    """
    requests: dict[StoredTable, list[Picks]] = {}
    tables_of: dict[int, list[StoredTable]] = {}
    budget = 0
    for task in (task for phase in phases for task in phase.tasks):
        for step in task.steps:
            for picks in step.picks(task.step_bytes):
                table = picks.tensor, picks.layout
                requests.setdefault(table, []).append(picks)
                tables_of.setdefault(id(step), []).append(table)
                budget = max(budget, task.step_bytes)
    planner = _Planner(scratch, memory, workers, budget, reader)
    replies = {
        table: iter(found)
        for table, picks in requests.items()
        if (found := planner.shuffle(picks, table in to_check))
    }
    checks = [
        sweep for table in to_check if table not in replies for sweep in seeking.checking(*table)
    ]
    passes = planner.phases(seeking.pack(checks))
    if not replies:
        return passes, list(phases)
    scratch.reasons.append(
        f"The rows of {listing(planner.shuffled)} change their order, and are compressed or take "
        "more than --memory."
    )

    def served(task: Task) -> Task:
        steps = []
        for step in task.steps:
            tables = tables_of.get(id(step), ())
            found = [next(replies[table]) if table in replies else None for table in tables]
            steps.append(step.served(task.step_bytes, found) if any(found) else step)
        return replace(task, steps=steps)

    return passes, [replace(phase, tasks=[*map(served, phase.tasks)]) for phase in phases]


class _Counts:
    """Counts the rows that each request wants of each part of one region.

    If the parts are regions too, it collects what is asked of each into requests of their own.
    """

    def __init__(self, fan_outs: Sequence[int], most_rows: int) -> None:
        self.by_request: list[Ids] = []
        self.sizes: list[int] = []
        """How many picks each request has, including those of no row."""
        self.fan_out, *inner = fan_outs
        self.levels, self.blocks_per_part = len(fan_outs), math.prod(inner)
        self.parts = [_Counts(inner, most_rows) for _ in range(self.fan_out)] if inner else []
        self._most_rows = most_rows
        self._waiting = np.zeros((self.fan_out, self.blocks_per_part), np.int64)

    def add(self, by_block: Ids, size: int) -> None:
        by_part = by_block.reshape(self._waiting.shape)
        self.by_request.append(by_part.sum(axis=1))
        self.sizes.append(size)
        if self.parts:
            self._pass_on(self._waiting.sum(axis=1) + self.by_request[-1] > self._most_rows)
            self._waiting += by_part

    def finish(self) -> None:
        self._pass_on(self._waiting.sum(axis=1) > 0)
        for part in self.parts:
            part.finish()

    def _pass_on(self, chosen: Array) -> None:
        for index in np.flatnonzero(chosen):
            self.parts[index].add(self._waiting[index], int(self._waiting[index].sum()))
            self._waiting[index] = 0


@dataclass(frozen=True)
class _Shuffle:
    tensor: Tensor
    blocks: Blocks
    checks: bool


class _Planner:
    """Plans any number of shuffles, whose passes then share their phases."""

    def __init__(
        self, scratch: Scratch, memory: int, workers: int, budget: int, reader: Reader
    ) -> None:
        """`budget` is the memory for which the consumers have cut their requests."""
        self._scratch, self._memory, self._workers = scratch, memory, workers
        self._budget, self._reader = budget, reader
        self._surveys: dict[object, tuple[Blocks, _Counts] | None] = {}
        self.shuffled: dict[str, None] = {}
        """The names of the tables that it has planned a shuffle for."""
        # Sorts run first, at negative turns. Gathers run at turn 0, and merges after them.
        self._tasks: dict[int, list[Task]] = {}
        self._files: dict[int, list[OutputFile]] = {}

    def phases(self, checks: Sequence[Task]) -> list[Phase]:
        if checks:
            self._tasks.setdefault(0, []).extend(checks)
        return [
            phase_of(tasks, self._memory, self._workers, self._files.get(turn, ()), scratch=True)
            for turn, tasks in sorted(self._tasks.items())
        ]

    def shuffle(self, requests: Sequence[Picks], checks: bool) -> list[Reply] | None:
        """Returns a reply for each request, or None if reading directly is as cheap."""
        tensor, layout = requests[0].tensor, requests[0].layout
        if not may_be_shuffled(tensor, layout) or (len(requests) <= 2 and not tensor.packed):
            return None
        # A table's slots ask for the same rows, so one survey serves them all.
        key = (*requests, tensor.row_bytes, tensor.packed, gap_rows(tensor))
        if key not in self._surveys:
            self._surveys[key] = self._survey(requests)
        if not (survey := self._surveys[key]):
            return None
        blocks, counts = survey
        if not self._scratch.reserve(counts.levels * sum(counts.sizes) * (tensor.row_bytes + 8)):
            return None
        self.shuffled[layout.name] = None
        return self._serve(_Shuffle(tensor, blocks, checks), requests, counts, 0)

    def _survey(self, requests: Sequence[Picks]) -> tuple[Blocks, _Counts] | None:
        """Reads the map, to count the rows and to see what reading them directly would cost."""
        tensor, layout = requests[0].tensor, requests[0].layout
        most_rows = max(picks.count for picks in requests)
        blocks, fan_outs = self._cut(tensor, layout, most_rows * tensor.row_bytes)
        counts, block_count = _Counts(fan_outs, most_rows), math.prod(fan_outs)
        cost = math.inf if tensor.packed else 0
        allowed = layout.padded_shape[0] + _SHUFFLE_COST * sum(picks.count for picks in requests)
        for picks in requests:
            positions = picks.positions(self._reader)
            if cost <= allowed:
                cost += _direct_cost(positions, gap_rows(tensor), layout.cores)
            numbers = blocks.numbers(positions, absent=block_count * blocks.rows)
            numbers //= blocks.rows
            counts.add(np.bincount(numbers, minlength=block_count)[:block_count], len(positions))
        counts.finish()
        return (blocks, counts) if cost > allowed else None

    def _cut(
        self, tensor: Tensor, layout: TableLayout, request_bytes: int
    ) -> tuple[Blocks, list[int]]:
        """Returns the blocks, and into how many parts a region is cut at each level."""
        size, largest = layout.padded_shape[0] * tensor.row_bytes, self._budget * _BLOCK_SHARE
        if self._scratch.distant:
            # The consumers' budget is what their many uploads left. A gather has only one.
            largest = max(largest, self._memory * _BLOCK_SHARE)
        elif not tensor.distant:
            # Rows are gathered faster from a block that stays in the cache.
            with_long_runs = size * _LONG_RUN_BYTES / request_bytes
            largest = min(largest, max(_CACHED_BLOCK_BYTES, with_long_runs))
        rows, per_core = max(1, int(largest) // tensor.row_bytes), layout.rows_per_core
        if tensor.packed:
            # Between a table's rows on two cores lie other tables, which must be decoded in turn.
            rows = ceil_div(per_core, ceil_div(per_core, rows))
            per_core = round_up(per_core, rows)
        blocks = Blocks(layout, rows, per_core)
        most = (_DISTANT_FAN_OUT if self._scratch.distant else _LOCAL_FAN_OUT).limit(request_bytes)
        levels = next(n for n in itertools.count(1) if most**n >= blocks.count)
        fan_out = next(n for n in itertools.count(1) if n**levels >= blocks.count)
        top = ceil_div(blocks.count, fan_out ** (levels - 1))
        return blocks, [top, *[fan_out] * (levels - 1)]

    def _serve(
        self, shuffle: _Shuffle, requests: Sequence[Picks | Runs], counts: _Counts, first_block: int
    ) -> list[Reply]:
        """Plans the passes for the requests of one region, which starts at `first_block`."""
        wanted = np.array(counts.by_request, np.int64).reshape(len(requests), counts.fan_out)
        places, keys = self._sort(shuffle.blocks, requests, counts, wanted)
        steps: list[ShuffleStep] = []
        for index, of_part in enumerate(keys):
            block = first_block + index * counts.blocks_per_part
            if counts.parts:
                part = counts.parts[index]
                cuts = itertools.pairwise(itertools.accumulate(part.sizes, initial=0))
                asked = [of_part.part(start, stop) for start, stop in cuts]
                steps += map(self._merge, self._serve(shuffle, asked, part, block))
            elif of_part.rows or shuffle.checks:
                steps.append(self._gather(shuffle, block, of_part))
        tensor = self._store(steps, "uint8", shuffle.tensor.row_bytes, turn=counts.levels - 1)
        starts = _starts(wanted.T).T
        return [
            Reply(Runs(tensor, starts[index], wanted[index]), of_request)
            for index, of_request in enumerate(places)
        ]

    def _sort(
        self, blocks: Blocks, requests: Sequence[Picks | Runs], counts: _Counts, wanted: Ids
    ) -> tuple[list[Runs], list[Runs]]:
        """Plans the sorts. Returns the places of each request, and the keys of each region."""
        region_rows = counts.blocks_per_part * blocks.rows
        dtype = np.dtype(np.uint32 if region_rows <= 1 << 32 else np.uint64)
        most_keys = min(self._budget // 4 // dtype.itemsize, _MOST_SORTED_KEYS)
        groups = list(seeking.fill_up(counts.sizes, most_keys))
        steps = []
        key_counts = np.zeros((len(groups), counts.fan_out), np.int64)
        key_starts, place_starts, row = key_counts.copy(), [], 0
        for index, group in enumerate(groups):
            *firsts, end = itertools.accumulate(counts.sizes[group], initial=row)
            place_starts += firsts
            key_counts[index] = wanted[group].sum(axis=0)
            key_starts[index] = end + _starts(key_counts[index])
            steps.append(
                Sort(
                    height=end - row + int(key_counts[index].sum()),
                    wanted_bytes=self._budget,
                    requests=requests[group],
                    counts=wanted[group],
                    blocks=blocks,
                    region_rows=region_rows,
                    dtype=dtype.name,
                )
            )
            row += steps[-1].height
        tensor = self._store(steps, dtype.name, 1, turn=-counts.levels)
        places = zip(place_starts, counts.sizes, strict=True)
        keys = zip(key_starts.T, key_counts.T, strict=True)
        return (
            [Runs(tensor, np.array([start]), np.array([size])) for start, size in places],
            [Runs(tensor, starts, sizes) for starts, sizes in keys],
        )

    def _gather(self, shuffle: _Shuffle, block: int, keys: Runs) -> Gather:
        return Gather(
            height=keys.rows,
            wanted_bytes=shuffle.blocks.rows * shuffle.tensor.row_bytes * 5 // 4,
            tensor=shuffle.tensor,
            stack_rows=list(shuffle.blocks.stack_rows(block)),
            keys=keys,
            checks=shuffle.checks,
        )

    def _merge(self, reply: Reply) -> Merge:
        return Merge(height=reply.places.rows, wanted_bytes=self._budget, reply=reply)

    def _store(self, steps: Sequence[ShuffleStep], dtype: str, width: int, turn: int) -> Tensor:
        """Puts the steps into tasks, and returns the scratch tensor that they write together."""
        sizes = [step.height * width * np.dtype(dtype).itemsize for step in steps]
        usual = _DISTANT_TASK_BYTES if self._scratch.distant else _LOCAL_TASK_BYTES
        if self._scratch.distant and self._memory < _MEMORY_FOR_PARTS:
            usual = self._memory // 4
        # Steps that decode are joined into tasks by chunk, later.
        decodes = any(step.compressed_rows() for step in steps)
        room = -1 if decodes else max(usual, sum(sizes) // _MOST_TASKS)
        groups = [steps[group] for group in seeking.fill_up(sizes, room)]
        heights = [sum(step.height for step in group) for group in groups]
        tensor, files = self._scratch.allocate(dtype, width, heights)
        by_path, row = {file.path: file for file in files}, 0
        for group in groups:
            placed = []
            for step in group:
                placed.append(replace(step, target=next(row_spans(tensor, row, step.height), None)))
                row += step.height
            paths = {step.target.extent.file_name for step in placed if step.target}
            streamed = paths if self._scratch.distant else ()
            uploads = [
                {path: streaming.upload(by_path[path], 1, self._memory)} for path in streamed
            ]
            self._tasks.setdefault(turn, []).append(Task(placed, uploads))
        self._files.setdefault(turn, []).extend(files)
        return tensor


def _starts(counts: Ids) -> Ids:
    """Returns where each run starts if they are laid end to end, in C order."""
    return np.asarray(np.cumsum(counts).reshape(counts.shape) - counts, np.int64)


def _direct_cost(positions: Ids, gap: int, cores: int) -> int:
    """Returns what `Reader.take_into` would spend on these rows, as a number of rows read.

    Any order of rows takes one read from each core, so that many reads are not counted.
    """
    steps = np.diff(np.sort(positions[positions >= 0]))
    jumps = int(np.count_nonzero(steps > gap))
    return int(np.minimum(steps, gap).sum()) - gap * min(jumps, cores)
