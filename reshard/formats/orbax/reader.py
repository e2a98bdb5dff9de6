"""Reads one step: its items, its embeddings, and whatever else it holds."""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from reshard import limits, storage
from reshard.containers.orbax import aggregated, ocdbt, steps
from reshard.containers.orbax import items as tree_items
from reshard.containers.orbax.items import Item
from reshard.containers.orbax.stored import Json, damaged, opaque, parsing, read_json
from reshard.conventions.jax import plain_tables, spec
from reshard.conventions.jax.find_layouts import Describer, Description
from reshard.conventions.jax.trees import Home, find_homes
from reshard.conventions.keras_rs.config import layer_configs
from reshard.conventions.keras_rs.stacking import LayerConfig
from reshard.errors import DamagedError, listing
from reshard.formats.orbax import keras_trees
from reshard.formats.orbax.own_layouts import LAYOUTS
from reshard.formats.orbax.own_layouts import read as read_own_layouts
from reshard.model.checkpoint import Checkpoint, IdLimits, ReadOptions, Table
from reshard.model.tensor import Extent, Tensor
from reshard.protos.embedding_spec_pb2 import EmbeddingSpec, StackSpec
from reshard.storage.base import FileInfo

_TREE_HANDLERS = ("StandardCheckpointHandler", "PyTreeCheckpointHandler", ".PyTreeHandler")
_BOOKKEEPING = (steps.STEP_METADATA, steps.COMMIT_FILE, LAYOUTS)


@dataclass(frozen=True, eq=False, kw_only=True)
class StepCheckpoint(Checkpoint):
    metadata: Json
    items: Mapping[str, Item]
    homes: Mapping[str, Home]
    descriptions: Mapping[str, Description]
    """By embedding, as `homes` is. An embedding that cannot be read has none."""
    spec_files: Mapping[str, EmbeddingSpec]
    keras_layers: Mapping[str, LayerConfig | None]
    """The homes of keras-rs, each with its entry in the model's config."""
    keras_config: str | None
    """That config, if it lists tables."""
    kept: frozenset[str]
    """The keys of `--keep`."""

    def id_limits(self) -> dict[tuple[str, str], IdLimits]:
        return {
            (embedding, at.stack_name): IdLimits(
                at.max_ids_per_partition, at.max_unique_ids_per_partition
            )
            for embedding, at in self._sharded_specs()
            if at.max_ids_per_partition
        }

    def features(self) -> dict[tuple[str, str], dict[str, int]]:
        return {
            (embedding, table.table_name): {
                feature.feature_name: spec.count_feature_samples(feature)
                for feature in table.feature_specs
            }
            for embedding, description in self.descriptions.items()
            for stack in description.specs
            for table in stack.table_specs
            if table.feature_specs
        }

    def _sharded_specs(self) -> Iterator[tuple[str, StackSpec]]:
        for embedding, description in self.descriptions.items():
            if description.layouts[0].topology:
                yield from ((embedding, stack) for stack in description.specs)


def read(path: str, options: ReadOptions) -> StepCheckpoint:
    step, notes = steps.resolve(path)
    files = storage.walk(step)
    limits.require(len(files), limits.DATA_FILES, f"Files in {step}")
    metadata = read_json(f"{step}/{steps.STEP_METADATA}") if steps.STEP_METADATA in files else {}
    items = _read_items(step, files, metadata, notes)
    own_layouts = read_own_layouts(step) if LAYOUTS in files else {}
    homes = find_homes(items, own_layouts)
    keras_layers, keras_config = _keras_layers(step, files, homes)
    candidates = (file for file in files if file.partition("/")[2] == spec.FILE)
    specs = {file: at for file in candidates if (at := spec.read_spec(f"{step}/{file}", notes))}
    spec_files = {file: message for file, (message, _) in specs.items()}
    unknown = {file: fields for file, (_, fields) in specs.items()}
    describer = Describer(
        step, dict(spec_files), unknown, own_layouts, keras_layers, options, notes
    )
    descriptions = {n: d for n, home in homes.items() if (d := describer.describe(n, home))}
    _require_specs_fit(step, spec_files, homes, descriptions)
    try:
        tables = [
            Table(name, layout, homes[name].stacks[layout.stack])
            for name, description in descriptions.items()
            for layout in description.layouts
        ]
    except DamagedError as error:
        raise DamagedError(f"{step}: {error}") from error
    used = {tensor.key for table in tables for tensor in table.all_tensors}
    others = _all_tensors(step, files, items, spec_files)
    others = {key: tensor for key, tensor in others.items() if key not in used}
    stack_names = {stack for home in homes.values() for stack in home.paths}
    loose = plain_tables.find_loose_stacks(items, homes, stack_names)
    if unexplained := [key for key in loose if key not in options.keep]:
        describer.obstacles.append(
            f"{step}: {listing(unexplained)} lies where SparseCore stacks are kept, but not as a "
            "table beside its slots, so its rows cannot be followed. Save the layer's variables "
            "as they are. If it holds no rows, --keep KEY copies it as it is."
        )
    requested = plain_tables.requested_tables(options, others, homes, descriptions, loose)
    for name, tensor in requested.items():
        tables.append(Table.from_tensor(name, tensor))
        others.pop(tensor.key, None)
    return StepCheckpoint(
        format="orbax",
        path=step,
        tables=tables,
        bookkeeping=[others.pop(keras_trees.CONFIG_FILE)] if keras_config else [],
        others=others,
        files={f"{step}/{file}": info for file, info in files.items()},
        notes=notes,
        obstacles=describer.obstacles,
        used_given_layouts=describer.used_given_layouts,
        knows_devices=all(description.knows_devices for description in descriptions.values()),
        table_hints=plain_tables.table_hints(items, others),
        metadata=metadata,
        items=items,
        homes=homes,
        descriptions=descriptions,
        spec_files=spec_files,
        keras_layers=keras_layers,
        keras_config=keras_config,
        kept=options.keep,
    )


