"""The checkpoints of one training run, and the steps at which a table moved unusually far."""

from __future__ import annotations

import re
import statistics
from collections.abc import Mapping, Sequence

from reshard import formats, storage
from reshard.analysis.changes import TableChange
from reshard.errors import RefusedError, listing
from reshard.model.steps import step_of
from reshard.remarks import Remark
from reshard.remarks.analysis import JUMP

_JUMP_FACTOR = 10
# Hidden drafts, the data files beside TensorFlow's index, and steps that Orbax is still writing.
_NO_STEP = re.compile(r"^\.|\.data-\d+-of-\d+$|\.orbax-checkpoint-tmp")


def steps_of(folder: str) -> list[tuple[int, str]]:
    """Returns the step and the path of each of a run's checkpoints, in order."""
    series: dict[str, list[tuple[int, str]]] = {}
    for name in dict.fromkeys(name.removesuffix(".index") for name in storage.children(folder)):
        if (step := step_of(name)) is not None and not _NO_STEP.search(name):
            series.setdefault(re.sub(r"\d+", "N", name), []).append((step, f"{folder}/{name}"))
    runs = {
        pattern: sorted(steps)
        for pattern, steps in series.items()
        if len(steps) > 1 and any(formats.is_checkpoint(path) for _, path in steps)
    }
    if len(runs) > 1:
        raise RefusedError(
            f"{folder} holds several series of checkpoints: {listing(sorted(runs))}. Name two "
            "checkpoints to compare."
        )
    if not runs:
        raise RefusedError(
            f"{folder} is not a folder with two or more numbered checkpoints. Name a run's "
            "folder, or two checkpoints to compare."
        )
    return next(iter(runs.values()))


def usual_changes(steps: Sequence[Sequence[TableChange]]) -> dict[str, float]:
    """Returns each table's median relative change from one step to the next."""
    changes: dict[str, list[float]] = {}
    for table in (table for tables in steps for table in tables):
        changes.setdefault(table.name, []).append(table.relative_change or 0)
    # A table that is trained only now and then is held against the steps at which it was.
    return {
        name: statistics.median_low([each for each in found if each] or [0])
        for name, found in changes.items()
    }


def jumps(step: int, tables: Sequence[TableChange], usual: Mapping[str, float]) -> list[Remark]:
    return [
        JUMP(table=table.name, step=step, change=change, usual=usual[table.name])
        for table in tables
        if (change := table.relative_change) and change >= _JUMP_FACTOR * usual[table.name]
    ]
