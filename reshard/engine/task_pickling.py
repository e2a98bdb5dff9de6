"""Pickles tasks for other machines without their large tensors, which are sent just once."""

from __future__ import annotations

import functools
import io
import pickle
import zlib
from collections.abc import Callable, Sequence
from typing import Any

from reshard.model.tensor import Memory, Tensor

_MOST_INLINE_CHUNKS = 32
_TENSORS_KEPT = 64


def pack(call: Callable[[], object]) -> tuple[bytes, list[Tensor]]:
    """The call, and the large tensors that were left out of it."""
    payload = io.BytesIO()
    packer = _Packer(payload)
    packer.dump(call)
    return payload.getvalue(), list(packer.left_out)


def freeze(tensor: Tensor) -> bytes:
    return zlib.compress(pickle.dumps(tensor), 1)


def unpack(payload: bytes, frozen: Sequence[bytes]) -> Callable[[], Any]:
    tensors = [_thaw(tensor) for tensor in frozen]

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, position: int) -> Tensor:
            return tensors[position]

    call: Callable[[], Any] = Unpacker(io.BytesIO(payload)).load()
    return call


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


def _is_large(tensor: Tensor) -> bool:
    return len(tensor.chunks) > _MOST_INLINE_CHUNKS or any(
        isinstance(chunk.extent.file, Memory) for chunk in tensor.chunks
    )
