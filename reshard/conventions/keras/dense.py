"""What Keras's weights and their optimizer state are, whether a file names or numbers them."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reshard.conventions.keras.optimizers import Optimizer
from reshard.model import dense
from reshard.model.dense import State, Weight
from reshard.model.tensor import Tensor

DEFAULTS = "1e-3 in normalization and 1e-7 in Adam and Adagrad"

_ROLES = {
    "kernel": dense.KERNEL,
    "bias": dense.BIAS,
    "embeddings": dense.EMBEDDING,
    "gamma": dense.SCALE,
    "beta": dense.BIAS,
    "moving_mean": dense.MEAN,
    "moving_variance": dense.VARIANCE,
}
# The roles in the list of a layer, by its class and the ranks of its variables. A normalization
# that lacks either its scale or its bias is absent, since its list does not show which.
_LISTS = {
    ("dense", (2, 1)): (dense.KERNEL, dense.BIAS),
    ("dense", (2,)): (dense.KERNEL,),
    ("embedding", (2,)): (dense.EMBEDDING,),
    ("embedreduce", (2,)): (dense.EMBEDDING,),
    ("layernormalization", (1, 1)): (dense.SCALE, dense.BIAS),
    ("batchnormalization", (1, 1, 1, 1)): (dense.SCALE, dense.BIAS, dense.MEAN, dense.VARIANCE),
}
_ADAM = {"momentum": dense.FIRST_MOMENT, "velocity": dense.SECOND_MOMENT}
_OPTIMIZERS = {
    "adam": _ADAM,
    "adamw": _ADAM,
    "adagrad": {"accumulator": dense.SUM_OF_SQUARES},
    "sgd": {"momentum": dense.MOMENTUM},
}
_NUMBER = re.compile(r"_?(\d+)(?=/|$)")
_SCALARS = 2
"""An optimizer's list begins with its count of steps and, unless it has a schedule, its rate."""


def named_weights(paths: Mapping[str, Sequence[Sequence[str]]]) -> list[Weight]:
    """Describes weights by their paths, of which the last is the one that Keras gave the variable.

    That begins with the model's name if the model built the layers.
    """
    firsts = {own[-1][0] for own in paths.values() if own[-1][-1] in _ROLES}
    weights = []
    for key, own in paths.items():
        layers = [dense.layer_path(path[:-1]) for path in own]
        if len(firsts) == 1 and own[-1][2:]:
            layers.insert(-1, dense.layer_path(own[-1][1:-1]))
        roles = (_ROLES[path[-1]] for path in own if path[-1] in _ROLES)
        weights.append(Weight(key, layers, next(roles, own[-1][-1])))
    return weights


def named_state(
    owner: str, optimizer: str, keys: Mapping[str, str], rate: str | None
) -> list[State]:
    """Describes a weight's state, whose `keys` go by the endings of the variables' names."""
    kind = Optimizer(optimizer).kind
    if kind == "sgd" and rate and len(keys) == 1 and keys.keys() <= {"momentum", "m"}:
        return [State(key, dense.MOMENTUM, owner, rate) for key in keys.values()]
    is_known = kind != "sgd" and (kind in _OPTIMIZERS or not Optimizer(optimizer).is_built_in)
    names = dense.common_names(keys, [_ADAM, _OPTIMIZERS["adagrad"]] if is_known else [])
    return [State(key, names[name], owner) for name, key in keys.items()]


def numbered_weights(
    variables: Sequence[Tensor], layers: Sequence[str], classes: Sequence[str]
) -> list[Weight]:
    """Describes the list of one layer. `classes` are words that may be the name of its class."""
    ranks = tuple(len(tensor.shape) for tensor in variables)
    kinds = [re.sub(r"_\d+$|_", "", word).lower() for word in classes]
    shown = next((_LISTS[kind, ranks] for kind in kinds if (kind, ranks) in _LISTS), None)
    # A bias shows how its matrix lies, unless that is square.
    if ranks == (2, 1) and variables[0].shape[0] != variables[0].shape[1] == variables[1].shape[0]:
        shown = _LISTS["dense", ranks]
    fitting = [roles for (_, pattern), roles in _LISTS.items() if pattern == ranks]
    if ranks == (2,) and any("emb" in kind for kind in kinds):
        fitting = [(dense.EMBEDDING,)]
    roles = shown or (fitting[0] if len(fitting) == 1 else list(map(str, range(len(ranks)))))
    return [
        Weight(tensor.key, layers, role, is_numbered=True, is_guess=not shown)
        for tensor, role in zip(variables, roles, strict=True)
    ]


