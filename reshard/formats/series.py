"""Picks the latest of the checkpoints in a folder, by the number in their names."""

from __future__ import annotations

import re
from collections.abc import Sequence

from reshard.errors import RefusedError, listing

_NUMBERED = re.compile(r"(.*?)(\d{1,30})(\D*)", re.DOTALL)


def latest(folder: str, names: Sequence[str]) -> tuple[str, list[str]]:
    """The only one of the names, or the last of a numbered series. With a note that says so."""
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) == len(names) and len({(match[1], match[3]) for match in numbered}) == 1:
        name = max(numbered, key=lambda match: int(match[2]))[0]
    elif len(names) == 1:
        name = names[0]
    else:
        raise RefusedError(f"{folder} holds several checkpoints. Name one of {listing(names)}.")
    return chosen(f"{folder}/{name}", folder)


def chosen(path: str, folder: str) -> tuple[str, list[str]]:
    return path, [f"Using {path}, the latest checkpoint in {folder}."]
