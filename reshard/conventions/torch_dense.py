"""How PyTorch names a model's weights, and the state and the steps of its optimizers."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence

from reshard.model import dense
from reshard.model.checkpoint import Checkpoint
from reshard.model.dense import Description, State, Weight
from reshard.model.tensor import FLOAT_DTYPES, Tensor

_ROLES = {"running_mean": dense.MEAN, "running_var": dense.VARIANCE}
_OPTIMIZERS = (
    {"exp_avg": dense.FIRST_MOMENT, "exp_avg_sq": dense.SECOND_MOMENT},
    {"sum": dense.SUM_OF_SQUARES},
    {"momentum_buffer": dense.MOMENTUM},
)
_COUNTERS = ("step", "iter", "global_step")
_PROGRESS = (
    "epoch",
    "start_epoch",
    "steps",
    "global_steps",
    "iteration",
    "iter_num",
    "num_updates",
)
"""Other counts that a training loop saves beside its model. Deeper down they may be settings."""
_LOOPS = "loops."
"""Lightning keeps its progress below this key."""
_SCHEDULER = "last_epoch"
# A key of state has the optimizer, a parameter's number or name, and the state's own name.
_NUMBERED = re.compile(r"((?:.*[./])?state[./])(\d+)[./][^./]+", re.DOTALL)
_NAMED = re.compile(r"((?:.*[./])?\w*opt\w*[./](?:.*?[./])??state[./])(.+)[./][^./]+", re.DOTALL)
_DEFAULTS = "1e-5 in normalization, 1e-8 in Adam and 1e-10 in Adagrad"

Shape = tuple[int, ...]
Entry = tuple[str, str]
"""An optimizer, and the number or the name that it has for a parameter."""


def describe(
    checkpoint: Checkpoint, tensors: Mapping[str, Tensor], names: Mapping[str, str], in_order: bool
) -> Description:
    """`tensors` are all that the checkpoint holds, and `names` those of numbered parameters.

    `in_order` says that the tensors come as they were saved, and each optimizer has one group.
    """
    tensors = {**tensors, **checkpoint.others}
    schedules = [key for key in tensors if _name(key) == _SCHEDULER]
    settings = {key for key in tensors if "param_groups" in _words(key)}.union(schedules)
    entries: dict[Entry, dict[str, Tensor]] = {}
    model: dict[str, Tensor] = {}
    for key, tensor in tensors.items():
        if match := _NUMBERED.fullmatch(key) or _NAMED.fullmatch(key):
            entries.setdefault((match[1], match[2]), {})[_name(key)] = tensor
        elif tensor.itemsize and key not in settings and _name(key) not in _COUNTERS:
            model[key] = tensor
    owners = _owners_by_name(entries, model, names)
    ordered = _owners_by_order(entries, model) if in_order else {}
    counters = [key for key, tensor in checkpoint.others.items() if _is_counter(tensor)]
    state, counter_of = [], dict[Tensor, str]()
    for entry, own in entries.items():
        common = dense.common_names([name for name in own if name not in _COUNTERS], _OPTIMIZERS)
        owner = owners.get(entry) or ordered.get(entry)
        for name, tensor in own.items():
            state.append(
                State(tensor.key, common.get(name, name), owner, None, entry not in owners)
            )
            if _is_counter(tensor) and tensor.key in checkpoint.others:
                counter_of |= dict.fromkeys(own.values(), tensor.key)
    return Description(
        framework="PyTorch",
        defaults=_DEFAULTS,
        weights=[
            Weight(key, [dense.layer_path(_words(key)[:-1])], _ROLES.get(_name(key), _name(key)))
            for key in model
        ],
        state=state,
        counters=counters,
        table_counters={
            table: counter_of[tensor]
            for table in checkpoint.tables
            for tensor in table.all_tensors
            if tensor in counter_of
        },
        settings=settings,
        schedules=schedules,
    )


def counts_steps(key: str) -> bool:
    return _name(key) in (*_COUNTERS, _SCHEDULER) or key in _PROGRESS or key.startswith(_LOOPS)


def _owners_by_name(
    entries: Mapping[Entry, Mapping[str, Tensor]],
    model: Mapping[str, Tensor],
    names: Mapping[str, str],
) -> dict[Entry, str]:
    """Returns the weight of each entry that names one, or that has the shape of just one."""
    by_path: dict[str, list[str]] = {}
    by_shape: dict[Shape, list[str]] = {}
    for key, tensor in model.items():
        by_path.setdefault(dense.layer_path(_words(key)), []).append(key)
        by_shape.setdefault(tensor.shape, []).append(key)
    owners = {}
    for (optimizer, parameter), state in entries.items():
        found = by_shape.get(_shape(state), [])
        if name := names.get(optimizer + parameter) if parameter.isdigit() else parameter:
            # The optimizer of a submodule knows only the end of a parameter's path.
            path = dense.layer_path(_words(name))
            found = by_path.get(path) or [key for key in found if key.endswith(f".{path}")]
        if len(found) == 1:
            owners[optimizer, parameter] = found[0]
    return owners


def _owners_by_order(
    entries: Mapping[Entry, Mapping[str, Tensor]], model: Mapping[str, Tensor]
) -> dict[Entry, str]:
    """Returns the weight of each numbered entry, if the optimizer got `model.parameters()`.

    It may lack some of them, so an entry has an owner only if the shapes leave it a single one.
    """
    weights = [
        t for key, t in model.items() if t.dtype in FLOAT_DTYPES and _name(key) not in _ROLES
    ]
    lists: dict[str, list[Entry]] = {}
    for entry in sorted((each for each in entries if each[1].isdecimal()), key=lambda e: int(e[1])):
        lists.setdefault(entry[0], []).append(entry)
    owners: dict[Entry, str] = {}
    for listed in lists.values():
        shapes = [_shape(entries[entry]) for entry in listed]
        earliest = _first_fits(shapes, weights)
        latest = _first_fits(shapes[::-1], reversed(weights))[::-1]
        if None not in earliest:
            fits = zip(listed, earliest, latest, strict=True)
            owners |= {entry: first for entry, first, last in fits if first and first == last}
    return owners


def _first_fits(shapes: Sequence[Shape], weights: Iterable[Tensor]) -> list[str | None]:
    """Gives each shape in turn the key of the next weight that has it."""
    rest = iter(weights)
    return [next((weight.key for weight in rest if weight.shape == s), None) for s in shapes]


def _shape(state: Mapping[str, Tensor]) -> Shape:
    return max(tensor.shape for tensor in state.values())


def _is_counter(tensor: Tensor) -> bool:
    return _name(tensor.key) in _COUNTERS and bool(tensor.itemsize) and tensor.shape in ((), (1,))


def _name(key: str) -> str:
    return _words(key)[-1]


def _words(key: str) -> list[str]:
    return re.split(r"[./]", key)
