"""The stacking rule of TorchRec's SparseCore collections, and what their checkpoints show."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from reshard.conventions.torchrec.marker import Lookup
from reshard.errors import RefusedError
from reshard.layout import jax_stacking
from reshard.layout.stacking import Candidate
from reshard.layout.table import TableLayout, pad_width
from reshard.model.checkpoint import Table
from reshard.model.job_facts import JobFacts, NextJob, TableFacts, are_needlessly_alone
from reshard.remarks import stacking as said

_FRAMEWORK = "torchrec"
_ACTIVATION_BYTES_LIMIT = 6 << 20


@dataclass(frozen=True)
class _PlannedStack:
    name: str
    tables: Sequence[str]
    step: int | None = None
    """How much further each table is rotated, if the job chose that itself."""


def stack_name(tables: Iterable[str]) -> str:
    """Returns the name that automatic stacking gives. It does not tell the order of the tables."""
    return jax_stacking.stack_name(sorted(tables), cut="_")


def auto_stack(tables: Sequence[Candidate], cores_per_device: int) -> list[list[str]]:
    """Stacks tables in name order. Within a stack they then lie in the order given.

    Their `samples` are those of one device.
    """
    by_name = sorted(tables, key=lambda table: table.name)
    ranks = {table.name: rank for rank, table in enumerate(tables)}
    made = jax_stacking.auto_stack(by_name, cores_per_device, _ACTIVATION_BYTES_LIMIT)
    stacks = [sorted(names, key=ranks.__getitem__) for names in made]
    return sorted(stacks, key=lambda names: ranks[names[0]])


def job_facts(tables: Sequence[Table], lookup_of: Callable[[Table], Lookup | None]) -> JobFacts:
    stacked = [table for table in tables if table.layout.topology]
    stacked.sort(key=lambda table: (table.layout.offset, table.name))
    known = {
        table: TableFacts(None, lookup.pooling, lookup.length, len(lookup.features))
        for table in stacked
        if (lookup := lookup_of(table))
    }
    return JobFacts(
        framework=_FRAMEWORK,
        in_order=stacked,
        tables=known,
        stacking_off=are_needlessly_alone(stacked, lambda table: _group(known.get(table))),
        unexplained=True,
    )


def _group(facts: TableFacts | None) -> Hashable:
    """Returns a table's stacking group. A collection has one optimizer, so only lookups count."""
    return (facts.combiner, facts.length) if facts else (None, None)


def predict(job: NextJob, beside_sparsecore: bool) -> list[TableLayout]:
    """Returns the layouts that a SparseCore collection will choose.

    `beside_sparsecore` says that the source is TorchRec's, with a collection on SparseCore.
    """
    embedding, topology = job.edited[0].embedding, job.topology
    was_plain = {(t.embedding, t.layout.topology) for t in job.new_names} == {(embedding, None)}
    if beside_sparsecore and was_plain and not (job.hints.stacks or job.hints.no_stacking):
        job.remarks.add(said.STAYS_PLAIN(embedding=embedding))
        return [TableLayout.unsharded(table.name, table.shape) for table in job.edited]
    layouts = []
    for stack in _stacks(job):
        shapes = {name: job.tables[name].shape for name in stack.tables}
        step = topology.cores_per_device if stack.step is None else stack.step
        rotations = (index * step for index in range(len(shapes)))
        layouts += jax_stacking.lay_out(stack.name, shapes, topology, rotations)
    job.remarks.add(said.PREDICTED(loader="dcp.load"))
    return layouts


def _stacks(job: NextJob) -> list[_PlannedStack]:
    names = job.in_order(job.facts.in_order if job.facts.framework == _FRAMEWORK else ())
    if job.hints.no_stacking:
        return [_PlannedStack(name, [name]) for name in names]
    tables, batch = job.table_facts(names), job.hints.batch_size or 0
    candidates = []
    for name in job.unchosen(names):
        facts = tables[name]
        samples = facts.features * (facts.length or 1) * batch
        candidates.append(Candidate(name, job.tables[name].shape, _group(facts), samples))
    chosen = [_PlannedStack(stack_name(members), members) for members in job.hints.stacks]
    return chosen + (_predicted(job, candidates) if candidates else [])