def _read_items(
    step: str, files: Mapping[str, FileInfo], metadata: Json, notes: list[str]
) -> dict[str, Item]:
    by_folder: dict[str, dict[str, FileInfo]] = {"": dict(files)}
    for file, info in files.items():
        folder, _, rest = file.partition("/")
        if rest:
            by_folder.setdefault(folder, {})[rest] = info
    with parsing(f"{step}/{steps.STEP_METADATA}"):
        stored = metadata.get("item_handlers") or {}
        handlers = {"": stored} if isinstance(stored, str) else dict(stored)
        trees = {name for name, handler in handlers.items() if handler.endswith(_TREE_HANDLERS)}
    if spec.ITEM in by_folder and spec.ITEM in handlers and spec.FILE not in by_folder[spec.ITEM]:
        raise damaged(step, f"{spec.ITEM}/{spec.FILE} is missing")
    # People delete items to save room, and Orbax restores those that remain.
    if absent := [name for name in handlers if name not in by_folder and name not in files]:
        notes.append(f"{step} was saved with the item {listing(absent)}, which is missing now.")
    trees -= set(absent)
    for name, inside in by_folder.items():
        old = aggregated.FILE in inside and aggregated.starts_a_tree(
            posixpath.join(step, name, aggregated.FILE)
        )
        if old or steps.TREE_METADATA in inside or ocdbt.MANIFEST in inside:
            trees.add(name)
    names = [""] if "" in trees else sorted(trees)
    items = {name: tree_items.read_item(step, name, by_folder.get(name, {})) for name in names}
    notes += [note for item in items.values() for note in item.notes]
    return items


def _keras_layers(
    step: str, files: Mapping[str, FileInfo], homes: Mapping[str, Home]
) -> tuple[dict[str, LayerConfig | None], str | None]:
    layers = {name: "".join(home.path[-1:]) for name, home in homes.items() if home.keras}
    config = keras_trees.read_config(step, files) if layers else None
    listed = layer_configs(config, f"{step}/{keras_trees.CONFIG_FILE}") if config else {}
    # Layers of one name in two parts of a model cannot be told apart in its config.
    uses = Counter(layers.values())
    found = {
        name: listed.get(layer) if uses[layer] == 1 else None for name, layer in layers.items()
    }
    return found, config if any(found.values()) else None


def _require_specs_fit(
    step: str,
    spec_files: Mapping[str, EmbeddingSpec],
    homes: Mapping[str, Home],
    descriptions: Mapping[str, Description],
) -> None:
    """Each stack of a spec is stored, and with the shape that it has there."""
    stored = {
        (stack, tensor.shape[-1:], tensor.nbytes // tensor.itemsize)
        for home in homes.values()
        for stack, slots in home.stacks.items()
        for tensor in slots.values()
    }
    for file, message in spec_files.items():
        used = {s.stack_name for d in descriptions.values() if d.spec_file == file for s in d.specs}
        if not message.stacked_table_specs:
            raise damaged(f"{step}/{file}", "it describes no stack")
        for stack in message.stacked_table_specs:
            name, rows, width = stack.stack_name, stack.stack_vocab_size, stack.stack_embedding_dim
            if name not in used and (name, (width,), rows * width) not in stored:
                raise damaged(
                    step,
                    f"stack {name!r} is missing: {file} gives it the shape {(rows, width)}, "
                    "and none is stored",
                )


def _all_tensors(
    step: str,
    files: Mapping[str, FileInfo],
    items: Mapping[str, Item],
    spec_files: Mapping[str, EmbeddingSpec],
) -> dict[str, Tensor]:
    """The arrays, and as plain bytes every other value and file, such as a JSON item."""
    tensors: dict[str, Tensor] = {}
    known = set(spec_files)
    for item in items.values():
        tensors |= {array.tensor.key: array.tensor for array in item.arrays.values()}
        known |= set(map(item.label, item.files))
        spare = item.values.keys() - {key for array in item.arrays.values() for key in array.keys}
        tensors |= {item.label(k): opaque(item.label(k), item.values[k]) for k in sorted(spare)}
    for file, info in files.items():
        folder, name = posixpath.split(file)
        if not (file in known or name in _BOOKKEEPING or folder.endswith("descriptor")):
            tensors[file] = opaque(file, Extent(f"{step}/{file}", 0, info.size))
    return tensors
