"""Shares the memory out: how many workers run at once, and how each task uses its share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from reshard.errors import RefusedError
from reshard.model.output import OutputFile
from reshard.plan.decoding import join_by_chunk
from reshard.plan.steps import Needs, Step
from reshard.plan.sweeps import Batch, Sweep, are_neighbours, piece_bytes_per_row
from reshard.plan.work import Phase, Task
from reshard.units import KIB, MIB, ceil_div, format_size

# With read-ahead, two windows take a third of the memory each, and the steps a twelfth. The rest
# is for the connections' own buffers.
_WINDOW_DIVISOR = 3
_STEP_DIVISOR = 12
_LEAST_SHARE = MIB
_LEAST_BESIDE_UPLOADS = 16 * MIB
_SHORT_RANGE_BYTES = 128 * KIB
_BATCH_BYTES = 48 * MIB


def phase_of(
    tasks: Sequence[Task],
    memory: int,
    workers: int,
    files: Sequence[OutputFile] = (),
    scratch: bool = False,
) -> Phase:
    """Gives each task its share of the memory, with as many workers as the memory allows."""
    tasks = join_by_chunk(tasks)
    needs = [_together([step.needs() for step in task.steps]) for task in tasks]
    wanted = max(map(_wanted_share, tasks, needs), default=1)
    workers = max(1, min(workers, memory // wanted, len(tasks)))
    share = memory // workers
    tasks = [_within(task, need, share) for task, need in zip(tasks, needs, strict=True)]
    return Phase(files, tasks, workers, scratch=scratch)


def _together(needs: Sequence[Needs]) -> Needs:
    return max(needs, key=lambda need: need.least_bytes, default=Needs())._replace(
        foreseeable=all(need.foreseeable for need in needs),
        stores=frozenset(store for need in needs for store in need.stores),
        window_bytes=max((need.window_bytes for need in needs), default=0),
        wanted_bytes=max((need.wanted_bytes for need in needs), default=0),
    )


def _least_share(task: Task, needs: Needs) -> int:
    # An eighth of a share may go to the reader's own buffers.
    return (task.upload_bytes + needs.least_bytes) * 8 // 7 + 1


def _wanted_share(task: Task, needs: Needs) -> int:
    """Returns the share below which fewer workers do better than more."""
    windows = min(needs.window_bytes, task.nbytes) * _WINDOW_DIVISOR
    least = _LEAST_BESIDE_UPLOADS if task.upload_sets else _LEAST_SHARE
    buffers = max(windows, needs.wanted_bytes, least) + task.decoder_bytes
    return max(task.upload_bytes + buffers, _least_share(task, needs))


def _within(task: Task, needs: Needs, share: int) -> Task:
    if share < _least_share(task, needs):
        enough = ceil_div(_least_share(task, needs), MIB)
        raise RefusedError(
            f"{needs.subject} needs --memory of {enough}MiB, but it is {format_size(share)}."
        )
    room, reader_bytes = share - task.upload_bytes, min(share // 16, 8 * MIB)
    step_bytes, window = room - 2 * reader_bytes, 0
    # If the decoders do not fit, `decoding.decoded_badly` has the plan made again without them.
    step_bytes = max(step_bytes - task.decoder_bytes, step_bytes // 8, needs.least_bytes)
    room = max(room - task.decoder_bytes, room // 8)
    if needs.stores and needs.foreseeable and needs.least_bytes <= room // _STEP_DIVISOR:
        step_bytes, window = room // _STEP_DIVISOR, room // _WINDOW_DIVISOR // len(needs.stores)
    steps = task.steps if needs.stores else list(_batched(task.steps, step_bytes))
    return replace(
        task, steps=steps, step_bytes=step_bytes, reader_bytes=reader_bytes, window_bytes=window
    )


def _batched(steps: Iterable[Step], budget: int) -> Iterator[Step]:
    """Yields the steps in their order, with each run of small neighbours as one batch."""
    group: list[Sweep] = []
    filled, room = 0, min(budget // 2, _BATCH_BYTES)
    for step in [*steps, None]:
        small = step if isinstance(step, Sweep) and _is_small(step, room) else None
        size = _batch_bytes(small) if small else 0
        joins = small and group and are_neighbours(group[-1].move, small.move)
        if group and not (joins and filled + size <= room):
            yield Batch(group) if len(group) > 1 else group[0]
            group, filled = [], 0
        if small:
            group.append(small)
            filled += size
        elif step:
            yield step


def _batch_bytes(sweep: Sweep) -> int:
    move = sweep.move
    assert move.in_order
    return move.nbytes + move.in_order.padded_shape[0] * move.source_row_bytes


def _is_small(sweep: Sweep, room: int) -> bool:
    move = sweep.move
    return (
        bool(sweep.is_whole and move.in_order and move.kept_rows)
        and move.nbytes <= move.lanes(1) * _SHORT_RANGE_BYTES
        and move.target_layout.padded_shape[0] * piece_bytes_per_row(move) <= room
    )
