"""Restores a whole model: we fill its embedding layers, and Keras or Orbax fills the rest."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras_rs

from reshard import storage
from reshard.adapter.keras_rs.dense import restore_from_hdf5, restore_from_orbax, stored_layer_names
from reshard.adapter.keras_rs.tables import LayerTables, read_source, tensorflow_embedding
from reshard.adapter.layers import restore_request
from reshard.conventions.keras_rs.names import ITERATION
from reshard.errors import RefusedError, listing
from reshard.model.report import warn
from reshard.remarks import Remarks
from reshard.resolve.request import Request
from reshard.restore.restoration import Restored
from reshard.storage import PathLike

_TABLES_ONLY = "To restore only the tables, use reshard.restore_tables(layer, path)."


def restore_model(model: Any, path: PathLike, **edits: Any) -> Restored:
    """Restores a built Keras model and its optimizer in place, whatever topology saved them.

    Args:
        path: A Keras file or folder, or either kind of Orbax checkpoint that a Keras job writes.
        **edits: The keywords of `reshard.restore_tables`.
    """
    started, request = time.monotonic(), restore_request(edits)
    layers = _embedding_layers(model, request)
    source = read_source(storage.normalize(path), request, layers)
    if source.format not in ("keras", "orbax"):
        raise RefusedError(f"{source.path} is in the {source.format} format. {_TABLES_ONLY}")
    # Where stored layers have tables of one name, each of the job's takes its namesake's.
    homes = {name: home for home, name in stored_layer_names(source).items()}
    ambiguous = len({table.name for table in source.tables}) < len(source.tables)
    restorations = [
        each.prepare(source, replace(request, embedding=homes.get(each.layer.name)))
        if ambiguous
        else each.prepare(source, request)
        for each in layers
    ]
    restore_dense = restore_from_hdf5 if source.format == "keras" else restore_from_orbax
    pairs = list(zip(layers, restorations, strict=True))
    warnings = restore_dense(model, source, pairs, request.running.memory)
    warn(warnings)
    reports = [each.fill(restoration) for each, restoration in pairs]
    return replace(
        reports[0],
        tables=sorted({name for report in reports for name in report.tables}),
        seconds=round(time.monotonic() - started, 3),
        remarks=list(Remarks([*(r for at in reports for r in at.remarks), *warnings])),
    )


def _embedding_layers(model: Any, request: Request) -> list[LayerTables]:
    kind = keras_rs.layers.DistributedEmbedding
    found = [layer for layer in model._flatten_layers() if isinstance(layer, kind)]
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
    _require_rows_stay_with_their_state(layers, optimizer.variables if optimizer else [], request)
    return layers


def _require_rows_stay_with_their_state(
    layers: Sequence[LayerTables], state: Sequence[Any], request: Request
) -> None:
    """The optimizer's variables are loaded as they are stored."""
    edits = request.edits
    reordered = {edits.rename.get(name, name) for name in (*edits.row_map, *edits.vocab)}
    for each in layers:
        ours = {id(variable) for variable in (*each.stacks.values(), *each.plain.values())}
        extra = [v.name for v in each.layer.weights if id(v) not in ours and v.name != ITERATION]
        moving = [*each.stacks.values(), *(each.plain[n] for n in reordered & each.plain.keys())]
        # Keras names an optimizer's variable after the weight that it is for.
        prefixes = tuple(f"{variable.path.replace('/', '_')}_" for variable in moving)
        if extra := extra + [v.name for v in state if v.name.startswith(prefixes)]:
            raise RefusedError(
                f"The variables {listing(extra)} belong with layer {each.layer.name!r}, but are "
                "neither its tables nor its slots. Convert the checkpoint, and load it with "
                f"model.load_weights. {_TABLES_ONLY}"
            )
