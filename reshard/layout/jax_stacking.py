"""The stacking rules of jax-tpu-embedding."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from reshard.layout.stacking import Candidate
from reshard.layout.table import Shape, TableLayout, build_stack, pad_width
from reshard.layout.topology import Topology

ACTIVATION_BYTES_LIMIT = 2 << 20
_LONGEST_NAME = 50


def stack_name(tables: Iterable[str], short: bool = True) -> str:
    name = "_".join(tables)
    if not short or len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}...{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def auto_stack(tables: Iterable[Candidate], cores: int, limit: int) -> list[list[str]]:
    """Takes tables in feature order, each into the first stack of its kind that has room for its
    activations. `samples` counts those of all devices."""
    stacks: list[list[str]] = []
    loads: list[int] = []
    by_kind: dict[Hashable, list[int]] = {}
    for table in tables:
        width = pad_width(table.shape[1])
        load = table.samples // cores * width * 4
        peers = by_kind.setdefault((width, table.group), [])
        index = next((peer for peer in peers if loads[peer] + load <= limit), len(stacks))
        if index == len(stacks):
            peers.append(index)
            stacks.append([])
            loads.append(0)
        stacks[index].append(table.name)
        loads[index] += load
    return stacks


def lay_out(
    stack: str, shapes: Mapping[str, Shape], topology: Topology, rotations: Iterable[int]
) -> list[TableLayout]:
    """Unlike in TensorFlow, tables of any width can share a stack, and rotate by any amount."""
    layouts = build_stack(stack, shapes, topology)
    width = max(layout.padded_shape[1] for layout in layouts)
    return [
        replace(at, padded_shape=(at.padded_shape[0], width), rotation=rotation % topology.cores)
        for at, rotation in zip(layouts, rotations, strict=True)
    ]


def rotation_step(stack: Sequence[TableLayout]) -> int | None:
    """How much further each table of a stack of several is rotated, if that is constant."""
    cores, step = stack[0].cores, stack[1].rotation % stack[0].cores
    even = all((at.rotation - index * step) % cores == 0 for index, at in enumerate(stack))
    return step if even else None
