"""Restores a job's tables, for any framework that can say where it wants each row."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from reshard import formats, storage
from reshard.errors import RefusedError, listing
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.job import Job, JobTable
from reshard.model.names import Names
from reshard.model.report import Report
from reshard.model.target import Stack
from reshard.model.tensor import Array, Tensor
from reshard.remarks import Remarks
from reshard.remarks.core import log_warnings
from reshard.remarks.restores import LAYOUTS_MAY_BE_OLD, UNKNOWN_TABLE
from reshard.resolve import job_matching
from reshard.resolve.follower_moves import FollowerMove
from reshard.resolve.init_mean import with_means
from reshard.resolve.request import Request
from reshard.resolve.sources import read_checkpoint, select
from reshard.resolve.target import Target, resolve
from reshard.restore import blocks, job_edits
from reshard.restore.filling import ShardFiller
from reshard.restore.shards import Shards
from reshard.restore.variables import Variable
from reshard.storage import PathLike


@dataclass(frozen=True)
class Restored(Report):
    source: str
    format: str
    tables: list[str]
    """The job's tables that took rows from the checkpoint."""
    checked: bool
    """Whether what was read was held to the checksums that the checkpoint has."""
    seconds: float


def read_source(path: PathLike, request: Request) -> Checkpoint:
    """Opens a restore's checkpoint.

    `source_layouts` describes the checkpoint that the edits are for. A later one that describes
    itself is therefore read without it.
    """
    reading = request.reading
    if request.edits_until is not None and (reading.layouts or reading.topology):
        undescribed = replace(reading, layouts={}, topology=None, optimizers={})
        with contextlib.suppress(RefusedError):
            found = formats.read(storage.normalize(path), undescribed)
            if job_edits.is_past_edits(found, request) and not found.obstacles:
                reading = undescribed
    return read_checkpoint(path, reading)


