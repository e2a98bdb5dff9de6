"""What a checkpoint shows about the layouts of a TorchRec SparseCore collection."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard.conventions.torchrec.marker import DEFAULT_CORES_PER_DEVICE, Marker
from reshard.conventions.torchrec.sparsecore import Collection
from reshard.errors import DamagedError, listing
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.stored_stacks import StoredStacks, stack_shapes
from reshard.layout.table import TableLayout, find_fault, pad
from reshard.layout.topology import Topology

Layouts = Mapping[str, Sequence[TableLayout]]


def stored_stacks(
    collection: Collection,
    collections: Sequence[Collection],
    marker: Marker | None,
    own_layouts: Layouts,
    folder: str,
) -> StoredStacks:
    """Gathers the facts about one of the `collections`. We stored `own_layouts` beside them."""
    marked_cores = marker.topology.cores_per_device if marker else None
    stacks = StoredStacks(
        embedding=collection.path,
        shapes=collection.shapes,
        devices=_count_devices(collection, marker),
        cores_per_device=None if marked_cores == DEFAULT_CORES_PER_DEVICE else marked_cores,
        listed_order=True,
        more_lines=["# The job's order need not be the order in a stack's name."],
        advice="In that job, reshard.export_layouts(collection, FILE) writes such a file. Use it "
        "if the job calls stack_tables with a rotation of its own.",
    )
    marked = [
        layout
        for stack in collection.stacks
        for layout, _ in (marker.stacks.get(stack, ()) if marker else ())
    ]
    if own := own_layouts.get(collection.path) or own_layouts.get(""):
        if not set(marked) <= set(own):
            raise DamagedError(
                f"The layouts in {folder} contradict its marker. Use another copy of it."
            )
        return replace(stacks, recorded=own)
    if lack := _lack(collection, collections, marker, marked):
        return replace(stacks, lack=lack)
    return replace(
        stacks,
        recorded=marked,
        recorded_in="the marker of SparseCoreSavePlanner",
        corrected_by=lambda typed: _corrects_default(typed, marked),
    )


def _lack(
    collection: Collection,
    collections: Sequence[Collection],
    marker: Marker | None,
    marked: Sequence[TableLayout],
) -> str | None:
    """Says why the marker does not describe the collection, if it does not."""
    if marker is None:
        return "it was saved without SparseCoreSavePlanner"
    if stack_shapes(marked).keys() != collection.stacks.keys():
        return "SparseCoreSavePlanner was not given their stacked_configs"
    uses = Counter(stack for other in collections for stack in other.stacks)
    if twice := [stack for stack in collection.stacks if uses[stack] > 1]:
        return f"several collections have {listing(twice)}, and its marker describes just one"
    topology = marker.topology
    if (
        stack_shapes(marked) != collection.shapes
        or find_fault(marked)
        or any(layout.padded_shape[0] != pad(layout.shape, topology)[0] for layout in marked)
        or not _is_cut_between_devices(collection, topology.devices)
    ):
        return f"they do not fit its marker, which says {topology}"
    return None


def _count_devices(collection: Collection, marker: Marker | None) -> int | None:
    """Counts the devices by their shards. A single shard may be a merged stack, so says nothing."""
    if marker and _is_cut_between_devices(collection, marker.topology.devices):
        return marker.topology.devices
    counts = {len(slots[PARAMETERS].chunks) for slots in collection.stacks.values()}
    return max(counts) if len(counts) == 1 and max(counts) > 1 else None


def _corrects_default(typed: Sequence[TableLayout], marked: Sequence[TableLayout]) -> bool:
    """Tells whether `typed` only replaces the planner's default number of cores per device.

    Where no table is padded or stacked, the shapes fit a marker with the wrong number too.
    """
    topology = typed[0].topology
    return bool(
        topology
        and marked[0].topology == Topology(topology.devices, DEFAULT_CORES_PER_DEVICE) != topology
        and stack_shapes(typed) == stack_shapes(marked)
    )


def _is_cut_between_devices(collection: Collection, devices: int) -> bool:
    for tensor in (slots[PARAMETERS] for slots in collection.stacks.values()):
        starts = {chunk.start[0] for chunk in tensor.chunks}
        share = tensor.shape[0] // devices
        if tensor.chunks and not all(device * share in starts for device in range(devices)):
            return False
    return True
