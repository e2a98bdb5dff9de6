"""Pickles jobs for other machines, and keeps them small: a tensor may have thousands of chunks."""

from __future__ import annotations

import functools
import io
import pickle
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from reshard.layout.table import TableLayout
from reshard.model.tensor import Chunk, Memory, Tensor
from reshard.plan.work import Move, Sweep, Task

_MOST_INLINE_CHUNKS = 128
_TENSORS_KEPT = 16


def pack(job: Callable[[], object]) -> tuple[bytes, list[Tensor]]:
    """The job, and the large tensors that were left out of it."""
    payload = io.BytesIO()
    packer = _Packer(payload)
    packer.dump(job)
    return payload.getvalue(), list(packer.left_out)


def freeze(tensor: Tensor) -> bytes:
    return zlib.compress(pickle.dumps(tensor), 1)


def unpack(payload: bytes, frozen: Sequence[bytes]) -> Callable[[], Any]:
    tensors = [_thaw(tensor) for tensor in frozen]

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, position: int) -> Tensor:
            return tensors[position]

    job: Callable[[], Any] = Unpacker(io.BytesIO(payload)).load()
    return job


@functools.lru_cache(_TENSORS_KEPT)
def _thaw(frozen: bytes) -> Tensor:
    tensor: Tensor = pickle.loads(zlib.decompress(frozen))
    return tensor


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.left_out: dict[Tensor, int] = {}

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, Tensor) and _is_large(value):
            return self.left_out.setdefault(value, len(self.left_out))
        return None

    def reducer_override(self, value: object) -> Any:
        if not isinstance(value, Task):
            return NotImplemented
        steps = [
            replace(step, move=_narrowed(step)) if isinstance(step, Sweep) else step
            for step in value.steps
        ]
        return Task, (steps, value.uploads)


def _is_large(tensor: Tensor) -> bool:
    return len(tensor.chunks) > _MOST_INLINE_CHUNKS or any(
        isinstance(chunk.extent.file, Memory) for chunk in tensor.chunks
    )


def _narrowed(sweep: Sweep) -> Move:
    """The sweep's move, with tensors that have only the chunks which it touches."""
    move, source = sweep.move, sweep.move.contents.source
    if source and move.in_order:
        source = _with_only(source, _touched(source, move.in_order, sweep, None))
    target = _with_only(move.target, _touched(move.target, move.target_layout, sweep, sweep.cores))
    return replace(move, contents=replace(move.contents, source=source), target=target)


def _touched(
    tensor: Tensor, layout: TableLayout, sweep: Sweep, cores: range | None
) -> Iterable[Chunk]:
    for residue in sweep.residues:
        for _, _, count, row in layout.runs(sweep.stride, residue, sweep.start, sweep.stop):
            if cores is None or row // layout.stack_rows_per_core in cores:
                yield from tensor.chunks_in_rows(row, row + count)


def _with_only(tensor: Tensor, chunks: Iterable[Chunk]) -> Tensor:
    """The tensor itself where that is as cheap to send, or is not simply cut by rows."""
    if len(tensor.chunks) == 1 or tensor.row_starts is None:
        return tensor
    kept: dict[tuple[int, ...], Chunk] = {}
    for chunk in chunks:
        kept[chunk.start] = chunk
        if len(kept) > _MOST_INLINE_CHUNKS:
            return tensor
    return replace(tensor, chunks=tuple(kept[start] for start in sorted(kept)) or tensor.chunks[:1])
