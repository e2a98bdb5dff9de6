"""Runs the steps of a shuffle, and takes scattered rows with or without one.

Scratch files are not synced, so an index that is read from one may be junk. Every lookup therefore
clips, and the files' checksums fail the run afterwards.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reshard.engine.reader import Reader, flat
from reshard.errors import DamagedError
from reshard.model.tensor import Array
from reshard.plan.shuffle_steps import Gather, Merge, Reply, Runs, ShuffleStep, Sort
from reshard.plan.steps import Ids, Picks
from reshard.storage import interruption
from reshard.units import MIB

_PIECE_BYTES = MIB
_BYTES_PER_KEY = 16


class Picked(NamedTuple):
    """The bytes of the rows that some picks name."""

    rows: NDArray[np.uint8]
    places: Array | None
    """Where in `rows` each pick is, or None if they are in order."""
    missing: NDArray[np.bool_]
    """Which picks name no row. Their bytes are junk."""

    def take(self, picks: slice, out: NDArray[np.uint8] | None = None) -> NDArray[np.uint8]:
        """Returns the rows of these picks, in `out` if they have to be copied."""
        if self.places is None:
            return self.rows[picks]
        # Any mode but "raise" writes straight into `out`.
        return self.rows.take(self.places[picks], axis=0, out=out, mode="clip")


def pick(reader: Reader, picks: Picks, reply: Reply | None, room: Array | None) -> Picked:
    """Reads the rows from where a shuffle left them, or else from the table.

    `room` is a buffer to reuse, with a row for each pick.
    """
    if room is None:
        room = np.empty((picks.count, picks.tensor.row_bytes), np.uint8)
    if reply:
        return _receive(reader, reply, room)
    positions = picks.positions(reader)
    places = np.flatnonzero(positions >= 0)
    reader.take_into(picks.tensor, positions[places], room, places)
    return Picked(room, None, positions < 0)


def run(step: ShuffleStep, reader: Reader, budget: int) -> Iterator[Array]:
    """Yields what the step writes, a piece at a time. Each piece may overwrite the last."""
    match step:
        case Sort():
            return _sort(step, reader)
        case Gather():
            return _gather(step, reader, budget)
        case Merge():
            return _merge(step, reader, budget)
    raise AssertionError(step)


def _sort(step: Sort, reader: Reader) -> Iterator[Array]:
    regions = step.counts.shape[1]
    keys = np.empty(step.counts.sum(), step.dtype)
    # The keys go region by region, and within a region request by request.
    starts = np.cumsum(step.counts.T).reshape(regions, -1).T - step.counts
    for request, counts, firsts in zip(step.requests, step.counts, starts, strict=True):
        interruption.check()
        if isinstance(request, Runs):
            numbers = _read_indexes(reader, request).astype(np.int64)
        else:
            numbers = step.blocks.numbers(request.positions(reader), regions * step.region_rows)
        region = numbers // step.region_rows
        if not np.array_equal(
            np.bincount(region.clip(0, regions), None, regions)[:regions], counts
        ):
            name = step.blocks.layout.name
            raise DamagedError(f"The row map of table {name!r} changed while it was in use.")
        # NumPy sorts 16-bit keys in linear time.
        order = region.astype(np.uint16).argsort(kind="stable")
        region *= step.region_rows
        numbers -= region
        in_order = numbers.astype(step.dtype).take(order[: counts.sum()])
        _spread(in_order, counts, firsts, keys)
        places = np.empty(len(order), step.dtype)
        places[order] = np.arange(len(order), dtype=step.dtype)
        yield places
    yield keys


def _spread(items: Array, counts: Ids, starts: Ids, into: Array) -> None:
    """Copies consecutive runs of the items, each to its start."""
    done = 0
    for start, count in zip(starts.tolist(), counts.tolist(), strict=True):
        into[start : start + count] = items[done : done + count]
        done += count


def _gather(step: Gather, reader: Reader, budget: int) -> Iterator[Array]:
    sizes = np.array([len(rows) for rows in step.stack_rows], np.int64)
    block = np.empty((sizes.sum(), step.tensor.row_bytes), np.uint8)
    starts = np.array([rows.start for rows in step.stack_rows], np.int64)
    _read(reader, Runs(step.tensor, starts, sizes), block, step.checks)
    at_once = max(1, budget // _BYTES_PER_KEY // 2)
    for top in range(0, step.height, at_once):
        keys = _read_indexes(reader, step.keys.part(top, top + at_once))
        yield from _in_pieces(block, keys, budget)


def _merge(step: Merge, reader: Reader, budget: int) -> Iterator[Array]:
    room = np.empty((step.height, step.reply.rows.tensor.row_bytes), np.uint8)
    picked = _receive(reader, step.reply, room)
    assert picked.places is not None
    return _in_pieces(picked.rows, picked.places, budget)


def _in_pieces(rows: Array, places: Array, budget: int) -> Iterator[Array]:
    """Yields the rows at these places, so few at a time that they stay in cache until written."""
    step = max(1, min(_PIECE_BYTES, budget // 8) // (rows.shape[1] + 8))
    piece = np.empty((min(step, len(places)), rows.shape[1]), np.uint8)
    for top in range(0, len(places), step):
        interruption.check()
        some = places[top : top + step]
        yield rows.take(some, axis=0, out=piece[: len(some)], mode="clip")


def _receive(reader: Reader, reply: Reply, room: Array) -> Picked:
    places = _read_indexes(reader, reply.places)
    _read(reader, reply.rows, room, checks=True)
    return Picked(room, places, places >= reply.rows.rows)


def _read_indexes(reader: Reader, runs: Runs) -> Array:
    indexes = np.empty(runs.rows, runs.tensor.dtype)
    _read(reader, runs, indexes, checks=True)
    return indexes


def _read(reader: Reader, runs: Runs, into: Array, checks: bool) -> None:
    view, wanted = flat(into), np.flatnonzero(runs.counts)
    ends = (np.cumsum(runs.counts[wanted]) * runs.tensor.row_bytes).tolist()
    places = zip(runs.starts[wanted].tolist(), [0, *ends], ends, strict=False)
    reader.read_runs(runs.tensor, [(row, view[start:stop]) for row, start, stop in places], checks)
