"""What the state of a Keras optimizer is to a table, in whichever container it is stored."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from reshard.layout.optimizers import ACCUMULATORS, INITIAL_ACCUMULATOR
from reshard.model.followers import Claim, Follower, Role, Slot
from reshard.model.tensor import Array, Tensor

_AVERAGE = "average"
_UNNAMED, _UNNAMED_SUM = "state", "sum_of_squares"
_ADAM = ("momentum", "velocity")

# What each kind of optimizer always keeps for a variable, in the order of its list.
_KEPT = {
    "adadelta": ("accumulated_grad", "accumulated_delta_var"),
    "adafactor": ("velocity",),
    "adagrad": ("accumulator",),
    "adam": _ADAM,
    "adamax": ("momentum", "norm"),
    "adamw": _ADAM,
    "ftrl": ("accumulator", "linear"),
    "lamb": _ADAM,
    "lion": ("momentum",),
    "muon": ("momentum",),
    "nadam": _ADAM,
    "rmsprop": ("velocity",),
    "schedulefreeadamw": _ADAM,
    "sgd": (),
}
# What a setting adds, before that state in any optimizer, and after it in some.
_BEFORE = {"use_ema": _AVERAGE, "gradient_accumulation_steps": "gradient_accumulator"}
_AFTER = {
    "adam": {"amsgrad": "velocity_hat"},
    "adamw": {"amsgrad": "velocity_hat"},
    "muon": {"exclude_embeddings": "velocity"},
    "rmsprop": {"momentum": "momentum", "centered": "average_gradient"},
    "sgd": {"momentum": "momentum"},
}
# These use the names of Adam's state for other quantities.
_UNLIKE_ADAM = ("muon", "rmsprop", "schedulefreeadamw")


@dataclass(frozen=True, eq=False)
class Optimizer:
    """A Keras optimizer, as far as a checkpoint describes it."""

    name: str
    """Its class, or else its own name, which Keras makes from the class unless one is given."""
    variables: Sequence[Tensor] = ()
    """Its whole list, in order."""
    settings: Mapping[str, Any] | None = None
    """Its config, if that is stored."""

    @cached_property
    def kind(self) -> str:
        return re.sub(r".*>|_\d+$|_", "", self.name).lower()

    @property
    def is_built_in(self) -> bool:
        return self.kind in _KEPT

    @cached_property
    def positions(self) -> dict[Tensor, int]:
        return {tensor: position for position, tensor in enumerate(self.variables)}

    @cached_property
    def by_shape(self) -> dict[tuple[int, ...], list[Tensor]]:
        found: dict[tuple[int, ...], list[Tensor]] = {}
        for tensor in self.variables:
            found.setdefault(tensor.shape, []).append(tensor)
        return found


def claims(
    weights: Tensor,
    optimizer: Optimizer,
    state: Mapping[Tensor, str],
    *,
    slots: bool = True,
    other_slots: bool = False,
) -> list[Claim]:
    """Claims for a plain table what an optimizer is known to keep for it.

    Args:
        state: Each variable of the table's shape, with the ending that Keras gives its name.
        slots: Whether the state of Adam, Adagrad and Ftrl becomes the table's slots. It does not
            in a second copy, such as that of a `LossScaleOptimizer`.
        other_slots: Whether the remaining state becomes slots too, under Keras's names.
    """
    ours = {"accumulator": ACCUMULATORS, "linear": "linears"}
    if set(state.values()) >= set(_ADAM) and optimizer.kind not in _UNLIKE_ADAM:
        ours |= {"momentum": "momenta", "velocity": "velocities"}
    stated = (optimizer.settings or {}).get("initial_accumulator_value")
    first_sum = float(stated) if isinstance(stated, int | float) else INITIAL_ACCUMULATOR
    parts: list[Slot | Follower] = []
    for tensor, name in state.items():
        initial = first_sum if name in ("accumulator", _UNNAMED_SUM) else 0.0
        # The "momentum" of a schedule-free optimizer is a second sequence of the weights.
        if name == _AVERAGE or (optimizer.kind, name) == ("schedulefreeadamw", "momentum"):
            parts.append(Follower(tensor, Role.AVERAGE))
        elif slots and (name in ours or other_slots):
            parts.append(Slot(tensor, ours.get(name, name), initial if stated else None))
        else:
            parts.append(Follower(tensor, Role.STATE, initial=initial))
        if optimizer.kind == "adafactor" and name == "velocity":
            parts += _factors(tensor, optimizer)
    return [Claim(weights, part) for part in parts]


def _factors(velocity: Tensor, optimizer: Optimizer) -> list[Follower]:
    """Finds Adafactor's state of the rows and of the columns, just before its velocity."""
    position = optimizer.positions.get(velocity, 0)
    before = optimizer.variables[max(0, position - 2) : position]
    if [tensor.shape for tensor in before] != [velocity.shape[:1], velocity.shape[1:]]:
        return []
    return [Follower(before[0], Role.STATE), Follower(before[1], Role.STATE, axis=None)]


def name_state(
    weights: Tensor, optimizer: Optimizer, first_rows: Callable[[Tensor], Array]
) -> dict[Tensor, str]:
    """Names a table's state in a list that has no names, for `claims`.

    No other variable of the model may have the table's shape. Where neither the settings nor the
    order show what a variable is, its first rows decide what its new rows start as.
    """
    state = optimizer.by_shape.get(weights.shape, [])
    kept, settings = _KEPT.get(optimizer.kind, ()), optimizer.settings or {}
    before = [name for setting, name in _BEFORE.items() if settings.get(setting)]
    after = [n for setting, n in _AFTER.get(optimizer.kind, {}).items() if settings.get(setting)]
    if len(state) == len(names := [*before, *kept, *after]):
        return dict(zip(state, names, strict=True))
    start = _start_of_kept(state, optimizer)
    named = {} if start is None else dict(zip(state[start:], kept, strict=False))
    for tensor in state:
        if tensor in named:
            continue
        cells = first_rows(tensor)
        if tensor is state[0] and _is_average(cells, first_rows(weights)):
            named[tensor] = _AVERAGE
        elif not optimizer.is_built_in and (cells >= np.float16(INITIAL_ACCUMULATOR)).all():
            named[tensor] = _UNNAMED_SUM
    return {tensor: named.get(tensor, _UNNAMED) for tensor in state}


def _start_of_kept(state: Sequence[Tensor], optimizer: Optimizer) -> int | None:
    """Returns where the state that the optimizer always keeps begins, if the order shows that."""
    kept = _KEPT.get(optimizer.kind, ())
    if len(state) < len(kept):
        return None
    if optimizer.kind not in _AFTER:
        return len(state) - len(kept)
    # Only Adam's pair lies side by side. Each other kind of state is a run over all the weights.
    positions = [optimizer.positions[tensor] for tensor in state]
    pairs = [
        index for index in range(len(state) - 1) if positions[index] + 1 == positions[index + 1]
    ]
    return pairs[0] if kept == _ADAM and len(pairs) == 1 else None


def _is_average(cells: Array, weights: Array) -> bool:
    """Tells whether the cells are near the weights, or equal them in some untrained rows."""
    untouched = np.isclose(cells, weights, rtol=1e-5, atol=0) & (weights != 0)
    distance, *sizes = (np.linalg.norm(each) for each in (cells - weights, cells, weights))
    return bool(distance < min(sizes) or untouched.sum() > untouched.size / 100)
