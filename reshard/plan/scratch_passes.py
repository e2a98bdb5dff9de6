"""Extra passes through scratch files, for sources that one pass would read badly."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from reshard import storage
from reshard.errors import listing
from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology
from reshard.model.output import Copy, OutputFile, Rows, deal_by_core
from reshard.model.target import Matrix, SlotSource
from reshard.model.tensor import Extent, Packed, Tensor
from reshard.plan.parts import matrix_tensors, part_extent
from reshard.plan.streaming import all_but_smallest
from reshard.plan.work import Move, Moves
from reshard.units import KIB, ceil_div

_MOST_REREADS = 2
_MOST_DISTANT_LANES = 64
_LEAST_LANE_BYTES = 256 * KIB
# Threads that write to one file wait for each other, and a reader keeps only a few files open.
_MOST_LOCAL_FILES = 16


class Scratch:
    """Names the scratch files of one plan, and collects the reasons for them."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.distant = bool(folder) and not storage.store_for(folder).seekable
        """Whether each file must be uploaded from front to back."""
        self.reasons: list[str] = []
        self.extents: list[Extent] = []
        """Those of the allocated matrices, which must each be read once."""
        self._allocated = 0

    def start_over(self) -> None:
        """Forgets a plan that was given up."""
        self.reasons, self.extents, self._allocated = [], [], 0

    def new_name(self) -> str:
        self._allocated += 1
        return f"shuffle{self._allocated}"

    def path(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def reserve(self, nbytes: int) -> bool:
        """Returns whether a pass that is only meant to save time may take this much space."""
        return True

    def allocate(
        self, dtype: str, width: int, heights: Sequence[int]
    ) -> tuple[Tensor, list[OutputFile]]:
        """Returns a new matrix with a chunk for each height, and the files that will hold it."""
        name = self.new_name()
        matrix = Matrix("", name, "", dtype, (sum(heights), width), None)
        cuts = itertools.pairwise(itertools.accumulate(heights, initial=0))
        parts = [Rows(matrix, top, bottom) for top, bottom in cuts if top < bottom]
        count = len(parts) if self.distant else min(len(parts), _MOST_LOCAL_FILES)
        files = [
            OutputFile(self.path(f"{name}-{index}"), parts[index::count], "crc32c")
            for index in range(count)
        ]
        empty = Tensor(name, dtype, matrix.itemsize, matrix.shape, ())
        tensor = matrix_tensors(files).get(matrix, empty)
        self.extents += [chunk.extent for chunk in tensor.chunks]
        return tensor, files


def unpack(
    tensors: Iterable[Tensor], scratch: Scratch
) -> tuple[list[OutputFile], dict[Tensor, Tensor]]:
    """Returns files to decode these compressed tensors into, and the tensors as those hold them."""
    files: dict[tuple[str, int], OutputFile] = {}

    def raw(extent: Extent) -> Extent:
        if not isinstance(extent.file, Packed):
            return extent
        file = OutputFile(scratch.path(f"unpacked-{len(files)}"), [Copy(extent)], "crc32c")
        return part_extent(files.setdefault(extent.address, file), 0)

    unpacked = {
        tensor: replace(
            tensor, chunks=tuple(replace(c, extent=raw(c.extent)) for c in tensor.chunks)
        )
        for tensor in tensors
    }
    if unpacked:
        scratch.reasons.append(
            f"The compressed chunks of {listing(tensor.key for tensor in unpacked)} cannot be "
            "decoded in step: the cores in a chunk do not divide both core counts, too many chunks "
            "feed each core for this --memory, or the tables are too small."
        )
    return list(files.values()), unpacked


class Detour(NamedTuple):
    first: Moves
    """The moves into a layout in between."""
    files: list[OutputFile]
    """The files that hold that layout."""
    second: Moves
    """All the moves that are left to do afterwards."""


def detour(
    moves: Moves, classes: Mapping[Matrix, int], scratch: Scratch, prefix: str, memory: int
) -> Detour:
    """Sends the moves that would reread their source, or read it in crumbs, through two passes."""
    every_move = {move: matrix for matrix, group in moves.items() for move in group}
    # The tables of one stored stack go together, or each pass would read all of it to check it.
    cores_between = {
        move.contents.source: cores
        for move in all_but_smallest(every_move, memory)
        if (cores := _cores_between(move, classes.get(every_move[move]), memory))
    }
    between: dict[Move, tuple[Matrix, TableLayout]] = {}
    for move in every_move:
        if move.kept_rows and move.contents.source in cores_between:
            between[move] = _layout_between(
                move, str(len(between)), cores_between[move.contents.source]
            )
    dealt = deal_by_core(matrix for matrix, _ in between.values())
    files = [
        OutputFile(scratch.path(f"{prefix}-{i}"), parts, "crc32c") for i, parts in enumerate(dealt)
    ]
    if files:
        scratch.reasons.append(
            "The core counts differ so much that one pass would make too many requests, or keep "
            "too many uploads open."
        )
    tensors = matrix_tensors(files)
    earlier, later = {}, {}
    for move, (matrix, layout) in between.items():
        first = replace(move, shape=layout.shape, target=tensors[matrix], target_layout=layout)
        then = replace(move, source_layout=layout, lookups=(), row_index=None)
        as_stored = SlotSource(move.contents.source, matrix.dtype, move.contents.new_rows)
        if move.lookups:
            # Only the map knows which rows are new, so the first pass makes all the edits.
            edited = replace(as_stored, source=tensors[matrix], padding=move.contents.padding)
            earlier[matrix] = [replace(first, contents=replace(move.contents, coding=None))]
            edited = replace(edited, coding=move.contents.coding)
            later[move] = replace(then, contents=edited, kept_rows=move.shape[0])
        else:
            earlier[matrix] = [replace(first, contents=as_stored)]
            later[move] = replace(then, contents=replace(move.contents, source=tensors[matrix]))
    second = {matrix: [later.get(move, move) for move in group] for matrix, group in moves.items()}
    return Detour(earlier, files, second)


def _cores_between(move: Move, classes: int | None, memory: int) -> int | None:
    """Returns the cores of the layout in between, if any. `classes` is None unless streaming."""
    source, tensor, cores = move.in_order, move.contents.source, move.target_layout.cores
    if move.lookups and classes and _MOST_REREADS < classes < cores:
        # Each class of cores reads the whole map.
        return classes if classes * move.lookups[0].itemsize > move.source_row_bytes else None
    if not (source and tensor):
        return None
    shared = move.widest_stride(classes or cores)
    if classes and classes // shared > _MOST_REREADS and classes < cores:
        return classes
    lanes = source.cores // shared
    if tensor.distant and lanes > min(_MOST_DISTANT_LANES, max(3, memory // _LEAST_LANE_BYTES)):
        # Two gathers from few cores each make far fewer requests than one from many.
        factor = next(f for f in range(math.isqrt(lanes), 0, -1) if not lanes % f)
        return shared * factor if factor > 1 else None
    return None


def _layout_between(move: Move, name: str, cores: int) -> tuple[Matrix, TableLayout]:
    source = move.contents.source
    assert source
    shape, dtype = (move.kept_rows, min(move.kept_width, source.shape[1])), source.dtype
    if move.lookups:
        shape, dtype = move.shape, move.contents.dtype
    depth = ceil_div(shape[0], cores)
    topology, padded = Topology(cores, 1), (depth * cores, shape[1])
    matrix = Matrix("", name, "", dtype, padded, topology)
    # Tables that are neighbours on the side with more cores then share tasks, and so requests.
    sides = filter(None, (move.in_order, move.target_layout))
    rotation = max(sides, key=lambda side: side.cores).rotation % cores
    return matrix, TableLayout(name, name, topology, shape, padded, depth, rotation=rotation)
