"""Makes a row map from two vocabulary files, so that each row follows its token.

The tokens themselves would take several times the memory, so each is known by 96 bits of hashes.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from reshard import storage, text
from reshard.errors import RefusedError
from reshard.model.checkpoint import Table
from reshard.model.tensor import Array, Tensor
from reshard.resolve.request import Vocabularies
from reshard.units import MIB

_BLOCK_BYTES = MIB


def map_vocabulary(table: Table, files: Vocabularies) -> Tensor:
    new_count = _count_distinct(files.new, np.sort(_hashes(files.new, hash, np.int64)))
    old = _Index(files.old)
    rows, before = table.shape[0], files.reserved or 0
    after = rows - before - old.count
    if after < 0 or (after and files.reserved is None):
        raise _does_not_fit(table, files, old.count)
    row_map = np.empty(before + new_count + after, np.int32 if rows < 1 << 31 else np.int64)
    row_map[:before] = np.arange(before)
    filled = before
    for tokens in _blocks(files.new):
        lines = old.lines_of(tokens)
        row_map[filled : filled + len(tokens)] = np.where(lines < 0, -1, lines + before)
        filled += len(tokens)
    row_map[filled:] = np.arange(rows - after, rows)
    return Tensor.in_memory(f"the vocabulary {files.new}", row_map)


def _does_not_fit(table: Table, files: Vocabularies, tokens: int) -> RefusedError:
    rows, name = table.shape[0], table.name
    facts = f"--vocab: table {name!r} has {rows:,} rows, and {files.old} has {tokens:,} tokens"
    if files.reserved is None and rows > tokens:
        return RefusedError(
            f"{facts}. Say how many of the other {rows - tokens:,} rows come before the first "
            f"token: --reserved {name}={rows - tokens} for Keras's mask and OOV rows, or "
            f"--reserved {name}=0 for OOV buckets after the last token."
        )
    beside = f" after {files.reserved:,} reserved rows" if files.reserved else ""
    return RefusedError(f"{facts}{beside}. Give the vocabulary that the table was trained with.")


class _Index:
    """Finds the line of a token in a file."""

    def __init__(self, path: str) -> None:
        self._hashes = _hashes(path, hash, np.int64)
        self._lines = np.argsort(self._hashes)
        self._hashes.sort()
        self.count = _count_distinct(path, self._hashes)
        self._second_hashes = _hashes(path, zlib.crc32, np.uint32)

    def lines_of(self, tokens: list[bytes]) -> Array:
        """Counted from 0, and -1 for a token that is not there."""
        hashes = np.fromiter(map(hash, tokens), np.int64, len(tokens))
        second_hashes = np.fromiter(map(zlib.crc32, tokens), np.uint32, len(tokens))
        found = np.full(len(tokens), -1, np.int64)
        # Searching in order stays in the cache.
        open_tokens = np.argsort(hashes)
        places = np.searchsorted(self._hashes, hashes[open_tokens])
        while len(open_tokens):
            same = self._hashes[np.minimum(places, self.count - 1)] == hashes[open_tokens]
            same &= places < self.count
            open_tokens, places = open_tokens[same], places[same]
            lines = self._lines[places]
            confirmed = self._second_hashes[lines] == second_hashes[open_tokens]
            found[open_tokens[confirmed]] = lines[confirmed]
            # Another token has the same first hash, and ours may be the next.
            open_tokens, places = open_tokens[~confirmed], places[~confirmed] + 1
        return found


def _hashes(path: str, function: Callable[[bytes], int], dtype: type[np.integer]) -> Array:
    return np.fromiter(map(function, chain.from_iterable(_blocks(path))), dtype)


def _count_distinct(path: str, sorted_hashes: Array) -> int:
    """The number of tokens. Refuses a file that has none, or one twice."""
    if not len(sorted_hashes):
        raise RefusedError(f"--vocab: {path} has no tokens.")
    repeated = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    # Two tokens almost never share a hash, so a few suspects are enough to find a repeat.
    suspects, first_lines = set(repeated[:1000].tolist()), dict[bytes, int]()
    tokens = chain.from_iterable(_blocks(path)) if suspects else ()
    for line, token in enumerate(tokens, start=1):
        if hash(token) in suspects and first_lines.setdefault(token, line) != line:
            raise RefusedError(
                f"--vocab: {path} has the token {token.decode()[:100]!r} on line "
                f"{first_lines[token]:,} and again on line {line:,}, so its row is not known."
            )
    return len(sorted_hashes)


def _blocks(path: str) -> Iterator[list[bytes]]:
    """The lines of a file, some thousands at a time, as UTF-8 and without their endings."""
    info = storage.stat(path)
    if info is None:
        raise RefusedError(f"--vocab: there is no file at {path}.")
    starts = range(0, info.size, _BLOCK_BYTES)
    stored = (storage.read_range(path, at, min(_BLOCK_BYTES, info.size - at)) for at in starts)
    rest, endings = b"", set[bytes]()
    for decoded in text.decode_blocks(stored, path):
        block = (rest + decoded.encode()).replace(b"\r\n", b"\n")
        # A last \r waits for the next block, which may start with its \n.
        end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1
        block, rest = block[:end], block[end:]
        endings.update(ending for ending in (b"\n", b"\r") if ending in block)
        if len(endings) > 1:
            raise RefusedError(
                f"--vocab: {path} has line feeds and also lone carriage returns, which could be "
                "line endings or parts of tokens. Save it with one kind of line ending."
            )
        yield block.splitlines()
    yield rest.splitlines()
