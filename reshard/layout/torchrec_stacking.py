"""The stacking rules of TorchRec's SparseCore collections."""

from __future__ import annotations

import hashlib
from collections.abc import Hashable, Iterable, Sequence

from reshard.layout.stacking import Candidate
from reshard.layout.table import TableLayout, build_stack, by_stack, pad_width

_ACTIVATION_BYTES_LIMIT = 6 << 20
_LONGEST_NAME = 50
_FLOAT_BYTES = 4


def stack_name(tables: Iterable[str]) -> str:
    """The name that automatic stacking gives. It does not tell the order of the tables."""
    name = "_".join(sorted(tables))
    if len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}_{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def auto_stack(tables: Sequence[Candidate], cores_per_device: int) -> list[list[str]]:
    """Takes tables by name, each into the first stack of its kind with room for its activations.

    Within a stack they then lie in the order given. `samples` counts those of one device.
    """
    loads: list[int] = []
    by_kind: dict[Hashable, list[int]] = {}
    places = {}
    for table in sorted(tables, key=lambda table: table.name):
        width = pad_width(table.shape[1])
        load = table.samples // cores_per_device * width * _FLOAT_BYTES
        peers = by_kind.setdefault((width, table.group), [])
        roomy = (peer for peer in peers if loads[peer] + load <= _ACTIVATION_BYTES_LIMIT)
        index = places[table.name] = next(roomy, len(loads))
        if index == len(loads):
            peers.append(index)
            loads.append(0)
        loads[index] += load
    stacks: dict[int, list[str]] = {}
    for table in tables:
        stacks.setdefault(places[table.name], []).append(table.name)
    return list(stacks.values())


def in_listed_order(layouts: Iterable[TableLayout]) -> list[TableLayout]:
    """A short layouts file takes a stack's order from its name. Here the order as typed counts."""
    found = []
    for stack, members in by_stack(layouts).items():
        listed, topology = sorted(members, key=lambda at: at.listed_at), members[0].topology
        if topology and listed != members:
            listed = build_stack(stack, {at.name: at.shape for at in listed}, topology)
        found += listed
    return found
