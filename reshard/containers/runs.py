"""Finds the latest checkpoint in the folder of a PyTorch training run."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Sequence

from reshard import storage
from reshard.containers.paths import files_ending, latest_path
from reshard.errors import RefusedError, listing
from reshard.model.steps import step_of

_PART = re.compile(r"(?<![a-z])(rank|shard|part|consolidated)[-_.=]?\d+", re.IGNORECASE)
_TRAINER_STEP = re.compile(r"checkpoint-(\d{1,18})")
_VERSION = re.compile(r"version_(\d{1,18})")
_COUNTERS = [re.compile(rf"(?<![a-z]){name}=(\d{{1,18}})") for name in ("step", "epoch")]
_OTHER_RUN = re.compile(r".*-v\d+\.ckpt", re.DOTALL)


def _highest_first(names: Iterable[str], pattern: re.Pattern[str]) -> list[str]:
    numbers = {name: int(match[1]) for name in names if (match := pattern.fullmatch(name))}
    return sorted(numbers, key=numbers.__getitem__, reverse=True)


def trainer_step(folder: str) -> str | None:
    """Returns the latest `checkpoint-N` of a Trainer, which writes its state file last."""
    steps = [f"{folder}/{name}" for name in _highest_first(storage.children(folder), _TRAINER_STEP)]
    finished = (step for step in steps if storage.stat(f"{step}/trainer_state.json"))
    return next(finished, steps[0] if steps else None)


def lightning_folder(folder: str) -> str | None:
    """Returns the folder with the `.ckpt` files of the latest version of a Lightning run."""
    children = storage.children(folder)
    if files_ending(folder, (".ckpt",)):
        return folder
    inner = [name for name in ("checkpoints", "lightning_logs") if name in children]
    for name in (*inner, *_highest_first(children, _VERSION)):
        if not children[name] and (found := lightning_folder(f"{folder}/{name}")):
            return found
    return None


def latest_lightning_file(folder: str) -> str:
    names = files_ending(folder, (".ckpt",))
    # A name with a version means that several runs saved here, whose steps cannot be compared.
    if len(names) > 1 and any(map(_OTHER_RUN.fullmatch, names)):
        raise RefusedError(f"{folder} holds several runs. Name one of {listing(sorted(names))}.")
    if "last.ckpt" in names:
        return f"{folder}/last.ckpt"
    for counter in _COUNTERS:
        numbers = {int(match[1]): name for name in names if (match := counter.search(name))}
        if len(numbers) == len(names):
            return f"{folder}/{numbers[max(numbers)]}"
    return latest_file(folder, names)


def is_numbered_part(path: str) -> bool:
    """Tells whether a file's name numbers it as one of several that were saved side by side."""
    return bool(_PART.search(posixpath.basename(path)))


def latest_file(folder: str, names: Sequence[str]) -> str:
    """Returns the latest of the files, and refuses to take the numbers of ranks for steps."""
    if len(names) > 1 and all(map(is_numbered_part, names)):
        raise RefusedError(
            f"{folder} holds a file for each rank or shard, with no offsets to join them by. If "
            f"each has the whole of the tables, name one of {listing(sorted(names))}. Otherwise "
            "save the model with dcp.save."
        )
    return latest_path(folder, names)


def without_part_number(name: str) -> str:
    return _PART.sub(r"\1", name)


def step_of_file(path: str) -> int | None:
    """Returns the step in a file's name, or in that of the Trainer's folder that holds it."""
    step = _TRAINER_STEP.fullmatch(posixpath.basename(posixpath.dirname(path)))
    return int(step[1]) if step else step_of(path)
