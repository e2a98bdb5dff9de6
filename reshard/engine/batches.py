"""Moves small tables that are neighbours in both stacks together.

Alone, each would take a short read from every source core and a short write to every target core.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from reshard.engine.mover import work_bytes
from reshard.engine.reader import Reader, flat
from reshard.engine.row_transform import Finisher
from reshard.engine.writer import Writer
from reshard.layout.table import TableLayout
from reshard.plan.work import Move, Step, Sweep
from reshard.units import KIB, MIB

_SHORT_RANGE_BYTES = 128 * KIB
_BATCH_BYTES = 48 * MIB


def batched(steps: Iterable[Step], budget: int) -> Iterator[Step | list[Move]]:
    """The steps in their order, with each run of small neighbours as one list of moves."""
    run: list[Sweep] = []
    filled, room = 0, min(budget // 2, _BATCH_BYTES)
    for step in steps:
        size = _size(step, room)
        if run and not (size and filled + size <= room and _follows(run[-1], step)):
            yield run[0] if len(run) == 1 else [sweep.move for sweep in run]
            run, filled = [], 0
        if size and isinstance(step, Sweep):
            run.append(step)
            filled += size
        else:
            yield step
    if run:
        yield run[0] if len(run) == 1 else [sweep.move for sweep in run]


def _size(step: Step, room: int) -> int:
    """The buffers that a step needs in a batch, or 0 if it does not belong in one."""
    if not (isinstance(step, Sweep) and step.is_whole):
        return 0
    move, source, layout = step.move, step.move.contents.source, step.move.in_order
    if not (source and layout and move.kept_rows) or source.distant:
        return 0
    short = move.nbytes <= move.lanes(1) * _SHORT_RANGE_BYTES
    fits = move.target_layout.padded_shape[0] * work_bytes(move) <= room
    size = move.nbytes + layout.padded_shape[0] * source.row_bytes
    return size if short and fits and size <= room else 0


def _follows(earlier: Sweep, step: Step) -> bool:
    assert isinstance(step, Sweep)
    one, other = earlier.move, step.move
    return (
        (one.contents.source, one.target, one.checks)
        == (other.contents.source, other.target, other.checks)
        and _adjoin(one.in_order, other.in_order)
        and _adjoin(one.target_layout, other.target_layout)
    )


def _adjoin(one: TableLayout | None, other: TableLayout | None) -> bool:
    return bool(one and other and one.offset + one.rows_per_core == other.offset)


def move_batch(moves: Sequence[Move], reader: Reader, writer: Writer) -> None:
    source, target = moves[0].contents.source, moves[0].target
    assert source
    sources, source_runs = _by_themselves([move.in_order for move in moves if move.in_order])
    read = np.empty((len(source_runs), source_runs[0][1], source.row_bytes), np.uint8)
    wanted = [(row, flat(rows)) for (row, _), rows in zip(source_runs, read, strict=True)]
    reader.read_runs(source, wanted, moves[0].checks)
    _, target_runs = _by_themselves([move.target_layout for move in moves])
    rows = np.empty((len(target_runs), target_runs[0][1], target.row_bytes), np.uint8)
    top = 0
    for move, before in zip(moves, sources, strict=True):
        ids, depth = move.target_layout.ids_by_core().reshape(-1), move.target_layout.rows_per_core
        places = before.locate(np.minimum(ids, move.kept_rows - 1))
        block = read.reshape(-1, source.row_bytes).take(places, axis=0)
        finished = Finisher(move).finish(block, ids, ids >= move.kept_rows, len(ids))
        rows[:, top : top + depth] = finished.view(np.uint8).reshape(len(rows), depth, -1)
        top += depth
    writer.write_runs(target, target_runs, flat(rows))


def _by_themselves(
    layouts: Sequence[TableLayout],
) -> tuple[list[TableLayout], list[tuple[int, int]]]:
    """Neighbours as a stack of their own, and the run of the real stack on each of its cores."""
    first, depth = layouts[0], sum(layout.rows_per_core for layout in layouts)
    alone = [
        replace(layout, stack_rows_per_core=depth, offset=layout.offset - first.offset)
        for layout in layouts
    ]
    tops = (core * first.stack_rows_per_core + first.offset for core in range(first.cores))
    return alone, [(top, depth) for top in tops]
