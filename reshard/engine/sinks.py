"""Takes the outcomes of a run's tasks: journals those that wrote files, or keeps the results."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping

from reshard import storage
from reshard.engine.checksums import Ledger
from reshard.engine.journal import Journal, Outcome, TaskId
from reshard.engine.writer import Writer
from reshard.model.output import Trailer
from reshard.plan.parts import part_extent, put_step
from reshard.plan.steps import Scan
from reshard.plan.work import Phase, Task
from reshard.storage import local

_SAVE_SECONDS = 0.1
_SAVE_SECONDS_WITH_UPLOADS = 1.0


class Sink:
    """Keeps nothing. A run calls these methods in their order for each phase, from one thread."""

    finished_before: Mapping[TaskId, Outcome] = {}
    """The tasks of an earlier run, which are not run again."""

    def accept(self, task_id: TaskId, task: Task, outcome: Outcome) -> None:
        """Takes the outcome of a task that has finished."""

    def is_due(self) -> bool:
        """Returns whether to save now. It is asked about once a second at least."""
        return False

    def save(self, phase: Phase) -> None:
        """Keeps what has been accepted. It is also called after the last task, or a failure."""

    def finish(self, phase: Phase, written: Ledger) -> None:
        """Completes a phase whose tasks are all done."""


class ResultSink(Sink):
    """Keeps what each scan returned, for comparisons and statistics."""

    def __init__(self) -> None:
        self.results: dict[Scan, object] = {}

    def accept(self, task_id: TaskId, task: Task, outcome: Outcome) -> None:
        scans = [step for step in task.steps if isinstance(step, Scan)]
        self.results.update(zip(scans, outcome.results, strict=True))


class FileSink(Sink):
    """Makes the files durable, and journals each task once its bytes are."""

    def __init__(
        self, journal: Journal | None = None, finished: Mapping[TaskId, Outcome] | None = None
    ) -> None:
        self._journal, self.finished_before = journal, finished or {}
        self._unsaved: dict[TaskId, Outcome] = {}
        self._saved_at, self._interval = time.monotonic(), _SAVE_SECONDS

    def accept(self, task_id: TaskId, task: Task, outcome: Outcome) -> None:
        self._unsaved[task_id] = outcome
        self._interval = _SAVE_SECONDS_WITH_UPLOADS if task.upload_sets else _SAVE_SECONDS

    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at > self._interval

    def save(self, phase: Phase) -> None:
        # Taken first: after a failed sync, a second one may succeed though the bytes are lost.
        outcomes, self._unsaved = self._unsaved, {}
        if self._journal and outcomes:
            # Scratch files need no sync, because whoever reads them checks them.
            if not phase.scratch:
                paths = {share.file for outcome in outcomes.values() for share in outcome.written}
                # Written pages only push others out of the cache. But short writes return to
                # half-filled pages, which would have to be read again.
                is_needed = phase.scatters or any(file.is_read_again for file in phase.files)
                _sync(paths, uncache=not is_needed)
            self._journal.record(outcomes)
        self._saved_at = time.monotonic()

    def finish(self, phase: Phase, written: Ledger) -> None:
        """Writes the fixed bytes and the trailers of the files that were not streamed."""
        unsynced = {file.path for file in phase.files if not file.size}
        with Writer() as writer:
            for file in phase.files:
                is_streamed = not storage.store_for(file.path).seekable
                for index, part in enumerate(file.parts):
                    if isinstance(part, bytes | Trailer) and not is_streamed:
                        writer.put(put_step(file, index, part), written)
                        unsynced.add(file.path)
                    else:
                        # Asking for a total proves that every byte of the part was written once.
                        written.total(part_extent(file, index))
        written.merge(writer.tally.settle().shares())
        if not phase.scratch:
            _sync(unsynced | {file.path.rpartition("/")[0] or "/" for file in phase.files})


def _sync(paths: Iterable[str], uncache: bool = False) -> None:
    # In this order, a folder comes after its files.
    for path in sorted(paths, reverse=True):
        if storage.store_for(path).seekable:
            local.sync(path, uncache)
