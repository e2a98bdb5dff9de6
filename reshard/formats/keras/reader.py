"""Reads a Keras checkpoint: its stacks, the tables that `--table` names, and everything else."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from reshard.containers.hdf5.files import CONFIG, Stored, open_stored
from reshard.containers.hdf5.tree import VARS, join, variable_path, variables_by_layer
from reshard.containers.parsing import opaque, parsing
from reshard.conventions.keras import plain
from reshard.conventions.keras_rs import stacks
from reshard.conventions.keras_rs.config import layer_configs
from reshard.conventions.keras_rs.finding import Undescribed
from reshard.conventions.keras_rs.names import ITERATION
from reshard.conventions.keras_rs.stacking import LayerConfig
from reshard.conventions.keras_rs.stacks import StackedLayer
from reshard.errors import DamagedError, RefusedError, listing
from reshard.formats.keras.note import Note, read_note
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.tensor import Tensor

_TPU_LAYER = re.compile(r"(distributed|tpu)_embedding(_\d+)?")


@dataclass(frozen=True, eq=False, kw_only=True)
class KerasCheckpoint(Checkpoint):
    stored: Stored
    note: Note
    layers: Mapping[str, StackedLayer]
    """Those that hold stacks, by path."""
    keras_layers: Mapping[str, LayerConfig | None]
    unclaimed: Sequence[Tensor]
    """An optimizer's variables that can belong only to a stack, and that no flag accounts for."""

    @property
    def is_legacy(self) -> bool:
        return _is_legacy(self.stored)


def read(path: str, options: ReadOptions) -> KerasCheckpoint:
    stored = open_stored(path)
    path, note = stored.path, read_note(stored.tree, stored.path)
    configs = layer_configs(stored.config, f"{CONFIG} of {path}") if stored.config else {}
    variables = _numbered_variables(stored)
    layers = _stacked_layers(stored, variables, configs, note, options)
    by_layer = {layer: configs.get(stored.tree.layer_name(layer) or "") for layer in layers}
    tables, obstacles = _noted_plain_tables(stored, note), []
    described = _by_path(options, stored, layers)
    for name, layer in layers.items():
        try:
            if name in note.stacks:
                tables += stacks.noted_tables(layer, note.stacks[name], path)
            else:
                tables += stacks.described_tables(layer, by_layer[name], described, path)
        except Undescribed as request:
            obstacles.append(str(request))
    # Not even --keep makes a table of what may be a stack.
    possible = filter(None, (stacks.find_stacked_layer(*entry) for entry in variables.items()))
    in_stacks = {matrix.key for layer in possible for matrix in layer.matrices}
    hints = plain.table_hints(stored, variables)
    tables = _with_named(
        tables, _named(stored, hints, in_stacks, options), stored, variables, options
    )
    taken = {tensor.key for table in tables for tensor in table.all_tensors}
    others = _others(stored, layers, taken)
    missing = _left_out(stored, configs)
    accounted = {*options.keep, *options.slots.values()}
    return KerasCheckpoint(
        format="keras",
        path=path,
        tables=tables,
        others=others,
        files=stored.files,
        bookkeeping=[opaque(name, extent) for name, extent in stored.companions.items()],
        notes=[*stored.notes, *(missing if tables or hints else ())],
        obstacles=[*obstacles, *(() if tables or hints else missing)],
        used_given_layouts=not layers.keys() <= note.stacks.keys(),
        table_hints={name: key for name, key in hints.items() if key in others},
        stored=stored,
        note=note,
        layers=layers,
        keras_layers=by_layer,
        unclaimed=[t for t in _state_of_stacks(layers, variables) if t.key not in accounted],
    )


def _numbered_variables(stored: Stored) -> dict[str, list[Tensor]]:
    variables = variables_by_layer(stored.tensors)
    for layer, own in variables.items():
        if [tensor.key for tensor in own] != [variable_path(layer, n) for n in range(len(own))]:
            raise DamagedError(
                f"{stored.path} is damaged: a variable of {layer!r} is missing from its numbered "
                "list. Use another copy of it."
            )
    return variables


def _stacked_layers(
    stored: Stored,
    variables: plain.Variables,
    configs: Mapping[str, LayerConfig],
    note: Note,
    options: ReadOptions,
) -> dict[str, StackedLayer]:
    layers = {}
    for path, own in variables.items():
        config = configs.get(stored.tree.layer_name(path) or "")
        layer = stacks.find_stacked_layer(path, own)
        certain = path in note.stacks or bool(config and config.tables)
        if layer and (certain or layer.matrices[0].key not in options.keep):
            layers[path] = layer
        elif certain and any(len(tensor.shape) == 2 for tensor in own):
            raise RefusedError(
                f"{stored.path}: {path!r} is a DistributedEmbedding, but its variables are not "
                "stacks followed by a count of steps, so its rows cannot be followed."
            )
    if lost := note.stacks.keys() - layers.keys():
        raise DamagedError(
            f"{stored.path} is damaged: the stacks of {listing(sorted(lost))} are missing. Use "
            "another copy of it."
        )
    return layers


