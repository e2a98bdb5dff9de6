"""From the paths that people give to one step of an Orbax checkpoint."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from reshard import storage
from reshard.containers.orbax import aggregated
from reshard.errors import RefusedError, listing
from reshard.model.output import work_folder

STEP_METADATA = "_CHECKPOINT_METADATA"
TREE_METADATA = "_METADATA"
COMMIT_FILE = "commit_success.txt"
SPEC_ITEM, PROTO_FILE = "embedding_spec", "proto.pbtxt"
LAYOUTS_NOTE, HISTORY_NOTE = "_reshard_layouts.pbtxt", "_reshard_history"
NOTES = (LAYOUTS_NOTE, HISTORY_NOTE)
"""Our own files in a step's folder. Orbax ignores them, and saves each step to a new folder."""
_SIGNS = {STEP_METADATA, TREE_METADATA, COMMIT_FILE, "manifest.ocdbt", SPEC_ITEM}
_UNFINISHED = ".orbax-checkpoint-tmp"
_STEP = re.compile(r"(.*_|)(\d{1,18})", re.DOTALL)
_START_TIME = re.compile(rb'"init_timestamp_nsecs":\s*\d')
_COMMIT_TIME = re.compile(rb'"commit_timestamp_nsecs":\s*\d')
_MOST_CANDIDATES = 16


def split_name(name: str) -> tuple[str, int] | None:
    """Returns the prefix and the number in the name of a step's folder."""
    match = _STEP.fullmatch(name)
    return (match[1], int(match[2])) if match else None


def numbered(folder: str) -> list[str]:
    """Returns the subfolders that are named like steps, the latest first."""
    names = [name for name, file in storage.children(folder).items() if not file]
    steps = {name: parts[1] for name in names if (parts := split_name(name))}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def is_step(folder: str) -> bool:
    if _has_signs(folder):
        return True
    # Orbax 0.4 puts nothing but its items into a step's folder.
    if not split_name(posixpath.basename(folder)) or numbered(folder):
        return False
    inside = [f"{folder}/{name}" for name, file in storage.children(folder).items() if not file]
    return any(
        _has_signs(item) and not storage.stat(f"{item}/{STEP_METADATA}")
        for item in inside[:_MOST_CANDIDATES]
    )


def _has_signs(folder: str) -> bool:
    names = storage.children(folder)
    if not _SIGNS.isdisjoint(names):
        return True
    return aggregated.FILE in names and aggregated.starts_a_tree(f"{folder}/{aggregated.FILE}")


def recognizes(path: str) -> bool:
    latest = numbered(path)[:_MOST_CANDIDATES]
    if is_step(path) or any(is_step(f"{path}/{name}") for name in latest):
        return True
    return aggregated.holds_arrays(path)


def _is_finished(step: str) -> bool:
    """Tells whether a step is whole. Orbax renames it into place, or else marks it last."""
    if _UNFINISHED in posixpath.basename(step):
        return False
    if storage.stat(f"{step}/{COMMIT_FILE}"):
        return True
    # Older releases wrote no marker on a disk, and such a step may have been uploaded since.
    path = f"{step}/{STEP_METADATA}"
    metadata = storage.read_file(path) if storage.stat(path) else b""
    committed = _COMMIT_TIME.search(metadata) is not None
    if storage.store_for(step).renames_folders:
        return committed or not _START_TIME.search(metadata)
    old = not metadata and _is_from_old_orbax(step)
    return (committed or old) and not storage.is_folder(work_folder(step))


def _is_from_old_orbax(step: str) -> bool:
    items = [f"{step}/{name}" for name, file in storage.children(step).items() if not file]
    return any(
        storage.stat(f"{folder}/{aggregated.FILE}") for folder in (step, *items[:_MOST_CANDIDATES])
    )


def _is_just_begun(step: str, earlier: list[str]) -> bool:
    """Tells whether a step lacks the marks of the one before, as one written in place does."""
    marked = (storage.stat(f"{step}/{name}") for name in (COMMIT_FILE, STEP_METADATA))
    return not any(marked) and any(
        storage.stat(f"{folder}/{COMMIT_FILE}") for folder in earlier[:1]
    )


@dataclass(frozen=True)
class Choice:
    """The step that a path stands for."""

    step: str
    among_several: bool = False
    unfinished: Sequence[str] = ()
    """The later steps that were passed over."""


def choose(path: str) -> Choice:
    """Takes a step as it is, and the latest finished step of a manager's folder."""
    if storage.stat(path):
        raise _refusal_of_msgpack(path)
    if is_step(path):
        if not _is_finished(path):
            raise RefusedError(
                f"{path} was never saved to the end: it has no {COMMIT_FILE}. Name a finished step."
            )
        return Choice(path)
    names, unfinished = numbered(path), list[str]()
    if len({parts[0] for name in names if (parts := split_name(name))}) > 1:
        raise RefusedError(f"{path} holds several series of steps. Name one of {listing(names)}.")
    folders = [f"{path}/{name}" for name in names]
    for place, step in enumerate(folders):
        if not is_step(step):
            continue
        if _is_finished(step) and not _is_just_begun(step, folders[place + 1 :]):
            return Choice(step, len(names) > 1, unfinished)
        unfinished.append(step)
    raise RefusedError(f"{path} holds no step that was saved to the end.")


def new_step(folder: str, number: int, models: Iterable[str]) -> str:
    """Returns the path of a new step, named like the first of `models` that is a numbered step."""
    if is_step(folder):
        raise RefusedError(
            f"{folder} is a step. Name the manager's folder that the new step goes into."
        )
    if storage.stat(folder):
        raise RefusedError(f"{folder} is a file, and Orbax steps go into a folder.")
    matches = (_STEP.fullmatch(posixpath.basename(model)) for model in models)
    prefix, digits = next((match.groups() for match in matches if match), ("", "0"))
    return f"{folder}/{prefix}{number:0{len(digits) if digits.startswith('0') else 0}}"


def later_step(folder: str, number: int) -> str | None:
    """Returns the name of the folder's latest step, if its number is above `number`."""
    latest = next(iter(numbered(folder)), "")
    parts = split_name(latest)
    return latest if parts and parts[1] > number else None


def _refusal_of_msgpack(path: str) -> RefusedError:
    folder, name = posixpath.split(path)
    if name == aggregated.FILE:
        return RefusedError(
            f"{path} is one file of an Orbax checkpoint. Name its folder, {folder}."
        )
    return RefusedError(
        f"{path} is a Flax msgpack file, which is not read here. Save it with Orbax, and name "
        "that folder instead:\n"
        "  import flax, orbax.checkpoint as ocp, pathlib\n"
        f"  tree = flax.serialization.msgpack_restore(pathlib.Path({path!r}).read_bytes())\n"
        f"  ocp.PyTreeCheckpointer().save({path + '.orbax'!r}, tree)"
    )
