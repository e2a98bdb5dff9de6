"""What a conversion says of the job that will load its result, and the limits that it stores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard.analysis.capacity import sharded_stacks, too_large, too_many_rows
from reshard.errors import RefusedError, listing
from reshard.layout.topology import Topology
from reshard.model.checkpoint import IdLimits
from reshard.model.target import Stack
from reshard.remarks import Remark
from reshard.remarks.analysis import NOT_FINITE_AFTER_CAST, RETUNE_LIMITS
from reshard.remarks.core import shorten
from reshard.resolve.request import Request
from reshard.resolve.target import Target


def topology_of(target: Target) -> Topology:
    topologies = [*dict.fromkeys(stack.topology for stack in target.stacks if stack.topology)]
    if len(topologies) != 1:
        found = " and ".join(map(str, topologies)) or "no SparseCores"
        raise RefusedError(
            f"Id limits and memory belong to one slice, and this target has {found}. Name a "
            "slice with --to."
        )
    return topologies[0]


def prepare_for_job(target: Target, request: Request) -> Target:
    """Adds the warnings to the target's remarks and, with `--ids`, limits to its stacks."""
    sharded = sharded_stacks(target)
    for topology in dict.fromkeys(stack.topology for stack in sharded if stack.topology):
        stacks = [stack for stack in sharded if stack.topology == topology]
        target.remarks.extend(too_large(stacks, topology))
    target.remarks.extend(too_many_rows(sharded, target.format.name))
    if request.ids:
        from reshard.analysis.limits import measure, require_complete

        fits = measure(target, topology_of(target), request).stacks
        require_complete(fits)
        limits = {
            stack: IdLimits(new.max_ids_per_partition, new.max_unique_ids_per_partition)
            for stack, fit in zip(sharded, fits, strict=True)
            if (new := fit.suggested)
        }
        return replace(target, stacks=[replace(s, id_limits=limits.get(s)) for s in target.stacks])
    # The job that saved the checkpoint of --into already has limits for these stacks.
    if not request.into and (reason := _why_retune(target, sharded)):
        keeps_old = target.base and target.source.id_limits()
        stored = "The limits that the result stores are the old ones. " if keeps_old else ""
        target.remarks.add(RETUNE_LIMITS(reason=reason, stored=stored))
    return target


def cast_warnings(not_finite: Mapping[str, int]) -> list[Remark]:
    """Returns a warning for each count of cells, which goes by a phrase such as "table 'user'"."""
    return [
        NOT_FINITE_AFTER_CAST(
            subject=subject,
            values="1 value that is" if cells == 1 else f"{cells:,} values that are",
        )
        for subject, cells in sorted(not_finite.items())
    ]


def _why_retune(target: Target, stacks: Sequence[Stack]) -> str:
    """Returns why the source's limits do not hold for these stacks, or "" if they do."""
    before: dict[tuple[str, str], set[object]] = {}
    for table in target.selected:
        before.setdefault((table.embedding, table.layout.stack), set()).add(table)
    # A Keras file has no stack names, so those in --source-layouts need not be the job's.
    names_are_labels = target.source.used_given_layouts and target.source.format == "keras"
    cores, changed = "", []
    for stack in stacks:
        sources = {table.source for table, _ in stack.members}
        olds = [old for old in sources if old and old.layout.topology]
        if olds and olds[0].layout.cores != stack.layouts[0].cores:
            cores = f"the cores go from {olds[0].layout.cores:,} to {stack.layouts[0].cores:,}"
        if not olds:
            continue
        renames = any(
            table.source and table.source.name != new.name for table, new in stack.members
        )
        name = olds[0].layout.stack if names_are_labels and not renames else stack.name
        if not sources <= before.get((olds[0].embedding, name), set()):
            changed.append(shorten(stack.name, 60))
    renamed = changed and f"these stacks have a new name or more tables: {listing(changed, 3)}"
    return ", and ".join(filter(None, [cores, renamed or ""]))
