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

ACCUMULATOR_FLOOR = 1e-12
"""SparseCore's Adagrad has no epsilon: a zero accumulator and a zero gradient give NaN."""


def parse_optimizer(name: str) -> str:
    letters = re.sub(r"[-_ ]", "", name.lower())
    for known in SLOTS:
        if letters == known.replace("_", ""):
            return known
    raise RefusedError(f"Unknown optimizer {name!r}. {suggestion(name, SLOTS)}")


def identify(slots: Iterable[str]) -> str | None:
    """The optimizer that has just these slots."""
    present = set(slots) - {PARAMETERS}
    return next((name for name, known in SLOTS.items() if set(known) == present), None)


def shared_slots(slots: Iterable[str], optimizer: str) -> set[str]:
    """Those of `slots` that mean the same to `optimizer`."""
    present = set(slots)
    if identify(present) == optimizer:
        return set(SLOTS[optimizer])
    # Accumulators always sum squared gradients. Adam's momenta average raw gradients and
    # AdagradMomentum's average scaled ones, so those share only their name.
    return {ACCUMULATORS} & present & set(SLOTS[optimizer])


def tensorflow_initial_value(slot: str, slots: Iterable[str]) -> float:
    return 0.1 if slot == ACCUMULATORS and identify(slots) != "adagrad_momentum" else 0.0
