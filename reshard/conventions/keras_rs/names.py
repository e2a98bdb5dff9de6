"""The variables of a `DistributedEmbedding` on SparseCore: their names and their order."""

from __future__ import annotations

import re
from collections.abc import Iterable

from reshard.layout import optimizers
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS
from reshard.layout.table import TableLayout, by_stack

ITERATION = "iteration"
OFF_SPARSECORE = "_default_device_embedding_layers"
"""The attribute of the layer that holds its other tables, as ordinary layers."""
OPTIMIZERS = {name: optimizers.SLOTS[name] for name in ("sgd", "adagrad", "adam", "ftrl")}
"""The optimizers that keras-rs accepts, each with its slots in the order of their variables."""

_KERAS_SLOTS = {
    ACCUMULATORS: "accumulator",
    "momenta": "momentum",
    "velocities": "velocity",
    "linears": "linear",
}
_OUR_SLOTS = {theirs: ours for ours, theirs in _KERAS_SLOTS.items()}
_VARIABLE = re.compile(r"var:(?P<stack>.+?):table(?::slot:(?P<slot>[^:]+))?", re.DOTALL)


def variable_name(stack: str, slot: str) -> str:
    table = f"var:{stack}:table"
    return table if slot == PARAMETERS else f"{table}:slot:{_KERAS_SLOTS.get(slot, slot)}"


def parse_variable(name: str) -> tuple[str, str] | None:
    """Returns the stack and the slot that a variable holds, or None for any other variable."""
    if match := _VARIABLE.fullmatch(name):
        return match["stack"], _OUR_SLOTS.get(match["slot"], match["slot"]) or PARAMETERS
    return None


def in_variable_order(layouts: Iterable[TableLayout]) -> list[list[TableLayout]]:
    """Groups layouts into stacks, sorted as the layer sorts them: by their least table name."""
    return sorted(by_stack(layouts).values(), key=lambda stack: min(t.name for t in stack))


def initial_value(slot: str) -> float:
    return 0.1 if slot == ACCUMULATORS else 0.0
