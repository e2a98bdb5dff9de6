"""Finds out which tables the stacks of a SparseCore collection hold. Nothing is guessed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from reshard.conventions.torchrec.marker import DEFAULT_CORES_PER_DEVICE, Marker
from reshard.conventions.torchrec.sparsecore import Collection
from reshard.errors import DamagedError, RefusedError, listing
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout, find_fault, pad
from reshard.layout.topology import Topology
from reshard.layout.torchrec_stacking import in_listed_order

Layouts = Mapping[str, Sequence[TableLayout]]


@dataclass
class LayoutFinder:
    folder: str
    collections: Sequence[Collection]
    marker: Marker | None
    own: Layouts
    """Those that we stored beside the marker."""
    given: Layouts
    notes: list[str]
    obstacles: list[str] = field(default_factory=list)
    used_given: bool = False

    def layouts_of(self, collection: Collection) -> Sequence[TableLayout]:
        """Empty, with an obstacle, if they are not known."""
        marked = [
            layout
            for stack in collection.stacks
            for layout, _ in (self.marker.stacks.get(stack, ()) if self.marker else ())
        ]
        if own := self.own.get(collection.path) or self.own.get(""):
            if _shapes(own) != collection.shapes or not set(marked) <= set(own):
                raise DamagedError(
                    f"The layouts in {self.folder} contradict its marker, or the stacks of "
                    f"{collection.path!r}. Use another copy of it."
                )
            return own
        given = self.given.get(collection.path) or self.given.get("", ())
        layouts = in_listed_order(at for at in given if at.stack in collection.stacks)
        lack = self._lack(collection, marked)
        if lack is None and not _corrects_default(layouts, marked):
            return marked
        if layouts:
            self._require_fit(collection, layouts)
            self.used_given = True
        elif lack:
            self.obstacles.append(self._request(collection, lack))
        return layouts

    def _lack(self, collection: Collection, marked: Sequence[TableLayout]) -> str | None:
        """Why the marker is not enough, if it is not."""
        if self.marker is None:
            return "it was saved without SparseCoreSavePlanner"
        if _shapes(marked).keys() != collection.stacks.keys():
            return "SparseCoreSavePlanner was not given their stacked_configs"
        uses = Counter(stack for other in self.collections for stack in other.stacks)
        if twice := [stack for stack in collection.stacks if uses[stack] > 1]:
            return f"several collections have {listing(twice)}, and its marker describes just one"
        topology = self.marker.topology
        if (
            _shapes(marked) != collection.shapes
            or find_fault(marked)
            or any(layout.padded_shape[0] != pad(layout.shape, topology)[0] for layout in marked)
            or not _cut_between_devices(collection, topology.devices)
        ):
            return f"they do not fit its marker, which says {topology}"
        return None

    def _devices(self, collection: Collection) -> int | None:
        """Each device saves one shard of each stack. One shard may also be a merged stack."""
        if self.marker and _cut_between_devices(collection, self.marker.topology.devices):
            return self.marker.topology.devices
        counts = {len(slots[PARAMETERS].chunks) for slots in collection.stacks.values()}
        return max(counts) if len(counts) == 1 and max(counts) > 1 else None

    def _require_fit(self, collection: Collection, layouts: Sequence[TableLayout]) -> None:
        topology, devices = layouts[0].topology, self._devices(collection)
        assert topology
        marked = self.marker.topology.cores_per_device if self.marker else None
        cores = None if marked == DEFAULT_CORES_PER_DEVICE else marked
        if (
            _shapes(layouts) != collection.shapes
            or any(layout.topology != topology for layout in layouts)
            or topology != Topology(devices or topology.devices, cores or topology.cores_per_device)
        ):
            known = f", from {devices} devices" if devices else ""
            known += f", with {cores} cores per device" if cores else ""
            raise RefusedError(
                f"--source-layouts does not fit {collection.path!r} in {self.folder}: it gives the "
                f"stacks {_shapes(layouts)} on {topology}, but {collection.shapes} are stored"
                f"{known}. Check the shapes and the topology."
            )
        if marked and marked != topology.cores_per_device:
            self.notes.append(
                f"The marker of {self.folder} says {marked} cores per device, which is the "
                f"planner's default. The {topology.cores_per_device} of --source-layouts count."
            )

    def _request(self, collection: Collection, lack: str) -> str:
        cores = "CORES  # num_sc_per_device: 4 on v5p, 2 on v6e and tpu7x"
        if self.marker and self.marker.topology.cores_per_device != DEFAULT_CORES_PER_DEVICE:
            cores = str(self.marker.topology.cores_per_device)
        lines = [
            f"{self.folder}: {collection.path or 'the state dict'!r} holds TorchRec's SparseCore "
            f"stacks, whose rows are not in id order, and {lack}.",
            "Describe the job that wrote them in a file, and pass it with --source-layouts:",
            f"  devices: {self._devices(collection) or 'DEVICES'}",
            f"  cores_per_device: {cores}",
            "  # Give each table of a stack a line, in the order in which the job lists them. That",
            "  # need not be their order in the stack's name.",
        ]
        owner = f' embedding: "{collection.path}"' if len(self.collections) > 1 else ""
        lines += [
            f'  tables {{ table_name: "NAME" stacked_table_name: "{stack}" '
            f"unsharded_shape: [ROWS, WIDTH]{owner} }}  # stored as {rows} x {width}"
            for stack, (rows, width) in collection.shapes.items()
        ]
        lines.append(
            "In that job, reshard.export_layouts(collection, FILE) writes such a file. Use it if "
            "the job calls stack_tables with a rotation of its own."
        )
        return "\n".join(lines)


def _shapes(layouts: Sequence[TableLayout]) -> dict[str, tuple[int, ...]]:
    return {layout.stack: layout.stack_shape for layout in layouts}


def _corrects_default(given: Sequence[TableLayout], marked: Sequence[TableLayout]) -> bool:
    """Where no table is padded or stacked, the shapes fit a marker with the wrong core count."""
    ours, theirs = given[0].topology if given else None, marked[0].topology
    return bool(
        ours
        and theirs == Topology(ours.devices, DEFAULT_CORES_PER_DEVICE) != ours
        and _shapes(given) == _shapes(marked)
    )


def _cut_between_devices(collection: Collection, devices: int) -> bool:
    for tensor in (slots[PARAMETERS] for slots in collection.stacks.values()):
        starts = {chunk.start[0] for chunk in tensor.chunks}
        share = tensor.shape[0] // devices
        if tensor.chunks and not all(device * share in starts for device in range(devices)):
            return False
    return True
