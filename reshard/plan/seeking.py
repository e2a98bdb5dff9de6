"""Tasks for files that can be written at any offset."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from reshard.model.output import Copy, OutputFile, Trailer
from reshard.plan.parts import Checker, part_extent, put_step
from reshard.plan.work import Move, Moves, Put, Step, Sweep, Task
from reshard.units import GIB, KIB, MIB, ceil_div, round_up

_TASK_BYTES = 32 * MIB
_LARGEST_TASK_BYTES = 2 * GIB
_TASKS_WANTED = 10_000
_MOST_STEPS = 2_000
_CLASS_BYTES = MIB
_LANE_BYTES = 256 * KIB


def tasks(
    moves: Moves, files: Sequence[OutputFile], checker: Checker
) -> tuple[list[Task], list[Put]]:
    """The tasks, and the trailers to write after them."""
    total = sum(file.size for file in files)
    task_bytes = min(max(_TASK_BYTES, total // _TASKS_WANTED), _LARGEST_TASK_BYTES)
    steps: list[Step] = [
        sweep for group in moves.values() for move in group for sweep in sweeps(move, task_bytes)
    ]
    trailers = []
    for file in files:
        for index, part in enumerate(file.parts):
            if isinstance(part, Copy):
                steps += checker.copy(part.extent, part_extent(file, index))
            elif isinstance(part, Trailer):
                trailers.append(put_step(file, index, part))
            elif isinstance(part, bytes):
                steps.append(put_step(file, index, part))
    return pack(steps, task_bytes), trailers


def sweeps(move: Move, task_bytes: int = _TASK_BYTES) -> Iterator[Sweep]:
    """Cuts a whole move into sweeps of about `task_bytes`."""
    row_bytes = max(1, move.target.row_bytes)
    stride = _stride(move, move.swept_rows * row_bytes)
    depth = ceil_div(move.swept_rows, stride)
    task_bytes = max(task_bytes, min(move.lanes(stride) * _LANE_BYTES, _LARGEST_TASK_BYTES))
    residues_per_sweep = max(1, task_bytes // max(1, depth * row_bytes))
    pieces = max(1, depth * row_bytes // task_bytes)
    step = max(1, ceil_div(depth, pieces))
    if move.period(stride) <= step:
        step = round_up(step, move.period(stride))
    for residue in range(0, stride, residues_per_sweep):
        residues = range(residue, min(residue + residues_per_sweep, stride))
        for start in range(0, depth, step):
            yield Sweep(move, stride, residues, start, min(start + step, depth))


def _stride(move: Move, nbytes: int) -> int:
    """More classes mean longer ranges, until a class is too small to be worth a tile."""
    if move.in_order is None:
        return 1
    widest = move.widest_stride(move.target_layout.cores)
    return next(s for s in range(min(widest, nbytes // _CLASS_BYTES) or 1, 0, -1) if not widest % s)


def pack(steps: Iterable[Step], task_bytes: int = _TASK_BYTES) -> list[Task]:
    groups: list[list[Step]] = []
    filled = 0
    for step in steps:
        size = step.nbytes
        if not groups or filled + size > task_bytes or len(groups[-1]) >= _MOST_STEPS:
            groups.append([])
            filled = 0
        groups[-1].append(step)
        filled += size
    return [Task(group) for group in groups]
