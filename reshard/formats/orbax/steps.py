"""From the paths that people give to one step of an Orbax checkpoint."""

from __future__ import annotations

import posixpath
import re

from reshard import storage
from reshard.errors import RefusedError, listing
from reshard.model.output import work_folder

STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
COMMIT_FILE = "commit_success.txt"
_SIGNS = {STEP_METADATA, TREE_METADATA, COMMIT_FILE, "manifest.ocdbt", "embedding_spec"}
_UNFINISHED = ".orbax-checkpoint-tmp"
_STEP = re.compile(r"(.*_|)(\d{1,18})", re.DOTALL)
_COMMIT_TIME = re.compile(rb'"commit_timestamp_nsecs":\s*\d')
_MOST_CANDIDATES = 16


def split_name(name: str) -> tuple[str, int] | None:
    """The prefix and the number in the name of a step's folder."""
    match = _STEP.fullmatch(name)
    return (match[1], int(match[2])) if match else None


def numbered(folder: str) -> list[str]:
    """The subfolders that are named like steps, the latest first."""
    names = [name for name, file in storage.children(folder).items() if not file]
    steps = {name: parts[1] for name in names if (parts := split_name(name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def is_step(folder: str) -> bool:
    return not _SIGNS.isdisjoint(storage.children(folder))


def recognizes(path: str) -> bool:
    latest = numbered(path)[:_MOST_CANDIDATES]
    return is_step(path) or any(is_step(f"{path}/{name}") for name in latest)


def _is_finished(step: str) -> bool:
    """Orbax renames a finished step into place. An object store cannot, so it gets a marker."""
    if _UNFINISHED in posixpath.basename(step):
        return False
    if storage.store_for(step).renames_folders or storage.stat(f"{step}/{COMMIT_FILE}"):
        return True
    # Older releases wrote no marker on a disk, and such a step may have been uploaded since.
    metadata = f"{step}/{STEP_METADATA}"
    if not storage.stat(metadata) or storage.is_folder(work_folder(step)):
        return False
    return _COMMIT_TIME.search(storage.read_file(metadata)) is not None


def resolve(path: str) -> tuple[str, str | None]:
    """The step's folder, and a note if it had to be chosen."""
    if is_step(path):
        if not _is_finished(path):
            raise RefusedError(f"{path} was never saved to the end. Name a finished step.")
        return path, None
    names = numbered(path)
    if len({parts[0] for name in names if (parts := split_name(name))}) > 1:
        raise RefusedError(f"{path} holds several series of steps. Name one of {listing(names)}.")
    for step in (f"{path}/{name}" for name in names):
        if is_step(step) and _is_finished(step):
            return step, f"Using {step}, the latest step in {path}." if len(names) > 1 else None
    raise RefusedError(f"{path} holds no step that was saved to the end.")
