"""Finds the line of a token among many millions, in about 20 bytes for each.

The tokens themselves would take several times that, so each is known by 96 bits of hashes.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np

from reshard.model.tensor import Array

_WORD = 8
_LONGEST_BY_WORDS = 256
_MASKS = np.array([(1 << 8 * size) - 1 for size in range(_WORD + 1)], np.uint64)
# Any large odd numbers with well mixed bits would do.
_FIRST_FACTOR, _SECOND_FACTOR = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)
_HALF = np.uint64(32)
_INSERTED_AT_ONCE = 1 << 16


def hash_tokens(block: bytes) -> tuple[Array, Array]:
    """Returns a 64-bit and a 32-bit hash of each line, eight bytes of all lines at a time."""
    data = np.frombuffer(block + bytes(_WORD), np.uint8)
    ends = np.flatnonzero(data == ord("\n"))
    starts = np.concatenate([[0], ends[:-1] + 1])[: len(ends)]
    lengths = ends - starts
    words = np.ndarray((len(block) + 1,), "<u8", data, strides=(1,))
    first = _mixed(lengths.astype(np.uint64), _SECOND_FACTOR)
    second = first.copy()
    lines: Array | slice = slice(None)
    for done in range(0, min(_LONGEST_BY_WORDS, int(lengths.max(initial=0))), _WORD):
        if done:
            lines = np.flatnonzero(lengths > done)
        word = words[starts[lines] + done] & _MASKS[np.minimum(lengths[lines] - done, _WORD)]
        first[lines] = _mixed(first[lines] ^ word, _FIRST_FACTOR)
        second[lines] = _mixed(second[lines] + word, _SECOND_FACTOR)
    for line in np.flatnonzero(lengths > _LONGEST_BY_WORDS):
        digest = hashlib.blake2b(block[starts[line] : ends[line]], digest_size=2 * _WORD).digest()
        first[line], second[line] = np.frombuffer(digest, "<u8")
    # An empty line must hash alike in a block that has no other.
    first[lengths == 0] = second[lengths == 0] = 0
    return first, (second >> _HALF).astype(np.uint32)


def _mixed(values: Array, factor: np.uint64) -> Array:
    for _ in range(2):
        values *= factor
        values ^= values >> _HALF
    return values


class Index:
    """A hash table with linear probing, which takes a whole block of tokens in each step."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        firsts, seconds = bytearray(), bytearray()
        for first, second in map(hash_tokens, blocks):
            firsts += first.data
            seconds += second.data
        self._first, self._second = np.frombuffer(firsts, "u8"), np.frombuffer(seconds, "u4")
        self.count = len(self._first)
        self.repeat: tuple[int, int] | None = None
        """Two lines with the same token, if there are any. Only one of them is ever found."""
        self._lines: Array = np.full(
            self.count * 7 // 4 + 1, -1, np.int32 if self.count < 1 << 31 else np.int64
        )
        for start in range(0, self.count, _INSERTED_AT_ONCE):
            self._insert(np.arange(start, min(start + _INSERTED_AT_ONCE, self.count)))

    def lines_of(self, block: bytes) -> Array:
        """Returns the line of each token, counted from 0, or -1 for one that is not there."""
        first, second = hash_tokens(block)
        found = np.full(len(first), -1, self._lines.dtype)
        waiting, places = np.arange(len(first)), self._home(first)
        while len(waiting) and self.count:
            lines = self._lines[places]
            same = self._are_same(lines, first[waiting], second[waiting])
            found[waiting[same]] = lines[same]
            goes_on = (lines >= 0) & ~same
            waiting, places = waiting[goes_on], self._after(places[goes_on])
        return found

    def _insert(self, lines: Array) -> None:
        places = self._home(self._first[lines])
        while len(lines):
            is_free = self._lines[places] < 0
            # Of several that want one place, one gets it and the others look further.
            self._lines[places[is_free]] = lines[is_free]
            holders = self._lines[places]
            lost = holders != lines
            lines, places, holders = lines[lost], places[lost], holders[lost]
            same = self._are_same(holders, self._first[lines], self._second[lines])
            if same.any() and not self.repeat:
                pair = int(lines[same][0]), int(holders[same][0])
                self.repeat = min(pair), max(pair)
            lines, places = lines[~same], self._after(places[~same])

    def _are_same(self, lines: Array, first: Array, second: Array) -> Array:
        same: Array = (self._first[lines] == first) & (lines >= 0)
        same[same] = self._second[lines[same]] == second[same]
        return same

    def _home(self, hashes: Array) -> Array:
        return (hashes % np.uint64(len(self._lines))).astype(np.int64)

    def _after(self, places: Array) -> Array:
        return np.where(places + 1 == len(self._lines), 0, places + 1)
