"""Reads a Keras checkpoint: its stacks, the tables that `--table` names, and everything else."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from reshard.containers.hdf5.files import CONFIG, MODEL_WEIGHTS, SHARD, ModelFiles, open_model
from reshard.containers.hdf5.tree import VARS, join, layer_of
from reshard.containers.parsing import opaque, parsing
from reshard.conventions.keras.config import LookupLayer, ModelConfig
from reshard.conventions.keras.variables import ModelVariables
from reshard.conventions.keras_rs.config import KIND, layer_configs
from reshard.conventions.keras_rs.names import ITERATION
from reshard.conventions.keras_rs.numbered_variables import StackedLayer, find_stacked_layer
from reshard.conventions.keras_rs.stacking import LayerConfig
from reshard.errors import DamagedError, RefusedError, listing
from reshard.formats.describer import Describer
from reshard.formats.keras.note import HISTORY, Note, read_note
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.tensor import Tensor
from reshard.remarks import keras as kinds
from reshard.remarks.core import Listed, Remark
from reshard.remarks.requests import LATEST_CHOSEN

_VOCABULARY = "vocabulary.txt"
_TPU_LAYER = re.compile(r"(distributed|(partial_)?tpu)_embedding(_\d+)?")
_TPU_CLASSES = ("DistributedEmbedding", "TPUEmbedding", "PartialTPUEmbedding")


@dataclass(frozen=True, eq=False, kw_only=True)
class KerasCheckpoint(Checkpoint):
    stored: ModelFiles
    variables: ModelVariables
    note: Note
    layers: Mapping[str, StackedLayer]
    """The layers that hold stacks, by path."""
    keras_layers: Mapping[str, LayerConfig | None]
    """The config of each of those layers, if the model's has it."""

    @property
    def is_legacy(self) -> bool:
        return self.stored.tree.is_legacy


def read(path: str, options: ReadOptions) -> KerasCheckpoint:
    stored = open_model(path)
    tree, note = stored.tree, read_note(stored.tree, stored.path)
    configs = layer_configs(stored.config or "{}", f"{CONFIG} of {stored.path}")
    with parsing(stored.path, KIND):
        model = ModelConfig(stored.config)
        variables = ModelVariables(tree, stored.tensors, stored.variables(), model)
        assets = stored.assets | model.listed_vocabularies()
        asset_feeds = _asset_feeds(stored, variables) if assets else {}
    found = itertools.starmap(find_stacked_layer, variables.layers.items())
    possible = {layer.path: layer for layer in found if layer}
    layers = _stacked_layers(stored, variables, possible, configs, note, options)
    by_layer = {layer: configs.get(tree.layer_name(layer) or "") for layer in layers}
    reader = _StackReader(stored.path, note, _with_layouts_by_path(options, stored, layers))
    stacked = [table for key, own in layers.items() for table in reader.tables(own, by_layer[key])]
    hints = variables.table_hints()
    # Not even --keep makes a table of what may be a stack.
    in_stacks = {matrix for layer in possible.values() for matrix in layer.matrices}
    named = _named_tensors(stored, hints, in_stacks, options)
    plain = _plain_tables(stored, note, {t: variables.table(name, t) for name, t in named.items()})
    tables = [*plain, *stacked]
    others = _others(stored, layers, tables)
    stacks = dict.fromkeys(table.tensors[PARAMETERS] for table in stacked)
    claims = variables.stack_claims(stacks, in_stacks)
    for table in plain:
        if table.plain and not table.quantizer:
            claims += variables.claims(table.tensors[PARAMETERS], stored.first_rows)
    missing = _tables_not_saved(stored, variables, configs, model)
    has_tables = bool(tables or hints)
    return KerasCheckpoint(
        format="keras",
        path=stored.path,
        tables=tables,
        others=others,
        claims=[claim for claim in claims if claim.part.tensor.key in others],
        files=stored.files,
        assets=assets,
        asset_feeds=asset_feeds,
        history=tree.attribute("", HISTORY),
        bookkeeping=[opaque(name, extent) for name, extent in stored.companions.items()],
        step_counters=frozenset(join(layer, ITERATION) for layer in layers),
        notes=[
            *_how_chosen(path, stored),
            *reader.describer.notes,
            *(missing if has_tables else ()),
        ],
        obstacles=[*reader.obstacles, *(each.message for each in missing if not has_tables)],
        used_given_layouts=reader.describer.used_given_layouts,
        table_hints={name: key for name, key in hints.items() if key in others},
        stored=stored,
        variables=variables,
        note=note,
        layers=layers,
        keras_layers=by_layer,
    )


