"""The optimizers of a `DistributedEmbedding`, and the names and the order of its variables."""

from __future__ import annotations

import re
from collections.abc import Iterable

from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout, by_stack

ITERATION = "iteration"
OFF_SPARSECORE = "_default_device_embedding_layers"
"""The attribute of the layer that holds its other tables, as ordinary layers."""
SETTINGS: dict[str, dict[str, float]] = {
    "sgd": {"learning_rate": 0.01},
    "adagrad": {"learning_rate": 0.001, "initial_accumulator_value": 0.1},
    "adam": {"learning_rate": 0.001, "beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7},
    "ftrl": {
        "learning_rate": 0.001,
        "learning_rate_power": -0.5,
        "initial_accumulator_value": 0.1,
        "l1_regularization_strength": 0.0,
        "l2_regularization_strength": 0.0,
        "beta": 0.0,
    },
}
"""The optimizers of keras-rs, with the defaults of the settings by which it tells two apart."""
OPTIMIZERS = {name: optimizers.SLOTS[name] for name in SETTINGS}
"""The slots of each, in the order of their variables."""

_VARIABLE = re.compile(r"var:(?P<stack>.+?):table(?::slot:(?P<slot>[^:]+))?", re.DOTALL)


def variable_name(stack: str, slot: str) -> str:
    table = f"var:{stack}:table"
    return table if slot == PARAMETERS else f"{table}:slot:{optimizers.singular(slot)}"


def parse_variable(name: str) -> tuple[str, str] | None:
    """Returns the stack and the slot that a variable holds, or None for any other variable."""
    if match := _VARIABLE.fullmatch(name):
        return match["stack"], optimizers.plural(match["slot"] or PARAMETERS)
    return None


def in_variable_order(layouts: Iterable[TableLayout]) -> list[list[TableLayout]]:
    """Groups layouts into stacks, sorted as the layer sorts them: by their least table name."""
    return sorted(by_stack(layouts).values(), key=lambda stack: min(t.name for t in stack))