def _predicted(job: NextJob, tables: Sequence[Candidate]) -> list[_PlannedStack]:
    facts = job.facts
    old = facts.stacks if facts.framework == _FRAMEWORK else []
    # Stacking is off by default here, so it is whatever kept the source's tables apart.
    if facts.stacking_off or are_needlessly_alone(
        facts.stacked, lambda table: _group(facts.tables.get(table))
    ):
        job.remarks.add(said.STACKING_OFF())
        # A table by itself may still have been given a stack's name.
        return _as_before(job, old, tables, automatic=False)
    automatic = all(_is_automatic(stack, facts) for stack in old)
    if old and not (automatic and job.hints.batch_size):
        job.remarks.add(said.STACKS_AS_BEFORE())
        return _as_before(job, old, tables, automatic)
    if len(tables) > 1:
        how = "has auto_stack=True, and lists its tables"
        job.remarks.add(said.AUTO_STACKING(how=how, tables=[table.name for table in tables]))
        if not job.hints.batch_size:
            job.remarks.add(said.SMALL_BATCH())
    made = auto_stack(tables, job.topology.cores_per_device)
    return [_PlannedStack(stack_name(members), members) for members in made]


def _as_before(
    job: NextJob, old: Sequence[Sequence[Table]], tables: Sequence[Candidate], automatic: bool
) -> list[_PlannedStack]:
    """Keeps each table in its stack.

    Under automatic stacking, one that is new or has another width joins the first of its kind.
    """
    was_in = {name: index for index, stack in enumerate(old) for name in job.survivors(stack)}
    kinds = [Candidate("", s[0].shape, _group(job.facts.tables.get(s[0]))).kind for s in old]
    members: dict[Hashable, list[str]] = {}
    for table in tables:
        index = was_in.get(table.name)
        if automatic and (index is None or kinds[index] != table.kind):
            index = kinds.index(table.kind) if table.kind in kinds else None
        new_stack = table.kind if automatic else table.name
        members.setdefault(new_stack if index is None else index, []).append(table.name)
    stacks = []
    for key, names in members.items():
        if len({was_in.get(name, name) for name in names}) > 1:
            job.remarks.add(said.TABLE_ORDER(tables=names))
        if automatic:
            stacks.append(_PlannedStack(stack_name(names), names))
        elif isinstance(key, int):
            stacks.append(_successor(job, old[key], names))
        else:
            stacks.append(_PlannedStack(names[0], names))
    return stacks


def _successor(job: NextJob, old: Sequence[Table], tables: Sequence[str]) -> _PlannedStack:
    """Carries over the rotation of a stack that was made by hand, and the way it was named."""
    name = old[0].layout.stack
    before, after = _namings([table.name for table in old]), _namings(tables)
    name = next((after[rule] for rule in before if before[rule] == name), name)
    if len(old) < 2 or job.facts.has_default_rotation(old):
        return _PlannedStack(name, tables)
    step = jax_stacking.rotation_step([table.layout for table in old])
    if step is None:
        raise RefusedError(
            f"The tables of stack {old[0].layout.stack!r} are rotated in a way that cannot be "
            "carried to another topology. Give the target with --layouts or --like."
        )
    job.remarks.add(said.SAME_ROTATION(stack=name, step=step))
    return _PlannedStack(name, tables, step)


def _namings(tables: Sequence[str]) -> Mapping[str, str]:
    return {
        "in the job's order": "_".join(tables),
        "long": "_".join(sorted(tables)),
        "automatic": stack_name(tables),
    }


def _is_automatic(stack: Sequence[Table], facts: JobFacts) -> bool:
    return (
        stack[0].layout.stack == stack_name(table.name for table in stack)
        and len({pad_width(table.shape[1]) for table in stack}) == 1
        and facts.has_default_rotation(stack)
    )