def _by_path(options: ReadOptions, stored: Stored, layers: Collection[str]) -> ReadOptions:
    """A layouts file may call a layer by its name, since a job does not know its path."""
    names = {path: stored.tree.layer_name(path) or "" for path in layers}
    uses = Counter(names.values())
    by_name = {
        path: options.layouts[name]
        for path, name in names.items()
        if name in options.layouts and name not in layers and uses[name] == 1
    }
    return replace(options, layouts={**by_name, **options.layouts})


def _noted_plain_tables(stored: Stored, note: Note) -> list[Table]:
    tables = []
    with parsing(stored.path, "the checkpoint that sparsecore-reshard wrote"):
        for noted in note.tables:
            tensors = {slot: stored.tensors[key] for slot, key in noted.keys.items()}
            layout = Table.from_tensor(noted.name, tensors[PARAMETERS]).layout
            tables.append(Table(noted.layer, layout, tensors))
    return tables


def _named(
    stored: Stored, hints: Mapping[str, str], in_stacks: set[str], options: ReadOptions
) -> dict[str, Tensor]:
    """The tensors of `--table`. A key may be just the path or the name of an embedding layer."""
    by_layer_name = {name: stored.tensors[key] for name, key in hints.items()}
    named = options.find_tables(by_layer_name | stored.tensors, f"/{VARS}/0")
    for name, tensor in named.items():
        if tensor.key in in_stacks and not options.tables_optional:
            raise RefusedError(
                f"--table {name}: {tensor.key!r} is a SparseCore stack, whose rows are not in id "
                "order. Leave the flag out; `reshard-checkpoint inspect` says how to read it."
            )
    return {name: tensor for name, tensor in named.items() if tensor.key not in in_stacks}


def _with_named(
    tables: list[Table],
    named: Mapping[str, Tensor],
    stored: Stored,
    variables: plain.Variables,
    options: ReadOptions,
) -> list[Table]:
    by_key = {table.tensors[PARAMETERS].key: table for table in tables}
    spoken_for = {*options.keep, *options.slots.values(), *(t.key for t in named.values())}
    if len({tensor.key for tensor in named.values()}) < len(named):
        raise RefusedError("Two tables would be one tensor. Give each --table its own key.")
    for name, tensor in named.items():
        table = Table.from_tensor(name, tensor)
        if known := by_key.get(tensor.key):
            tables = [replace(t, layout=table.layout) if t is known else t for t in tables]
            continue
        proven = plain.with_proven_state(table, stored, variables)
        is_free = spoken_for.isdisjoint(proven.tensors[slot].key for slot in proven.slots)
        tables = [*tables, proven if is_free else table]
    return tables


def _others(
    stored: Stored, layers: Mapping[str, StackedLayer], taken: set[str]
) -> dict[str, Tensor]:
    """What follows the stacks gets a key that stays the same when their number changes."""
    keys = {}
    for path, layer in layers.items():
        keys[layer.iteration.key] = join(path, ITERATION)
        keys |= {t.key: join(path, f"{ITERATION}+{n}") for n, t in enumerate(layer.after, 1)}
    return {
        keys.get(key, key): replace(tensor, key=keys[key]) if key in keys else tensor
        for key, tensor in stored.tensors.items()
        if key not in taken
    }


def _state_of_stacks(
    layers: Mapping[str, StackedLayer], variables: plain.Variables
) -> list[Tensor]:
    """Gradient accumulation, for one, keeps a variable for each stack."""
    matrices = {matrix for layer in layers.values() for matrix in layer.matrices}
    return [
        state
        for _, matrix in sorted({matrix.shape: matrix for matrix in matrices}.items())
        if matrices.issuperset(plain.owners_of_shape(matrix.shape, variables))
        for found in plain.state_of(matrix, variables).values()
        for state in found
    ]


def _is_legacy(stored: Stored) -> bool:
    groups = stored.tree.groups
    return any("layer_names" in groups.get(path, {}) for path in ("", "model_weights"))


def _left_out(stored: Stored, configs: Mapping[str, LayerConfig]) -> list[str]:
    """On TensorFlow the tables belong to an object that Keras does not look into."""
    tree = stored.tree
    advice = "Only a tf.train.Checkpoint of the layer holds them."
    if _is_legacy(stored):
        return [f"{stored.path} is a Keras 2 file, which never holds SparseCore tables. {advice}"]
    empty = []
    for group in tree.groups:
        layer, _, last = group.rpartition("/")
        name = tree.layer_name(layer) or ""
        config = configs.get(name)
        by_name = _TPU_LAYER.fullmatch(name) or _TPU_LAYER.fullmatch(layer.rpartition("/")[2])
        if last == VARS and (config or by_name):
            # There the layer's only variable is a dummy of one cell.
            own = [t for key, t in stored.tensors.items() if key.startswith(f"{group}/")]
            on_sparsecore = own or (config and config.tables)
            below = (key for key in stored.tensors if key.startswith(f"{layer}/"))
            if all(len(t.shape) != 2 for t in own) and (on_sparsecore or not any(below)):
                empty.append(layer)
    if not empty:
        return []
    return [
        f"{stored.path} holds no SparseCore tables for {listing(empty)}: keras-rs leaves them out "
        f"on the TensorFlow backend, and before the layer is built. {advice}"
    ]
