"""Reads by offset from compressed bytes, which can only be decoded from front to back."""

from __future__ import annotations

from reshard.errors import DamagedError
from reshard.model.tensor import Extent, Packed


class Decoders:
    """Keeps up to `most` decoders open, so that as many places can be read side by side."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._by_last_use: list[_Decoder] = []

    def close(self) -> None:
        self._by_last_use.clear()

    def read_into(self, packed: Packed, extent: Extent, offset: int, buffer: memoryview) -> None:
        """Fills the buffer from the decoder that has the least to skip, or from a new one."""
        position, open_ones = extent.offset + offset, self._by_last_use
        behind = [d for d in open_ones if d.name == packed.name and d.block_start <= position]
        if behind:
            decoder = max(behind, key=lambda decoder: decoder.block_start)
            open_ones.remove(decoder)
        else:
            if len(open_ones) >= self._most:
                open_ones.remove(next((d for d in open_ones if d.has_ended), open_ones[0]))
            decoder = _Decoder(packed)
        open_ones.append(decoder)
        decoder.read_into(position, buffer, end=extent.offset + extent.size)


class _Decoder:
    """Holds the block that was decoded last."""

    def __init__(self, packed: Packed) -> None:
        self.name, self.block_start, self.has_ended = packed.name, 0, False
        self._blocks, self._block = filter(len, packed.blocks()), memoryview(b"")

    def read_into(self, position: int, buffer: memoryview, end: int) -> None:
        while buffer:
            available = self._block[position - self.block_start :][: len(buffer)]
            buffer[: len(available)] = available
            buffer, position = buffer[len(available) :], position + len(available)
            if buffer:
                self.block_start += len(self._block)
                self._block = memoryview(next(self._blocks, b"")).cast("B")
                if not self._block:
                    raise self._wrong_size(end)
        if position == end:
            # A codec checks its frame only once it is asked for what follows the last byte.
            if self.block_start + len(self._block) > end or next(self._blocks, b""):
                raise self._wrong_size(end)
            self.has_ended = True

    def _wrong_size(self, expected: int) -> DamagedError:
        return DamagedError(f"{self.name} is damaged: it does not decode to {expected:,} bytes.")
