"""What a checkpoint shows about the layouts of its stacks, in the same terms for every format."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology


@dataclass(frozen=True, kw_only=True)
class StoredStacks:
    """The facts about one embedding. A convention gathers them, and the describer judges them."""

    embedding: str
    shapes: Mapping[str, tuple[int, ...]]
    """The shape of each stored stack, by its name."""
    named: bool = True
    """False if the file stores no names. The keys of `shapes` are then only labels."""
    devices: int | None = None
    cores_per_device: int | None = None
    """Each of these two is set only if the checkpoint proves it."""

    recorded: Sequence[TableLayout] = ()
    """The complete layouts that a spec, a marker or a note stores."""
    recorded_in: str = "its record of the layouts"
    binding: bool = False
    """Whether a typed file that differs from `recorded` is refused, and not just ignored."""
    corrected_by: Callable[[Sequence[TableLayout]], bool] | None = None
    """Tells whether typed layouts only correct something that `recorded` had to assume."""

    configured: Callable[[Topology], Sequence[TableLayout]] | None = None
    """Gives the layouts that the model's config leads to on a topology."""
    listed_order: bool = False
    """Whether a stack's tables lie in the order of the typed file, whatever its name suggests."""

    lack: str = "it stores no layouts"
    """Why the user must describe the stacks if nothing is recorded, as a clause."""
    more_lines: Sequence[str] = ()
    """Further lines of the file that the user fills in."""
    advice: str = ""
    """A sentence to print after that file."""

    def fits_shapes(self, layouts: Iterable[TableLayout]) -> bool:
        shapes = stack_shapes(layouts)
        if self.named:
            return shapes == dict(self.shapes)
        return set(shapes.values()) == set(self.shapes.values())

    def fits_topology(self, layouts: Iterable[TableLayout]) -> bool:
        topologies = {layout.topology or Topology(1, 1) for layout in layouts}
        return len(topologies) == 1 and all(
            self.devices in (None, topology.devices)
            and self.cores_per_device in (None, topology.cores_per_device)
            for topology in topologies
        )


def stack_shapes(layouts: Iterable[TableLayout]) -> dict[str, tuple[int, ...]]:
    return {layout.stack: layout.stack_shape for layout in layouts}


def place_rows_alike(first: Iterable[TableLayout], second: Iterable[TableLayout]) -> bool:
    """Tells whether every row has the same place. Stack names and devices may differ."""

    def place(layout: TableLayout) -> object:
        rotation = layout.rotation % layout.cores
        return layout.name, layout.shape, layout.stack_shape, layout.cores, layout.offset, rotation

    return set(map(place, first)) == set(map(place, second))
