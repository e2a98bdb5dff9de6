"""Finds out which tables the stacks of an embedding hold. Nothing is guessed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from reshard.containers.orbax.items import SHARDING
from reshard.containers.orbax.stored import damaged, parsing
from reshard.conventions.jax import spec as specs
from reshard.conventions.jax.trees import Home
from reshard.conventions.keras_rs import finding as keras_rs
from reshard.conventions.keras_rs.stacking import LayerConfig
from reshard.errors import RefusedError, listing
from reshard.formats.orbax.own_layouts import LAYOUTS
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.layout.topology import CORES_PER_DEVICE, Topology
from reshard.model.checkpoint import ReadOptions, Table
from reshard.protos.embedding_spec_pb2 import EmbeddingSpec, StackSpec


@dataclass(frozen=True)
class Description:
    layouts: Sequence[TableLayout]
    spec_file: str | None = None
    specs: Sequence[StackSpec] = ()
    knows_devices: bool = True


@dataclass
class Describer:
    step: str
    spec_files: dict[str, EmbeddingSpec]
    unknown_fields: Mapping[str, Sequence[str]]
    """Of each spec file, those that could move rows."""
    own_layouts: Mapping[str, Sequence[TableLayout]]
    keras_layers: Mapping[str, LayerConfig | None]
    options: ReadOptions
    notes: list[str]
    obstacles: list[str] = field(default_factory=list)
    used_given_layouts: bool = False

    def describe(self, name: str, home: Home) -> Description | None:
        description = self._describe(name, home)
        if description and description.spec_file:
            # Of two specs that are alike, the next embedding then takes the other.
            self.spec_files[description.spec_file] = self.spec_files.pop(description.spec_file)
        return description

    def _describe(self, name: str, home: Home) -> Description | None:
        shapes = home.shapes
        if any(len(shape) != 2 for shape in shapes.values()):
            self.obstacles.append(
                f"{self.step}: the stacks of {name!r} have a device axis, as under pmap, or "
                "are an optimizer's factored state. Save stacks as two-dimensional arrays, and "
                "mask them out of Optax."
            )
            return None
        if strays := home.strays:
            self.obstacles.append(
                f"{self.step}: {listing(map('.'.join, strays))} lies in a stack but is neither its "
                "table nor a slot, so its rows cannot be followed. Save it outside the stack."
            )
            return None
        with parsing(f"{self.step}/{home.item.label(SHARDING)}"):
            devices = home.devices
        found = [] if home.keras else self._from_specs(home, devices)
        if own := self.own_layouts.get(name):
            layouts = [_as_stored(layout, devices) for layout in own]
            if _shapes(layouts) != shapes:
                raise damaged(f"{self.step}/{LAYOUTS}", f"it does not fit the arrays of {name!r}")
            return _with_layouts(layouts, [at for at in found if set(at.layouts) == set(layouts)])
        if home.keras:
            return self._from_keras(name, home, devices)
        unknown = [field for at in found for field in self.unknown_fields[at.spec_file or ""]]
        certain = len({frozenset(at.layouts) for at in found}) == 1 and not unknown
        if certain and found[0].knows_devices:
            return found[0]
        given = self.options.layouts.get(name) or self.options.layouts.get("", ())
        layouts = [_on_devices(at, devices) for at in given if at.stack in shapes]
        if _shapes(layouts) == shapes and all(_fits(layout, devices) for layout in layouts):
            alike = [at for at in found if _places(at.layouts) == _places(layouts)]
            if alike or not found:
                self.used_given_layouts = True
                return _with_layouts(layouts, alike)
        if certain:
            self.notes.append(
                f"{self.step} does not record over how many devices the "
                f"{found[0].layouts[0].cores} cores of {name!r} were spread, so they count as one "
                "device. Name the target of a conversion, as with --to."
            )
            return found[0]
        if layouts:
            raise RefusedError(
                f"--source-layouts does not fit {name!r} in {self.step}: it gives the stacks "
                f"{_shapes(layouts)} on {layouts[0].topology}, but {shapes} are stored"
                f"{f', from {devices} devices' if devices else ''}. Check the shapes and the "
                "topology."
            )
        if unknown:
            self.obstacles.append(
                f"{self.step}/{found[0].spec_file} has fields that this release does not know, and "
                f"that could change where rows lie: {listing(unknown)}. Upgrade "
                "sparsecore-reshard. If they move no row, pass a copy of the spec without them "
                "as --source-layouts."
            )
            return None
        plain = self._declared_plain(home, found) if found or devices is None else None
        if plain is None:
            self._ask_for_layouts(name, home, devices, found)
        return plain

    def _from_keras(self, name: str, home: Home, devices: int | None) -> Description | None:
        shapes = {stack: (shape[0], shape[1]) for stack, shape in home.shapes.items()}
        config = self.keras_layers[name]
        try:
            layouts = keras_rs.find_layouts(name, shapes, config, self.options, devices, self.step)
        except keras_rs.Undescribed as question:
            self.obstacles.append(str(question))
            return None
        self.used_given_layouts = True
        return Description(layouts)

    def _from_specs(self, home: Home, devices: int | None) -> list[Description]:
        """Every reading of the arrays that a spec allows."""
        shapes, found = home.shapes, []
        for file, spec in self.spec_files.items():
            stacks = [stack for stack in spec.stacked_table_specs if stack.stack_name in shapes]
            if {stack.stack_name for stack in stacks} == shapes.keys():
                stored = specs.layouts_of(stacks, devices or 1, f"{self.step}/{file}")
                layouts = [_as_stored(layout, devices) for layout in stored]
                known = devices is not None or all(layout.cores == 1 for layout in layouts)
                if _shapes(layouts) == shapes:
                    found.append(Description(layouts, file, stacks, known))
            # The library's converter leaves the old spec beside the plain tables that it writes.
            tables = [table for stack in spec.stacked_table_specs for table in stack.table_specs]
            plain = {t.table_name: (t.vocab_size, t.embedding_dim) for t in tables}
            if plain == shapes and home.sharding and home.saved_as_dicts:
                layouts = [TableLayout.unsharded(*table) for table in plain.items()]
                found.append(Description(layouts, file, list(spec.stacked_table_specs)))
        return found

    def _declared_plain(self, home: Home, found: Sequence[Description]) -> Description | None:
        """`--table` may say of each stack that it is a plain table, which keeps its slots."""
        names = {key: name for name, key in self.options.tables.items()}
        tensors = {stack: slots[PARAMETERS] for stack, slots in home.stacks.items()}
        if any(names.get(tensor.key) != stack for stack, tensor in tensors.items()):
            return None
        return _with_layouts([Table.from_tensor(*table).layout for table in tensors.items()], found)

    def _ask_for_layouts(
        self, name: str, home: Home, devices: int | None, found: Sequence[Description]
    ) -> None:
        lines = [
            f"{self.step}: the spec fits the arrays of {name!r} in more than one way."
            if found
            else f"{self.step}: {name!r} holds SparseCore stacks, but no embedding spec fits them.",
            "Describe the job that wrote them in a file, and pass it with --source-layouts:",
            f"  devices: {devices or 'DEVICES'}",
            "  cores_per_device: CORES  # 4 on v5p, 2 on v6e and tpu7x",
        ]
        tensors = {stack: slots[PARAMETERS] for stack, slots in home.stacks.items()}
        for stack, tensor in tensors.items():
            lines += [
                f"  # A line for each table in this stack of shape {list(tensor.shape)}, in order:",
                f'  tables {{ table_name: "NAME" stacked_table_name: "{stack}" '
                "unsharded_shape: [ROWS, WIDTH] }",
            ]
        if found or devices is None:
            flags = " ".join(f"--table {stack}={tensor.key}" for stack, tensor in tensors.items())
            lines.append(f"If they are plain tables instead, say so: {flags}")
        self.obstacles.append("\n".join(lines))


def _with_layouts(layouts: Sequence[TableLayout], found: Sequence[Description]) -> Description:
    return (
        Description(layouts, found[0].spec_file, found[0].specs) if found else Description(layouts)
    )


def _shapes(layouts: Sequence[TableLayout]) -> dict[str, tuple[int, ...]]:
    return {layout.stack: layout.stack_shape for layout in layouts}


def _places(layouts: Sequence[TableLayout]) -> set[object]:
    return {(at.name, at.stack, at.shape, at.cores, at.offset, at.rotation) for at in layouts}


def _on_devices(layout: TableLayout, devices: int | None) -> TableLayout:
    """Layouts from a spec have all their cores on one device, which no TPU could."""
    unknown = layout.topology == Topology(1, layout.cores) and layout.cores > max(CORES_PER_DEVICE)
    if unknown and devices and layout.cores % devices == 0:
        return replace(layout, topology=Topology(devices, layout.cores // devices))
    return layout


def _fits(layout: TableLayout, devices: int | None) -> bool:
    return devices is None or (layout.topology is not None and layout.topology.devices == devices)


def _as_stored(layout: TableLayout, devices: int | None) -> TableLayout:
    """A plain table is described as a stack of its own on one core, and has no sharding."""
    alone = layout.cores == 1 and layout.stack == layout.name and layout.shape == layout.stack_shape
    return TableLayout.unsharded(layout.name, layout.shape) if alone and not devices else layout
