"""How Flax names a model's weights, in NNX and in Linen, and Optax their state and steps."""

from __future__ import annotations

from collections.abc import Mapping

from reshard.containers.orbax.stored import TreePath
from reshard.conventions.jax.optimizer_state import find_mirrors, is_optimizer_state
from reshard.model import dense
from reshard.model.dense import Description, State, Weight
from reshard.model.tensor import Tensor

_ROLES = {"mean": dense.MEAN, "var": dense.VARIANCE}
_OPTIMIZERS = (
    {"mu": dense.FIRST_MOMENT, "nu": dense.SECOND_MOMENT},
    {"sum_of_squares": dense.SUM_OF_SQUARES},
    {"trace": dense.MOMENTUM},
)
_SETTINGS = {"hyperparams", "rngs"}
_DEFAULTS = "1e-6 in LayerNorm, 1e-5 in BatchNorm, 1e-8 in Adam and 1e-7 in Adagrad"


def describe(arrays: Mapping[TreePath, Tensor]) -> Description:
    """Each path begins with the name of its item."""
    weights, counters, state = [], [], []
    for path, tensor in arrays.items():
        item, *layer, name = path[:-1] if path[2:] and path[-1] == "value" else path
        in_optimizer = is_optimizer_state(path)
        if not tensor.shape and (name == "step" or (name == "count" and in_optimizer)):
            counters.append(tensor.key)
        elif not in_optimizer:
            layers = [dense.layer_path(layer), dense.layer_path([item, *layer])]
            weights.append(Weight(tensor.key, layers, _ROLES.get(name, name)))
    settings = {tensor.key for path, tensor in arrays.items() if not _SETTINGS.isdisjoint(path)}
    statistics = {weight.key for weight in weights if weight.role in _ROLES.values()}
    for path, mirrors in find_mirrors(arrays).items():
        if arrays[path].key in statistics:
            # An optimizer of all variables has state for these too, but they have no gradient.
            settings.update(arrays[mirror.path].key for mirror in mirrors)
            continue
        for mirror in mirrors:
            fields = [other.field for other in mirrors if other.owner == mirror.owner]
            name = dense.common_names(fields, _OPTIMIZERS)[mirror.field]
            owner = None if mirror.is_shared else arrays[path].key
            state.append(State(arrays[mirror.path].key, name, owner))
    return Description(
        framework="JAX",
        defaults=_DEFAULTS,
        weights=weights,
        state=state,
        counters=counters,
        settings=settings,
    )
