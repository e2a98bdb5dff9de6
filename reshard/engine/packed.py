"""Reading by offset from bytes that can only be decoded front to back."""

from __future__ import annotations

from reshard.errors import DamagedError
from reshard.model.tensor import Extent, Packed


class Cursor:
    """Skips forwards by decoding, and goes backwards by starting again."""

    def __init__(self, packed: Packed) -> None:
        self._packed = packed
        self._rewind()

    def _rewind(self) -> None:
        self._blocks = self._packed.blocks()
        self._block, self._block_start = memoryview(b""), 0

    def read_into(self, extent: Extent, offset: int, buffer: memoryview) -> None:
        position, end = extent.offset + offset, extent.offset + extent.size
        if position < self._block_start:
            self._rewind()
        while buffer:
            available = self._block[position - self._block_start :][: len(buffer)]
            buffer[: len(available)] = available
            buffer, position = buffer[len(available) :], position + len(available)
            if buffer and not self._advance():
                raise self._wrong_size(end)
        # A codec checks its frame only once it is asked for what follows the last byte.
        if position == end and (self._block_start + len(self._block) > end or self._advance()):
            raise self._wrong_size(end)

    def _advance(self) -> bool:
        self._block_start += len(self._block)
        self._block = memoryview(next(filter(len, self._blocks), b"")).cast("B")
        return bool(self._block)

    def _wrong_size(self, expected: int) -> DamagedError:
        return DamagedError(
            f"{self._packed.name} is damaged: it does not decode to {expected:,} bytes."
        )
