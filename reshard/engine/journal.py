"""The record of finished tasks, from which an interrupted conversion resumes.

A folder of JSON files, each written atomically: `run.json` says what the run is, and every other
file lists tasks whose bytes were durable before it was written.
"""

from __future__ import annotations

import hashlib
import json
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from reshard import storage
from reshard.engine.checksums import Share
from reshard.engine.losses import Losses
from reshard.errors import RefusedError
from reshard.model.quantizers import RoundingError

VERSION = 3
_HEADER = "run.json"
_START_OVER = "Run without --resume to start over."


class TaskId(NamedTuple):
    phase: int
    position: int


class Outcome(NamedTuple):
    """What a task returns."""

    read: list[Share]
    written: list[Share]
    losses: Losses
    results: Sequence[object] = ()
    """What each of its scans returned."""


class Journal:
    def __init__(self, work: str) -> None:
        self._folder = f"{work}/journal"
        self._count = 0

    def exists(self) -> bool:
        return storage.stat(f"{self._folder}/{_HEADER}") is not None

    def begin(self, source: str, plan: str, tasks: str) -> None:
        self._put(_HEADER, {"source": source, "plan": plan, "tasks": tasks})

    def clear(self) -> None:
        storage.remove(f"{self._folder}/{_HEADER}")
        storage.remove(self._folder)

    def record(self, outcomes: Mapping[TaskId, Outcome]) -> None:
        tasks = [
            [*task, done.read, done.written, *_fields(done.losses)]
            for task, done in outcomes.items()
        ]
        self._put(f"tasks-{self._count}.json", {"tasks": tasks})
        self._count += 1

    def mark_publishing(self) -> None:
        self._put("publishing.json", {})

    def was_publishing(self) -> bool:
        return storage.stat(f"{self._folder}/publishing.json") is not None

    def load(self, source: str, plan: str, tasks: str) -> dict[TaskId, Outcome]:
        """Returns the finished tasks. Refuses a journal of another source or another plan."""
        header = self._get(_HEADER)
        if header is None:
            raise RefusedError(f"Cannot resume: {self._folder} is damaged. {_START_OVER}")
        if header["source"] != source:
            raise RefusedError(
                f"Cannot resume: the source has changed since the interrupted run. {_START_OVER}"
            )
        # An older version may have planned other bytes for the same flags.
        if header["plan"] != plan and header["version"] == VERSION:
            raise RefusedError(
                "Cannot resume: the plan has changed. Give the interrupted run's flags again. "
                + _START_OVER
            )
        if (header["plan"], header["tasks"]) != (plan, tasks):
            logging.getLogger("reshard").warning(
                "The interrupted run cut its work differently, as another --memory or another "
                "version does, so it starts over."
            )
            return {}
        done = {}
        for name in storage.children(self._folder):
            if name.startswith("tasks-") and (number := name[6:-5]).isdigit():
                self._count = max(self._count, int(number) + 1)
                # The tasks of a damaged file are simply done again.
                for task in (self._get(name) or {}).get("tasks", ()):
                    phase, position, read, written, *losses = task
                    read, written = ([Share(*share) for share in side] for side in (read, written))
                    done[TaskId(phase, position)] = Outcome(read, written, _losses(*losses))
        return done

    def _put(self, name: str, body: dict[str, Any]) -> None:
        record = {"version": VERSION, "sha256": _digest(body), "body": body}
        storage.put(f"{self._folder}/{name}", json.dumps(record).encode())

    def _get(self, name: str) -> dict[str, Any] | None:
        try:
            record = json.loads(storage.read_file(f"{self._folder}/{name}"))
            if record["version"] > VERSION:
                raise RefusedError(
                    f"Cannot resume: a newer sparsecore-reshard wrote {self._folder}. {_START_OVER}"
                )
            intact = record["sha256"] == _digest(record["body"])
            return {**record["body"], "version": record["version"]} if intact else None
        except (ValueError, KeyError, TypeError, RecursionError):
            return None


def _fields(losses: Losses) -> list[object]:
    return [losses.not_finite, *([losses.rounding] if losses.rounding else [])]


def _losses(
    not_finite: Mapping[str, int] | None = None, rounding: Mapping[str, list[float]] | None = None
) -> Losses:
    """Reads what `_fields` gave. Version 1 has neither field."""
    errors = {table: RoundingError(*error) for table, error in (rounding or {}).items()}
    return Losses(Counter(not_finite), errors)


def _digest(body: object) -> str:
    return hashlib.sha256(json.dumps(body).encode()).hexdigest()
