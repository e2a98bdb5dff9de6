"""TensorFlow's stacking rules, forwards (to lay tables out) and backwards (to explain a layout)."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

from reshard.layout.table import Shape, TableLayout, build_stack, pad
from reshard.layout.topology import Topology

_FLOAT_BYTES = 4
_DEVICE_BYTES_LIMIT = 2 << 30
_ROWS_LIMIT = (1 << 31) - 1
_ACTIVATION_BYTES_LIMIT = 2 << 20


@dataclass(frozen=True)
class Candidate:
    """A table to be stacked. Only tables of one group (optimizer, quantization) share a stack."""

    name: str
    shape: Shape
    group: Hashable = None
    samples: int = 0


@dataclass(frozen=True)
class _Load:
    rows: int = 0
    device_bytes: int = 0
    activation_bytes: int = 0

    @classmethod
    def of(cls, table: Candidate, topology: Topology) -> _Load:
        rows, width = pad(table.shape, topology)
        row_bytes = width * _FLOAT_BYTES
        samples_per_core = table.samples // topology.cores_per_device
        return cls(rows, rows * row_bytes // topology.devices, samples_per_core * row_bytes)

    def __add__(self, other: _Load) -> _Load:
        return _Load(
            self.rows + other.rows,
            self.device_bytes + other.device_bytes,
            self.activation_bytes + other.activation_bytes,
        )

    def admits(self, other: _Load) -> bool:
        return (
            self.device_bytes + other.device_bytes < _DEVICE_BYTES_LIMIT
            and self.rows + other.rows < _ROWS_LIMIT
            and self.activation_bytes + other.activation_bytes < _ACTIVATION_BYTES_LIMIT
        )


def stack_tables(tables: Iterable[Candidate], topology: Topology) -> list[TableLayout]:
    """Places tables in name order, each in the first stack of its kind that has room."""
    stacks: list[dict[str, Shape]] = []
    loads: list[_Load] = []
    by_kind: dict[Hashable, list[int]] = {}
    for table in sorted(tables, key=lambda table: table.name):
        load = _Load.of(table, topology)
        peers = by_kind.setdefault((pad(table.shape, topology)[1], table.group), [])
        index = next((peer for peer in peers if loads[peer].admits(load)), len(stacks))
        if index == len(stacks):
            peers.append(index)
            stacks.append({})
            loads.append(_Load())
        stacks[index][table.name] = table.shape
        loads[index] += load
    return [layout for stack in stacks for layout in build_stack("_".join(stack), stack, topology)]


def infer_groups(stacks: Iterable[Sequence[Candidate]], topology: Topology) -> list[list[str]]:
    """Joins the stacks that only a limit kept apart, and returns the tables of each group.

    A table that would have fitted in an earlier stack of its width and `group`, and is not in
    it, must have had another optimizer.
    """
    in_name_order = [sorted(stack, key=lambda table: table.name) for stack in stacks]
    by_kind: dict[Hashable, list[list[list[tuple[str, _Load]]]]] = {}
    for stack in sorted(in_name_order, key=lambda stack: stack[0].name):
        loads = [(table.name, _Load.of(table, topology)) for table in stack]
        groups = by_kind.setdefault((pad(stack[0].shape, topology)[1], stack[0].group), [])
        for group in groups:
            if all(_had_no_room(earlier, loads) for earlier in group):
                group.append(loads)
                break
        else:
            groups.append([loads])
    return [
        [name for stack in group for name, _ in stack]
        for groups in by_kind.values()
        for group in groups
    ]


def _had_no_room(earlier: list[tuple[str, _Load]], later: list[tuple[str, _Load]]) -> bool:
    placed, held = 1, earlier[0][1]
    for name, load in later:
        while placed < len(earlier) and earlier[placed][0] < name:
            held += earlier[placed][1]
            placed += 1
        if held.admits(load):
            return False
    return True
