"""Makes part of one table a block at a time, for a job that copies rows into tensors it has."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from reshard.engine import executors
from reshard.engine.run import DEFAULT_MEMORY, Resources, Run
from reshard.engine.sinks import MemorySink
from reshard.layout.table import TableLayout
from reshard.model.target import EditedTable, Matrix
from reshard.model.tensor import Array, Chunk, Extent, Memory, Tensor, numpy_dtype
from reshard.plan.build import plan_steps
from reshard.plan.checking import Checker
from reshard.plan.steps import Step
from reshard.plan.sweeps import sweeps_to_cores
from reshard.plan.work import Move
from reshard.restore.filling import Movers
from reshard.units import MIB, ceil_div, round_up

_BLOCK_BYTES = 32 * MIB
_DISTANT_BLOCK_BYTES = 256 * MIB
_SWEEP_BYTES = 8 * MIB


def blocks(
    table: EditedTable,
    layout: TableLayout,
    matrix: Matrix,
    cores: range,
    depths: range,
    memory: int,
    into: Array | None = None,
) -> Iterator[tuple[range, Array]]:
    """The table's rows at these depths of these cores, as [core, depth, width].

    A plain table is all on core 0, where a row's depth is its id. Each block overwrites the last.
    Given `into`, the array where all these rows belong, most go straight there and are not yielded.
    """
    nowhere = Tensor(matrix.stack, matrix.dtype, matrix.itemsize, matrix.shape, ())
    move = Move.of(table, matrix.slot, nowhere, layout)
    # At these depths the rows of every source core begin anew.
    period = math.lcm(move.in_order.cores if move.in_order else 1, layout.cores) // layout.cores
    depth_bytes = max(1, len(cores) * matrix.row_bytes)
    first, aligned = depths.start // period * period, round_up(depths.start, period)
    step = max(1, _block_bytes(move, memory) // depth_bytes // period) * period
    edges = {first, depths.stop, *(range(first, depths.stop, step) if into is None else [aligned])}
    if move.kept_rows < move.shape[0]:
        last_kept = move.kept_rows // layout.cores // period * period
        edges |= {last_kept, last_kept + period}
    most = min(step, depths.stop - first) if into is None else period
    room = np.empty(most * len(cores) * matrix.shape[1], numpy_dtype(matrix.dtype))
    for top, bottom in itertools.pairwise(sorted(e for e in edges if first <= e <= depths.stop)):
        fill = _decode if _can_decode(move, bottom) else _sweep
        if into is not None and top >= depths.start:
            block = into[:, top - depths.start : bottom - depths.start]
            fill(move, block, cores, range(top, bottom), memory)
            continue
        shape = (len(cores), bottom - top, matrix.shape[1])
        block = room[: math.prod(shape)].reshape(shape)
        fill(move, block, cores, range(top, bottom), memory // 2)
        if wanted := range(max(top, depths.start), bottom):
            yield wanted, block[:, wanted.start - top :]


def check(tensors: Iterable[Tensor], memory: int) -> None:
    """Reads the tensors once more, and raises if a checksum is wrong."""
    checker = Checker()
    # Compressed chunks are checked as they are decoded.
    steps = checker.check(tensor for tensor in tensors if not tensor.packed)
    _run(steps, memory, checker.checked)


def _block_bytes(move: Move, memory: int) -> int:
    source = move.contents.source
    # A compressed chunk is decoded from its start for each block, so those should be few.
    if source and source.packed:
        return memory // 2
    return min(memory // 2, _DISTANT_BLOCK_BYTES if source and source.distant else _BLOCK_BYTES)


def _run(steps: Sequence[Step], memory: int, checked: Sequence[Extent] = ()) -> None:
    workers = executors.default_workers(any(step.needs().stores for step in steps))
    resources = Resources(min(memory, DEFAULT_MEMORY), workers)
    Run(plan_steps(steps, resources.memory, workers, checked), resources, MemorySink()).execute()


def _as_tensor(like: Tensor, layout: TableLayout, block: Array, cores: range, top: int) -> Tensor:
    """A stack that has only these rows."""
    chunks = []
    for core, rows in zip(cores, block, strict=True):
        start = core * layout.stack_rows_per_core + layout.offset + top
        chunks.append(
            Chunk((start, 0), rows.shape, Extent(Memory(str(core), rows), 0, rows.nbytes))
        )
    return replace(like, shape=layout.stack_shape, chunks=tuple(chunks))


def _sweep(move: Move, block: Array, cores: range, depths: range, memory: int) -> None:
    layout = move.target_layout
    move = replace(move, target=_as_tensor(move.target, layout, block, cores, depths.start))
    step = ceil_div(_SWEEP_BYTES, max(1, move.target.row_bytes))
    sweeps = []
    for whole in sweeps_to_cores(move, cores):
        lanes = layout.cores // whole.stride
        rows = range(depths.start * lanes, depths.stop * lanes, round_up(step, lanes))
        sweeps += [replace(whole, start=at, stop=min(at + rows.step, rows.stop)) for at in rows]
    _run(sweeps, memory)


def _can_decode(move: Move, bottom: int) -> bool:
    """New values depend on their ids, which `_decode` shifts."""
    source, last = move.contents.source, min(move.shape[0], bottom * move.target_layout.cores)
    only_stored = last <= move.kept_rows and move.kept_width == move.shape[1]
    return bool(source and source.packed and move.in_order and only_stored)


def _decode(move: Move, block: Array, cores: range, depths: range, memory: int) -> None:
    """Compressed rows come only for whole cores, so the block becomes a table of its own."""
    old, new = move.in_order, move.target_layout
    assert old
    skipped, padded = depths.start * new.cores, len(depths) * new.cores
    rows = max(0, min(move.shape[0] - skipped, padded))
    old = replace(
        old,
        shape=(rows, old.shape[1]),
        padded_shape=(max(0, old.padded_shape[0] - skipped), old.padded_shape[1]),
        offset=old.offset + skipped // old.cores,
    )
    new = replace(
        new,
        shape=(rows, new.shape[1]),
        padded_shape=(padded, new.padded_shape[1]),
        stack_rows_per_core=len(depths),
        offset=0,
    )
    target = _as_tensor(move.target, new, block, cores, 0)
    part = replace(
        move, shape=new.shape, kept_rows=rows, source_layout=old, target=target, target_layout=new
    )
    Movers(()).fill([part], cores, memory)
