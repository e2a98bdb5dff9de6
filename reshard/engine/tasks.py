"""Runs one task, wherever it has been sent."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from reshard.engine import batches, read_ahead
from reshard.engine.checksums import Ledger, Share
from reshard.engine.mover import Mover
from reshard.engine.reader import Reader
from reshard.engine.writer import Writer
from reshard.plan.work import Put, Sweep, Task, Transfer
from reshard.storage import interruption
from reshard.storage.base import TransientError
from reshard.storage.retry import back_off
from reshard.units import MIB

_RESTARTS = 2
# Of the budget beside the uploads. The rest is for the connections' own buffers.
_WINDOWS_IN_BUDGET = 3
_TILES_IN_BUDGET = 12
_LEAST_LOCAL_BUDGET = MIB
_LEAST_BESIDE_UPLOADS = 16 * MIB


@dataclass(frozen=True)
class Outcome:
    """All that returns from a task."""

    read: list[Share]
    written: list[Share]


def least_budget(task: Task) -> int:
    """With less than this for each, fewer workers do better than more."""
    window = read_ahead.wanted_window(task.steps)
    reading = window and min(window, task.nbytes) * _WINDOWS_IN_BUDGET
    least = _LEAST_BESIDE_UPLOADS if task.uploads else _LEAST_LOCAL_BUDGET
    return task.upload_bytes + max(reading, least)


def scratch_bytes(budget: int) -> int:
    """The part of a worker's budget that its reader may use on the side."""
    return min(budget // 16, 8 * MIB)


def tile_budget(task: Task, budget: int) -> int:
    return budget - task.upload_bytes - 2 * scratch_bytes(budget)


def run_task(task: Task, budget: int) -> Outcome:
    """Uses about `budget` bytes. If an upload fails, its objects start again from the front."""
    for attempt in range(_RESTARTS):
        try:
            return _attempt(task, budget)
        except TransientError as fault:
            time.sleep(back_off(attempt, fault))
    return _attempt(task, budget)


def _open_reader(task: Task, budget: int) -> tuple[Reader, int]:
    """Also gives the budget that is left for tiles. Two windows of read-ahead take most of it."""
    room = budget - task.upload_bytes
    tile = room // _TILES_IN_BUDGET
    ahead = read_ahead.readers(task.steps, tile, window_bytes=room // _WINDOWS_IN_BUDGET)
    return Reader(scratch_bytes(budget), ahead), tile if ahead else tile_budget(task, budget)


def _attempt(task: Task, budget: int) -> Outcome:
    reader, for_tiles = _open_reader(task, budget)
    with reader, Writer(task.uploads) as writer:
        mover = Mover(reader, writer, for_tiles)
        for step in batches.batched(task.steps, for_tiles):
            interruption.check()
            if isinstance(step, Sweep):
                mover.run(step)
            elif isinstance(step, list):
                mover.release()
                batches.move_batch(step, reader, writer)
            elif isinstance(step, Transfer):
                mover.release()
                _transfer(step, reader, writer, for_tiles)
            else:
                put(step, writer, None)
        return Outcome(reader.tally.settle().shares(), writer.tally.settle().shares())


def put(step: Put, writer: Writer, written: Ledger | None) -> None:
    """`written` has the checksums that a trailer needs, unless `writer` wrote the whole file."""
    data = step.data
    if not isinstance(data, bytes):
        data = data((written or writer.tally.settle()).totals(step.parts))
    if len(data) != step.target.size:
        raise AssertionError(f"{len(data)} bytes for a part of {step.target.size}")
    if data:
        writer.write(step.target, 0, memoryview(data))


def _transfer(step: Transfer, reader: Reader, writer: Writer, budget: int) -> None:
    source = step.source
    framed = source.checksum.framed if source.checksum and step.checks else None

    def copied() -> Iterator[memoryview]:
        offset, size = step.start, read_ahead.block_bytes(source, budget)
        for block in reader.blocks(source, step.start, step.stop, size, step.checks and not framed):
            if step.target:
                writer.write(step.target, offset, block)
            offset += len(block)
            yield block

    blocks = copied()
    if framed:
        reader.tally.settle().merge([(*source.address, framed(blocks), source.size)])
    deque(blocks, maxlen=0)
