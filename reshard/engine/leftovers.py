"""Tells `--resume` when a folder's latest checkpoint is no longer the one that a run began with."""

from __future__ import annotations

import json
import posixpath
import re

from reshard import storage
from reshard.engine.journal import Journal
from reshard.errors import RefusedError, listing
from reshard.model.output import Output

_NOTE = "origin.json"
_VERSION = 1


def note_origin(output: Output, source: str) -> None:
    outside = [file.path for file in output.files if not file.path.startswith(f"{output.work}/")]
    note = {"version": _VERSION, "source": source, "files": listing([output.work, *outside], 3)}
    storage.put(f"{output.work}/{_NOTE}", json.dumps(note).encode())


def check_resumable(output: Output, source: str) -> list[str]:
    """Refuses if the run to this destination read another checkpoint.

    Where destinations are named after steps, that run had another one, and these are warnings.
    """
    if Journal(output.work).exists():
        if account := _moved_on(output.work, source):
            raise RefusedError(
                f"Cannot resume: the source has changed. {account} Or run without --resume to "
                "start over."
            )
        return []
    folder = posixpath.dirname(output.work)
    works = [f"{folder}/{name}" for name in storage.children(folder) if name.endswith(".reshard")]
    accounts = filter(None, (_moved_on(work, source) for work in works))
    return [f"This run starts from nothing. {account}" for account in accounts]


def _moved_on(work: str, source: str) -> str | None:
    path = f"{work}/{_NOTE}"
    try:
        note = json.loads(storage.read_file(path) if storage.stat(path) else b"{}")
        version, earlier, files = note["version"], str(note["source"]), note["files"]
    except (ValueError, KeyError, TypeError):
        return None  # Older releases left no note, and resuming does not depend on it.
    if version != _VERSION or earlier == source or _series(earlier) != _series(source):
        return None
    return (
        f"An unfinished run read {earlier}, but the source is now {source}. That run left {files}. "
        f"To finish it, name {earlier} as the source, with --resume."
    )


def _series(path: str) -> str:
    """The same for the checkpoints of one training run."""
    return re.sub(r"\d+(?=\D*$)", "", path)
