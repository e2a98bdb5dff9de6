"""The state of PyTorch's optimizers: whose it is, and what it holds.

`state_dict()` numbers the parameters. `get_state_dict` and TorchRec's fused optimizers name them.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reshard.errors import DamagedError
from reshard.layout.optimizers import ACCUMULATORS
from reshard.model.dense import layer_path
from reshard.model.followers import Follower, Role, Slot
from reshard.model.tensor import FLOAT_DTYPES, Tensor

NUMBERED = re.compile(r"(?P<entry>(?:.*[./])?state[./]\d+)[./](?P<name>[^./]+)", re.DOTALL)
STATE_NAMES = {ACCUMULATORS: "sum", "momenta": "exp_avg", "velocities": "exp_avg_sq"}
"""What torch.optim calls the slots of SparseCore's optimizers."""

_AVERAGE = re.compile(r"(\w*_)?(ema|swa)(_\w*)?\.")
_STATE = r"(?:.*?[./])??state[./]"
_NAMED = [
    # A fused optimizer repeats the table's name, which may itself be "weight".
    re.compile(_STATE + r"(?P<parameter>(?:.*[./])?([^./]+)\.weight)[./]\2\.[^./]+", re.DOTALL),
    re.compile(_STATE + r"(?P<parameter>(?:.*[./])?weight)[./](?:[^./]+\.)?[^./]+", re.DOTALL),
]
_KNOWN_SETS = ({"sum"}, {"exp_avg", "exp_avg_sq"})
_SUMS = ("sum", "momentum1")
_MOMENTS = (*_SUMS, "momentum2", "exp_avg", "exp_avg_sq")
_STARTS_AT_ZERO = {
    *("momentum_buffer", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "exp_inf"),
    *("square_avg", "grad_avg", "acc_delta"),
}
_VECTORS = ("exp_avg_sq_row", "exp_avg_sq_col")
"""The Adafactor of transformers keeps these in place of torch.optim's `row_var` and `col_var`."""
_BY_ROW = {*_STARTS_AT_ZERO, *_MOMENTS, "row_var", _VECTORS[0], "prev_iter", "row_counter"}
"""State whose first axis goes by the rows, and whose new entries are known."""
_BY_COLUMN = ("col_var", _VECTORS[1])
_COUNTERS = ("step", "iter")
_TABLE_WORDS = 3
_LONGEST_KEY = 1000


@dataclass(frozen=True)
class Parameter:
    """What an optimizer's `param_groups` say about one of its numbered entries."""

    name: str | None = None
    """The key of the parameter, or an ending of it."""
    initial_sum: float = 0.0
    """Adagrad's `initial_accumulator_value`."""


def describe_parameters(
    groups: Mapping[str, Sequence[Mapping[Any, Any]]], by_tensor: Mapping[str, str]
) -> dict[str, Parameter]:
    """Returns what the optimizers say about their numbered state, by the key of each entry.

    `groups` has each optimizer's `param_groups`, by the prefix of its keys. An optimizer that was
    saved whole has the parameters themselves for keys, and `by_tensor` has those entries.
    """
    found = {entry: Parameter(key) for entry, key in by_tensor.items()}
    for prefix, group in ((key, group) for key in groups for group in groups[key]):
        numbers, names = group.get("params"), group.get("param_names")
        start = group.get("initial_accumulator_value")
        start = float(start) if isinstance(start, float | int) else 0.0
        if not isinstance(numbers, list):
            continue
        if not isinstance(names, list) or len(names) != len(numbers):
            names = [None] * len(numbers)
        for number, name in zip(numbers, names, strict=True):
            if isinstance(number, int):
                named = name if isinstance(name, str) else None
                found[f"{prefix}state.{number}"] = Parameter(named, start)
    return found