def _how_chosen(path: str, stored: ModelFiles) -> list[Remark]:
    """Says which file is read, where that is not plain from the path that was given."""
    if path == stored.path or stored.path == f"{path}/{MODEL_WEIGHTS}":
        return []
    if path in stored.files and SHARD.fullmatch(path):
        return [kinds.WHOLE_SET_READ(path=path)]
    return [LATEST_CHOSEN(path=stored.path, folder=path)]


def lookups_of(stored: ModelFiles, model: ModelConfig) -> list[tuple[LookupLayer, list[str]]]:
    """Returns each lookup layer with the files that hold its vocabulary."""
    assets: dict[str, list[str]] = {}
    for asset in stored.assets:
        path, name = posixpath.split(asset)
        if name == _VOCABULARY:
            # A TextVectorization stores it again for the lookup layer inside it.
            path = path.removesuffix("/_lookup_layer")
            assets.setdefault(stored.tree.layer_name(path) or path, []).append(asset)
    listed = [(lookup, assets.get(lookup.name, [])) for lookup in model.lookups()]
    unlisted = assets.keys() - {lookup.name for lookup, _ in listed}
    return listed + [(LookupLayer.unlisted(name), assets[name]) for name in sorted(unlisted)]


def _asset_feeds(stored: ModelFiles, variables: ModelVariables) -> dict[str, frozenset[str]]:
    """Returns the keys of the tables that each vocabulary feeds, where the config shows them."""
    by_layer: dict[str, list[str]] = {}
    for key in filter(variables.is_weight, stored.tensors):
        by_layer.setdefault(variables.layer_name(key), []).append(key)
    feeds: dict[str, frozenset[str]] = {}
    for lookup, assets in lookups_of(stored, variables.config):
        layers = variables.config.embeddings_fed_by(lookup.name)
        if not lookup.gives_ids or (layers and layers <= by_layer.keys()):
            keys = frozenset(key for layer in layers for key in by_layer.get(layer, ()))
            feeds |= dict.fromkeys(filter(None, [lookup.listed_asset, *assets]), keys)
    return feeds


def _stacked_layers(
    stored: ModelFiles,
    variables: ModelVariables,
    possible: Mapping[str, StackedLayer],
    configs: Mapping[str, LayerConfig],
    note: Note,
    options: ReadOptions,
) -> dict[str, StackedLayer]:
    """Returns the layers that may hold stacks, but for those that `--keep` says do not."""
    layers = {}
    for path, own in variables.layers.items():
        config, layer = configs.get(stored.tree.layer_name(path) or ""), possible.get(path)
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


def _with_layouts_by_path(
    options: ReadOptions, stored: ModelFiles, layers: Collection[str]
) -> ReadOptions:
    """Lets a layouts file call a layer by its name, since a job does not know its path."""
    names = {path: stored.tree.layer_name(path) or "" for path in layers}
    uses = Counter(names.values())
    by_name = {
        path: options.layouts[name]
        for path, name in names.items()
        if name in options.layouts and name not in layers and uses[name] == 1
    }
    return replace(options, layouts={**by_name, **options.layouts})


class _StackReader:
    """Finds the tables of each stacked layer, by the file's note or else by the user's layouts."""

    def __init__(self, path: str, note: Note, options: ReadOptions) -> None:
        self.describer = Describer(path, options)
        self._path, self._note, self._options = path, note, options
        self._questions: list[str] = []

    @property
    def obstacles(self) -> list[str]:
        return [*self.describer.obstacles, *self._questions]

    def tables(self, layer: StackedLayer, config: LayerConfig | None) -> list[Table]:
        """Returns a layer's tables, or none if `obstacles` now asks the user to describe them."""
        facts = layer.stored_stacks(config)
        if noted := self._note.stacks.get(layer.path):
            by_job = self._note.by_job
            record = "the job's record of its layouts" if by_job else "the note of its layouts"
            recorded = [layout for stack in noted for layout in stack.layouts]
            self.describer.layouts(
                replace(facts, recorded=recorded, recorded_in=record, binding=by_job)
            )
            with parsing(self._path, "the checkpoint that its note describes"):
                return layer.tables(noted)
        if not (layouts := self.describer.layouts(facts)):
            return []
        if (stacks := layer.with_optimizers(layouts, config, self._options)) is None:
            raise self.describer.misfit(facts, layouts)
        if all(stack.optimizer for stack in stacks):
            return layer.tables(stacks)
        self._questions.append(layer.request_for_optimizer(self._path, self._options))
        return []


