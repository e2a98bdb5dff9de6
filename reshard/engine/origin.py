"""Notes which checkpoint a run reads, so that `--resume` can tell when the source has moved on."""

from __future__ import annotations

import json
import posixpath
import re

from reshard import storage
from reshard.engine.journal import Journal
from reshard.errors import RefusedError, listing
from reshard.model.output import Output
from reshard.remarks import Remark
from reshard.remarks.resuming import OTHER_RUN_UNFINISHED

_NOTE = "origin.json"
_VERSION = 1


def note_origin(output: Output, source: str) -> None:
    outside = [file.path for file in output.files if not file.path.startswith(f"{output.work}/")]
    note = {"version": _VERSION, "source": source, "files": listing([output.work, *outside], 3)}
    storage.put(f"{output.work}/{_NOTE}", json.dumps(note).encode())


def check_resumable(output: Output, source: str) -> list[Remark]:
    """Refuses if the interrupted run to this destination read another step of the source.

    Where destinations are named after steps, that run had another destination, and gets a warning.
    """
    if Journal(output.work).exists():
        if account := _describe_earlier_run(output.work, source):
            raise RefusedError(
                f"Cannot resume: the source has changed. {account} Or run without --resume to "
                "start over."
            )
        return []
    folder = posixpath.dirname(output.work)
    works = [f"{folder}/{name}" for name in storage.children(folder) if name.endswith(".reshard")]
    accounts = filter(None, (_describe_earlier_run(work, source) for work in works))
    return [OTHER_RUN_UNFINISHED(account=account) for account in accounts]


def _describe_earlier_run(work: str, source: str) -> str | None:
    """Returns what to tell the user if the run in `work` read another step of the source."""
    path = f"{work}/{_NOTE}"
    try:
        note = json.loads(storage.read_file(path) if storage.stat(path) else b"{}")
        version, earlier, files = note["version"], str(note["source"]), note["files"]
    except (ValueError, KeyError, TypeError):
        return None  # Older releases left no note, and resuming does not depend on it.
    if version != _VERSION or earlier == source or _without_step(earlier) != _without_step(source):
        return None
    return (
        f"An unfinished run read {earlier}, but the source is now {source}. That run left {files}. "
        f"To finish it, name {earlier} as the source, with --resume."
    )


def _without_step(path: str) -> str:
    return re.sub(r"\d+(?=\D*$)", "", path)
