"""What we record in a file that we write, so that it describes itself. Keras ignores it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from reshard.containers.hdf5.tree import Tree
from reshard.containers.parsing import count, expect, json_object, parsing, text
from reshard.conventions.keras_rs.names import OPTIMIZERS
from reshard.conventions.keras_rs.stacking import lay_out_stack
from reshard.errors import RefusedError
from reshard.layout.table import TableLayout, find_fault
from reshard.layout.topology import Topology

ATTRIBUTE = "_reshard_tables"
VERSION = 1


@dataclass(frozen=True)
class NotedStack:
    layouts: Sequence[TableLayout]
    optimizer: str


@dataclass(frozen=True)
class NotedTable:
    """An unsharded table."""

    layer: str
    name: str
    keys: Mapping[str, str]
    """By slot, PARAMETERS included."""


@dataclass
class Note:
    stacks: dict[str, list[NotedStack]] = field(default_factory=dict)
    """By layer, in the order of their variables."""
    tables: list[NotedTable] = field(default_factory=list)

    def serialize(self) -> str:
        stacks = {layer: list(map(_to_json, noted)) for layer, noted in self.stacks.items()}
        tables = [vars(table) for table in self.tables]
        return json.dumps({"version": VERSION, "stacks": stacks, "tables": tables}, sort_keys=True)


def read_note(tree: Tree, path: str) -> Note:
    if (stored := tree.attribute("", ATTRIBUTE)) is None:
        return Note()
    with parsing(path, f"the checkpoint that its {ATTRIBUTE} describes"):
        note = json_object(stored)
        if count(note["version"]) > VERSION:
            raise RefusedError(f"{path} was written by a newer sparsecore-reshard. Upgrade it.")
        stacks = {k: list(map(_from_json, v)) for k, v in expect(note["stacks"], dict).items()}
        for noted in stacks.values():
            if fault := find_fault(at for stack in noted for at in stack.layouts):
                raise ValueError(fault)
        tables = [
            NotedTable(
                text(table["layer"]),
                text(table["name"]),
                {slot: text(key) for slot, key in expect(table["keys"], dict).items()},
            )
            for table in note["tables"]
        ]
    return Note(stacks, tables)


def _to_json(stack: NotedStack) -> dict[str, object]:
    first = stack.layouts[0]
    assert first.topology
    return {
        "name": first.stack,
        "devices": first.topology.devices,
        "cores_per_device": first.topology.cores_per_device,
        "optimizer": stack.optimizer,
        "tables": [[layout.name, *layout.shape] for layout in stack.layouts],
    }


def _from_json(stack: Any) -> NotedStack:
    topology = Topology(count(stack["devices"]), count(stack["cores_per_device"]))
    shapes = {text(name): (count(rows), count(width)) for name, rows, width in stack["tables"]}
    if text(stack["optimizer"]) not in OPTIMIZERS:
        raise ValueError(f"keras-rs has no optimizer {stack['optimizer']!r}")
    return NotedStack(lay_out_stack(text(stack["name"]), shapes, topology), stack["optimizer"])
