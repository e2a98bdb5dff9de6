"""The steps that move rows, and how they are cut into tiles that fit in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from reshard.layout.table import Run, TableLayout
from reshard.plan.steps import Needs, Span, Step, distant_stores, row_spans
from reshard.plan.work import Move
from reshard.units import KIB, MIB, ceil_div

# Smaller tiles and pieces would suit the cache better, but spend more time holding the GIL.
_TILE_BYTES = 4 * MIB
_PIECE_BYTES = MIB
_RANGE_BYTES = 512 * KIB
_REQUEST_BYTES = MIB
# What a row costs beside its cells: in a tile, in a tile under a row map, and in a piece.
_INDEX_BYTES = 16
_LOOKUP_BYTES = 100
_ID_BYTES = 40


class Tile(NamedTuple):
    """The logical rows `residue + stride * j`, for j in [start, stop)."""

    stride: int
    residue: int
    start: int
    stop: int


def _tile_bytes_per_row(move: Move) -> int:
    return move.source_row_bytes + (_LOOKUP_BYTES if move.lookups else _INDEX_BYTES)


def piece_bytes_per_row(move: Move) -> int:
    """The memory that a row needs from the gather to the write."""
    converted = 0 if move.keeps_row_format else move.target.row_bytes
    masks = 3 * move.shape[1] if converted or move.contents.floor else 0
    return move.source_row_bytes + converted + masks + _ID_BYTES


def piece_rows(move: Move, budget: int) -> int:
    """How many rows are gathered at a time: so few that they stay in cache until written."""
    in_cache = _PIECE_BYTES // max(1, move.target.row_bytes)
    return max(1, min(in_cache, budget // 4 // piece_bytes_per_row(move)))


@dataclass(frozen=True)
class Sweep(Step):
    """Moves the logical rows `residue + stride * j`, for each residue and j in [start, stop)."""

    move: Move
    stride: int
    residues: range
    start: int
    stop: int
    cores: range | None = None
    """If given, only these target cores are written."""
    checks: bool = True
    """False where another sweep checksums the same source rows."""

    @property
    def is_whole(self) -> bool:
        """Whether it does all that its move asks."""
        rows = len(self.residues) * (self.stop - self.start)
        every_class = len(self.residues) == self.stride and self.cores is None
        return every_class and self.checks and not self.start and rows >= self.move.swept_rows

    @property
    def nbytes(self) -> int:
        share = len(self.cores) / (self.move.target_layout.cores / self.stride) if self.cores else 1
        rows = len(self.residues) * (self.stop - self.start)
        return math.ceil(rows * self.move.target.row_bytes * min(1, share))

    def needs(self) -> Needs:
        move, source, layout = self.move, self.move.contents.source, self.move.in_order
        stores = distant_stores(chunk.extent for chunk in source.chunks[:1]) if source else None
        smallest_tile = move.lanes(self.stride) * _tile_bytes_per_row(move)
        return Needs(
            least_bytes=4 * (smallest_tile + piece_bytes_per_row(move)),
            subject=f"Moving {move.label}",
            foreseeable=not source or bool(layout and source.row_starts),
            stores=stores or frozenset(),
            window_bytes=layout.cores // self.stride * _REQUEST_BYTES if layout and stores else 0,
        )

    def tiles(self, budget: int) -> Iterator[Tile]:
        move, source, lanes = self.move, self.move.contents.source, self.move.lanes(self.stride)
        room = budget - piece_rows(move, budget) * piece_bytes_per_row(move)
        # A tile that ends between two source cores has up to two more rows on each of them.
        rows = room // _tile_bytes_per_row(move) - 2 * lanes
        # Scattered and distant reads gain from the largest tiles. Others do best in the cache.
        if not (move.lookups or (source and source.distant)):
            wanted = max(_TILE_BYTES, lanes * _RANGE_BYTES)
            row_bytes = max(move.source_row_bytes, move.target.row_bytes, 1)
            rows = min(rows, max(lanes, wanted // row_bytes))
        rows -= rows % move.alignment(self.stride, rows)
        for residue in self.residues:
            for start in range(self.start, self.stop, rows):
                yield Tile(self.stride, residue, start, min(start + rows, self.stop))

    def source_runs(self, tile: Tile) -> list[Run]:
        return list(self.move.in_order.runs(*tile)) if self.move.in_order else []

    def target_runs(self, tile: Tile) -> list[Run]:
        """They all start at one depth and have one length."""
        layout = self.move.target_layout
        return [
            run
            for run in layout.runs(*tile)
            if self.cores is None or run.row // layout.stack_rows_per_core in self.cores
        ]

    def reads(self, budget: int) -> Iterator[Span]:
        if source := self.move.contents.source:
            for tile in self.tiles(budget):
                for run in self.source_runs(tile):
                    yield from row_spans(source, run.row, run.rows)


def sweeps_to_cores(move: Move, cores: range) -> list[Sweep]:
    """The sweeps that fill these cores of the target, and check nothing."""
    layout = move.target_layout
    stride = move.widest_stride(layout.cores)
    stop = ceil_div(layout.padded_shape[0], stride)
    residues = sorted({(core - layout.rotation) % stride for core in cores})
    return [Sweep(move, stride, range(r, r + 1), 0, stop, cores, checks=False) for r in residues]


@dataclass(frozen=True)
class Batch(Step):
    """Whole small tables that are neighbours in both stacks, and so share their reads and writes.

    Alone, each would take a short read from every source core and a short write to every target.
    """

    sweeps: Sequence[Sweep]

    @property
    def nbytes(self) -> int:
        return sum(sweep.nbytes for sweep in self.sweeps)


def are_neighbours(first: Move, second: Move) -> bool:
    def adjoin(one: TableLayout | None, other: TableLayout | None) -> bool:
        return bool(one and other and one.offset + one.rows_per_core == other.offset)

    return (
        (first.contents.source, first.target, first.checks)
        == (second.contents.source, second.target, second.checks)
        and adjoin(first.in_order, second.in_order)
        and adjoin(first.target_layout, second.target_layout)
    )
