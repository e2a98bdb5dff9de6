"""Carries a job's own choice of rotation over to another topology."""

from __future__ import annotations

from collections.abc import Sequence

from reshard.conventions.jax.history import History
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.layout.jax_stacking import rotation_step
from reshard.layout.table import TableLayout, by_stack
from reshard.layout.topology import CORES_PER_DEVICE, Topology
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.target import EditedTable
from reshard.remarks import Remarks


class Rotations:
    def __init__(
        self, source: Checkpoint, stacked: Sequence[Table], history: History, remarks: Remarks
    ) -> None:
        self._steps: dict[tuple[str, str], int | None] = {}
        """Of each custom stack, by embedding and name. None where its tables rotate unevenly."""
        self._history, self._remarks = history, remarks
        if not isinstance(source, StepCheckpoint):
            return
        for embedding in dict.fromkeys(table.embedding for table in stacked):
            description = source.descriptions[embedding]
            for stack, layouts in by_stack(description.layouts).items():
                step = rotation_step(layouts) if layouts[1:] else None
                if not layouts[1:] and not layouts[0].rotation:
                    continue
                if step in _default_steps(layouts[0], description.knows_devices):
                    continue
                self._steps[embedding, stack] = step
                kept = "custom rotations" if step is None else f"a custom rotation of {step}"
                remarks.warnings.append(
                    f"Stack {stack!r} has {kept} on {layouts[0].cores} cores, which the target "
                    "keeps. If its job rotates otherwise, pass --like or --layouts."
                )

    def of(self, members: Sequence[EditedTable], topology: Topology) -> list[int]:
        sources = [table.source for table in members if table.source]
        stacks = [(table.embedding, table.layout.stack) for table in sources]
        # auto_stack_tables takes one rotation for all of its stacks.
        automatic = {embedding for embedding, _ in stacks} - self._history.hand_made
        stacks += [stack for stack in self._steps if stack[0] in automatic]
        steps = (self._steps[stack] for stack in stacks if stack in self._steps)
        step = next(steps, topology.cores_per_device)
        if members[1:] and self._steps.keys().isdisjoint(stacks):
            self._remarks.assumptions.append(
                "The job leaves rotation at its default, the cores per device (--layouts)."
            )
        if step is None:
            return [table.source.layout.rotation if table.source else 0 for table in members]
        return [index * step for index in range(len(members))]


def _default_steps(layout: TableLayout, knows_devices: bool) -> list[int]:
    assert layout.topology
    choices = [layout.topology.cores_per_device] if knows_devices else CORES_PER_DEVICE
    return [cores % layout.cores for cores in choices]
