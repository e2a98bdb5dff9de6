"""Reads a vocabulary a block at a time, as clean UTF-8 with a line feed after each token."""

from __future__ import annotations

import hashlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from reshard import storage, text
from reshard.engine.reader import Reader
from reshard.errors import RefusedError
from reshard.model.tensor import Extent, Packed
from reshard.plan.steps import ExtentSpan
from reshard.units import MIB

_BLOCK_BYTES = MIB
_BOM = "\ufeff".encode()
LINES = "lines"
_COUNTS = {
    "count-token": re.compile(rb"^ *\d+(?:\.\d+)?[ \t,]", re.MULTILINE),
    "token-count": re.compile(rb"[ \t,] *\d+(?:\.\d+)?$", re.MULTILINE),
}
FORMATS = (LINES, *_COUNTS)
_PADDING = re.compile(rb'^(?:[ \t"]|%b)+|(?:[ \t",;]|\xc2\xa0)+$' % _BOM, re.MULTILINE)
_JSON_STRING = rb'"(?:[^"\\\n]|\\.)*"'
_JSON = re.compile(rb"\s*(\{\s*%b\s*:|\[\s*(%b|\d+)\s*,)" % (_JSON_STRING, _JSON_STRING))


@dataclass(frozen=True)
class Vocabulary(Packed):
    """The tokens of a file. As bytes to copy, it is a clean file with one on each line."""

    name: str
    format: str = LINES
    trimmed: bool = False
    """Whether spaces, quotes and byte order marks around a token are left out."""
    asset: Extent | None = None
    """Its bytes, if they are part of a model and not the file at `name`."""

    def blocks(self) -> Iterator[bytes]:
        """Yields whole lines, some thousands at a time. Blank lines at the end are no tokens."""
        lines, blank_tail = 0, b""
        for block in self._raw_blocks():
            end = block.find(b"\n", len(block.rstrip())) + 1 if block.strip() else 0
            if not end:
                blank_tail += block
                continue
            block, blank_tail = blank_tail + block[:end], block[end:]
            if self.format != LINES:
                block = self._without_counts(block, lines)
                lines += block.count(b"\n")
            yield _PADDING.sub(b"", block) if self.trimmed else block

    def tokens(self) -> Iterator[str]:
        for block in self.blocks():
            yield from block.decode().split("\n")[:-1]

    def tokens_at(self, lines: Sequence[int]) -> list[str]:
        """Returns the tokens on these lines, which count from 0."""
        found, first = dict[int, str](), 0
        for block in self.blocks() if lines else ():
            count = block.count(b"\n")
            if here := [line for line in lines if first <= line < first + count]:
                tokens = block.split(b"\n")
                found |= {line: tokens[line - first].decode() for line in here}
            first += count
            if first > max(lines):
                break
        return [found[line] for line in lines]

    def digest(self, skipped: int = 0) -> str:
        """Returns a digest of the tokens after the first `skipped`, however the file is encoded."""
        digest = hashlib.sha256()
        for block in self.blocks():
            *dropped, rest = block.split(b"\n", skipped)
            skipped -= len(dropped)
            digest.update(rest)
        return digest.hexdigest()

    def as_extent(self) -> Extent:
        return Extent(self, 0, sum(map(len, self.blocks())))

    @cached_property
    def _start(self) -> bytes:
        return next(self._raw_blocks(), b"")

    @property
    def is_json(self) -> bool:
        return bool(_JSON.match(self._start))

    def formats_with_counts(self) -> list[str]:
        """Returns the formats with a count that each of its first lines fits."""
        lines = [line for line in self._start.split(b"\n", 1000)[:-1] if line.strip()]
        return [name for name, count in _COUNTS.items() if lines and all(map(count.search, lines))]

    def _without_counts(self, block: bytes, lines_before: int) -> bytes:
        count = _COUNTS[self.format]
        # A part that was joined on with `cat` may begin with a byte order mark.
        block = block.replace(b"\n" + _BOM, b"\n").removeprefix(_BOM)
        tokens, counts = count.subn(b"", block)
        if counts == block.count(b"\n"):
            return tokens
        numbered = enumerate(block.split(b"\n"), lines_before + 1)
        number, line = next((n, line) for n, line in numbered if not count.search(line))
        raise RefusedError(
            f"Line {number:,} of {self.name} is {line.decode()[:100]!r}, which --vocab-format "
            f"{self.format} does not fit. For two formats, say --vocab-format OLD,NEW.",
            code="vocabulary-format",
        )

    def _raw_blocks(self) -> Iterator[bytes]:
        rest, endings = b"", set[bytes]()
        for decoded in text.decode_blocks(self._stored_blocks(), self.name):
            block = rest + decoded.encode()
            if b"\r" in block:
                block = block.replace(b"\r\n", b"\n")
            # A last \r waits for the next block, which may start with its \n.
            end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1
            block, rest = block[:end], block[end:]
            endings.update(ending for ending in (b"\n", b"\r") if ending in block)
            if len(endings) > 1:
                raise RefusedError(
                    f"{self.name} has line feeds and also lone carriage returns, which could be "
                    "line endings or parts of tokens. Save it with one kind of line ending."
                )
            if block:
                yield block.replace(b"\r", b"\n")
        if rest:
            yield rest.removesuffix(b"\r") + b"\n"

    def _stored_blocks(self) -> Iterator[bytes]:
        info = None if self.asset else storage.stat(self.name)
        extent = Extent(self.name, 0, info.size) if info else self.asset
        if extent is None:
            raise RefusedError(f"There is no vocabulary file at {self.name}.")
        edges = [*range(0, extent.size, _BLOCK_BYTES), extent.size]
        spans = (
            ExtentSpan(extent, start, stop - start) for start, stop in itertools.pairwise(edges)
        )
        with Reader() as reader:
            yield from map(bytes, reader.blocks(spans))
