"""Tasks for object stores, where one task must write each object whole, front to back.

A task writes the files of every core in one class (equal modulo the number of classes) side by
side, since those cores draw on the same source cores. Each open file costs one upload buffer.
Where a file holds all the cores of a device, the task writes one class of cores after another.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence

from reshard.errors import RefusedError
from reshard.model.output import Copy, OutputFile, Rows
from reshard.model.target import Matrix
from reshard.plan.checking import Checker
from reshard.plan.parts import part_extent, put_step
from reshard.plan.steps import Step
from reshard.plan.sweeps import Sweep
from reshard.plan.work import Move, Moves, Task
from reshard.storage.base import Upload
from reshard.units import KIB, MIB, ceil_div, format_size, round_up

# S3 takes at most 10,000 parts, each of at least 5 MiB. Cloud Storage wants multiples of 256 KiB.
_SMALLEST_PART = 5 * MIB
_LARGEST_PART = 64 * MIB
_PART_MULTIPLE = 256 * KIB
_MOST_PARTS = 10_000
_LARGEST_OBJECT = 5 << 40
_MOST_OPEN_FILES = 256
# The parts of the memory that may go to all open uploads, and to objects sent in one piece.
_UPLOAD_SHARE = 5 / 8
_WHOLE_SHARE = 5 / 16
_NEGLIGIBLE_BYTES = 4 * MIB
_NEGLIGIBLE_SHARE = 1 / 256


def tasks(moves: Moves, files: Sequence[OutputFile], checker: Checker, memory: int) -> list[Task]:
    found = []
    for by_core in _file_sets(files):
        classes = _classes(moves, by_core, memory)
        for first in range(classes):
            cores = range(first, len(by_core), classes)
            uploads = {by_core[c].path: upload(by_core[c], len(cores), memory) for c in cores}
            found.append(Task(list(_steps(moves, by_core, cores, checker)), [uploads]))
    return found


def core_classes(moves: Moves, files: Sequence[OutputFile], memory: int) -> dict[Matrix, int]:
    """Returns in how many separate tasks, at most, the cores of each matrix are written."""
    found: dict[Matrix, int] = {}
    for by_core in _file_sets(files):
        classes = _classes(moves, by_core, memory)
        for part in _rows(by_core[0]):
            found[part.matrix] = max(classes * _cores_in(part), found.get(part.matrix, 1))
    return found


def all_but_smallest(moves: Iterable[Move], memory: int) -> list[Move]:
    """Leaves out the smallest moves: reading those several times costs less than avoiding it."""
    sizes = {move: move.kept_rows * move.source_row_bytes for move in moves}
    by_size = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[move] for move in by_size)
    negligible = max(min(_NEGLIGIBLE_BYTES, memory // 12), sum(sizes.values()) * _NEGLIGIBLE_SHARE)
    return [move for move, total in zip(by_size, totals, strict=True) if total > negligible]


def _rows(file: OutputFile) -> list[Rows]:
    return [part for part in file.parts if isinstance(part, Rows) and part.size]


def _depth(part: Rows) -> int:
    return part.matrix.shape[0] // part.matrix.cores


def _cores_in(part: Rows) -> int:
    return ceil_div(part.stop - part.start, _depth(part))


def _file_sets(files: Sequence[OutputFile]) -> list[list[OutputFile]]:
    """Groups the files that hold the same rows of different cores, in the order of the cores."""
    sets: dict[Hashable, dict[int, OutputFile]] = {}
    for file in files:
        places = [(p, *divmod(p.start, _depth(p) * _cores_in(p))) for p in _rows(file)]
        bands = tuple((part.matrix, depth, part.size) for part, _, depth in places)
        sets.setdefault(bands or file.path, {})[places[0][1] if places else 0] = file
    return [[by_core[core] for core in range(len(by_core))] for by_core in sets.values()]


def upload(file: OutputFile, side_by_side: int, memory: int) -> Upload:
    """Chooses the size of the parts of a file, of which so many are open at once."""
    # An object that goes up in one piece takes one request, and in two pieces up to four.
    if file.size <= min(memory * _WHOLE_SHARE / side_by_side, _LARGEST_PART):
        return Upload(file.size, max(file.size, 1))
    affordable = min(memory // 8 // side_by_side, _LARGEST_PART)
    # Rounding the count spares a last request for a few bytes of padding.
    even = ceil_div(file.size, min(max(1, round(file.size / max(1, affordable))), _MOST_PARTS))
    return Upload(file.size, round_up(max(even, _SMALLEST_PART), _PART_MULTIPLE))


def _classes(moves: Moves, by_core: Sequence[OutputFile], memory: int) -> int:
    """Returns the most classes with which each byte is read once, or more if buffers need that."""
    cores, largest = len(by_core), max(by_core, key=lambda file: file.size)
    if largest.size > _LARGEST_OBJECT:
        raise RefusedError(
            f"{largest.path} would be one object of {format_size(largest.size)}, and the limit is "
            f"{format_size(_LARGEST_OBJECT)}. Choose a format with several files, or a local path."
        )
    buffer = upload(largest, cores, memory).buffer_bytes
    fitting = min(int(memory * _UPLOAD_SHARE) // max(1, buffer), _MOST_OPEN_FILES)
    if not fitting:
        raise RefusedError(
            f"Uploading {largest.path} needs --memory of {format_size(buffer / _UPLOAD_SHARE)}, "
            f"but it is {format_size(memory)}."
        )
    group = [move for part in _rows(by_core[0]) for move in moves[part.matrix]]
    span = max(map(_cores_in, _rows(by_core[0])), default=1)
    large = all_but_smallest(group, memory) or group
    # Each class reads the whole of a row map.
    widest = math.gcd(*(1 if move.lookups else move.widest_stride(cores * span) for move in large))
    free = math.gcd(cores, widest // math.gcd(widest, span))
    return next(n for n in range(free, cores + 1, free) if not cores % n and cores // n <= fitting)


def _steps(
    moves: Moves, by_core: Sequence[OutputFile], cores: range, checker: Checker
) -> Iterator[Step]:
    """Yields steps that write these cores' files side by side, one Rows part of each at a time."""
    others = [_between_rows(by_core[core], checker) for core in cores]
    for band in _rows(by_core[0]):
        for steps in others:
            yield from next(steps)
        span = _cores_in(band)
        for first in range(cores.start * span, (cores.start + 1) * span):
            in_turn = range(first, cores.stop * span, cores.step * span)
            yield from filter(None, (_sweep(move, band, in_turn) for move in moves[band.matrix]))
    for steps in others:
        yield from next(steps)


def _between_rows(file: OutputFile, checker: Checker) -> Iterator[list[Step]]:
    """Yields the steps that come before each Rows part, and then those after the last."""
    steps: list[Step] = []
    for index, part in enumerate(file.parts):
        if isinstance(part, Copy):
            steps += checker.copy(part.extent, part_extent(file, index))
        elif not isinstance(part, Rows):
            steps.append(put_step(file, index, part))
        elif part.size:
            yield steps
            steps = []
    yield steps


def _sweep(move: Move, band: Rows, cores: range) -> Sweep | None:
    """Returns the sweep for the table's rows in the band on these cores, if it has any there."""
    layout = move.target_layout
    top = max(band.start - layout.offset, 0)
    bottom = min(band.stop - layout.offset, layout.rows_per_core)
    if top >= bottom:
        return None
    stride = move.widest_stride(cores.step)
    lanes, residue = layout.cores // stride, (cores.start - layout.rotation) % stride
    last = bottom == layout.rows_per_core
    stop = ceil_div(move.swept_rows, stride) if last else bottom * lanes
    residues = range(residue, residue + 1)
    return Sweep(move, stride, residues, top * lanes, stop, cores, checks=cores.start < stride)