@dataclass(frozen=True)
class ListedLayer:
    path: str
    name: str
    trainable: Sequence[Tensor]
    position: int | None
    """Its place in the model's order, if the config shows that."""


def numbered_state(optimizer: Optimizer, layers: Sequence[ListedLayer]) -> list[State]:
    """Describes an optimizer's list, which has state for each trainable variable in turn."""
    scalars = [tensor for tensor in optimizer.variables[:_SCALARS] if not tensor.shape]
    listed, names = optimizer.variables[len(scalars) :], list(_OPTIMIZERS.get(optimizer.kind, ()))
    step, settings = len(names), optimizer.settings or {}
    runs = [[tensor.shape for tensor in listed[start::step]] for start in range(step)]
    has_more = settings.get("use_ema") or settings.get("gradient_accumulation_steps")
    is_plain = runs and runs[0] == runs[-1] and not has_more
    rate = scalars[1].key if scalars[1:] else None
    # With no owner, state is the same only in another list of the same kind and length.
    found = {t.key: State(t.key, f"{optimizer.kind} {len(listed)}", None) for t in listed}
    for position, (owner, by_order) in _owners(runs[0], layers).items() if is_plain else ():
        keys = {name: listed[position * step + n].key for n, name in enumerate(names)}
        for state in named_state(owner, optimizer.name, keys, rate):
            found[state.key] = State(state.key, state.name, owner, state.rate, by_order)
    return list(found.values())


def _owners(
    shapes: Sequence[tuple[int, ...]], layers: Sequence[ListedLayer]
) -> dict[int, tuple[str, bool]]:
    """Returns the weight at each position of a list, and whether only their order shows that.

    A layer's weights lie side by side there. Layers of equal shapes can be told apart only if
    the file shows their order.
    """
    alike: dict[tuple[tuple[int, ...], ...], list[ListedLayer]] = {}
    for layer in (layer for layer in layers if layer.trainable):
        alike.setdefault(tuple(tensor.shape for tensor in layer.trainable), []).append(layer)
    free: list[tuple[int, ...] | None] = list(shapes)
    owners: dict[int, tuple[str, bool]] = {}
    # Those with a matrix come first, since a vector of theirs would also fit a normalization.
    for run in sorted(alike, key=lambda run: (max(map(len, run)), len(run)), reverse=True):
        starts, ordered = [], _in_model_order(alike[run])
        for start in range(len(free)):
            if tuple(free[start : start + len(run)]) == run:
                starts.append(start)
                free[start : start + len(run)] = [None] * len(run)
        if len(starts) == len(ordered):
            for start, layer in zip(starts, ordered, strict=True):
                for position, tensor in enumerate(layer.trainable, start):
                    owners[position] = tensor.key, len(ordered) > 1
    return owners


def _in_model_order(layers: Sequence[ListedLayer]) -> list[ListedLayer]:
    """Sorts layers by the config, or else by the numbers in their paths or their names.

    Returns none of them if nothing shows their order.
    """
    if len({layer.position for layer in layers} - {None}) == len(layers):
        return sorted(layers, key=lambda layer: layer.position or 0)
    labelings = [[layer.path for layer in layers]]
    # Names such as `dense_1` count layers as they were made. That is the order of a model which
    # has them as attributes, but not of one which lists them as its graph leads to them.
    if not all(layer.path.startswith("layers/") for layer in layers):
        labelings.append([layer.name for layer in layers])
    for labels in labelings:
        stems = {_NUMBER.sub("", label) for label in labels}
        if len(stems) == 1 and len(set(labels)) == len(labels):
            numbers = [[_number(word) for word in label.split("/")] for label in labels]
            return [layers[index] for index in sorted(range(len(layers)), key=numbers.__getitem__)]
    return []


def _number(word: str) -> int:
    return int(match[1]) if (match := _NUMBER.search(word)) else 0