class Restoration:
    """One restore, in four steps.

    1. `resolve` each embedding of the job. That makes every refusal.
    2. `begin`, which logs the warnings and applies `strict`. Until then the job must not change.
    3. Fill each variable from its `shards`, and each of `followers` from `follower_value`.
    4. `finish`.
    """

    def __init__(self, source: Checkpoint, request: Request, registered: bool = False) -> None:
        """A request that is `registered` serves any checkpoint that its process restores, so an
        edit for a table that this one lacks is only warned of."""
        self._started, self.source = time.monotonic(), source
        self.remarks = Remarks(source.notes)
        self.request = job_edits.for_step(source, request, self.remarks)
        self.memory = request.running.memory
        self.variables: list[Variable] = []
        self._loads: set[str] = set()
        self.filler, self._checks = ShardFiller([]), False
        self.followers: dict[str, FollowerMove] = {}
        """By key, the tensors that the framework must take from `follower_value`."""
        self.withheld: set[str] = set()
        """The keys of state that no longer fits its table, and that the framework must not load."""
        tables = source.tables if registered else select(source, self.request)
        for refusal in job_edits.unknown_tables(tables, self.request):
            if not registered:
                raise refusal
            self.remarks.add(UNKNOWN_TABLE(reason=refusal))

    @property
    def has_namesakes(self) -> bool:
        """Whether two stored embeddings have a table of the same name."""
        return len({table.name for table in self.source.tables}) < len(self.source.tables)

    def stored_for(self, job: Sequence[JobTable], embedding: str | None = None) -> Sequence[Table]:
        """Returns the tables of the stored embedding that has the job's, or of the one named."""
        request = self.request if embedding is None else replace(self.request, embedding=embedding)
        return job_matching.stored_for(job, self.source, request)

    def resolve(
        self,
        job: Sequence[JobTable],
        stored: Sequence[Table] | None = None,
        loads: Collection[str] = (),
        init: str | None = None,
    ) -> list[Variable]:
        """Returns the variables of one embedding of the job.

        Args:
            stored: The tables that it is restored from. By default, `stored_for(job)`.
            loads: The keys of the tensors that the framework loads in the same restore.
            init: What new rows hold, whatever the request says.
        """
        stored = self.stored_for(job) if stored is None else stored
        own_slots = {slot for tables in (job, stored) for table in tables for slot in table.slots}
        other_slots = {slot for table in self.source.tables for slot in table.slots} - own_slots
        by_name = {table.layout.name: table for table in job}
        edits = job_edits.for_embedding(self.request.edits, stored, by_name, other_slots)
        request = replace(self.request, edits=replace(edits, init=init or edits.init))
        target = resolve(request, self.source, job=Job(job, stored, frozenset(loads)))
        self.remarks.extend(target.remarks)
        if request.edits_until is None:
            self.remarks.extend(
                job_edits.repeat_warnings(request, target.written, self.source.step)
            )
        self._warn_of_old_layouts(target.stacks)
        self._require_no_state_of_others(target, loads)
        target = replace(target, stacks=with_means(target.stacks))
        self._add_followers(target, loads)
        self._loads.update(loads)
        variables = []
        for stack in target.stacks:
            for matrix in stack.matrices:
                initializers = {
                    table.name: by_name[table.name].initializers[matrix.slot]
                    for table, _ in stack.members
                    if job_matching.job_initializes(
                        table, by_name[table.name], matrix.slot, request.edits
                    )
                }
                left_alone = frozenset(
                    table.name
                    for table, _ in stack.members
                    if job_matching.is_left_alone(table, matrix.slot, request)
                )
                variables.append(Variable(stack, matrix, initializers, left_alone))
        self.variables += variables
        return variables

    def _add_followers(self, target: Target, loads: Collection[str]) -> None:
        for move in target.followers:
            if move.key in loads and (move.leader.ids_change or move.leader.is_widened):
                self.followers[move.key] = move
        carried = {key for table in target.written for key in table.followers}
        state = (
            each for table in target.selected for each in table.followers if each.role.is_state
        )
        self.withheld |= {each.tensor.key for each in state if each.tensor.key in loads} - carried

    def _require_no_state_of_others(self, target: Target, loads: Collection[str]) -> None:
        """Raises if the framework would load the state of a table that `only=` leaves alone."""
        if not self.request.only:
            return
        chosen = set(select(self.source, self.request))
        left_alone = {table.name for table in target.written if table.source is None}
        for table in (t for t in self.source.tables if t.name in left_alone and t not in chosen):
            state = [table.tensors[slot] for slot in table.external_slots]
            state += [each.tensor for each in table.followers if each.role.is_state]
            if loaded := [tensor.key for tensor in state if tensor.key in loads]:
                raise RefusedError(
                    f"only= leaves table {table.name!r} as it is, but this restore would load its "
                    f"optimizer state {listing(sorted(loaded))}. reshard.restore_tables restores "
                    "some tables and nothing else."
                )

    def _warn_of_old_layouts(self, stacks: Sequence[Stack]) -> None:
        if self.source.used_given_layouts and job_edits.is_past_edits(self.source, self.request):
            members = (member for stack in stacks for member in stack.members)
            if moved := [t.name for t, layout in members if t.source and t.source.layout != layout]:
                self.remarks.add(LAYOUTS_MAY_BE_OLD(path=self.source.path, tables=moved))

    def require_shape(self, key: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        """Raises unless a tensor that the framework loads will have the shape of the job's."""
        if move := self.followers.get(key):
            if move.shape != wanted:
                raise RefusedError(
                    f"{key!r} follows table {move.leader.name!r}, which gives it the shape "
                    f"{move.shape}, but the job's has {wanted}.",
                    code="tensors-differ",
                )
        elif stored != wanted:
            raise RefusedError(
                f"{key!r} is stored with shape {stored}, and the job's has {wanted}. It can change "
                f"its shape only with a table whose ids it goes by: follow={{TABLE: {key!r}}}.",
                code="tensors-differ",
            )

    def begin(self, checks: bool = True, promised: Sequence[Variable] | None = None) -> None:
        """Logs the warnings, and raises if `strict` does not allow one.

        Args:
            checks: Whether to check checksums. One covers a whole stored slice, so a process that
                reads only the rows of its own devices must do without.
            promised: The variables that will surely be filled before `finish`. By default, all.
        """
        drawn = {tensor for variable in self.variables for tensor in variable.sources}
        self._require_no_edit_bypassed(drawn)
        self.request.gate(self.remarks)
        log_warnings(self.remarks)
        summed = [t for t in self.source.tables if not drawn.isdisjoint(t.tensors.values())]
        promised = self.variables if promised is None else promised
        draws = [(tensor, table.name) for variable in promised for tensor, table in variable.draws]
        self._checks, self.filler = checks, ShardFiller(summed if checks else [], draws)

    def _require_no_edit_bypassed(self, drawn: Collection[Tensor]) -> None:
        """Raises if the framework, and not we, would load a table whose ids are to be mapped."""
        edits, names = self.request.edits, Names(self.source.tables)
        for table in filter(None, map(names.get, [*edits.row_map, *edits.vocab])):
            weights = table.tensors[PARAMETERS]
            if weights.key in self._loads and weights not in drawn:
                raise RefusedError(
                    f"{table.name!r} is no table of the job's embedding layers, so it would be "
                    "loaded as it is stored. Convert the checkpoint to map its rows."
                )

    def shards(self, variable: Variable, devices: Iterable[int]) -> Iterator[tuple[int, Array]]:
        """Yields the rows of each of these devices. A plain table is all on device 0."""
        return Shards(variable, self.filler, self.memory).of_devices(devices)

    def follower_value(self, key: str) -> Array:
        """Returns the whole of a follower, in its table's new order."""
        move = self.followers[key]
        if self._checks:
            blocks.check([move.follower.tensor], self.memory)
        ((_, cells),) = self.shards(Variable.of_follower(move), [0])
        return cells.reshape(move.shape)

    def finish(self) -> Restored:
        self.filler.finish(self.memory)
        tables = (table for variable in self.variables for table, _ in variable.stack.members)
        return Restored(
            source=self.source.path,
            format=self.source.format,
            tables=sorted({table.name for table in tables if table.source}),
            checked=self._checks,
            seconds=round(time.monotonic() - self._started, 3),
            remarks=list(self.remarks),
        )
