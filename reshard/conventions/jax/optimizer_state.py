"""State that Optax or a Keras optimizer keeps for a table, in a tree that mirrors the weights.

Nothing marks it as a slot, so a rewrite that would part it from its rows is refused.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Collection, Iterable, Mapping, Sequence

from reshard.containers.orbax.items import Item
from reshard.containers.orbax.stored import Path, read_all
from reshard.conventions.jax.trees import OUR_SLOTS
from reshard.conventions.keras_rs import orbax_trees as keras_trees
from reshard.errors import RefusedError, listing
from reshard.formats.orbax.homes import Home
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS
from reshard.model.target import EditedTable, Stack

_OPTAX_SLOTS = {"mu": "momenta", "nu": "velocities", "sum_of_squares": ACCUMULATORS}
_STATE = re.compile(r"(.*_)?(opt|optimizer|ema)(_.*)?|mu|nu|sum_of_squares|trace|acc_grads")
_WRAPPERS = ("", "model", "params", "state", "target", "train_state")


def is_optimizer_state(path: Path) -> bool:
    return any(map(_STATE.fullmatch, path))


def _mirrored_as(weight: Path, other: Path) -> str | None:
    """What `other` is to the weight, such as `mu`, if it is its state. Both start with the item."""
    if keras_trees.is_keras(weight):
        name = "_".join(weight[2:]).replace(":", "_") + "_"
        mirrors = other[1:2] == ("optimizer_variables",) and other[-1].startswith(name)
        return other[-1].removeprefix(name) if mirrors else None
    shared = next((at for at, (a, b) in enumerate(zip(weight, other, strict=False)) if a != b), 0)
    own = weight[shared:]
    while own[1:] and own[0] in _WRAPPERS:
        own = own[1:]
    above = other[shared : len(other) - len(own)]
    if other[-len(own) :] != own or not is_optimizer_state(above):
        return None
    return next(key for key in reversed(above) if key not in _WRAPPERS)


def require_state_named(
    label: str, item: Item, path: Path, items: Iterable[Item], accounted: Collection[str]
) -> None:
    """For an array whose rows move. `accounted` are the keys of its slots and of `--keep`."""
    shape, flags, keys = item.arrays[path].tensor.shape, dict[str, str](), []
    for other in items:
        for at, array in other.arrays.items():
            key = array.tensor.key
            if key in accounted or array.tensor.shape not in (shape, shape[:1]):
                continue
            if role := _mirrored_as((item.name, *path), (other.name, *at)):
                keys.append(key)
                slot = _OPTAX_SLOTS.get(role) or OUR_SLOTS.get(role, role)
                if array.tensor.shape == shape:
                    flags[f"{slot}{len(flags)}" if slot in flags else slot] = key
    if not keys:
        return
    advice = " ".join(f"--slot {shlex.quote(f'{label}:{s}={key}')}" for s, key in flags.items())
    raise RefusedError(
        f"The rows of table {label!r} move, and {listing(keys)} would stay behind, though stored "
        f"as its optimizer's state. {f'To move them too: {advice} ' if advice else ''}"
        "(--keep KEY copies an array as it is.)"
    )


def require_mirrors_alike(
    homes: Mapping[str, Home], moved: Collection[str], stacks: Mapping[str, Sequence[Stack]]
) -> None:
    """A copy of a layer's stacks is read as an embedding of its own, but must change with them."""
    for name, home in homes.items():
        for other, mirror in homes.items():
            paths = (home.item.name, *home.path), (mirror.item.name, *mirror.path)
            alike = name != other and home.paths.keys() == mirror.paths.keys()
            if not (alike and _mirrored_as(*paths)) or (name not in moved and other not in moved):
                continue
            subject = f"{other!r} is state that an optimizer keeps for {name!r}, row for row"
            if _rows(stacks.get(name, ())) != _rows(stacks.get(other, ())):
                raise RefusedError(
                    f"{subject}, and the two would differ. Convert both, without --embedding, "
                    "and give their tables the same edits."
                )
            state = (table for stack in stacks.get(other, ()) for table, _ in stack.members)
            if any(map(_draws_new_rows, state)):
                raise RefusedError(f"{subject}, so its new cells must not be random: --init zeros")


def _rows(stacks: Sequence[Stack]) -> set[object]:
    """Which row goes where."""
    return {
        (layout, table.source and table.source.name, table.kept_rows, _row_map(table))
        for stack in stacks
        for table, layout in stack.members
    }


def _row_map(table: EditedTable) -> bytes:
    chunks = table.row_map.chunks if table.row_map else ()
    return b"".join(read_all([chunk.extent for chunk in chunks]))


def _draws_new_rows(table: EditedTable) -> bool:
    grows = table.may_have_new_rows or table.is_widened
    return grows and "normal" in table.contents[PARAMETERS].new_rows.kind
