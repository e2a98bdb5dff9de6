"""From the paths that people give to the file or folder of a checkpoint."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from reshard import limits, storage
from reshard.errors import RefusedError, listing
from reshard.storage.base import FileInfo, missing

_MOST_STEPS = 64
_NUMBERED = re.compile(r"(.*?)(\d{1,30})(\D*)", re.DOTALL)


def files_ending(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    found = storage.children(folder).items()
    return [name for name, info in found if info and name.endswith(suffixes) and name[0] != "."]


def marked_folder(path: str, marker: str) -> str | None:
    """Returns the folder with `marker`: the path itself, its parent, or its latest child."""
    if storage.stat(path):
        return path.removesuffix(f"/{marker}") if path.endswith(f"/{marker}") else None
    children = storage.children(path)
    if children.get(marker):
        return path
    folders = [name for name, info in children.items() if not info and name[0] != "."]
    # Each look may be a request, and in a numbered series the highest come first this way.
    folders.sort(key=lambda name: (len(name), name), reverse=True)
    steps = [name for name in folders[:_MOST_STEPS] if storage.stat(f"{path}/{name}/{marker}")]
    return latest_path(path, steps) if steps else None


def require_files(paths: Iterable[str]) -> dict[str, FileInfo]:
    wanted = list(dict.fromkeys(paths))
    limits.require(len(wanted), limits.DATA_FILES, "Files in one checkpoint")
    found = storage.stat_all(wanted)
    for path in wanted:
        if not found[path]:
            raise missing(path)
    return {path: info for path, info in found.items() if info}


def latest_path(folder: str, names: Sequence[str]) -> str:
    """Returns the path of the only one of the names, or of the last of a numbered series."""
    numbered = [match for name in names if (match := _NUMBERED.fullmatch(name))]
    if len(numbered) == len(names) and len({(match[1], match[3]) for match in numbered}) == 1:
        return f"{folder}/{max(numbered, key=lambda match: int(match[2]))[0]}"
    if len(names) == 1:
        return f"{folder}/{names[0]}"
    raise RefusedError(f"{folder} holds several checkpoints. Name one of {listing(names)}.")
