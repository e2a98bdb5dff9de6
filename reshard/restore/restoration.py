"""Restores the tables of one layer, for any framework that can say where it wants each row."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from reshard import formats
from reshard.errors import RefusedError, listing
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.names import Names
from reshard.model.report import Report, warn
from reshard.model.tensor import Array
from reshard.remarks import Remarks
from reshard.resolve.job import JobTable
from reshard.resolve.look_alikes import account_for_look_alikes, kept_tensors
from reshard.resolve.request import Request
from reshard.resolve.sources import select
from reshard.restore.filling import Movers
from reshard.restore.shards import Shards
from reshard.restore.variables import Variable, find_variables
from reshard.units import MIB


@dataclass(frozen=True)
class Restored(Report):
    source: str
    format: str
    tables: list[str]
    """The job's tables that took rows from the checkpoint."""
    checked: bool
    """Whether what was read was held to the checksums that the checkpoint has."""
    seconds: float


class Restoration:
    """Ask for the shards of each of `variables`, then call `finish`."""

    def __init__(
        self, source: Checkpoint, job: Sequence[JobTable], request: Request, checks: bool = True
    ) -> None:
        """A checksum covers a whole stored slice, so a process that reads only the rows of its
        own devices must do without `checks`."""
        self._started, self._source, self._checks = time.monotonic(), source, checks
        self._memory, stored = request.running.memory, _stored_for(job, source, request)
        starts_at_zero = formats.named(source.format).zero_accumulators
        self.variables, changes = find_variables(
            stored, job, request, f"Restoring from {source.path}", starts_at_zero
        )
        remarks = Remarks([*source.notes, *changes])
        self._members = list(dict.fromkeys(m for v in self.variables for m in v.stack.members))
        # Unclaimed state matters only where it could be a slot that the job now lacks.
        lacking = [m for m in self._members if not all(c.source for c in m[0].contents.values())]
        kept = kept_tensors([source], request.reading.keep)
        if not request.edits.drop_slots:
            account_for_look_alikes(source, lacking, kept, remarks)
        self._remarks = list(remarks)
        warn(self._remarks)
        promised = [(tensor, table.name) for v in self.variables for tensor, table in v.draws]
        in_stacks = {tensor for tensor, _ in promised}
        summed = [t for t in source.tables if not in_stacks.isdisjoint(t.tensors.values())]
        self._movers = Movers(summed if checks else [], promised)

    def shards(self, variable: Variable, devices: Iterable[int]) -> Iterator[tuple[int, Array]]:
        """The rows of each of these devices. A plain table is all on device 0."""
        shards = Shards(variable, self._movers, self._memory)
        shard_bytes = max(1, variable.matrix.nbytes // shards.count)
        at_once = max(1, self._memory * 3 // 4 // shard_bytes)
        for group in _consecutive(sorted(devices), at_once):
            spare = max(MIB, self._memory - (len(group) - 1) * shard_bytes)
            made = shards.make(group, {}, spare)
            for device in group:
                yield device, made.pop(device)

    def finish(self) -> Restored:
        self._movers.finish(self._memory)
        return Restored(
            source=self._source.path,
            format=self._source.format,
            tables=sorted(table.name for table, _ in self._members if table.source),
            checked=self._checks,
            seconds=round(time.monotonic() - self._started, 3),
            remarks=self._remarks,
        )


def _stored_for(job: Sequence[JobTable], source: Checkpoint, request: Request) -> list[Table]:
    """The tables of the stored embeddings that have some of the job's."""
    tables, edits = select(source, request), request.edits
    names = Names(tables)
    for flag in ("drop", "row_map", "vocab", "resize", "widen"):
        for label in getattr(edits, flag):
            names.find(label, f"{flag}=")
    renamed = set(map(names.get, edits.rename))
    wanted = {table.layout.name for table in job}
    matches = [table for table in tables if table.name in wanted or table in renamed]
    if not matches:
        raise RefusedError(
            f"{source.path} has none of the job's tables, {listing(sorted(wanted))}. Its own are "
            f"{listing(names.by_label) or 'none'}. rename={{OLD: NEW}} and table= pair them up."
        )
    paths = sorted({table.embedding for table in matches})
    if len({table.name for table in matches}) < len(matches):
        raise RefusedError(
            f"Several embeddings of {source.path} have the job's tables. Choose with embedding=, "
            f"from {listing(paths)}."
        )
    return matches if paths[1:] else [table for table in tables if table.embedding == paths[0]]


def _consecutive(devices: Sequence[int], most: int) -> list[range]:
    groups: list[range] = []
    for device in devices:
        joins = groups and groups[-1].stop == device and len(groups[-1]) < most
        groups.append(range(groups.pop().start if joins else device, device + 1))
    return groups
