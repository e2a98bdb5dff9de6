"""Keeps the config of a whole model true to the weights that are written beside it."""

from __future__ import annotations

import json

from reshard.containers.hdf5.tree import OFF_SPARSECORE, VARS
from reshard.conventions.keras_rs.config import edited_config, objects
from reshard.errors import listing
from reshard.formats.keras.placement import Placement
from reshard.formats.keras.reader import KerasCheckpoint
from reshard.layout.optimizers import PARAMETERS
from reshard.model.output import WriteRequest
from reshard.model.target import EditedTable

_LOOKUPS = ("StringLookup", "IntegerLookup", "TextVectorization")


def edited_model_config(
    base: KerasCheckpoint, placement: Placement, request: WriteRequest
) -> bytes:
    config, tree, remarks = base.stored.config, base.stored.tree, request.remarks
    assert config is not None
    layers = {tree.layer_name(path) or "": stacks for path, stacks in placement.by_layer.items()}
    config = edited_config(config, layers, remarks)
    tables = [table for stack in request.stacks for table, _ in stack.members]
    model, unlisted = json.loads(config), []
    for table in tables:
        old = table.source
        if old and old.layout.topology and base.keras_layers[old.embedding]:
            continue
        if old and old.shape != table.shape and not _resize_layer(model, base, table):
            unlisted.append(table.name)
    if unlisted:
        remarks.warnings.append(
            f"The model's config does not list {', '.join(map(repr, unlisted))}. If it gives "
            "their sizes in a way of its own, build the model in code and call load_weights."
        )
    has_vocabulary = any(at.get("class_name") in _LOOKUPS for at in objects(model)) or any(
        name.endswith("vocabulary.txt") for name in base.stored.companions
    )
    if has_vocabulary and (mapped := [table.name for table in tables if table.row_map]):
        remarks.warnings.append(
            f"The ids of {listing(mapped)} change, but the model's lookup layers keep their old "
            "vocabularies, so load_model may give tokens the wrong rows. Build the model in code "
            "with the new vocabulary, and call load_weights."
        )
    if model == json.loads(config):
        return config
    remarks.changes.append("Updated the model's config.")
    return json.dumps(model).encode()


def _resize_layer(model: object, base: KerasCheckpoint, table: EditedTable) -> bool:
    """Finds the entry of an `Embedding`, or of a table off SparseCore, by its layer's name."""
    assert table.source
    layer = table.source.tensors[PARAMETERS].key.removesuffix(f"/{VARS}/0")
    sizes = ("input_dim", "output_dim")
    if OFF_SPARSECORE in layer.split("/"):
        sizes = ("vocabulary_size", "embedding_dim")
    entries = [
        entry
        for entry in objects(model)
        if entry.get("name") == base.stored.tree.layer_name(layer)
        and tuple(map(entry.get, sizes)) == table.source.shape
    ]
    if len(entries) == 1:
        entries[0].update(zip(sizes, table.shape, strict=True))
    return len(entries) == 1
