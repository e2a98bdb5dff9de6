"""Runs the phases of a plan into a sink, and adds up their checksums."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass

from reshard.engine import executors, tasks
from reshard.engine.checksums import Ledger, require_intact
from reshard.engine.journal import Outcome, TaskId
from reshard.engine.losses import Losses
from reshard.engine.sinks import Sink
from reshard.plan.work import Phase, Plan
from reshard.units import MIB

DEFAULT_MEMORY = 128 * MIB

Progress = Callable[[int, int], None]
"""Takes the bytes done and the bytes in all."""


@dataclass(frozen=True)
class Resources:
    memory: int
    workers: int
    executor: Executor | None = None
    progress: Progress | None = None


class Execution:
    """One execution of a plan. It skips the tasks that the sink already has."""

    def __init__(self, plan: Plan, resources: Resources, sink: Sink) -> None:
        self._plan, self._resources, self._sink = plan, resources, sink
        self._total_bytes = plan.nbytes
        self._done_bytes = self.bytes_reused = sum(
            plan.phases[phase].tasks[position].nbytes for phase, position in sink.finished_before
        )
        self._phases_done = 0
        self.read, self.written = Ledger(), Ledger()
        self.losses = Losses()

    def execute(self) -> None:
        """Runs the whole plan. Afterwards the sink has everything, and every checksum was right."""
        self.advance(len(self._plan.phases))

    def advance(self, phases: int) -> None:
        """Runs the next so many phases. The checksums are judged with the plan's last phase."""
        for number in range(self._phases_done, self._phases_done + phases):
            phase = self._plan.phases[number]
            try:
                self._run_tasks(number, phase)
            except BaseException:
                with contextlib.suppress(Exception):
                    self._sink.save(phase)
                raise
            self._sink.save(phase)
            self._phases_done += 1
            if self._phases_done == len(self._plan.phases):
                require_intact(self._plan.checked, self.read, self.written)
            self._sink.finish(phase, self.written)

    def _add(self, outcome: Outcome) -> None:
        self.read.merge(outcome.read)
        self.written.merge(outcome.written)
        self.losses.add(outcome.losses)

    def _run_tasks(self, number: int, phase: Phase) -> None:
        to_do = []
        for position, task in enumerate(phase.tasks):
            if outcome := self._sink.finished_before.get(TaskId(number, position)):
                self._add(outcome)
            else:
                to_do.append((TaskId(number, position), task))
        calls = [functools.partial(tasks.run_task, task) for _, task in to_do]
        waves = executors.run_calls(calls, phase.workers, self._resources.executor)
        with contextlib.closing(waves):
            for wave in waves:
                for index, outcome in wave:
                    task_id, task = to_do[index]
                    self._add(outcome)
                    self._sink.accept(task_id, task, outcome)
                    self._done_bytes += task.nbytes
                if self._sink.is_due():
                    self._sink.save(phase)
                if wave and self._resources.progress:
                    self._resources.progress(self._done_bytes, self._total_bytes)
