"""Tasks for files that can be written at any offset."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from reshard.layout.table import TableLayout
from reshard.model.output import Copy, OutputFile
from reshard.model.target import Initializer, SlotSource
from reshard.model.tensor import Tensor
from reshard.plan.checking import Checker
from reshard.plan.decoding import cuts_at_chunks
from reshard.plan.parts import part_extent
from reshard.plan.steps import Step
from reshard.plan.sweeps import Sweep
from reshard.plan.work import Move, Moves, Task
from reshard.units import GIB, KIB, MIB, ceil_div, round_up

_USUAL_TASK_BYTES = 32 * MIB
_DISTANT_TASK_BYTES = 64 * MIB
_MAPPED_SWEEP_BYTES = 128 * MIB
_LARGEST_TASK_BYTES = 2 * GIB
_FEWEST_TASKS = 32
_MOST_TASKS = 10_000
_MOST_STEPS = 2_000
_CLASS_BYTES = MIB
_LANE_BYTES = 256 * KIB


def tasks(moves: Moves, files: Sequence[OutputFile], checker: Checker) -> list[Task]:
    """Returns the tasks for the Rows and Copy parts. `FileSink` writes the others afterwards."""
    size = task_bytes(sum(file.size for file in files))
    steps: list[Step] = [
        sweep for group in moves.values() for move in group for sweep in sweeps(move, size)
    ]
    for file in files:
        for index, part in enumerate(file.parts):
            if isinstance(part, Copy):
                steps += checker.copy(part.extent, part_extent(file, index))
    return pack(steps)


def task_bytes(total: int) -> int:
    """Returns a task's size. It ignores the memory and the workers, which --resume may change."""
    usual = min(_USUAL_TASK_BYTES, max(MIB, total // _FEWEST_TASKS))
    return min(max(usual, total // _MOST_TASKS), _LARGEST_TASK_BYTES)


def sweeps(move: Move, size: int = _USUAL_TASK_BYTES) -> Iterator[Sweep]:
    """Cuts a whole move into sweeps of about `size` bytes."""
    row_bytes = max(1, move.target.row_bytes)
    stride = move.widest_stride(move.target_layout.cores) if move.in_order else 1
    if move.lookups:
        # Each tile under a row map may pass over the whole source, so let it be a large one.
        size = max(4 * size, _MAPPED_SWEEP_BYTES)
    elif not move.decodes:
        stride = worthwhile_stride(stride, move.swept_rows * row_bytes)
    depth = ceil_div(move.swept_rows, stride)
    size = max(size, min(move.lanes(stride) * _LANE_BYTES, _LARGEST_TASK_BYTES))
    # Where rows are decoded, the residue classes of all tables must take turns in stored order.
    residues_per_sweep = 1 if move.decodes else max(1, size // max(1, depth * row_bytes))
    step = max(1, ceil_div(depth, max(1, depth * row_bytes // size)))
    alignment = move.alignment(stride, step)
    step = round_up(step, alignment)
    cuts = [*range(0, depth, step), depth]
    if move.decodes and move.contents.source and move.in_order and move.in_order.cores == 1:
        cuts = cuts_at_chunks(move.contents.source, depth, step, alignment)
    for residue in range(0, stride, residues_per_sweep):
        residues = range(residue, min(residue + residues_per_sweep, stride))
        for start, stop in itertools.pairwise(cuts):
            yield Sweep(move, stride, residues, start, stop)


def partial_sweeps(move: Move, cores: range, depths: range, size: int) -> Iterator[Sweep]:
    """Cuts the rows at these depths of these target cores into sweeps that check nothing."""
    layout = move.target_layout
    stride = 1 if move.lookups else move.widest_stride(layout.cores)
    size = _MAPPED_SWEEP_BYTES if move.lookups else size
    lanes = layout.cores // stride
    step = ceil_div(size, max(1, min(lanes, len(cores)) * move.target.row_bytes))
    for residue in sorted({(core - layout.rotation) % stride for core in cores}):
        for top in depths[::step]:
            start, stop = top * lanes, min(top + step, depths.stop) * lanes
            yield Sweep(move, stride, range(residue, residue + 1), start, stop, cores, checks=False)


def checking(tensor: Tensor, layout: TableLayout) -> Iterator[Sweep]:
    """Yields sweeps that add up the checksums of one table's stored rows, and write nothing."""
    contents = SlotSource(tensor, tensor.dtype, Initializer("constant"))
    label = f"table {layout.name!r}"
    move = Move(label, layout.shape, 0, contents, layout, (), tensor, layout, checks=True)
    return (replace(sweep, cores=range(0)) for sweep in sweeps(move))


def worthwhile_stride(widest: int, nbytes: int) -> int:
    """Returns the largest divisor of `widest` that leaves each residue class a MiB or so."""
    return next(s for s in range(min(widest, nbytes // _CLASS_BYTES) or 1, 0, -1) if not widest % s)


def pack(steps: Sequence[Step]) -> list[Task]:
    """Puts consecutive steps into tasks of about one size.

    A step that decodes gets a task of its own, which `decoding.join_by_chunk` joins with others.
    """
    plain, decoding = [], []
    for step in steps:
        if step.compressed_rows():
            decoding.append(Task([step]))
        else:
            plain.append(step)
    sizes = [step.nbytes for step in plain]
    room = task_bytes(sum(sizes))
    if any(step.needs().stores for step in plain):
        # Only the reads of one task can be merged into one request.
        room = max(room, _DISTANT_TASK_BYTES)
    return [*decoding, *(Task(plain[group]) for group in fill_up(sizes, room))]


def fill_up(sizes: Sequence[int], room: int) -> Iterator[slice]:
    """Cuts a list into groups whose sizes add up to `room` at most, or that have one item."""
    start = filled = 0
    for index, size in enumerate(sizes):
        if index > start and (filled + size > room or index - start >= _MOST_STEPS):
            yield slice(start, index)
            start, filled = index, 0
        filled += size
    if sizes:
        yield slice(start, len(sizes))