def numbered_state(
    tensors: Mapping[str, Tensor],
    copies: Mapping[str, Iterable[str]],
    parameters: Mapping[str, Parameter],
) -> dict[str, list[Tensor]]:
    """Returns the numbered state of those tables for which the file leaves no other reading.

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


def _parameter_shape(state: Sequence[Tensor]) -> tuple[int, ...]:
    """Returns the shape that state spans. Adafactor stores just a column and a row of it."""
    by_name = {name_of(tensor): tensor.shape for tensor in state}
    if by_name.keys() >= set(_VECTORS):
        return by_name[_VECTORS[0]] + by_name[_VECTORS[1]]
    shapes = [tensor.shape for tensor in state if len(tensor.shape) == 2]
    return tuple(map(max, zip(*shapes, strict=True)))


def named_state(tensors: Mapping[str, Tensor]) -> dict[str, list[str]]:
    """Returns the parameters that each tensor of named state may belong to, usually one.

    The model and its optimizer put different prefixes before a parameter's name, so the longest
    common ending decides.
    """
    keys = [key for key in tensors if len(key) < _LONGEST_KEY]
    states = {k: m for k in keys if (m := _NAMED[0].fullmatch(k) or _NAMED[1].fullmatch(k))}
    by_ending: dict[tuple[str, ...], list[str]] = {}
    for key in keys if states else ():
        words = _words(key)
        for start in range(len(words) if words[-1] == "weight" else 0):
            by_ending.setdefault(words[start:], []).append(key)
    owners = {}
    for key, match in states.items():
        words = _words(match["parameter"])
        endings = (words[start:] for start in range(max(1, len(words) - _TABLE_WORDS + 1)))
        found = next((by_ending[ending] for ending in endings if ending in by_ending), [])
        # An optimizer of one submodule has short names, which any other module may have too.
        fitting = [owner for owner in found if _may_own(tensors[owner], tensors[key])]
        found = fitting if fitting or len(words) < _TABLE_WORDS else found
        # A running average of the model has the same names, and no optimizer.
        in_model = [owner for owner in found if _words(owner)[0] == "model"]
        owners[key] = in_model or found
    return owners


def _may_own(parameter: Tensor, state: Tensor) -> bool:
    """Tells whether the shapes fit. Row-wise state has the rows once for each column shard."""
    rows = parameter.shape[0] if parameter.shape else 0
    if len(state.shape) == 1 and len(parameter.shape) == 2:
        return bool(rows) and state.shape[0] % rows == 0
    return state.shape in (parameter.shape, (rows, 1), (1, *parameter.shape[1:]))


def classify(
    table: Tensor, stored: Sequence[Tensor], slot_sets: Iterable[Mapping[str, str]], start: float
) -> list[Slot | Follower]:
    """Returns a table's state as slots, or else as followers. Most step counters are neither.

    The state becomes slots if it is just one of the `slot_sets`, which give a name for each slot.
    `start` is the value at which the optimizer starts Adagrad's sums.
    """
    state = [tensor for tensor in stored if tensor.shape and name_of(tensor) not in _COUNTERS]
    by_name = {name_of(tensor): tensor for tensor in state}
    for tensor in (t for t in state if name_of(t) in _MOMENTS and len(t.shape) == 2):
        if tensor.shape not in (table.shape, (table.shape[0], 1)):
            raise DamagedError(
                f"{table.key!r} has shape {table.shape}, but its optimizer state {tensor.key!r} "
                f"has {tensor.shape}: a shard is missing. Use another copy of the checkpoint."
            )
    full = all(tensor.shape == table.shape and tensor.dtype in FLOAT_DTYPES for tensor in state)
    for names in slot_sets if full and len(by_name) == len(state) else ():
        if set(names.values()) == set(by_name):
            return [Slot(by_name[name], slot) for slot, name in names.items()]
    # A fused weight decay notes each row's last step, which means nothing without the count.
    counts = [t for t in stored if name_of(t) == "iter" and t.shape and "prev_iter" in by_name]
    return [
        *(_follower(table, tensor, by_name.keys(), start) for tensor in state),
        *(Follower(tensor, Role.STATE, axis=None, may_stay_behind=True) for tensor in counts),
    ]


def _follower(table: Tensor, state: Tensor, siblings: Collection[str], start: float) -> Follower:
    name = name_of(state)
    # Earlier releases converted such tables to other formats without a flag.
    optional = set(siblings) == set(_VECTORS)
    if name in _BY_COLUMN:
        return Follower(state, Role.STATE, axis=None, may_stay_behind=optional)
    if name not in _BY_ROW or state.dtype not in FLOAT_DTYPES or not _may_own(table, state):
        return Follower(state, Role.UNKNOWN_STATE)
    row_wise = name in _SUMS and len(siblings) == 1 and state.shape != table.shape
    role = Role.ROWWISE if row_wise else Role.STATE
    return Follower(state, role, initial=start if name == "sum" else 0.0, may_stay_behind=optional)


def slot_names(state: Iterable[Tensor]) -> dict[str, str]:
    """Returns the name of each slot in a parameter's state, if we know how all of them start.

    The state of an optimizer that SparseCore lacks, such as SGD's momentum, keeps its own names.
    """
    stored = {name_of(tensor) for tensor in state if tensor.shape}.difference(_COUNTERS)
    if stored in _KNOWN_SETS:
        return {slot: name for slot, name in STATE_NAMES.items() if name in stored}
    return {name: name for name in sorted(stored)} if stored <= _STARTS_AT_ZERO else {}


def name_of(state: Tensor) -> str:
    return _words(state.key)[-1]


def entry_of(key: str) -> str:
    """Returns what the keys of one parameter's state have in common: all but their last word."""
    return key.removesuffix(_words(key)[-1])


def is_found_by_name(state_key: str, parameter_key: str) -> bool:
    return ".".join(_words(parameter_key)[-2:]) in state_key.replace("/", ".")


def _words(key: str) -> tuple[str, ...]:
    return tuple(re.split(r"[./]", key))


def averages(
    weights: Mapping[str, Tensor], others: Mapping[str, Tensor]
) -> dict[str, list[Tensor]]:
    """Returns the moving averages of each of these weights, as in `ema.module.emb.weight`."""
    by_path: dict[str, list[Tensor]] = {}
    for tensor in weights.values():
        if not _AVERAGE.match(tensor.key):
            by_path.setdefault(layer_path(tensor.key.split(".")), []).append(tensor)
    found: dict[str, list[Tensor]] = {}
    for key, tensor in others.items():
        if match := _AVERAGE.match(key):
            owners = by_path.get(layer_path(key[match.end() :].split(".")), [])
            kinds = [(owner.shape, owner.dtype) for owner in owners]
            if kinds == [(tensor.shape, tensor.dtype)]:
                found.setdefault(owners[0].key, []).append(tensor)
    return found
