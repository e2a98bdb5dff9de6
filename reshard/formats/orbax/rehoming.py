"""Chooses the layer of a tree that each table goes into, and so whose rules stack it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard.containers.orbax.items import Item
from reshard.errors import RefusedError
from reshard.formats.orbax import keras_trees
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.target import EditedTable

_ITEM, _LAYER, _KERAS_LAYER = "model", "embedding_layer", "embedding"


def rehome(tables: Sequence[EditedTable], source: Checkpoint, key: str | None) -> list[EditedTable]:
    """`key` is ITEM/PATH of the layer; the library itself names what is below it."""
    items = source.items if isinstance(source, StepCheckpoint) else {}
    homes = source.homes if isinstance(source, StepCheckpoint) else {}
    item = _ITEM if _ITEM in items or not items else next(iter(items))

    def in_item(path: str) -> str:
        return f"{item}/{path}".lstrip("/")

    if key is not None:
        path = key.removesuffix("{table}").strip("/")
        if "{table}" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
            raise RefusedError(
                f"--key {key}: in Orbax, give the item and the path of the layer in it, such as "
                f"{_ITEM}/{_LAYER}."
            )
        home = path if "/" in path or path in homes else in_item(path)
        return [replace(table, embedding=home) for table in tables]
    distinct = len({table.name for table in tables}) == len(tables)

    def home_of(table: EditedTable) -> str:
        if table.embedding in homes:
            return table.embedding
        usual = in_item(_LAYER if distinct else table.embedding or _LAYER)
        return _keras_layer(table.source, items) or usual

    return [replace(table, embedding=home_of(table)) for table in tables]


def _keras_layer(table: Table | None, items: Mapping[str, Item]) -> str | None:
    """The layer that holds a plain table of a Keras model, as keras-rs does off SparseCore."""
    for item in items.values() if table and table.plain else ():
        for path, array in item.arrays.items():
            if table and array.tensor is table.tensors[PARAMETERS] and keras_trees.is_keras(path):
                return item.label("/".join(path[:-2] if path[3:] else (path[0], _KERAS_LAYER)))
    return None


def is_for_keras(embedding: str, base: Checkpoint | None) -> bool:
    """Whether its stacks take the names and the rules of keras-rs."""
    home = base.homes.get(embedding) if isinstance(base, StepCheckpoint) else None
    return home.keras if home else keras_trees.is_keras(embedding.split("/"))
