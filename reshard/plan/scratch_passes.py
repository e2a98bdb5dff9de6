"""Extra passes through scratch files, for sources that one pass would read badly."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple

from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology
from reshard.model.output import Copy, OutputFile, deal_by_core
from reshard.model.target import Matrix, SlotSource
from reshard.model.tensor import Extent, Packed, Tensor
from reshard.plan.parts import matrix_tensors, part_extent
from reshard.plan.streaming import all_but_smallest
from reshard.plan.work import Move, Moves
from reshard.units import KIB, ceil_div

_MOST_REREADS = 2
_MOST_DISTANT_LANES = 64
_LEAST_LANE_BYTES = 256 * KIB


def unpack(
    tensors: Iterable[Tensor], scratch: str
) -> tuple[list[OutputFile], dict[Tensor, Tensor]]:
    """Files that each packed extent is decoded into, once, and the tensors as those hold them."""
    files: dict[tuple[str, int], OutputFile] = {}

    def raw(extent: Extent) -> Extent:
        if not isinstance(extent.file, Packed):
            return extent
        file = OutputFile(f"{scratch}/unpacked-{len(files)}", [Copy(extent)], "crc32c")
        return part_extent(files.setdefault(extent.address, file), 0)

    unpacked = {
        tensor: replace(
            tensor, chunks=tuple(replace(c, extent=raw(c.extent)) for c in tensor.chunks)
        )
        for tensor in dict.fromkeys(tensors)
        if tensor.packed
    }
    return list(files.values()), unpacked


class Detour(NamedTuple):
    first: Moves
    """The moves into a layout in between."""
    files: list[OutputFile]
    """The files that hold that layout."""
    second: Moves
    """All the moves that are left to do afterwards."""


def detour(moves: Moves, classes: Mapping[Matrix, int], prefix: str, memory: int) -> Detour:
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
        if move.in_order and move.kept_rows and move.contents.source in cores_between:
            between[move] = _layout_between(
                move, str(len(between)), cores_between[move.contents.source]
            )
    dealt = deal_by_core(matrix for matrix, _ in between.values())
    files = [OutputFile(f"{prefix}-{i}", parts, "crc32c") for i, parts in enumerate(dealt)]
    tensors = matrix_tensors(files)
    earlier, later = {}, {}
    for move, (matrix, layout) in between.items():
        as_stored = SlotSource(move.contents.source, matrix.dtype, move.contents.new_rows)
        earlier[matrix] = [
            replace(
                move,
                shape=layout.shape,
                contents=as_stored,
                target=tensors[matrix],
                target_layout=layout,
            )
        ]
        relayed = replace(move.contents, source=tensors[matrix])
        later[move] = replace(move, contents=relayed, source_layout=layout)
    second = {matrix: [later.get(move, move) for move in group] for matrix, group in moves.items()}
    return Detour(earlier, files, second)


def _cores_between(move: Move, classes: int | None, memory: int) -> int | None:
    """The cores of the layout in between, if any. `classes` is None unless streaming."""
    source, tensor, cores = move.in_order, move.contents.source, move.target_layout.cores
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
    assert move.contents.source and move.in_order
    width = min(move.kept_width, move.contents.source.shape[1])
    shape, depth = (move.kept_rows, width), ceil_div(move.kept_rows, cores)
    topology, padded = Topology(cores, 1), (depth * cores, width)
    matrix = Matrix("", name, "", move.contents.source.dtype, padded, topology)
    # Tables that are neighbours on the side with more cores then share tasks, and so requests.
    rotation = max(move.in_order, move.target_layout, key=lambda side: side.cores).rotation % cores
    return matrix, TableLayout(name, name, topology, shape, padded, depth, rotation=rotation)
