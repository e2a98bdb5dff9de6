"""Tasks for files that can be written at any offset."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from reshard.model.output import Copy, OutputFile, Trailer
from reshard.plan.checking import Checker
from reshard.plan.parts import part_extent, put_step
from reshard.plan.steps import Put, Step
from reshard.plan.sweeps import Sweep
from reshard.plan.work import Move, Moves, Task
from reshard.units import GIB, KIB, MIB, ceil_div, round_up

_USUAL_TASK_BYTES = 32 * MIB
_DISTANT_TASK_BYTES = 64 * MIB
_LARGEST_TASK_BYTES = 2 * GIB
_FEWEST_TASKS = 32
_MOST_TASKS = 10_000
_MOST_STEPS = 2_000
_CLASS_BYTES = MIB
_LANE_BYTES = 256 * KIB


def tasks(
    moves: Moves, files: Sequence[OutputFile], checker: Checker
) -> tuple[list[Task], list[Put]]:
    """The tasks, and the trailers to write after them."""
    size = task_bytes(sum(file.size for file in files))
    steps: list[Step] = [
        sweep for group in moves.values() for move in group for sweep in sweeps(move, size)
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
    return pack(steps), trailers


def task_bytes(total: int) -> int:
    """It depends on neither the memory nor the workers, so a resumed run may change those."""
    usual = min(_USUAL_TASK_BYTES, max(MIB, total // _FEWEST_TASKS))
    return min(max(usual, total // _MOST_TASKS), _LARGEST_TASK_BYTES)


def sweeps(move: Move, size: int = _USUAL_TASK_BYTES) -> Iterator[Sweep]:
    """Cuts a whole move into sweeps of about `size` bytes."""
    row_bytes = max(1, move.target.row_bytes)
    stride = 1
    if move.in_order:
        widest = move.widest_stride(move.target_layout.cores)
        stride = worthwhile_stride(widest, move.swept_rows * row_bytes)
    elif move.lookups:
        # Each tile under a row map may pass over the whole source, so let it be a large one.
        size *= 4
    depth = ceil_div(move.swept_rows, stride)
    size = max(size, min(move.lanes(stride) * _LANE_BYTES, _LARGEST_TASK_BYTES))
    residues_per_sweep = max(1, size // max(1, depth * row_bytes))
    step = max(1, ceil_div(depth, max(1, depth * row_bytes // size)))
    step = round_up(step, move.alignment(stride, step))
    for residue in range(0, stride, residues_per_sweep):
        residues = range(residue, min(residue + residues_per_sweep, stride))
        for start in range(0, depth, step):
            yield Sweep(move, stride, residues, start, min(start + step, depth))


def worthwhile_stride(widest: int, nbytes: int) -> int:
    """A divisor of `widest`. More residue classes mean longer ranges, until each is too small."""
    return next(s for s in range(min(widest, nbytes // _CLASS_BYTES) or 1, 0, -1) if not widest % s)


def pack(steps: Sequence[Step]) -> list[Task]:
    """Puts consecutive steps into tasks of about one size."""
    groups: list[list[Step]] = []
    sizes = [step.nbytes for step in steps]
    filled, room = 0, task_bytes(sum(sizes))
    if any(step.needs().stores for step in steps):
        # Only the reads of one task can be merged into one request.
        room = max(room, _DISTANT_TASK_BYTES)
    for step, size in zip(steps, sizes, strict=True):
        if not groups or filled + size > room or len(groups[-1]) >= _MOST_STEPS:
            groups.append([])
            filled = 0
        groups[-1].append(step)
        filled += size
    return [Task(group) for group in groups]
