"""The note in a Keras file that describes its tables. Keras ignores it, and never copies it."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from reshard.containers.hdf5.tree import Tree
from reshard.containers.parsing import count, expect, json_object, parsing, text
from reshard.conventions.keras_rs.names import OPTIMIZERS
from reshard.conventions.keras_rs.numbered_variables import DescribedStack
from reshard.errors import RefusedError
from reshard.layout import jax_stacking
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import find_fault
from reshard.layout.topology import Topology

ATTRIBUTE, HISTORY = "_reshard_tables", "_reshard_history"
"""The attributes of the root group that hold the note, and the checkpoint's history."""
VERSION = 1


@dataclass(frozen=True)
class NotedTable:
    """An unsharded table."""

    layer: str
    name: str
    keys: Mapping[str, str]
    """The key of each slot, PARAMETERS included."""


@dataclass
class Note:
    stacks: dict[str, list[DescribedStack]] = field(default_factory=dict)
    """The stacks of each layer, in the order of their variables."""
    tables: dict[str, NotedTable] = field(default_factory=dict)
    """The unsharded tables, by their keys."""
    by_job: bool = False
    """Whether the job wrote it as it saved, and not a conversion."""

    def serialize(self) -> str | None:
        """Returns the note as JSON, or None if it says nothing."""
        stacks = {layer: list(map(_to_json, noted)) for layer, noted in self.stacks.items()}
        tables = [vars(table) for table in self.tables.values()]
        note = {"version": VERSION, "stacks": stacks, "tables": tables}
        if self.by_job:
            note["by_job"] = True
        return json.dumps(note, sort_keys=True) if stacks or tables else None


def read_note(tree: Tree, path: str) -> Note:
    if (stored := tree.attribute("", ATTRIBUTE)) is None:
        return Note()
    with parsing(path, f"the checkpoint that its {ATTRIBUTE} describes"):
        note = json_object(stored)
        if count(note["version"]) > VERSION:
            raise RefusedError(f"{path} was written by a newer sparsecore-reshard. Upgrade it.")
        stacks = {k: list(map(_from_json, v)) for k, v in expect(note["stacks"], dict).items()}
        for noted in stacks.values():
            if fault := find_fault(layout for stack in noted for layout in stack.layouts):
                raise ValueError(fault)
        tables = [
            NotedTable(
                text(table["layer"]),
                text(table["name"]),
                {slot: text(key) for slot, key in expect(table["keys"], dict).items()},
            )
            for table in note["tables"]
        ]
        return Note(stacks, {t.keys[PARAMETERS]: t for t in tables}, note.get("by_job") is True)


def _to_json(stack: DescribedStack) -> dict[str, object]:
    first = stack.layouts[0]
    assert first.topology
    return {
        "name": first.stack,
        "devices": first.topology.devices,
        "cores_per_device": first.topology.cores_per_device,
        "optimizer": stack.optimizer,
        "tables": [[layout.name, *layout.shape] for layout in stack.layouts],
    }


def _from_json(stack: Any) -> DescribedStack:
    topology = Topology(count(stack["devices"]), count(stack["cores_per_device"]))
    shapes = {text(name): (count(rows), count(width)) for name, rows, width in stack["tables"]}
    if text(stack["optimizer"]) not in OPTIMIZERS:
        raise ValueError(f"keras-rs has no optimizer {stack['optimizer']!r}")
    return DescribedStack(
        jax_stacking.lay_out(text(stack["name"]), shapes, topology), stack["optimizer"]
    )
