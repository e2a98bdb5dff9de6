"""What a slice can hold: the tables' share of a device's memory, and the rows of one stack.

These checks can prove that a job does not fit, but never that it does.
"""

from __future__ import annotations

from collections.abc import Sequence

from reshard.layout.table import pad
from reshard.layout.topology import GENERATIONS, Generation, Topology
from reshard.model.target import Stack
from reshard.remarks import Listed, Remark
from reshard.remarks.analysis import DOES_NOT_FIT, STACK_TOO_LONG, TABLE_TOO_LONG
from reshard.resolve.target import Target
from reshard.units import format_size

# TensorFlow, JAX and TorchRec all number a stack's rows in int32.
_MOST_ROWS = (1 << 31) - 1
_HOW_TO_SPLIT = {
    "tf": "give the job no layouts, so that TensorFlow splits the stack itself",
    "orbax": "call stack_tables for each group in place of auto_stack_tables",
    "keras": "list the groups in DistributedEmbedding's table_stacking",
    "dcp": "give each group its own stack_table_name",
}


def sharded_stacks(target: Target) -> list[Stack]:
    return [stack for stack in target.stacks if stack.topology]


def bytes_per_device(stacks: Sequence[Stack], topology: Topology) -> int:
    """Returns the size of the stacks and their slots, with the padding of this topology."""
    total = 0
    for stack in stacks:
        rows = sum(
            (layout.padded_shape if layout.topology == topology else pad(layout.shape, topology))[0]
            for layout in stack.layouts
        )
        total += rows * sum(matrix.row_bytes for matrix in stack.matrices)
    return total // topology.devices


def generation_of(topology: Topology) -> Generation | None:
    """Returns the slice's kind of TPU, or else the roomiest with these cores per device."""
    alike = (g for g in GENERATIONS.values() if g.cores_per_device == topology.cores_per_device)
    return topology.generation or max(alike, key=lambda g: g.hbm_bytes, default=None)


def smallest_slice(stacks: Sequence[Stack], generation: Generation) -> Topology | None:
    """Returns the first of the usual sizes whose memory is more than the tables need."""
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


def too_many_rows(stacks: Sequence[Stack], format: str) -> list[Remark]:
    """Returns a warning for each table or stack whose rows the framework cannot number."""
    warnings = []
    for stack in stacks:
        rows = {layout.name: layout.padded_shape[0] for layout in stack.layouts}
        too_long = [name for name in rows if rows[name] > _MOST_ROWS]
        warnings += [TABLE_TOO_LONG(table=name, rows=rows[name]) for name in too_long]
        if (total := stack.layouts[0].stack_shape[0]) > _MOST_ROWS and not too_long:
            advice = _HOW_TO_SPLIT.get(format, _HOW_TO_SPLIT["tf"])
            warnings.append(STACK_TOO_LONG(tables=Listed(rows), rows=total, advice=advice))
    return warnings
