"""Optimizers, known by their slots. Slots go by TensorFlow's names in every format."""

from __future__ import annotations

import re
from collections.abc import Iterable

from reshard.errors import RefusedError, suggestion

PARAMETERS = "parameters"
"""The name of the table itself among its slots."""

ACCUMULATORS = "accumulators"

SLOTS = {
    "sgd": (),
    "adagrad": (ACCUMULATORS,),
    "adagrad_momentum": (ACCUMULATORS, "momenta"),
    "adam": ("momenta", "velocities"),
    "ftrl": (ACCUMULATORS, "linears"),
}
"""Each optimizer's slots. A convention lists those that its framework has in a table of its own."""

_SINGULAR = {
    ACCUMULATORS: "accumulator",
    "momenta": "momentum",
    "velocities": "velocity",
    "linears": "linear",
}
_PLURAL = {name: slot for slot, name in _SINGULAR.items()}
KNOWN_SLOTS = tuple(_SINGULAR)

INITIAL_ACCUMULATOR = 0.1
"""Where TensorFlow, JAX and Keras start an accumulator by default. PyTorch starts it at zero."""
STARTING_AT_ZERO = ("adagrad_momentum",)
"""The optimizers whose accumulators start at zero in TensorFlow too."""
WITHOUT_EPSILON = ("adagrad", "ftrl")
"""On SparseCore, these turn a zero accumulator and a zero gradient into NaN."""
ACCUMULATOR_FLOOR = 1e-12
"""What a zero accumulator is raised to for those optimizers."""


def singular(slot: str) -> str:
    """Returns the name that JAX, Keras and TorchRec's fused optimizer give one of our slots."""
    return _SINGULAR.get(slot, slot)


def plural(name: str) -> str:
    """Returns our name for a slot of JAX or Keras."""
    return _PLURAL.get(name, name)


def alternatives(names: Iterable[str]) -> str:
    """Returns a phrase such as "sgd, adagrad or adam"."""
    *first, last = names
    return f"{', '.join(first)} or {last}"


def parse_optimizer(name: str) -> str:
    letters = re.sub(r"[-_ ]", "", name.lower())
    for known in SLOTS:
        if letters == known.replace("_", ""):
            return known
    raise RefusedError(f"Unknown optimizer {name!r}. {suggestion(name, SLOTS)}")


def identify(slots: Iterable[str]) -> str | None:
    """Returns the optimizer that has just these slots, if there is one."""
    present = set(slots) - {PARAMETERS}
    return next((name for name, known in SLOTS.items() if set(known) == present), None)


def shared_slots(slots: Iterable[str], optimizer: str) -> set[str]:
    """Returns those of `slots` that mean the same to `optimizer`."""
    present = set(slots)
    if identify(present) == optimizer:
        return set(SLOTS[optimizer])
    # Accumulators always sum squared gradients. Adam's momenta average raw gradients and
    # AdagradMomentum's average scaled ones, so those share only their name.
    return {ACCUMULATORS} & present & set(SLOTS[optimizer])


def tensorflow_initial_value(slot: str, slots: Iterable[str]) -> float:
    is_positive = slot == ACCUMULATORS and identify(slots) not in STARTING_AT_ZERO
    return INITIAL_ACCUMULATOR if is_positive else 0.0
