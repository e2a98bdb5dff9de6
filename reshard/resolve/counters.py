"""Moves the counts of steps into the checkpoint of `--into` or a job, along with their moments."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from reshard.formats import dense as formats
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.dense import Description
from reshard.model.target import EditedTable
from reshard.model.tensor import Tensor, numpy_dtype
from reshard.remarks import Remarks
from reshard.remarks import dense as kinds
from reshard.resolve.dense_moves import DenseMove, read_number

_ADAM = {"momenta", "velocities"}
_SOME_SLOTS = "not all of its tables bring their slots"
_DIFFER, _NONE = "the source's counts differ", "the source has none"


class Counters:
    """Collects the moves of counters. `ours` describes the source, and `theirs` the host."""

    def __init__(
        self,
        source: Checkpoint,
        ours: Description,
        host: Checkpoint,
        theirs: Description,
        remarks: Remarks,
    ) -> None:
        self._source, self._ours, self._host, self._theirs = source, ours, host, theirs
        self._remarks = remarks
        self.moves: list[DenseMove] = []
        self.used: set[str] = set()
        """The keys of the source's counters that gave those their value."""
        # A job that counts only in its tables' optimizers has its step there.
        self._step_sources = ours.job_counters or ours.counters

    @property
    def job_steps(self) -> int | None:
        """The number of steps that the source's job has taken, if its counters agree."""
        return _agreed(self._source, self._step_sources)

    def follow_tables(self, tables: Sequence[EditedTable], with_dense: bool) -> None:
        """Moves each counter that tables have to themselves, if all of them bring their slots."""
        successors = {table.replaces: table for table in tables}
        counted: dict[str, list[Table]] = {}
        for table, key in self._theirs.table_counters.items():
            counted.setdefault(key, []).append(table)
        for key, olds in counted.items():
            news = [successors[old] for old in olds if old in successors]
            if not news or not (with_dense or any(old.slots for old in olds)):
                continue
            sources = [
                counter for table in news for counter in self._ours.counters_of(table.source)
            ]
            if not (sources or any(_ADAM.issubset(old.slots) for old in olds)):
                continue
            if len(news) == len(olds) and all(map(_brings_slots, news)):
                self._set([key], sources)
            else:
                self.warn([key], _SOME_SLOTS)
        adam = [t for t in tables if _ADAM.issubset(t.slots) and _brings_slots(t)]
        sharing = [table for table in adam if table.replaces not in self._theirs.table_counters]
        shared = [k for k in self._theirs.counters if k not in counted]
        if sharing and shared and not with_dense:
            steps = _values(
                self._source, (key for t in sharing for key in self._ours.counters_of(t.source))
            )
            if steps and steps != _values(self._host, shared):
                self.warn(shared, "the dense weights share it, and --with-dense is not given")

    def follow_job(self, keys: Sequence[str]) -> None:
        """Gives these counters of the host the number of steps that the source's job has taken."""
        self._set(keys, self._step_sources)

    def warn(self, keys: Sequence[str], reason: str) -> None:
        if keys:
            self._remarks.add(
                kinds.COUNTER_STAYED(tensors=keys, path=self._host.path, reason=reason)
            )

    def _set(self, keys: Sequence[str], sources: Sequence[str]) -> None:
        if not keys or (steps := _agreed(self._source, sources)) is None:
            self.warn(keys, _DIFFER if sources else _NONE)
            return
        self.used.update(sources)
        for key in keys:
            old = self._host.others[key]
            cells = np.full(old.shape, steps, numpy_dtype(old.dtype))
            self.moves.append(DenseMove(key, Tensor.in_memory(key, cells), old.dtype))
        self._remarks.add(kinds.COUNTED(tensors=keys, steps=steps))


def count_for_layer(
    source: Checkpoint, tables: Sequence[EditedTable], counter: str, remarks: Remarks
) -> int | None:
    """Returns the new value of a counter that these tables of a running job have to themselves.

    Returns None if it stays, as it would in the checkpoint of `--into`.
    """
    if not any(table.slots and _brings_slots(table) for table in tables):
        return None
    source = formats.with_numbers(source)
    ours = formats.describe(source)
    sources = [key for table in tables for key in ours.counters_of(table.source)]
    steps, reason = _agreed(source, sources), _DIFFER if sources else _NONE
    if not all(map(_brings_slots, tables)):
        steps, reason = None, _SOME_SLOTS
    if steps is not None:
        remarks.add(kinds.COUNTED(tensors=[counter], steps=steps))
    elif sources or any(_ADAM.issubset(table.slots) for table in tables):
        remarks.add(kinds.COUNTER_STAYED(tensors=[counter], path="the job", reason=reason))
    return steps


def _brings_slots(table: EditedTable) -> bool:
    return all(contents.source for contents in table.contents.values())


def _agreed(checkpoint: Checkpoint, keys: Iterable[str]) -> int | None:
    """Returns the count that all of these counters hold, if they hold one."""
    values = _values(checkpoint, keys)
    return int(min(values)) if len(values) == 1 and min(values).is_integer() else None


def _values(checkpoint: Checkpoint, keys: Iterable[str]) -> set[float]:
    return {read_number(checkpoint.others[key]) for key in set(keys)}
