"""`--tokens`: a vocabulary that numbers the rows of a table, where the other side has keys."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from reshard.errors import RefusedError
from reshard.model.keys import KeyList
from reshard.model.tensor import Array
from reshard.remarks import Remark
from reshard.vocabulary.files import Vocabulary
from reshard.vocabulary.matching import (
    EXACTLY,
    Refresh,
    count_distinct,
    match_tokens,
    require_lines,
    spare_rows,
)

# "007" and "+7" stay text, since they would not come back as they were.
_NO_INTEGER = re.compile(rb"^(?!(?:0|-?[1-9]\d{0,18})\n|\Z)", re.MULTILINE)


@dataclass(frozen=True, eq=False)
class _ListedKeys(Vocabulary):
    """The keys of a table, as if they were in a file."""

    keys: KeyList = field(kw_only=True)

    def _raw_blocks(self) -> Iterator[bytes]:
        return self.keys.lines()

    @property
    def is_json(self) -> bool:
        return False


@dataclass(frozen=True, eq=False)
class Tokens:
    """What `--tokens` says of one table."""

    vocabulary: Vocabulary
    reserved: int | None
    """The rows before the first token."""
    format_is_given: bool

    @property
    def identity(self) -> tuple[str, str, int]:
        """The file's name, the digest of its tokens and the reserved rows."""
        return self.vocabulary.name, self.vocabulary.digest(), self.reserved or 0

    def row_map(
        self, table: str, origin: str, keys: KeyList, rows: int | None
    ) -> tuple[Array, list[Remark]]:
        """Returns the row that `keys` have for each reserved row and token, or -1, and remarks.

        `rows` are those of the target's table, if it exists already.
        """
        refresh = self._refresh(_ListedKeys(f"the ids in {origin}", keys=keys))
        positions, remarks = match_tokens(table, refresh)
        after = spare_rows(table, rows, refresh, self.vocabulary, len(positions)) if rows else 0
        found = np.where(positions >= 0, keys.rows[positions], -1)
        return np.pad(found, (self.reserved or 0, after), constant_values=-1), remarks

    def as_keys(self, table: str, rows: int) -> KeyList:
        """Returns the tokens with their rows of a table, as integers if all of them can be."""
        file, refresh = self.vocabulary, self._refresh(self.vocabulary)
        require_lines(refresh)
        if not self.format_is_given:
            _require_bare_tokens(file)
        count = count_distinct(file)
        spare_rows(table, rows, refresh, file, count)
        numbers = np.arange(count) + (self.reserved or 0)
        if not any(map(_NO_INTEGER.search, file.blocks())):
            with contextlib.suppress(OverflowError):
                blocks = [np.fromiter(map(int, block.split()), np.int64) for block in file.blocks()]
                return KeyList(np.concatenate(blocks), numbers)
        return KeyList(b"".join(file.blocks()), numbers)

    def _refresh(self, old: Vocabulary) -> Refresh:
        return Refresh(old, self.vocabulary, self.reserved, self.format_is_given, "--tokens")


def _has_counts(file: Vocabulary, format: str) -> bool:
    """Returns whether every line fits the format, and its number is not what sets it apart."""
    try:
        return bool(count_distinct(replace(file, format=format)))
    except RefusedError:
        return False


def _require_bare_tokens(file: Vocabulary) -> None:
    """Refuses counts and padding, which would become parts of the ids with nothing to show it."""
    if formats := [name for name in file.formats_with_counts() if _has_counts(file, name)]:
        raise RefusedError(
            f"--tokens: the lines of {file.name} seem to have counts. Say so with --vocab-format "
            f"{formats[0]}. If the numbers are parts of the tokens, {EXACTLY}",
            code="vocabulary-format",
        )
    lines = 0
    for block, clean in zip(file.blocks(), replace(file, trimmed=True).blocks(), strict=True):
        if block != clean:
            pairs = enumerate(zip(block.split(b"\n"), clean.split(b"\n"), strict=True), lines)
            line, token = next((line, typed) for line, (typed, bare) in pairs if typed != bare)
            raise RefusedError(
                f"--tokens: {token.decode()[:100]!r} on line {line + 1:,} of {file.name} has "
                "spaces, quotes, separators or a byte order mark around it, which would be part of "
                f"its id. Clean the file. If they belong to the token, {EXACTLY}",
                code="vocabulary-format",
            )
        lines += block.count(b"\n")
