"""Runs one task, wherever it has been sent."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator

import numpy as np

from reshard.engine import shuffler
from reshard.engine.checksums import Share
from reshard.engine.journal import Outcome
from reshard.engine.mover import Mover, move_batch
from reshard.engine.reader import Reader, flat
from reshard.engine.writer import Writer
from reshard.plan.shuffle_steps import ShuffleStep
from reshard.plan.steps import Put, Scan, Transfer
from reshard.plan.sweeps import Batch, Sweep
from reshard.plan.work import Task
from reshard.storage import interruption
from reshard.storage.base import TransientError
from reshard.storage.retry import back_off
from reshard.units import MIB

_RESTARTS = 2
_LARGER_THAN_TEMPORARIES = 8 * MIB


def run_task(task: Task) -> Outcome:
    """Runs the task. If an upload fails, it starts again, and so do its objects."""
    for attempt in range(_RESTARTS):
        try:
            return _attempt(task)
        except TransientError as fault:
            time.sleep(back_off(attempt, fault))
    return _attempt(task)


def _attempt(task: Task) -> Outcome:
    # Once glibc has freed a block this large, it keeps smaller ones for reuse. Until then it gives
    # NumPy's temporary arrays back to the system, and page faults take as long as the work.
    # Uploads wait on the network anyway, and have no memory to spare.
    if not task.upload_sets:
        np.empty(min(_LARGER_THAN_TEMPORARIES, task.step_bytes // 2), np.uint8)
    results, budget = [], task.step_bytes
    reader = Reader(task.reader_bytes, task.reads, task.window_bytes, task.decoders)
    with reader, Writer(task.upload_sets) as writer:
        for step in task.steps:
            interruption.check()
            match step:
                case Sweep():
                    Mover(step, reader, writer, budget).run()
                case Batch():
                    move_batch(step, reader, writer)
                case Transfer():
                    _transfer(step, reader, writer, budget)
                case ShuffleStep():
                    _shuffle(step, reader, writer, budget)
                case Put():
                    writer.put(step)
                case Scan():
                    results.append(step.run(reader, budget))
        read, written = reader.tally.settle().shares(), writer.tally.settle().shares()
        return Outcome(read, written, writer.losses, results)


def _shuffle(step: ShuffleStep, reader: Reader, writer: Writer, budget: int) -> None:
    written = 0
    for piece in map(flat, shuffler.run(step, reader, budget)):
        if piece and step.target:
            writer.write(step.target.extent, step.target.offset + written, piece)
            written += len(piece)


def _transfer(step: Transfer, reader: Reader, writer: Writer, budget: int) -> None:
    source = step.source
    framed = source.checksum.framed if source.checksum and step.checks else None

    def copied() -> Iterator[memoryview]:
        offset = step.start
        for block in reader.blocks(step.reads(budget), step.checks and not framed):
            if step.target:
                writer.write(step.target, offset, block)
            offset += len(block)
            yield block

    blocks = copied()
    if framed:
        reader.tally.settle().merge([Share(*source.address, framed(blocks), source.size)])
    # The copying happens as the blocks are consumed.
    deque(blocks, maxlen=0)
