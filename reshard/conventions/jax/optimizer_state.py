"""State that Optax or the job keeps for a weight, in a tree that mirrors the weights.

The paths here begin with the name of the item.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

from reshard.containers.orbax.stored import TreePath
from reshard.layout.optimizers import ACCUMULATORS, INITIAL_ACCUMULATOR
from reshard.model.followers import Claim, Evidence, Follower, Role, Slot
from reshard.model.tensor import Tensor

_OPTIMIZER = re.compile(r"(.*_)?(opt|optimizer)(_.*)?")
_AVERAGE = re.compile(r"(.*_)?ema(_.*)?")
_FIELDS = ("mu", "nu", "sum_of_squares", "trace", "acc_grads")
_WRAPPERS = ("", "model", "params", "state", "target", "train_state")

_SLOTS = {"mu": "momenta", "nu": "velocities", "sum_of_squares": ACCUMULATORS}
_WITH_SLOTS = ({"mu", "nu"}, {"mu", "nu", "nu_max"}, {"sum_of_squares"})
"""The fields of Adam, AMSGrad and Adagrad. Other optimizers use these names for other things."""
_FACTORS = ("v_row", "v_col")
"""Adafactor's averages along each axis. Which of them goes by rows depends on the shape."""
_STARTING_AT_ZERO = ("mu", "nu", "nu_max", "trace", "acc_grads", "v", "e_g", "e_x", *_FACTORS)


@dataclass(frozen=True)
class Mirror:
    """A path that repeats a weight's path below an optimizer's state or a moving average."""

    path: TreePath
    field: str
    """The name of the state, such as `mu`."""
    owner: TreePath
    """The path of the object that has this field."""
    is_shared: bool = False
    """Whether it repeats the path of another weight too."""


def is_optimizer_state(path: TreePath) -> bool:
    """Tells whether a path lies in an optimizer's state or in a moving average."""
    return any(
        key in _FIELDS or _OPTIMIZER.fullmatch(key) or _AVERAGE.fullmatch(key) for key in path
    )


def find_mirrors(paths: Collection[TreePath]) -> dict[TreePath, list[Mirror]]:
    """Returns the mirrors of each path that has any among the others."""
    state = [path for path in paths if is_optimizer_state(path)]
    # A mirror shares some first keys with its weight, and ends with the weight's other keys.
    weights: dict[tuple[TreePath, TreePath], list[TreePath]] = {}
    for path in paths if state else ():
        for shared in range(len(path)):
            weights.setdefault((path[:shared], _unwrapped(path[shared:])), []).append(path)
    mirrors: dict[TreePath, list[Mirror]] = {}
    for path in state:
        found = dict(_mirrored_weights(path, weights))
        # `mu.tower.embedding` also ends like a weight `embedding`, but is that of the tower.
        nearest = min(found.values(), default=0)
        candidates = [weight for weight, field in found.items() if field == nearest]
        for weight in candidates:
            mirror = Mirror(path, path[nearest], path[:nearest], len(candidates) > 1)
            mirrors.setdefault(weight, []).append(mirror)
    return mirrors


def _unwrapped(path: TreePath) -> TreePath:
    while path[1:] and path[0] in _WRAPPERS:
        path = path[1:]
    return path


def _mirrored_weights(
    path: TreePath, weights: Mapping[tuple[TreePath, TreePath], list[TreePath]]
) -> Iterator[tuple[TreePath, int]]:
    """Yields each weight that `path` mirrors, with the index of the key that names the state."""
    for shared in range(len(path)):
        for own in range(shared + 1, len(path)):
            for weight in weights.get((path[:shared], path[own:]), ()):
                if weight[shared] != path[shared] and is_optimizer_state(path[shared:own]):
                    yield weight, max(n for n in range(shared, own) if path[n] not in _WRAPPERS)


def claims(weights: Tensor, mirrors: Mapping[Mirror, Tensor], stacked: bool) -> list[Claim]:
    """Claims the arrays that mirror a table. Those of a stack always need a flag."""
    fields: dict[TreePath, set[str]] = {}
    for mirror, tensor in mirrors.items():
        if tensor.shape == weights.shape:
            fields.setdefault(mirror.owner, set()).add(mirror.field)
    with_slots = [owner for owner, names in fields.items() if names in _WITH_SLOTS]
    found, names = [], Counter[str]()
    for mirror, tensor in mirrors.items():
        part = _known_part(weights, mirror, tensor, with_slots == [mirror.owner])
        if part and not (stacked or mirror.is_shared):
            found.append(Claim(weights, part))
        elif tensor.shape == weights.shape:
            name = _SLOTS.get(mirror.field, mirror.field)
            names[name] += 1
            slot = Slot(tensor, f"{name}{names[name]}" if names[name] > 1 else name)
            found.append(Claim(weights, slot, Evidence.LIKELY))
        elif _has_one_value_per_row(tensor, weights):
            # Only for a plain table are these in id order, so that `--follow` could move them.
            role = Role.UNKNOWN_STATE if stacked else Role.STATE
            found.append(Claim(weights, Follower(tensor, role), Evidence.LIKELY))
    return found


def _known_part(
    weights: Tensor, mirror: Mirror, tensor: Tensor, has_slots: bool
) -> Slot | Follower | None:
    """Returns what a mirror is to its table, if its path and its shape leave no doubt."""
    field, is_whole = mirror.field, tensor.shape == weights.shape
    if not any(map(_OPTIMIZER.fullmatch, mirror.owner)):
        return Follower(tensor, Role.AVERAGE) if is_whole and _AVERAGE.fullmatch(field) else None
    # An `ema` in an optimizer stays in doubt: Optax's averages updates, and a job's own, weights.
    if is_whole and has_slots and field in _SLOTS:
        return Slot(tensor, _SLOTS[field])
    by_rows = _has_one_value_per_row(tensor, weights)
    if field == "sum_of_squares" and (is_whole or by_rows):
        role = Role.STATE if is_whole else Role.ROWWISE
        return Follower(tensor, role, initial=INITIAL_ACCUMULATOR)
    if field in _FACTORS and tensor.shape == weights.shape[1:]:
        # In a square table both factors have this shape, and Optax gives the rows to `v_row`.
        return Follower(tensor, Role.STATE, axis=0 if by_rows and field == "v_row" else None)
    if field in _STARTING_AT_ZERO and (is_whole or by_rows):
        return Follower(tensor, Role.STATE)
    return None


def _has_one_value_per_row(tensor: Tensor, weights: Tensor) -> bool:
    return tensor.shape in (weights.shape[:1], (weights.shape[0], 1))
