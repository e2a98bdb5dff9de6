"""The state of torch.optim, whose `state_dict()` numbers the parameters instead of naming them."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

from reshard.layout.optimizers import ACCUMULATORS
from reshard.model.tensor import Tensor

NUMBERED = re.compile(r"(?P<entry>(?:.*[./])?state[./]\d+)[./](?P<name>[^./]+)", re.DOTALL)
STATE_NAMES = {ACCUMULATORS: "sum", "momenta": "exp_avg", "velocities": "exp_avg_sq"}
"""What torch.optim calls the slots of SparseCore's optimizers."""

_KNOWN_SETS = ({"sum"}, {"exp_avg", "exp_avg_sq"})
_STARTS_AT_ZERO = {
    *("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf"),
    *("square_avg", "grad_avg", "acc_delta"),
}


@dataclass(frozen=True)
class Parameter:
    """What an optimizer's `param_groups` say about one of its numbered entries."""

    name: str | None = None
    """The key of the parameter, or an ending of it."""
    initial_sum: float = 0.0
    """Adagrad's `initial_accumulator_value`."""


def slot_names(stored: Collection[str]) -> dict[str, str]:
    """The names of a parameter's state, by slot. Empty unless we know how new rows of all start.

    The state of an optimizer that SparseCore lacks, such as SGD's momentum, keeps its own names.
    """
    if set(stored) in _KNOWN_SETS:
        return {slot: name for slot, name in STATE_NAMES.items() if name in stored}
    return {name: name for name in stored} if _STARTS_AT_ZERO.issuperset(stored) else {}


def proven_state(
    tensors: Mapping[str, Tensor],
    copies: Mapping[str, Iterable[str]],
    parameters: Mapping[str, Parameter],
) -> dict[str, list[Tensor]]:
    """The numbered state of those tables for which the file leaves no other reading.

    An entry belongs to a table if no other tensor has its shape, or else its shape and its name.
    The order of the numbers proves nothing: it is the order in which the job listed parameters.
    `copies` has the keys that are tied to each table, by the table's key.
    """
    entries: dict[str, list[Tensor]] = {}
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for key, tensor in tensors.items():
        if match := NUMBERED.fullmatch(key):
            entries.setdefault(match["entry"], []).append(tensor)
        elif len(tensor.shape) == 2:
            # A row-wise optimizer keeps a single column for it.
            for shape in {tensor.shape, (tensor.shape[0], 1)}:
                by_shape.setdefault(shape, []).append(key)
    tied_to = {copy: key for key, group in copies.items() for copy in group}
    claims: dict[str, list[list[Tensor]]] = {}
    for entry, state in entries.items():
        keys = by_shape.get(_parameter_shape(state), [])
        if name := parameters.get(entry, Parameter()).name:
            keys = [key for key in keys if key == name or key.endswith((f".{name}", f"/{name}"))]
        if len(owners := {tied_to.get(key, key) for key in keys}) == 1:
            claims.setdefault(owners.pop(), []).append(state)
    return {key: found[0] for key, found in claims.items() if key in copies and len(found) == 1}


def _parameter_shape(state: Iterable[Tensor]) -> tuple[int, ...]:
    """Adafactor stores a column and a row, which together span the parameter."""
    shapes = [tensor.shape for tensor in state if len(tensor.shape) == 2]
    return tuple(map(max, zip(*shapes, strict=True)))
