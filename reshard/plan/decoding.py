"""Orders work so that each compressed chunk is decoded once, and finds where no order does that.

A chunk can only be decoded from front to back. It usually holds one device's cores in turn, so the
tasks that start in the same chunk are joined into one, which takes them in stored order. A task
keeps a decoder open for each place that it reads side by side.
"""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from reshard.model.tensor import Chunk, Packed, Tensor
from reshard.plan.steps import Step
from reshard.plan.work import Phase, Task
from reshard.units import KIB, MIB, round_up

# Decoding a tensor this often costs about as much as a pass through scratch files.
_MOST_DECODES = 2
_NEGLIGIBLE_BYTES = 4 * MIB
_NEGLIGIBLE_STEPS = 1024
_LEAST_STEP_BYTES = 64 * KIB
# A decoder holds zstd's window, one read of compressed bytes and one decoded block.
_LOCAL_DECODER_BYTES = 3 * MIB
_DISTANT_DECODER_BYTES = 7 * MIB
_UNCOUNTED_DECODERS = 2
_DECODERS_SHARE = 3 / 4


def join_by_chunk(tasks: Iterable[Task]) -> list[Task]:
    """Joins the tasks that start in the same compressed chunk, and counts their decoders."""
    plain: list[Task] = []
    by_chunk: dict[tuple[Tensor, str], list[tuple[int, Task]]] = {}
    for task in tasks:
        runs = next(filter(None, (step.compressed_rows() for step in task.steps)), None)
        if runs is None:
            plain.append(task)
            continue
        tensor = runs[0][0]
        row = min(rows.start for other, rows in runs if other is tensor)
        chunk = tensor.chunks_in_rows(row, row + 1)[0]
        by_chunk.setdefault((tensor, chunk.extent.file_name), []).append((row, task))
    joined = []
    for (tensor, _), group in by_chunk.items():
        in_order = [task for _, task in sorted(group, key=lambda pair: pair[0])]
        steps = [step for task in in_order for step in task.steps]
        task = Task(steps, [uploads for task in in_order for uploads in task.upload_sets])
        decoders = _rehearse(steps)[1]
        each = _DISTANT_DECODER_BYTES if tensor.distant else _LOCAL_DECODER_BYTES
        counted = max(0, decoders - _UNCOUNTED_DECODERS) * each
        joined.append(replace(task, decoders=decoders, decoder_bytes=counted))
    return [*joined, *plain]


def decoded_badly(phases: Iterable[Phase], memory: int) -> list[Tensor]:
    """Returns the tensors that these phases would decode too often, or with too many decoders."""
    found: list[Tensor] = []
    for phase in phases:
        decoded: Counter[Tensor] = Counter()
        for task in (task for task in phase.tasks if task.decoders):
            by_tensor = _rehearse(task.steps)[0]
            decoded.update(by_tensor)
            if task.decoder_bytes > (memory - task.upload_bytes) * _DECODERS_SHARE:
                found += [tensor for tensor in by_tensor if tensor.nbytes > _NEGLIGIBLE_BYTES // 16]
        found += [
            tensor
            for tensor, size in decoded.items()
            if size > _MOST_DECODES * tensor.nbytes + _NEGLIGIBLE_BYTES
        ]
    return list(dict.fromkeys(found))


def unfit_for_decoding(passes: Iterable[tuple[Tensor, int]]) -> list[Tensor]:
    """Returns the compressed tensors that are not stored row by row, or would take tiny steps.

    Each pass is one table's, and comes with the number of steps that it takes at least.
    """
    steps: Counter[Tensor] = Counter()
    for tensor, count in passes:
        if tensor.packed:
            steps[tensor] += count
    return [
        tensor
        for tensor, count in steps.items()
        if count > max(_NEGLIGIBLE_STEPS, tensor.nbytes // _LEAST_STEP_BYTES)
        or any(chunk.strides and chunk.strides[0] < max(chunk.strides) for chunk in tensor.chunks)
    ]


def cuts_at_chunks(tensor: Tensor, rows: int, step: int, alignment: int) -> list[int]:
    """Cuts the rows of an unsharded tensor about every `step`, if possible where a chunk starts.

    A part that began late in a chunk would decode the chunk's front a second time.
    """
    starts = sorted({round_up(chunk.start[0], alignment) for chunk in tensor.chunks} | {rows})
    cuts = [0]
    while cuts[-1] < rows:
        nearest = starts[bisect.bisect_right(starts, cuts[-1] + step) - 1]
        cuts.append(min(rows, nearest if nearest > cuts[-1] else cuts[-1] + step))
    return cuts


def _rehearse(steps: Sequence[Step]) -> tuple[Counter[Tensor], int]:
    """Returns the bytes that the steps decode, and the most decoders that are open at once."""
    decoded: Counter[Tensor] = Counter()
    paused: dict[str, list[int]] = {}
    most = waiting = 0
    for step in steps:
        running, unfinished = 0, []
        for tensor, rows in step.compressed_rows():
            running += len(tensor.chunks_in_rows(rows.start, rows.start + 1))
            for chunk, start, stop in _byte_ranges(tensor, rows):
                positions = paused.setdefault(chunk.extent.file_name, [])
                if behind := [position for position in positions if position <= start]:
                    positions.remove(max(behind))
                    waiting -= 1
                decoded[tensor] += stop - max(behind, default=0)
                if stop < chunk.extent.size:
                    unfinished.append((positions, stop))
        most = max(most, waiting + running)
        for positions, stop in unfinished:
            positions.append(stop)
        waiting += len(unfinished)
    return decoded, most


def _byte_ranges(tensor: Tensor, rows: range) -> Iterator[tuple[Chunk, int, int]]:
    for chunk in tensor.chunks_in_rows(rows.start, rows.stop):
        if isinstance(chunk.extent.file, Packed):
            top = max(0, rows.start - chunk.start[0])
            bottom = min(chunk.shape[0], rows.stop - chunk.start[0])
            stride = tensor.strides_of(chunk)[0]
            yield chunk, chunk.skip + top * stride, chunk.skip + bottom * stride
