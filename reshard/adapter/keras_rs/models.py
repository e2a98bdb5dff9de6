"""Restores a whole model: we fill its embedding layers, and Keras or Orbax fills the rest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from typing_extensions import Unpack

from reshard.adapter.keras_rs.dense import Hdf5Weights, OrbaxWeights
from reshard.adapter.keras_rs.tables import (
    LayerTables,
    embedding_layers,
    read_for,
    tensorflow_embedding,
)
from reshard.adapter.keywords import RestoreKeywords, naming_keywords, restore_request
from reshard.conventions.keras_rs.names import ITERATION
from reshard.errors import RefusedError, listing
from reshard.restore.restoration import Restoration, Restored
from reshard.storage import PathLike

_TABLES_ONLY = "To restore only the tables, use reshard.restore_tables(layer, path)."


@naming_keywords(RestoreKeywords)
def restore_model(model: Any, path: PathLike, **keywords: Unpack[RestoreKeywords]) -> Restored:
    """Restores a built Keras model and its optimizer in place, whatever topology saved them.

    Args:
        path: A Keras file or folder, or either kind of Orbax checkpoint that a Keras job writes.

    The keywords are those of `reshard.restore_tables`.
    """
    request = restore_request(keywords)
    layers = _tables_of(model)
    source = read_for(layers, path, request)
    if source.format not in ("keras", "orbax"):
        raise RefusedError(f"{source.path} is in the {source.format} format. {_TABLES_ONLY}")
    restoration = Restoration(source, request)
    rest = (Hdf5Weights if source.format == "keras" else OrbaxWeights)(model, layers, restoration)
    # Where stored layers have tables of one name, each of the job's takes its namesake's.
    homes = {rest.layer_name(table.embedding): table.embedding for table in source.tables}
    variables = {}
    for each in layers:
        home = homes.get(each.layer.name) if restoration.has_namesakes else None
        stored = restoration.stored_for(each.job, home)
        variables[each] = restoration.resolve(each.job, stored, rest.keys)
    rest.check()
    restoration.begin(checks=all(each.is_all_here for each in layers))
    rest.load(variables)
    for each in layers:
        each.fill(restoration, variables[each])
    return restoration.finish()


def _tables_of(model: Any) -> list[LayerTables]:
    found = embedding_layers(model)
    if not (found and model.built):
        raise RefusedError(
            f"Give a built model with a DistributedEmbedding, which this {type(model).__name__} is "
            "not. Call it on one batch first, or call its build method."
        )
    if any(tensorflow_embedding(layer) is not None for layer in found):
        raise RefusedError(
            "On the TensorFlow backend, Keras's files hold no SparseCore tables. Load the other "
            f"weights with model.load_weights. {_TABLES_ONLY}"
        )
    layers = list(map(LayerTables, found))
    optimizer = getattr(model, "optimizer", None)
    if optimizer is not None and not optimizer.built:
        optimizer.build(model.trainable_variables)
    _require_nothing_mirrors_stacks(layers, optimizer.variables if optimizer else [])
    return layers


def _require_nothing_mirrors_stacks(layers: Sequence[LayerTables], state: Sequence[Any]) -> None:
    """Raises if a variable mirrors a stack and is no slot, since it would be loaded as stored."""
    for each in layers:
        ours = set(map(id, each.variables))
        extra = [v.name for v in each.layer.weights if id(v) not in ours and v.name != ITERATION]
        # Keras names an optimizer's variable after the weight that it is for.
        prefixes = tuple(f"{stack.path.replace('/', '_')}_" for stack in each.stacks.values())
        if extra := extra + [v.name for v in state if v.name.startswith(prefixes)]:
            raise RefusedError(
                f"The variables {listing(extra)} belong with layer {each.layer.name!r}, but are "
                "neither its tables nor its slots. Convert the checkpoint, and load it with "
                f"model.load_weights. {_TABLES_ONLY}"
            )
