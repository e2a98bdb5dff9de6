"""The first-fit by which every framework stacks its tables. They differ only in their limits."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

from reshard.layout.table import Shape, TableLayout, build_stack, by_stack, pad_width

FLOAT_BYTES = 4

Load = tuple[int, ...]
"""How much a table or a stack takes of each thing that a framework limits."""


@dataclass(frozen=True)
class Candidate:
    """A table to be stacked. Only tables of one group and one padded width share a stack."""

    name: str
    shape: Shape
    group: Hashable = None
    samples: int = 0

    @property
    def kind(self) -> Hashable:
        return pad_width(self.shape[1]), self.group

    def activation_bytes(self, cores: int) -> int:
        """Returns what its activations take on each of the cores that share its samples."""
        return self.samples // cores * pad_width(self.shape[1]) * FLOAT_BYTES


def first_fit(
    tables: Iterable[Candidate], load_of: Callable[[Candidate], Load], limits: Load
) -> list[list[str]]:
    """Puts each table, in the order given, into the first stack of its kind that has room."""
    stacks: list[list[str]] = []
    loads: dict[Hashable, dict[int, Load]] = {}
    for table in tables:
        load, peers = load_of(table), loads.setdefault(table.kind, {})
        roomy = (index for index, held in peers.items() if fits(combined(held, load), limits))
        index = next(roomy, len(stacks))
        if index == len(stacks):
            stacks.append([])
        stacks[index].append(table.name)
        peers[index] = combined(peers[index], load) if index in peers else load
    return stacks


def combined(first: Load, second: Load) -> Load:
    return tuple(map(sum, zip(first, second, strict=True)))


def fits(load: Load, limits: Load) -> bool:
    return all(amount <= limit for amount, limit in zip(load, limits, strict=True))


def in_listed_order(layouts: Iterable[TableLayout]) -> list[TableLayout]:
    """Lays each stack of a layouts file out in the order typed, and not in that of its name."""
    found: list[TableLayout] = []
    for stack, members in by_stack(layouts).items():
        listed: Sequence[TableLayout] = sorted(members, key=lambda layout: layout.listed_at)
        if (topology := members[0].topology) and listed != members:
            listed = build_stack(stack, {layout.name: layout.shape for layout in listed}, topology)
        found += listed
    return found
