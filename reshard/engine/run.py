"""Runs the phases of a plan within a memory budget, and adds up their checksums."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass

from reshard import storage
from reshard.engine import executors, tasks
from reshard.engine.checksums import Ledger, require_intact
from reshard.engine.journal import Journal, TaskId
from reshard.engine.mover import tile_rows
from reshard.engine.tasks import Outcome
from reshard.engine.writer import Writer
from reshard.errors import RefusedError
from reshard.plan.parts import part_extent
from reshard.plan.work import Phase, Plan, Sweep
from reshard.storage import local
from reshard.units import MIB

DEFAULT_MEMORY = 128 * MIB
_JOURNAL_SECONDS = {False: 0.1, True: 1.0}

Progress = Callable[[int, int], None]
"""Takes the bytes done and the bytes in all."""


@dataclass(frozen=True)
class Resources:
    memory: int
    workers: int
    executor: Executor | None = None
    progress: Progress | None = None


def share_out(phase: Phase, resources: Resources) -> tuple[int, int]:
    """How many workers the memory allows, and the budget of each. Refuses if one is too many."""
    least = max(map(tasks.least_budget, phase.tasks), default=1)
    workers = max(1, min(resources.workers, resources.memory // least, len(phase.tasks)))
    sweeps = {
        (step.move, step.stride): task
        for task in phase.tasks
        for step in task.steps
        if isinstance(step, Sweep)
    }
    while True:
        budget = resources.memory // workers
        try:
            for (move, stride), task in sweeps.items():
                tile_rows(move, stride, tasks.tile_budget(task, budget))
        except RefusedError:
            if workers == 1:
                raise
            workers //= 2
        else:
            return workers, budget


class Run:
    """One execution of a plan, skipping the tasks that are `done`."""

    def __init__(
        self,
        plan: Plan,
        resources: Resources,
        journal: Journal | None = None,
        done: Mapping[TaskId, Outcome] | None = None,
    ) -> None:
        self._plan, self._resources, self._journal = plan, resources, journal
        self._done = done or {}
        self._total_bytes = plan.nbytes
        self._done_bytes = self.bytes_reused = sum(
            plan.phases[phase].tasks[position].nbytes for phase, position in self._done
        )
        self._unrecorded: list[tuple[TaskId, Outcome]] = []
        self.written = Ledger()

    def execute(self) -> None:
        """Afterwards every byte is written and durable, and every checksum was right."""
        for number, phase in enumerate(self._plan.phases):
            read = Ledger()
            self._run_tasks(number, phase, read)
            require_intact(phase.checked, read, self.written)
            self._finish_files(phase)

    def _run_tasks(self, number: int, phase: Phase, read: Ledger) -> None:
        workers, budget = share_out(phase, self._resources)
        to_do = []
        for position in range(len(phase.tasks)):
            if outcome := self._done.get((number, position)):
                read.merge(outcome.read)
                self.written.merge(outcome.written)
            else:
                to_do.append(position)
        jobs = [functools.partial(tasks.run_task, phase.tasks[at], budget) for at in to_do]
        interval = _JOURNAL_SECONDS[any(task.uploads for task in phase.tasks)]
        recorded_at = time.monotonic()
        batches = executors.run_jobs(jobs, workers, self._resources.executor)
        try:
            with contextlib.closing(batches):
                for batch in batches:
                    for index, outcome in batch:
                        read.merge(outcome.read)
                        self.written.merge(outcome.written)
                        self._unrecorded.append(((number, to_do[index]), outcome))
                        self._done_bytes += phase.tasks[to_do[index]].nbytes
                    if time.monotonic() - recorded_at > interval:
                        self._record(phase)
                        recorded_at = time.monotonic()
                    if batch and self._resources.progress:
                        self._resources.progress(self._done_bytes, self._total_bytes)
        except BaseException:
            with contextlib.suppress(Exception):
                self._record(phase)
            raise
        self._record(phase)

    def _record(self, phase: Phase) -> None:
        # Taken first: after a failed sync, a second one may succeed though the bytes are lost.
        outcomes, self._unrecorded = self._unrecorded, []
        if self._journal and outcomes:
            # Scratch files need no sync: whoever reads them checks them.
            if not phase.scratch:
                paths = {share[0] for _, outcome in outcomes for share in outcome.written}
                # Written pages only push others out of the cache. But short writes return to
                # half-filled ones, which would have to be read again.
                _sync(paths, uncache=not phase.scatters)
            self._journal.record(outcomes)

    def _finish_files(self, phase: Phase) -> None:
        with Writer() as writer:
            for trailer in phase.trailers:
                tasks.put(trailer, writer, self.written)
        self.written.merge(writer.tally.settle().shares())
        for file in phase.files:
            for index in range(len(file.parts)):
                self.written.total(part_extent(file, index))
        if not phase.scratch:
            unsynced = {trailer.target.file_name for trailer in phase.trailers}
            unsynced |= {file.path for file in phase.files if not file.size}
            _sync(unsynced | {file.path.rpartition("/")[0] or "/" for file in phase.files})


def _sync(paths: set[str], uncache: bool = False) -> None:
    for path in sorted(paths, reverse=True):
        if storage.store_for(path).seekable:
            local.sync(path, uncache)
