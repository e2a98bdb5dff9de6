"""Turns the bytes of a file that a person saved into text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import webencodings

from reshard.errors import RefusedError


def decode(data: bytes, origin: str) -> str:
    """Reads UTF-8, or the encoding that a byte order mark names. Line ends stay as they are.

    Nothing is guessed or replaced, since a misread name or token would move the wrong rows.
    """
    try:
        text: str = webencodings.decode(data, webencodings.UTF8, errors="strict")[0]
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RefusedError(
            f"Line {line} of {origin} is not {error.encoding.upper()} text. Save it as UTF-8."
        ) from error
    return _without_nul(text, origin)


def _without_nul(text: str, origin: str) -> str:
    if "\0" in text:
        raise RefusedError(
            f"{origin} has NUL characters, so it is not UTF-8 text. Save it as UTF-8."
        )
    return text


def decode_blocks(blocks: Iterable[bytes], origin: str) -> Iterator[str]:
    """The same for a file that is too large to hold."""
    try:
        for text in webencodings.iter_decode(blocks, webencodings.UTF8, errors="strict")[0]:
            yield _without_nul(text, origin)
    except UnicodeDecodeError as error:
        raise RefusedError(f"{origin} is not UTF-8 text. Save it as UTF-8.") from error
