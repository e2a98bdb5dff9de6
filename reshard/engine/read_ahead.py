"""Tells an object store what a task will read, so that it is fetched early, in large requests."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from reshard import storage
from reshard.engine.mover import tile_rows
from reshard.engine.reader import pieces
from reshard.errors import RefusedError
from reshard.model.tensor import Extent
from reshard.plan.work import Step, Sweep, Transfer
from reshard.storage.base import RangeReader, Store
from reshard.units import MIB

_REMOTE_BLOCK_BYTES = 32 * MIB
_LOCAL_BLOCK_BYTES = MIB
_WORTHWHILE_REQUEST_BYTES = MIB


def block_bytes(source: Extent, budget: int) -> int:
    """How much of a transfer is read at a time."""
    remote = storage.store_for(source.file_name).distant
    return min(_REMOTE_BLOCK_BYTES if remote else _LOCAL_BLOCK_BYTES, budget // 2)


def wanted_window(steps: Sequence[Step]) -> int:
    """A window is spread over the source cores that a tile draws on, each a request of its own."""
    return max(
        (
            step.move.in_order.cores // step.stride * _WORTHWHILE_REQUEST_BYTES
            for step in steps
            if isinstance(step, Sweep) and step.move.in_order and _remote_path(step)
        ),
        default=0,
    )


def readers(steps: Sequence[Step], tile_budget: int, window_bytes: int) -> dict[Store, RangeReader]:
    """Empty unless the steps read from one object store, in a way that can be foreseen."""
    stores = {storage.store_for(path) for path in map(_remote_path, steps) if path}
    if len(stores) != 1 or not all(_foreseeable(step, tile_budget) for step in steps):
        return {}
    store = stores.pop()
    return {store: store.reader(_spans(steps, tile_budget), window_bytes)}


def _remote_path(step: Step) -> str | None:
    file = None
    if isinstance(step, Transfer):
        file = step.source.file
    elif isinstance(step, Sweep) and (source := step.move.contents.source) and source.chunks:
        file = source.chunks[0].extent.file
    return file if isinstance(file, str) and storage.store_for(file).distant else None


def _foreseeable(step: Step, tile_budget: int) -> bool:
    if not isinstance(step, Sweep):
        return True
    source = step.move.contents.source
    try:
        tile_rows(step.move, step.stride, tile_budget)
    except RefusedError:
        return False
    return not source or bool(step.move.in_order and source.row_starts)


def _spans(steps: Sequence[Step], budget: int) -> Iterator[tuple[str, int, int]]:
    for step in filter(_remote_path, steps):
        if isinstance(step, Sweep):
            yield from _swept(step, budget)
        elif isinstance(step, Transfer):
            source, size = step.source, block_bytes(step.source, budget)
            for start in range(step.start, step.stop, size):
                yield source.file_name, source.offset + start, min(size, step.stop - start)


def _swept(sweep: Sweep, budget: int) -> Iterator[tuple[str, int, int]]:
    """The mover's reads, in its order."""
    source, layout = sweep.move.contents.source, sweep.move.in_order
    assert source and layout
    tile = tile_rows(sweep.move, sweep.stride, budget)
    # Only its length is used, so it takes no memory.
    stand_in = np.broadcast_to(np.uint8(0), budget).data
    for residue in sweep.residues:
        for start in range(sweep.start, sweep.stop, tile):
            stop = min(start + tile, sweep.stop)
            for _, _, count, row in layout.runs(sweep.stride, residue, start, stop):
                for extent, at, data in pieces(source, row, stand_in[: count * source.row_bytes]):
                    if isinstance(extent.file, str):
                        yield extent.file, extent.offset + at, len(data)
