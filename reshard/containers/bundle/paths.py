"""From the paths that people give to a checkpoint's prefix, and a run's `checkpoint` state file."""

from __future__ import annotations

import posixpath
import re
import time

from reshard import storage
from reshard.containers.bundle.saved_model import PROGRAM_FILES
from reshard.containers.paths import latest_path
from reshard.errors import DamagedError, RefusedError, listing
from reshard.protos.bundle_pb2 import CheckpointState
from reshard.units import MIB

STATE_FILE = "checkpoint"
DATA_FILE = re.compile(r"(.*)\.data-\d{5,}-of-(\d{5,})", re.DOTALL)
_STATE_BYTES = 16 * MIB


def find_prefix(path: str) -> tuple[str, str | None] | None:
    """Returns the prefix that a path stands for, or None if the path is not TensorFlow's.

    With the prefix comes its folder, if it had to be chosen as the latest there.
    """
    folder, name = posixpath.split(path)
    if storage.stat(f"{path}.index"):
        return path, None
    if storage.stat(path):
        if data_file := DATA_FILE.fullmatch(path):
            return data_file[1], None
        if name in (STATE_FILE, *PROGRAM_FILES):
            return _in_folder(folder)
        return (path.removesuffix(".index"), None) if name.endswith(".index") else None
    return _in_folder(path)


def _in_folder(folder: str) -> tuple[str, str | None] | None:
    children = storage.children(folder)
    names = [name.removesuffix(".index") for name in children if name.endswith(".index")]
    if "variables" in children and storage.stat(f"{folder}/variables/variables.index"):
        saved_model = children.keys() & PROGRAM_FILES
        if saved_model or not names:
            return f"{folder}/variables/variables", None
    # With no index beside it, a file of that name may well be another framework's.
    if children.get(STATE_FILE) and (names or latest_name(folder)):
        return _latest_by_state(folder, names), folder
    return (latest_path(folder, names), folder) if names else None


def _latest_by_state(folder: str, names: list[str]) -> str:
    recorded = read_state(folder).model_checkpoint_path
    base = re.split(r"[/\\]", recorded)[-1]
    absolute = recorded.startswith("/") or storage.bucket_of(recorded) or "\\" in recorded
    # A run that was moved or copied still names its old place, so look beside the file first.
    if base in names and (absolute or base == recorded):
        return f"{folder}/{base}"
    prefix = recorded if absolute else f"{folder}/{recorded}"
    # A state file is data: it may not send us to another store.
    same_store = storage.bucket_of(prefix) == storage.bucket_of(folder) and "\0" not in prefix
    if recorded and same_store and storage.stat(f"{prefix}.index"):
        return prefix
    if base in names:
        return f"{folder}/{base}"
    choices = f" Name one of {listing(names)} instead." if names else ""
    raise RefusedError(f"{folder}/{STATE_FILE} names {recorded!r}, which is not there.{choices}")


def read_state(folder: str) -> CheckpointState:
    from google.protobuf import text_format

    path = f"{folder}/{STATE_FILE}"
    try:
        text = storage.read_file(path).decode("utf-8-sig")
        return text_format.Parse(text, CheckpointState(), allow_unknown_field=True)
    except (ValueError, RecursionError, text_format.ParseError) as error:
        raise DamagedError(
            f"{path} is not a checkpoint state file. Name a checkpoint by its prefix instead."
        ) from error


def latest_name(folder: str) -> str | None:
    """Returns the name of the checkpoint that a job would resume from, if the state file says."""
    info = storage.stat(f"{folder}/{STATE_FILE}")
    if info is None or info.size > _STATE_BYTES:
        return None
    try:
        return posixpath.basename(read_state(folder).model_checkpoint_path)
    except DamagedError:
        return None


def set_latest(prefix: str) -> None:
    """Names a checkpoint in the state file. The older ones stay listed, so they still rotate."""
    from google.protobuf import text_format

    folder, name = posixpath.split(prefix)
    state = read_state(folder) if latest_name(folder) else CheckpointState()
    paths, times = state.all_model_checkpoint_paths, state.all_model_checkpoint_timestamps
    timed = len(times) == len(paths) > 0
    for position in reversed(range(len(paths))):
        if posixpath.basename(paths[position]) == name:
            del paths[position]
            if timed:
                del times[position]
    state.model_checkpoint_path = name
    paths.append(name)
    if timed:
        times.append(time.time())
    storage.put(f"{folder}/{STATE_FILE}", text_format.MessageToString(state).encode())
