"""Gathers what a step shows about its layouts: specs, a Keras config, and our own records."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fastcrc import crc32

from reshard.containers.orbax import shardings
from reshard.containers.orbax.reader import StoredStep
from reshard.containers.orbax.step_folders import LAYOUTS_NOTE, PROTO_FILE, SPEC_ITEM, STEP_METADATA
from reshard.containers.orbax.stored import KIND, damaged, read_json
from reshard.containers.parsing import parsing
from reshard.conventions.jax import spec
from reshard.conventions.keras_rs.config import layer_configs
from reshard.conventions.keras_rs.orbax_trees import CONFIG_FILE, CONFIG_KEY, RECORD_KEY
from reshard.conventions.keras_rs.stacking import LayerConfig
from reshard.errors import DamagedError, RefusedError, listing
from reshard.formats.describer import Describer
from reshard.formats.orbax.homes import Home
from reshard.layout.file import format_layouts, parse_layouts
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.stored_stacks import StoredStacks, place_rows_alike, stack_shapes
from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology
from reshard.model.checkpoint import ReadOptions, Table
from reshard.protos.embedding_spec_pb2 import StackSpec
from reshard.remarks.jax import DEVICES_NOT_RECORDED, UNKNOWN_SPEC_FIELDS

Layouts = Mapping[str, Sequence[TableLayout]]
_CHECKSUM = re.compile(rb"# crc32c ([0-9a-f]{8})\n")


def encode_note(layouts: Layouts) -> bytes:
    """Returns our layouts note. Its second line has a checksum, to show a changed digit.

    A plain table is described as a stack of its own on one core.
    """
    on_cores = {
        embedding: [replace(layout, topology=layout.topology or Topology(1, 1)) for layout in group]
        for embedding, group in layouts.items()
    }
    # With a second entry, even a single embedding is named in the file.
    title, _, body = format_layouts({**on_cores, "": []}).partition(b"\n")
    return b"%s\n# crc32c %08x\n%s" % (title, crc32.iscsi(body), body)


def decode_note(data: bytes | None, origin: str) -> Layouts:
    if data is None:
        return {}
    # Earlier releases wrote no checksum.
    stated = _CHECKSUM.search(data)
    if stated and int(stated[1], 16) != crc32.iscsi(data[stated.end() :]):
        raise damaged(origin, "it does not match the checksum on its second line")
    try:
        return parse_layouts(data, origin)
    except RefusedError as error:
        raise DamagedError(str(error)) from error


@dataclass(frozen=True)
class Description:
    """The layouts of one embedding, with the entries of the spec that agrees with them."""

    layouts: Sequence[TableLayout]
    spec_file: str | None = None
    specs: Sequence[StackSpec] = ()
    knows_devices: bool = True


class StepLayouts:
    """Describes every home of a step. One that cannot be read gets an obstacle instead."""

    def __init__(
        self, step: StoredStep, homes: Mapping[str, Home], note: Layouts, options: ReadOptions
    ) -> None:
        self._step, self._note, self._options = step, note, options
        self.describer = Describer(step.path, options)
        self.obstacles: list[str] = []
        self.specs = _read_specs(step)
        self.notes = [
            UNKNOWN_SPEC_FIELDS(path=f"{step.path}/{file}", cause=parsed.complaint)
            for file, parsed in self.specs.items()
            if parsed.complaint
        ]
        self._spec_order = list(self.specs)
        self._read_keras_records(homes)
        self.descriptions: dict[str, Description] = {}
        for name, home in homes.items():
            if self._has_usable_arrays(name, home) and (found := self._describe(name, home)):
                self.descriptions[name] = found
                # Of two specs that are alike, the next embedding then takes the other.
                self._spec_order.sort(key=lambda file: file == found.spec_file)
        self._require_specs_fit(homes)
        self.obstacles += self.describer.obstacles
        self.notes += self.describer.notes

    def _read_keras_records(self, homes: Mapping[str, Home]) -> None:
        """Reads the model's config and the record of our callback. Both go by a layer's name."""
        step = self._step
        layers = {name: "".join(home.path[-1:]) for name, home in homes.items() if home.keras}
        config, record = None, None
        if layers and CONFIG_FILE in step.files:
            config = read_json(f"{step.path}/{CONFIG_FILE}").get(CONFIG_KEY)
        origin = f"{step.path}/{CONFIG_FILE}"
        listed = layer_configs(config, origin) if config and isinstance(config, str) else {}
        with parsing(f"{step.path}/{STEP_METADATA}", KIND):
            if text := layers and (step.metadata.get("custom_metadata") or {}).get(RECORD_KEY):
                record = text.encode()
        recorded = decode_note(record, f"{RECORD_KEY} in {step.path}/{STEP_METADATA}")
        # Layers of one name in two parts of a model cannot be told apart.
        uses = Counter(layers.values())
        unique = {name: layer for name, layer in layers.items() if uses[layer] == 1}
        self._recorded = {name: recorded.get(layer, ()) for name, layer in unique.items()}
        self.keras_layers: dict[str, LayerConfig] = {
            name: listed[layer] for name, layer in unique.items() if layer in listed
        }
        self.keras_config: str | None = config if self.keras_layers else None

    def _has_usable_arrays(self, name: str, home: Home) -> bool:
        if any(len(shape) != 2 for shape in home.shapes.values()):
            self.obstacles.append(
                f"{self._step.path}: the stacks of {name!r} have a device axis, as under pmap, or "
                "are an optimizer's factored state. Save stacks as two-dimensional arrays, and "
                "mask them out of Optax."
            )
        elif strays := home.strays:
            self.obstacles.append(
                f"{self._step.path}: {listing(map('.'.join, strays))} lies in a stack but is "
                "neither its table nor a slot, so its rows cannot be followed. Save it outside "
                "the stack."
            )
        else:
            return True
        return False

    def _describe(self, name: str, home: Home) -> Description | None:
        with parsing(f"{self._step.path}/{home.item.label(shardings.FILE)}", KIND):
            stacks = StoredStacks(embedding=name, shapes=home.shapes, devices=home.devices)
        readings = [] if home.keras else self._readings_of_specs(home, stacks.devices)
        if noted := self._note.get(name):
            own = [_as_stored(layout, stacks.devices) for layout in noted]
            layouts = self.describer.layouts(
                replace(stacks, recorded=own, recorded_in=LAYOUTS_NOTE)
            )
            return _with_spec(layouts, [r for r in readings if set(r.layouts) == set(layouts)])
        if home.keras:
            layouts = self.describer.layouts(self._with_keras_records(stacks))
            return Description(layouts) if layouts else None
        return self._describe_by_specs(stacks, home, readings)

    def _with_keras_records(self, stacks: StoredStacks) -> StoredStacks:
        config = self.keras_layers.get(stacks.embedding)
        return replace(
            stacks,
            recorded=self._recorded.get(stacks.embedding, ()),
            recorded_in="the job's record of its layouts",
            binding=True,
            configured=config.layouts if config else None,
            lack=f"keras-rs does not store the topology{'' if config else ' or their tables'}",
        )

    def _describe_by_specs(
        self, stacks: StoredStacks, home: Home, readings: Sequence[Description]
    ) -> Description | None:
        typed = self.describer.typed(stacks)
        agreeing = [reading for reading in readings if place_rows_alike(reading.layouts, typed)]
        unknown = [
            name for r in readings for name in self.specs[r.spec_file or ""].unknown_geometry
        ]
        certain = len({frozenset(reading.layouts) for reading in readings}) == 1 and not unknown
        # Typed layouts may add the devices to a spec that places every row alike.
        if certain and (readings[0].knows_devices or not agreeing):
            found, path = readings[0], self._step.path
            self.describer.layouts(replace(stacks, recorded=found.layouts, recorded_in="the spec"))
            if not found.knows_devices:
                cores, name = found.layouts[0].cores, stacks.embedding
                self.notes.append(DEVICES_NOT_RECORDED(path=path, cores=cores, embedding=name))
            return found
        if typed:
            if readings and not agreeing:
                raise self.describer.misfit(stacks, typed)
            return _with_spec(self.describer.layouts(stacks), agreeing)
        if unknown:
            self.obstacles.append(
                f"{self._step.path}/{readings[0].spec_file} has fields that this release does not "
                f"know, and that could change where rows lie: {listing(unknown)}. Upgrade "
                "sparsecore-reshard. If they move no row, pass a copy of the spec without them "
                f"as {self._options.layouts_flag}."
            )
            return None
        return self._plain_or_asked_for(stacks, home, readings)

    def _plain_or_asked_for(
        self, stacks: StoredStacks, home: Home, readings: Sequence[Description]
    ) -> Description | None:
        """Takes the stacks for plain tables if they may be and `--table` names each, or asks."""
        tensors = {stack: slots[PARAMETERS] for stack, slots in home.stacks.items()}
        if readings or stacks.devices is None:
            if all(self._options.tables.get(name) == t.key for name, t in tensors.items()):
                layouts = [Table.from_tensor(*table).layout for table in tensors.items()]
                return _with_spec(layouts, readings)
            flags = " ".join(f"--table {stack}={tensor.key}" for stack, tensor in tensors.items())
            stacks = replace(stacks, advice=f"If they are plain tables instead, say so: {flags}")
        lack = "the spec fits them in more than one way" if readings else "no spec fits them"
        self.describer.layouts(replace(stacks, lack=lack))
        return None

    def _readings_of_specs(self, home: Home, devices: int | None) -> list[Description]:
        """Returns every reading of the arrays that a spec allows."""
        shapes, found = home.shapes, []
        for file in self._spec_order:
            specified = self.specs[file].message.stacked_table_specs
            stacks = [stack for stack in specified if stack.stack_name in shapes]
            if {stack.stack_name for stack in stacks} == shapes.keys():
                stored = spec.layouts_of(stacks, devices or 1, f"{self._step.path}/{file}")
                layouts = [_as_stored(layout, devices) for layout in stored]
                known = devices is not None or all(layout.cores == 1 for layout in layouts)
                if stack_shapes(layouts) == shapes:
                    found.append(Description(layouts, file, stacks, known))
            # The library's converter leaves the old spec beside the plain tables that it writes.
            tables = [table for stack in specified for table in stack.table_specs]
            plain = {t.table_name: (t.vocab_size, t.embedding_dim) for t in tables}
            if plain == shapes and home.sharding and home.saved_as_dicts:
                layouts = [TableLayout.unsharded(*table) for table in plain.items()]
                found.append(Description(layouts, file, list(specified)))
        return found

    def _require_specs_fit(self, homes: Mapping[str, Home]) -> None:
        """Raises unless each stack of each spec is stored, with the shape that it has there."""
        step, descriptions = self._step.path, self.descriptions.values()
        stored = {
            (stack, tensor.shape[-1:], tensor.nbytes // tensor.itemsize)
            for home in homes.values()
            for stack, slots in home.stacks.items()
            for tensor in slots.values()
        }
        for file, parsed in self.specs.items():
            used = {s.stack_name for d in descriptions if d.spec_file == file for s in d.specs}
            if not parsed.message.stacked_table_specs:
                raise damaged(f"{step}/{file}", "it describes no stack")
            for stack in parsed.message.stacked_table_specs:
                name, rows, width = (
                    stack.stack_name,
                    stack.stack_vocab_size,
                    stack.stack_embedding_dim,
                )
                if name not in used and (name, (width,), rows * width) not in stored:
                    raise damaged(
                        step,
                        f"stack {name!r} is missing: {file} gives it the shape {(rows, width)}, "
                        "and none is stored",
                    )


def _read_specs(step: StoredStep) -> dict[str, spec.SpecFile]:
    """Returns the specs by file. An item of another name may hold some other message."""
    protos = {
        file: step.read(file) or b"" for file in step.files if file.partition("/")[2] == PROTO_FILE
    }
    return {
        file: spec.parse_spec(data, f"{step.path}/{file}")
        for file, data in protos.items()
        if spec.SIGN in data or file == f"{SPEC_ITEM}/{PROTO_FILE}"
    }


def _with_spec(layouts: Sequence[TableLayout], readings: Sequence[Description]) -> Description:
    if not readings:
        return Description(layouts)
    return Description(layouts, readings[0].spec_file, readings[0].specs)


def _as_stored(layout: TableLayout, devices: int | None) -> TableLayout:
    """Returns a lone stack on one core as a plain table, if it was saved with no sharding."""
    alone = layout.cores == 1 and layout.stack == layout.name and layout.shape == layout.stack_shape
    return TableLayout.unsharded(layout.name, layout.shape) if alone and not devices else layout
