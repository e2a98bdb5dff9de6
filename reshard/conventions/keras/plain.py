"""Ordinary embedding layers, and the state that a Keras optimizer keeps for them."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from reshard.containers.hdf5.files import Stored
from reshard.containers.hdf5.tree import OFF_SPARSECORE, is_optimizer
from reshard.conventions.keras_rs.config import objects
from reshard.conventions.keras_rs.names import OPTIMIZERS
from reshard.model.checkpoint import Table
from reshard.model.tensor import FLOAT_DTYPES, Tensor

Variables = Mapping[str, list[Tensor]]
"""By layer."""
_KERAS_2_TABLE = re.compile(r"(?!optimizer_weights/).*?([^/]+)/embeddings(?::0)?", re.DOTALL)


def table_hints(stored: Stored, variables: Variables) -> dict[str, str]:
    """The key of each embedding layer's table, by the layer's name."""
    model = json.loads(stored.config or "{}")
    configured = {
        str(at["name"]) for at in objects(model) if {"name", "input_dim", "output_dim"} <= at.keys()
    }
    found: list[tuple[str, Tensor]] = []
    for layer, own in variables.items():
        last = layer.rpartition("/")[2]
        name = stored.tree.layer_name(layer) or last
        named_so = "emb" in f"{last} {name}".lower() or OFF_SPARSECORE in layer.split("/")
        if len(own) == 1 and (named_so or name in configured):
            found.append((name, own[0]))
    for key, tensor in stored.tensors.items():
        if match := _KERAS_2_TABLE.fullmatch(key):
            found.append((match[1], tensor))
    uses = Counter(name for name, _ in found)
    return {
        name if uses[name] == 1 else tensor.key.removesuffix("/vars/0"): tensor.key
        for name, tensor in found
        if len(tensor.shape) == 2 and tensor.dtype in FLOAT_DTYPES
    }


def state_of(tensor: Tensor, variables: Variables) -> dict[str, list[Tensor]]:
    """The variables of each optimizer that have its shape."""
    alike = {
        layer: [state for state in own if state.shape == tensor.shape]
        for layer, own in variables.items()
        if is_optimizer(own)
    }
    return {layer: found for layer, found in alike.items() if found}


def owners_of_shape(shape: tuple[int, ...], variables: Variables) -> list[Tensor]:
    """The variables that an optimizer's state of this shape could belong to."""
    of_layers = (own for own in variables.values() if not is_optimizer(own))
    return [tensor for own in of_layers for tensor in own if tensor.shape == shape]


def with_proven_state(table: Table, stored: Stored, variables: Variables) -> Table:
    """An optimizer's list has no names. It is matched only if no other variable has the table's
    shape, and the optimizer is of a known kind with just that many slots."""
    (weights,) = table.tensors.values()
    state = state_of(weights, variables)
    if len(state) != 1 or owners_of_shape(weights.shape, variables) != [weights]:
        return table
    ((optimizer, tensors),) = state.items()
    slots = OPTIMIZERS.get(_kind(stored, optimizer), ())
    if len(slots) != len(tensors):
        return table
    named = dict(zip(slots, tensors, strict=True))
    return replace(table, tensors={**table.tensors, **named}, external_slots=frozenset(slots))


def _kind(stored: Stored, optimizer: str) -> str:
    """Its class, if the config has that. Keras also names an optimizer after its class."""
    name = stored.tree.layer_name(optimizer) or ""
    classes = (
        str(at.get("class_name"))
        for at in objects(json.loads(stored.config or "{}"))
        if at.get("module") == "keras.optimizers"
        and isinstance(at.get("config"), dict)
        and at["config"].get("name") == name
    )
    kind = next(classes, re.sub(r"_\d+$", "", name)).lower()
    return "adam" if kind in ("adamw", "adam_w") else kind