def _named_tensors(
    stored: ModelFiles, hints: Mapping[str, str], in_stacks: set[Tensor], options: ReadOptions
) -> dict[str, Tensor]:
    """Finds the tensors of `--table`. A key may be just the path or the name of a layer."""
    by_layer_name = {name: stored.tensors[key] for name, key in hints.items()}
    named = options.find_tables(by_layer_name | stored.tensors, f"/{VARS}/0")
    for name, tensor in named.items():
        if tensor in in_stacks and not options.tables_optional:
            raise RefusedError(
                f"--table {name}: {tensor.key!r} is a SparseCore stack, whose rows are not in id "
                "order. Leave the flag out; `reshard-checkpoint inspect` says how to read it."
            )
    named = {name: tensor for name, tensor in named.items() if tensor not in in_stacks}
    if len(set(named.values())) < len(named):
        raise RefusedError("Two tables would be one tensor. Give each --table its own key.")
    return named


def _plain_tables(stored: ModelFiles, note: Note, named: Mapping[Tensor, Table]) -> list[Table]:
    """Returns the unsharded tables that we wrote, and those that `--table` names or renames."""
    tables, ours = dict(named), []
    with parsing(stored.path, "the checkpoint that sparsecore-reshard wrote"):
        for noted in note.tables.values():
            tensors = {slot: stored.tensors[key] for slot, key in noted.keys.items()}
            weights = tensors[PARAMETERS]
            table = tables.pop(weights, None) or Table.from_tensor(noted.name, weights)
            ours.append(Table(noted.layer, table.layout, tensors))
    return [*ours, *tables.values()]


def _others(
    stored: ModelFiles, layers: Mapping[str, StackedLayer], tables: Sequence[Table]
) -> dict[str, Tensor]:
    taken = {tensor for table in tables for tensor in table.all_tensors}
    keys = {t.key: key for layer in layers.values() for key, t in layer.lasting_keys.items()}
    return {
        keys.get(key, key): replace(tensor, key=keys[key]) if key in keys else tensor
        for key, tensor in stored.tensors.items()
        if tensor not in taken
    }


def _tables_not_saved(
    stored: ModelFiles,
    variables: ModelVariables,
    configs: Mapping[str, LayerConfig],
    model: ModelConfig,
) -> list[Remark]:
    """Names the SparseCore layers whose tables Keras left out, as it does on TensorFlow."""
    tree = stored.tree
    if tree.is_legacy:
        names = [
            name for group in ("", "model_weights") for name in tree.texts(group, "layer_names")
        ]
        found = {*filter(_TPU_LAYER.fullmatch, names), *model.layers_of_class(_TPU_CLASSES)}
        kind, empty = kinds.TABLES_NOT_IN_LEGACY_FILE, sorted(found)
    else:
        kind, empty = kinds.TABLES_NOT_SAVED, []
        for layer in (layer_of(f"{group}/") for group in tree.groups if group.endswith(f"/{VARS}")):
            name = tree.layer_name(layer) or ""
            config, own = configs.get(name), variables.layers.get(layer, [])
            by_name = _TPU_LAYER.fullmatch(name) or _TPU_LAYER.fullmatch(layer.rpartition("/")[2])
            # On TensorFlow, the layer's only variable is a dummy of one cell.
            if (config or by_name) and all(len(tensor.shape) != 2 for tensor in own):
                below = (key for key in stored.tensors if key.startswith(f"{layer}/"))
                if own or (config and config.tables) or not any(below):
                    empty.append(layer)
    return [kind(path=stored.path, layers=Listed(empty))] if empty else []
