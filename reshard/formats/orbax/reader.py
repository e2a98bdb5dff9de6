"""Reads one step: its embeddings, the plain tables that are asked for, and all else it holds."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

from reshard.containers.orbax import step_folders
from reshard.containers.orbax.items import Item
from reshard.containers.orbax.reader import StoredStep, read_step
from reshard.containers.orbax.stored import KIND
from reshard.containers.parsing import parsing
from reshard.conventions.jax import optimizer_state, spec, trees
from reshard.conventions.jax.stacking import SourceJob
from reshard.conventions.keras_rs import orbax_trees as keras_trees
from reshard.conventions.keras_rs.names import parse_variable
from reshard.conventions.keras_rs.stacking import LayerConfig
from reshard.errors import DamagedError, RefusedError, listing
from reshard.formats.orbax.homes import Home, find_homes
from reshard.formats.orbax.layouts import Description, StepLayouts, decode_note
from reshard.formats.orbax.state import find_claims
from reshard.model.checkpoint import Checkpoint, IdLimits, ReadOptions, Table
from reshard.model.tensor import Tensor
from reshard.protos.embedding_spec_pb2 import EmbeddingSpec, StackSpec
from reshard.remarks import Remark
from reshard.remarks import jax as remarks
from reshard.remarks.core import Listed

_VALUE = ".value"
_TABLE_WEIGHTS = (keras_trees.PLAIN, "embedding")


@dataclass(frozen=True, eq=False, kw_only=True)
class StepCheckpoint(Checkpoint):
    stored: StoredStep
    homes: Mapping[str, Home]
    descriptions: Mapping[str, Description]
    """By embedding, as `homes` is. An embedding that cannot be read has none."""
    spec_files: Mapping[str, EmbeddingSpec]
    keras_layers: Mapping[str, LayerConfig]
    """The entry in the model's config of each embedding that has one."""
    keras_config: str | None
    """That config, if it lists tables."""

    @cached_property
    def job(self) -> SourceJob:
        tables = {(t.embedding, t.name): t for t in self.tables if not t.plain}
        return SourceJob(
            ([tables[name, layout.name] for layout in found.layouts], found.specs)
            for name, found in self.descriptions.items()
        )

    @property
    def items(self) -> Mapping[str, Item]:
        return self.stored.items

    def id_limits(self) -> dict[tuple[str, str], IdLimits]:
        return {
            (embedding, stack.stack_name): IdLimits(
                stack.max_ids_per_partition, stack.max_unique_ids_per_partition
            )
            for embedding, stack in self._sharded_specs()
            if stack.max_ids_per_partition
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
    choice = step_folders.choose(path)
    step = read_step(choice.step)
    note = decode_note(
        step.read(step_folders.LAYOUTS_NOTE), f"{step.path}/{step_folders.LAYOUTS_NOTE}"
    )
    homes = find_homes(step.items, note)
    layouts = StepLayouts(step, homes, note, options)
    descriptions, obstacles = layouts.descriptions, layouts.obstacles
    try:
        tables = [
            Table(name, layout, homes[name].stacks[layout.stack])
            for name, description in descriptions.items()
            for layout in description.layouts
        ]
    except DamagedError as error:
        raise DamagedError(f"{step.path}: {error}") from error
    used = {tensor.key for table in tables for tensor in table.all_tensors} | layouts.specs.keys()
    others = {key: tensor for key, tensor in step.tensors().items() if key not in used}
    loose = _loose_stacks(step, homes, others)
    if unexplained := [key for key in loose if key not in options.keep]:
        obstacles.append(
            f"{step.path}: {listing(unexplained)} lies where SparseCore stacks are kept, but not "
            "as a table beside its slots, so its rows cannot be followed. Save the layer's "
            "variables as they are. If it holds no rows, --keep KEY copies it as it is."
        )
    for name, tensor in _requested_tables(options, others, homes, descriptions, loose).items():
        tables.append(Table.from_tensor(name, tensor))
        others.pop(tensor.key, None)
    with parsing(f"{step.path}/{step_folders.HISTORY_NOTE}", KIND):
        history = (step.read(step_folders.HISTORY_NOTE) or b"").decode() or None
    return StepCheckpoint(
        format="orbax",
        path=step.path,
        tables=tables,
        bookkeeping=[others.pop(keras_trees.CONFIG_FILE)] if layouts.keras_config else [],
        others=others,
        files={f"{step.path}/{file}": info for file, info in step.files.items()},
        claims=find_claims(step, tables, others),
        history=history,
        notes=[*_notes(path, choice, step), *layouts.notes],
        obstacles=obstacles,
        used_given_layouts=layouts.describer.used_given_layouts,
        knows_devices=all(description.knows_devices for description in descriptions.values()),
        table_hints=_table_hints(step, others),
        stored=step,
        homes=homes,
        descriptions=descriptions,
        spec_files={file: parsed.message for file, parsed in layouts.specs.items()},
        keras_layers=layouts.keras_layers,
        keras_config=layouts.keras_config,
    )


def _notes(path: str, choice: step_folders.Choice, step: StoredStep) -> Iterator[Remark]:
    if choice.among_several:
        yield remarks.LATEST_STEP_CHOSEN(path=step.path, folder=path)
    yield from (remarks.UNFINISHED_STEP(path=later) for later in choice.unfinished)
    if step.missing_items:
        yield remarks.ITEM_MISSING(path=step.path, items=Listed(step.missing_items))
    for item in step.items.values():
        if chunks := item.filled_chunks:
            yield remarks.CHUNKS_NOT_STORED(count=len(chunks), chunk=chunks[0])


def _loose_stacks(
    step: StoredStep, homes: Mapping[str, Home], others: Mapping[str, Tensor]
) -> list[str]:
    """Returns the keys of arrays that are named like stacks, but belong to no home."""
    at_home = {(home.item, path) for home in homes.values() for path in home.leaves}
    arrays = {
        key: place[1]
        for key, place in step.places.items()
        if place not in at_home and key in others and others[key].shape
    }
    stacks = {stack for home in homes.values() for stack in home.paths}
    of_jax = set(trees.find_loose_stacks(arrays, stacks))
    return [key for key in arrays if key in of_jax or parse_variable(key.rpartition("/")[2])]


def _requested_tables(
    options: ReadOptions,
    others: Mapping[str, Tensor],
    homes: Mapping[str, Home],
    descriptions: Mapping[str, Description],
    loose_stacks: Collection[str],
) -> dict[str, Tensor]:
    """Returns the tensors that `--table` names, and refuses one that is a SparseCore stack."""
    dealt, taken = set(loose_stacks), set[str]()
    for name, home in homes.items():
        plain = name in descriptions and not descriptions[name].layouts[0].topology
        arrays = home.item.arrays
        keys = (arrays[path].tensor.key for path in home.leaves if path in arrays)
        (taken if plain else dealt).update(keys)
    wrong = [key for key in options.tables.values() if not dealt.isdisjoint((key, key + _VALUE))]
    # A target's keys are only where its tables might be, and the user may not have typed them.
    if wrong and not options.tables_optional:
        raise RefusedError(
            f"--table: {listing(wrong)} is a SparseCore stack. Its rows are dealt over the cores, "
            "so they are not in id order. Leave the flag out."
        )
    wanted = {n: key for n, key in options.tables.items() if key not in taken and key not in wrong}
    return replace(options, tables=wanted).find_tables(others, _VALUE)


def _table_hints(step: StoredStep, others: Mapping[str, Tensor]) -> dict[str, str]:
    """Returns the keys of the weights of Keras's and Flax's embedding layers, by layer."""
    layers = {}
    for key, (item, path) in step.places.items():
        path = path[:-1] if path[-1:] == ("value",) else path
        if not (path and path[-1] in _TABLE_WEIGHTS and key in others):
            continue
        is_state = optimizer_state.is_optimizer_state((item.name, *path))
        if others[key].is_float_matrix and not is_state:
            layers[key] = path[:-1] or path
    hints = {layer[-1]: key for key, layer in layers.items()}
    if len(hints) == len(layers):
        return hints
    return {"_".join(layer): key for key, layer in layers.items()}
