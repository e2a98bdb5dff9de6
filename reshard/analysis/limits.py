"""The id limits that each stack of a target needs for a sample of ids."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np

from reshard.analysis.capacity import bytes_per_device, sharded_stacks
from reshard.analysis.counting import BUFFER_ALIGNMENT, Tally, count
from reshard.analysis.features import Feature, Lookups, count_batches
from reshard.analysis.samples import open_columns
from reshard.errors import RefusedError, listing
from reshard.layout.topology import Topology
from reshard.model.target import Stack
from reshard.remarks import Listed
from reshard.remarks.analysis import HEADROOM, IDS_MISSING
from reshard.resolve.request import Request
from reshard.resolve.target import Target
from reshard.units import ceil_div, round_up

_HOT_IDS = 5


@dataclass(frozen=True)
class Suggested:
    """What was observed, with headroom."""

    max_ids_per_partition: int
    max_unique_ids_per_partition: int
    buffer_size_per_core: int
    max_ids_per_chip_per_sample: int
    """TensorFlow's way to give the buffer: its size for each sample of the stack."""


@dataclass(frozen=True)
class HotId:
    table: str
    id: int
    core: int
    count: int
    """At least this many samples look it up."""


@dataclass(frozen=True)
class StackFit:
    """The figures are None for a stack of which no ids were given."""

    embedding: str
    name: str
    tables: list[str]
    bytes_per_device: int
    max_ids_per_partition: int | None = None
    max_unique_ids_per_partition: int | None = None
    buffer_size_per_core: int | None = None
    imbalance: float | None = None
    """The load on the busiest core against the mean."""
    suggested: Suggested | None = None
    busiest_core: int | None = None
    load_per_core: list[int] = field(default_factory=list)
    """The ids that each core receives, over all batches."""
    hot_ids: list[HotId] = field(default_factory=list)
    """The most used ids of the stack, and those of its busiest core."""
    missing: list[str] = field(default_factory=list)
    """Its tables, or their stored features, that the sample lacks."""


@dataclass(frozen=True)
class Measured:
    stacks: list[StackFit]
    batch_size: int | None = None
    batches: int | None = None
    has_sequences: bool = False
    """Whether some ids are sequences, which TorchRec deals to the cores in a way of its own."""


def measure(target: Target, topology: Topology, request: Request) -> Measured:
    """Returns an entry for each sharded stack, in order. Without `--ids` each has only a size."""
    stacks, origin = sharded_stacks(target), request.ids
    if origin is None:
        return Measured([StackFit(*_description(stack, topology)) for stack in stacks])
    lookups = Lookups(target, topology, origin)
    batch = lookups.global_batch(request)
    with open_columns(origin, target.remarks) as columns:
        features = lookups.match(columns, batch)
        batches = count_batches(features, topology.cores, origin)
        groups: dict[tuple[str, str], list[Feature]] = {}
        for feature in features:
            groups.setdefault((feature.table.embedding, feature.layout.stack), []).append(feature)
        tallies = {key: Tally(group[0].layout) for key, group in groups.items()}
        by_tally = {tallies[key]: groups[key] for key in groups}
        count(by_tally, batches * topology.cores, topology.cores_per_device, origin)
    fits = []
    for stack in stacks:
        key = stack.embedding, stack.name
        missing = lookups.missing([table for table, _ in stack.members], groups.get(key, []))
        if key in tallies:
            suggested = _suggest(tallies[key], groups[key], request.headroom)
            fits.append(_fit(stack, topology, tallies[key], suggested, missing, lookups))
        else:
            fits.append(StackFit(*_description(stack, topology), missing=missing))
    if missing := [name for fit in fits for name in fit.missing]:
        target.remarks.add(IDS_MISSING(path=origin, names=Listed(missing)))
    factor = float(request.headroom)
    target.remarks.add(HEADROOM(percent=float(100 * (request.headroom - 1)), factor=factor))
    has_sequences = any(f.places_per_core or f.column.sequence_length for f in features)
    return Measured(fits, batch, batches, has_sequences)


def require_complete(stacks: Sequence[StackFit]) -> None:
    """Refuses limits that cover only part of a stack, with which a job would drop ids."""
    for stack in stacks:
        if stack.suggested and stack.missing:
            raise RefusedError(
                f"--ids has no ids for {listing(stack.missing)}, so the limits of stack "
                f"{stack.name!r} would be too low to store. Add them, with -1 in every sample if "
                "the job never looks them up."
            )


def _description(stack: Stack, topology: Topology) -> tuple[str, str, list[str], int]:
    tables = [layout.name for layout in stack.layouts]
    return stack.embedding, stack.name, tables, bytes_per_device([stack], topology)


def _suggest(tally: Tally, features: Sequence[Feature], headroom: Fraction) -> Suggested:
    def padded(observed: int) -> int:
        # The libraries refuse a limit of zero.
        return max(1, math.ceil(observed * headroom))

    max_ids = padded(tally.max_ids)
    # No batch within `max_ids` needs more than this, and JAX aborts if it is given more.
    largest_buffer = round_up(max_ids, BUFFER_ALIGNMENT) * features[0].layout.cores
    buffer = min(round_up(padded(tally.buffer_size), BUFFER_ALIGNMENT), largest_buffer)
    samples = sum(feature.samples_per_core for feature in features)
    # TensorFlow fails unless the buffer that it derives from this is aligned too.
    per_sample = round_up(ceil_div(buffer, samples), BUFFER_ALIGNMENT)
    return Suggested(max_ids, padded(tally.max_unique_ids), buffer, per_sample)


def _fit(
    stack: Stack,
    topology: Topology,
    tally: Tally,
    suggested: Suggested,
    missing: list[str],
    lookups: Lookups,
) -> StackFit:
    busiest = int(tally.load.argmax())
    return StackFit(
        *_description(stack, topology),
        max_ids_per_partition=tally.max_ids,
        max_unique_ids_per_partition=tally.max_unique_ids,
        buffer_size_per_core=tally.buffer_size,
        imbalance=float(tally.load[busiest] / tally.load.mean()) if tally.max_ids else 1.0,
        suggested=suggested,
        busiest_core=busiest,
        load_per_core=tally.load.tolist(),
        hot_ids=_hot_ids(stack, tally, busiest, lookups),
        missing=missing,
    )


def _hot_ids(stack: Stack, tally: Tally, busiest: int, lookups: Lookups) -> list[HotId]:
    order = np.lexsort((tally.hot_rows, -tally.hot_counts))
    counts, layouts = tally.hot_counts[order], stack.layouts
    cores, depths = np.divmod(tally.hot_rows[order], layouts[0].stack_rows_per_core)
    chosen = {*range(len(order))[:_HOT_IDS], *np.flatnonzero(cores == busiest)[:_HOT_IDS].tolist()}
    found = []
    for index in sorted(chosen):
        core, depth = int(cores[index]), int(depths[index])
        table, layout = next(
            member for member in reversed(stack.members) if member[1].offset <= depth
        )
        row = (depth - layout.offset) * layout.cores + (core - layout.rotation) % layout.cores
        found.append(HotId(lookups.label(table), row, core, int(counts[index])))
    return [hot for hot in found if hot.count > 1]
