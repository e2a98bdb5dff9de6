"""The steps that move rows, and how they are cut into tiles that fit in memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from reshard.errors import DamagedError
from reshard.layout.table import Run, TableLayout
from reshard.model.tensor import Tensor
from reshard.plan.shuffle_steps import Reply
from reshard.plan.steps import ExtentSpan, Ids, Needs, Picks, Step, distant_stores, row_spans
from reshard.plan.work import Move
from reshard.units import KIB, MIB, ceil_div, round_up

if TYPE_CHECKING:
    from reshard.engine.reader import Reader

# Smaller tiles and pieces would suit the cache better, but spend more time holding the GIL.
_TILE_BYTES = 4 * MIB
_PIECE_BYTES = MIB
_RANGE_BYTES = 512 * KIB
_REQUEST_BYTES = MIB
_DISTANT_MAPPED_TILE_BYTES = 96 * MIB
_MAP_BLOCK_ROWS = 1 << 16
# What a row costs beside its cells: in a tile, in a tile under a row map, and in a piece.
_INDEX_BYTES = 16
_LOOKUP_BYTES = 100
_ID_BYTES = 40
# What a cell costs while it is quantized: four float32 copies, at most.
_QUANTIZING_BYTES = 16


class Tile(NamedTuple):
    """The logical rows `residue + stride * j`, for j in [start, stop)."""

    stride: int
    residue: int
    start: int
    stop: int


def _tile_bytes_per_row(move: Move) -> int:
    return move.source_row_bytes + (_LOOKUP_BYTES if move.lookups else _INDEX_BYTES)


def piece_bytes_per_row(move: Move) -> int:
    """Returns the memory that a row needs from the gather to the write."""
    converted = 0 if move.keeps_row_format else move.target.row_bytes
    masks = 3 * move.shape[1] if converted or move.contents.floor else 0
    quantizing = _QUANTIZING_BYTES * move.shape[1] if move.contents.coding else 0
    return move.source_row_bytes + converted + masks + quantizing + _ID_BYTES


def piece_rows(move: Move, budget: int) -> int:
    """Returns how many rows to gather at a time: so few that they stay in cache until written."""
    row_bytes = 4 * move.shape[1] if move.contents.coding else move.target.row_bytes
    in_cache = _PIECE_BYTES // max(1, row_bytes)
    return max(1, min(in_cache, budget // 4 // piece_bytes_per_row(move)))


@dataclass(frozen=True)
class MappedTile(Picks):
    """The source's rows for the logical rows `first + period * depth`, by first and by depth."""

    label: str = field(compare=False)
    lookups: tuple[Tensor, ...]
    row_index: Tensor | None
    kept_rows: int
    period: int
    firsts: tuple[int, ...]
    depths: range

    @property
    def count(self) -> int:
        return len(self.firsts) * len(self.depths)

    def positions(self, reader: Reader) -> Ids:
        positions = np.empty((len(self.firsts), len(self.depths)), np.int64)
        step = max(1, min(_MAP_BLOCK_ROWS, self.count) // self.period)
        for top in range(0, len(self.depths), step):
            positions[:, top : top + step] = self._look_up(reader, self.depths[top : top + step]).T
        return positions.reshape(-1)

    def _look_up(self, reader: Reader, depths: range) -> Ids:
        """Returns the positions by depth and by first."""
        lookup, *later = self.lookups
        start, stop = (min(d * self.period, self.kept_rows) for d in (depths.start, depths.stop))
        stored = reader.rows(lookup, start, stop).view(lookup.dtype).reshape(-1)
        rows = np.full(len(depths) * self.period, -1, np.int64)
        rows[: len(stored)] = self._require_stored(lookup, stored, is_last=not later)
        rows = rows.reshape(len(depths), self.period).take(self.firsts, axis=1)
        for lookup in later:
            found = reader.take(lookup, rows[rows >= 0])
            rows[rows >= 0] = self._require_stored(lookup, found, is_last=lookup is later[-1])
        positions = self.layout.locate(rows)
        positions[rows < 0] = -1
        return positions

    def _require_stored(self, lookup: Tensor, rows: Ids, is_last: bool) -> Ids:
        beyond = is_last and len(rows) and rows.max() >= self.layout.shape[0]
        if lookup is self.row_index and (beyond or (rows < 0).any()):
            raise DamagedError(
                f"{lookup.key!r} names rows that {self.label} does not have. Save it again."
            )
        if beyond:
            raise DamagedError(f"The row map of {self.label} changed while it was in use.")
        return rows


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
    replies: Sequence[Reply | None] = ()
    """Where a shuffle leaves the rows of each tile."""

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
        stores = distant_stores([source.chunks[0].extent]) if source and source.distant else None
        lanes = self._written_lanes if move.lookups else move.lanes(self.stride)
        smallest_tile = lanes * _tile_bytes_per_row(move)
        # Under a row map, the number of requests falls as the tiles grow.
        wants_large_tiles = source and move.lookups and (source.distant or move.target.distant)
        return Needs(
            least_bytes=4 * (smallest_tile + piece_bytes_per_row(move)),
            subject=f"Moving {move.label}",
            foreseeable=not source or bool(layout and source.row_starts),
            stores=stores or frozenset(),
            window_bytes=layout.cores // self.stride * _REQUEST_BYTES if layout and stores else 0,
            wanted_bytes=min(_DISTANT_MAPPED_TILE_BYTES, self.nbytes) if wants_large_tiles else 0,
        )

    @property
    def _written_lanes(self) -> int:
        lanes = self.move.target_layout.cores // self.stride
        return lanes if self.cores is None else max(1, min(lanes, len(self.cores)))

    def tiles(self, budget: int) -> Iterator[Tile]:
        rows = self._tile_rows(budget)
        for residue in self.residues:
            for start in range(self.start, self.stop, rows):
                yield Tile(self.stride, residue, start, min(start + rows, self.stop))

    def _tile_rows(self, budget: int) -> int:
        move, source, lanes = self.move, self.move.contents.source, self.move.lanes(self.stride)
        room = budget - piece_rows(move, budget) * piece_bytes_per_row(move)
        fitting = room // _tile_bytes_per_row(move)
        if move.lookups:
            # Scattered reads gain from the largest tiles, so the last is no smaller than the rest.
            rows = max(1, self.stop - self.start)
            count = ceil_div(rows, fitting // self._written_lanes * lanes)
            return round_up(ceil_div(rows, count), lanes)
        # A tile that ends between two source cores has up to two more rows on each of them.
        rows = fitting - 2 * lanes
        # Requests gain from the largest tiles. Other reads do best with one that stays in cache.
        if not (source and source.distant and not source.packed):
            wanted = max(_TILE_BYTES, lanes * _RANGE_BYTES)
            row_bytes = max(move.source_row_bytes, move.target.row_bytes, 1)
            rows = min(rows, max(lanes, wanted // row_bytes))
        return rows - rows % move.alignment(self.stride, rows)

    def source_runs(self, tile: Tile) -> list[Run]:
        return list(self.move.in_order.runs(*tile)) if self.move.in_order else []

    def target_runs(self, tile: Tile) -> list[Run]:
        """Returns the runs that the tile writes, which all have one depth and one length."""
        layout = self.move.target_layout
        return [
            run
            for run in layout.runs(*tile)
            if self.cores is None or run.row // layout.stack_rows_per_core in self.cores
        ]

    def reads(self, budget: int) -> Iterator[ExtentSpan]:
        if source := self.move.contents.source:
            for tile in self.tiles(budget):
                for run in self.source_runs(tile):
                    yield from row_spans(source, run.row, run.rows)

    def compressed_rows(self) -> Sequence[tuple[Tensor, range]]:
        if not (self.move.decodes and (source := self.move.contents.source)):
            return ()
        tiles = (Tile(self.stride, residue, self.start, self.stop) for residue in self.residues)
        runs = (run for tile in tiles for run in self.source_runs(tile))
        return [(source, range(run.row, run.row + run.rows)) for run in runs]

    def picks(self, budget: int) -> Sequence[Picks]:
        tiles = self.tiles(budget) if self.move.lookups else ()
        return [self.mapped(tile, runs) for tile in tiles if (runs := self.target_runs(tile))]

    def mapped(self, tile: Tile, runs: Sequence[Run]) -> MappedTile:
        move = self.move
        assert move.contents.source and move.source_layout
        return MappedTile(
            tensor=move.contents.source,
            layout=move.source_layout,
            label=move.label,
            lookups=move.lookups,
            row_index=move.row_index,
            kept_rows=move.kept_rows,
            period=move.target_layout.cores,
            firsts=tuple(tile.residue + tile.stride * run.lane for run in runs),
            depths=range(runs[0].depth, runs[0].depth + runs[0].rows),
        )

    def served(self, budget: int, replies: Sequence[Reply | None]) -> Sweep:
        return replace(self, replies=replies)


@dataclass(frozen=True)
class Batch(Step):
    """Whole small tables that are neighbours in both stacks, and so share their reads and writes.

    Alone, each would take a short read from every source core and a short write to every target.
    """

    sweeps: Sequence[Sweep]

    @property
    def nbytes(self) -> int:
        return sum(sweep.nbytes for sweep in self.sweeps)

    def compressed_rows(self) -> Sequence[tuple[Tensor, range]]:
        # It reads the cores one after another, which decodes all that lies between.
        runs = [run for sweep in self.sweeps for run in sweep.compressed_rows()]
        if not runs:
            return ()
        start, stop = min(rows.start for _, rows in runs), max(rows.stop for _, rows in runs)
        return [(runs[0][0], range(start, stop))]


def are_neighbours(first: Move, second: Move) -> bool:
    def adjoin(one: TableLayout | None, other: TableLayout | None) -> bool:
        return bool(one and other and one.offset + one.rows_per_core == other.offset)

    return (
        (first.contents.source, first.target, first.checks)
        == (second.contents.source, second.target, second.checks)
        and adjoin(first.in_order, second.in_order)
        and adjoin(first.target_layout, second.target_layout)
    )
