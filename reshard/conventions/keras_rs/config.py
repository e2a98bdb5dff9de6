"""The `DistributedEmbedding` layers in a model's config.json, and keeping them true after edits."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from reshard.containers.parsing import count, counts, expect, objects, parsing, text
from reshard.conventions.keras_rs.names import SETTINGS
from reshard.conventions.keras_rs.stacking import LayerConfig, TableConfig
from reshard.errors import listing
from reshard.layout import optimizers
from reshard.model.target import Stack, tables_in
from reshard.remarks import Remarks
from reshard.remarks.keras import CONFIG_OUT_OF_DATE, CONFIG_UPDATED

Json = dict[str, Any]
KIND = "a Keras model's config"


def layer_configs(config_json: bytes | str, origin: str) -> dict[str, LayerConfig]:
    """Returns each layer's config by its name, but leaves out a name that two layers have."""
    with parsing(origin, KIND):
        layers = list(_layers(json.loads(config_json)))
        uses = Counter(text(layer["name"]) for layer in layers)
        return {layer["name"]: _parse(layer) for layer in layers if uses[layer["name"]] == 1}


def _layers(model: object) -> Iterator[Json]:
    return (each for each in objects(model) if {"name", "tables", "feature_configs"} <= each.keys())


def _untupled(value: Any) -> Any:
    is_tuple = isinstance(value, dict) and value.get("class_name") == "__tuple__"
    return value["config"]["value"] if is_tuple else value


def _features(nested: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Json]]:
    """Yields each feature with its path, in the order in which Keras flattens them."""
    nested = _untupled(nested)
    if isinstance(nested, dict) and isinstance(nested.get("name"), str):
        yield ".".join(path), nested
        return
    children = sorted(nested.items()) if isinstance(nested, dict) else enumerate(nested)
    for key, child in children:
        yield from _features(child, (*path, str(key)))


def _parse(layer: Json) -> LayerConfig:
    tables = [expect(table, dict) for table in layer["tables"]]
    features = list(_features(layer["feature_configs"]))
    samples: dict[int, list[int]] = {}
    # The library sorts the paths as text, so the eleventh feature of a list precedes the third.
    for _, feature in sorted(features, key=lambda entry: entry[0]):
        shape = [1 if size is None else size for size in _untupled(feature["output_shape"])]
        samples.setdefault(count(feature["table"]), []).append(math.prod(counts(shape[:-1])))
    # The layer states its stacking only if it found SparseCores, where "auto" then puts a table.
    on_sparsecore = [
        _table(tables[index], tuple(sizes))
        for index, sizes in samples.items()
        if "table_stacking" in layer and tables[index]["placement"] != "default_device"
    ]
    names = [table.name for table in on_sparsecore]
    stacks = _stacks(layer.get("table_stacking"))
    if not {name for stack in stacks or () for name in stack} <= set(names):
        raise ValueError(f"layer {layer['name']!r} stacks a table that it does not have")
    return LayerConfig(
        on_sparsecore, stacks, [text(tables[f["table"]]["name"]) for _, f in features]
    )


def _stacks(stacking: object) -> list[list[str]] | None:
    if stacking == "auto":
        return None
    # The library takes lists only. It stacks nothing for a tuple.
    if not isinstance(stacking, list) or not stacking:
        return []
    nested = [stacking] if isinstance(stacking[0], str) else map(_untupled, stacking)
    return [[text(name) for name in names] for names in nested if names]


def _table(table: Json, samples: tuple[int, ...]) -> TableConfig:
    optimizer, settings = _optimizer(table["optimizer"])
    shape = count(table["vocabulary_size"]), count(table["embedding_dim"])
    group = (optimizer, settings, text(table["combiner"]))
    return TableConfig(text(table["name"]), shape, optimizer, group, samples)


