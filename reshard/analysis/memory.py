"""The tables' share of a device's memory. It can prove that a job does not fit, and no more."""

from __future__ import annotations

from collections.abc import Sequence

from reshard.layout.table import pad
from reshard.layout.topology import GENERATIONS, Generation, Topology
from reshard.model.target import Stack
from reshard.remarks import Remark
from reshard.remarks.analysis import DOES_NOT_FIT
from reshard.units import format_size


def bytes_per_device(stacks: Sequence[Stack], topology: Topology) -> int:
    """Of the stacks and their slots, with the padding that they have on this topology."""
    total = 0
    for stack in stacks:
        rows = sum(
            at.padded_shape[0] if at.topology == topology else pad(at.shape, topology)[0]
            for at in stack.layouts
        )
        total += rows * sum(matrix.row_bytes for matrix in stack.matrices)
    return total // topology.devices


def generation_of(topology: Topology) -> Generation | None:
    """Where no slice was named, the roomiest kind of TPU that has these cores per device."""
    alike = (g for g in GENERATIONS.values() if g.cores_per_device == topology.cores_per_device)
    return topology.generation or max(alike, key=lambda g: g.hbm_bytes, default=None)


def smallest_slice(stacks: Sequence[Stack], generation: Generation) -> Topology | None:
    """The first of the usual sizes whose memory is more than the tables need."""
    slices = map(generation.slice_of, generation.usual_chips)
    return next((s for s in slices if bytes_per_device(stacks, s) < generation.hbm_bytes), None)


def too_large(stacks: Sequence[Stack], topology: Topology) -> list[Remark]:
    """Returns a warning if the stacks alone fill a device."""
    generation, needed = generation_of(topology), bytes_per_device(stacks, topology)
    if generation is None or needed < generation.hbm_bytes:
        return []
    smallest = smallest_slice(stacks, generation)
    advice = (
        f"The smallest {generation.name} slice that they allow is {smallest.name}."
        if smallest
        else f"No {generation.name} slice of a usual size has room for them."
    )
    return [
        DOES_NOT_FIT(
            slice=topology.name,
            generation=generation.name,
            advice=advice,
            needed=format_size(needed),
            hbm=format_size(generation.hbm_bytes),
        )
    ]
