"""Picks the latest of the checkpoints in a folder, by the number in their names."""

from __future__ import annotations

import re
from collections.abc import Sequence

from reshard.errors import RefusedError, listing

_NUMBERED = re.compile(r"(.*?)(\d{1,30})(\D*)", re.DOTALL)


def latest_path(folder: str, names: Sequence[str]) -> str:
    """Returns the path of the only one of the names, or of the last of a numbered series."""
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) == len(names) and len({(match[1], match[3]) for match in numbered}) == 1:
        return f"{folder}/{max(numbered, key=lambda match: int(match[2]))[0]}"
    if len(names) == 1:
        return f"{folder}/{names[0]}"
    raise RefusedError(f"{folder} holds several checkpoints. Name one of {listing(names)}.")