def _optimizer(stored: Any) -> tuple[str | None, Hashable]:
    if isinstance(stored, str):
        stored = {"class_name": stored, "config": {}}
    name, given = text(stored["class_name"]).lower(), expect(stored["config"], dict)
    # AdamW is a subclass of Adam, and the library treats it as one.
    name = "adam" if name == "adamw" else name
    if name not in SETTINGS:
        return None, json.dumps({**given, "name": name}, sort_keys=True)
    settings = {key: given.get(key, default) for key, default in SETTINGS[name].items()}
    if isinstance(rate := settings["learning_rate"], float):
        with np.errstate(over="ignore"):
            settings["learning_rate"] = float(np.float32(rate))
    return name, json.dumps(settings, sort_keys=True)


def edited_config(
    config_json: bytes | str, layers: Mapping[str, Sequence[Stack]], remarks: Remarks
) -> bytes:
    """Returns the config with the new names, shapes and stacks of the layers that are named."""
    model = json.loads(config_json)
    for layer in _layers(model):
        if layer["name"] in layers:
            _edit_layer(layer, layers[layer["name"]], remarks)
    if model == json.loads(config_json):
        return config_json.encode() if isinstance(config_json, str) else config_json
    remarks.add(CONFIG_UPDATED())
    return json.dumps(model).encode()


def _edit_layer(layer: Json, stacks: Sequence[Stack], remarks: Remarks) -> None:
    tables = tables_in(stacks)
    by_old_name = {table.source.name: table for table in tables if table.source}
    topology = stacks[0].topology if stacks else None
    for entry in layer["tables"]:
        if (table := by_old_name.get(entry["name"])) and table.source:
            entry["name"] = table.name
            entry["vocabulary_size"], entry["embedding_dim"] = table.shape
            if bool(table.source.layout.topology) != bool(topology):
                entry["placement"] = "auto" if topology else "default_device"
    if topology:
        layer.setdefault("table_stacking", "auto")
    if "table_stacking" in layer:
        renamed = any(old != table.name for old, table in by_old_name.items())
        names_are_stale = renamed and layer["table_stacking"] != "auto"
        layouts = {layout for stack in stacks for layout in stack.layouts}
        if not topology:
            layer["table_stacking"] = "auto"
        elif names_are_stale or set(_parse(layer).layouts(topology)) != layouts:
            known = {entry["name"] for entry in layer["tables"]}
            shared = (stack for stack in stacks if stack.name != stack.layouts[0].name)
            listed = ([t.name for t in stack.layouts if t.name in known] for stack in shared)
            layer["table_stacking"] = list(filter(None, listed)) or None
    if causes := _stale_parts(layer, stacks):
        remarks.add(CONFIG_OUT_OF_DATE(layer=layer["name"], causes="; ".join(causes)))


def _stale_parts(layer: Json, stacks: Sequence[Stack]) -> list[str]:
    """Lists the changes that the config cannot follow, since they lie in the model's code."""
    tables = {table.name: table for table in tables_in(stacks)}
    configured = {table.name: table for table in _parse(layer).tables}
    sharded = any(stack.topology for stack in stacks)
    causes = []
    if gone := sorted(configured.keys() - tables.keys()):
        causes.append(f"it still has {listing(gone)}")
    if new := sorted(tables.keys() - {entry["name"] for entry in layer["tables"]}):
        causes.append(f"it lacks {listing(new)}")
    old = {name: table.source for name, table in tables.items() if table.source}
    if wider := [name for name, was in old.items() if was.shape[1] != tables[name].shape[1]]:
        causes.append(f"its features and later layers have the old width of {listing(wider)}")
    changed = [
        name
        for name, was in old.items()
        if optimizers.identify(was.slots) != optimizers.identify(tables[name].slots)
    ]
    if sharded and changed:
        causes.append(f"it has the old optimizer of {listing(changed)}")
    old_stacks = {was.layout.stack for was in old.values() if was.layout.topology}
    if old_stacks != {stack.name for stack in stacks if stack.topology}:
        causes.append("a functional model's inputs are still named after the old stacks")
    return causes
