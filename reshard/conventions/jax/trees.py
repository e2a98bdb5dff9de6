"""Where a JAX job's tree keeps stacks: at `<stack>.table` and `<stack>.slot.<name>`."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from reshard.containers.orbax.items import Item
from reshard.containers.orbax.stored import MAPPING_KEY, SEQUENCE_KEY, Json, Leaves, TreePath
from reshard.layout.optimizers import PARAMETERS, plural, singular

TABLE, SLOT = "table", "slot"
NNX_TAIL = ("embedding_table", "value")
LINEN_HOLDER = "sc_embedding_variables"
_HOLDERS = (NNX_TAIL[0], LINEN_HOLDER)
NO_SLOTS = {"value_type": "None", "skip_deserialize": True}
"""The value of the empty leaf that a stack with SGD has in place of slots."""
_MIRRORED_KEYS = 3


def find_stacks(item: Item) -> dict[TreePath, Leaves]:
    """Returns the leaves of the stacks, by the path of the mapping that holds them."""
    slots: dict[TreePath, dict[str, TreePath]] = {}
    for path in item.leaves:
        if path[-1:] == (SLOT,) and path not in item.arrays:
            slots.setdefault(path[:-1], {})
        elif path[-2:-1] == (SLOT,):
            slots.setdefault(path[:-2], {})[plural(path[-1])] = path
    found: dict[TreePath, Leaves] = {}
    for path in item.arrays:
        stack = path[:-1]
        in_holder = not set(_HOLDERS).isdisjoint(stack[-3:-1])
        if stack and path[-1] == TABLE and (stack in slots or in_holder):
            paths = {PARAMETERS: path, **dict(sorted(slots.get(stack, {}).items()))}
            found.setdefault(stack[:-1], {})[stack[-1]] = paths
    return found


def layer_of(holder: TreePath) -> TreePath:
    """Returns the path of the stacks' mapping without the keys that the library adds."""
    for tail in (NNX_TAIL[1:], _HOLDERS):
        holder = holder[:-1] if holder and holder[-1] in tail else holder
    return holder


def below_stack(slots: Sequence[str]) -> list[TreePath]:
    """Returns the keys that lead from a stack to each slot, and to an empty leaf if it has none."""
    paths: list[TreePath] = [(TABLE,) if s == PARAMETERS else (SLOT, singular(s)) for s in slots]
    return paths if paths[1:] else [*paths, (SLOT,)]


def new_leaf(parents: Sequence[Json], names: TreePath, value: Json) -> Json:
    """Returns the metadata of a leaf that lies at `names` below the stored keys `parents`."""
    keys = [{"key": name, "key_type": MAPPING_KEY} for name in names]
    # Older releases keep the slots in a plain tuple.
    if names[-2:-1] == (SLOT,) and names[-1].isdigit():
        keys[-1]["key_type"] = SEQUENCE_KEY
    return {"key_metadata": [*parents, *keys], "value_metadata": value}


def find_masked(
    item: Item, holder: TreePath, stacks: Collection[str]
) -> dict[TreePath, list[TreePath]]:
    """Finds the empty leaves that an Optax state has for stacks that it masks out.

    They go by the path of the mapping that mirrors `holder`.
    """
    tail = holder[-_MIRRORED_KEYS:]
    mirrors: dict[TreePath, list[TreePath]] = {}
    for path in item.leaves if tail else ():
        for depth in range(max(len(tail), len(path) - 3), len(path)):
            if path[depth] in stacks and path[depth - len(tail) : depth] == tail:
                mirrors.setdefault(path[:depth], []).append(path)
    return {
        above: paths for above, paths in mirrors.items() if item.arrays.keys().isdisjoint(paths)
    }


def find_loose_stacks(arrays: Mapping[str, TreePath], stacks: Collection[str]) -> Iterator[str]:
    """Yields the keys of those arrays that lie where stacks are kept, judging by their paths.

    A job may have flattened its tree, by joining the keys of each path.
    """
    words = {key: tuple(re.split(r"[/.]", "/".join(path))) for key, path in arrays.items()}
    with_slots = {path[:-2] for path in words.values() if path[-2:-1] == (SLOT,)}
    whole_stacks = with_slots & {path[:-1] for path in words.values() if path[-1] == TABLE}
    for key, path in words.items():
        if _is_in_holder(path, stacks) or _stack_of(path) in whole_stacks:
            yield key


def _stack_of(leaf: TreePath) -> TreePath:
    """Returns the path of the stack that a leaf belongs to, or else its own."""
    if leaf[-2:-1] == (SLOT,):
        return leaf[:-2]
    return leaf[:-1] if leaf[-1:] in ((TABLE,), (SLOT,)) else leaf


def _is_in_holder(path: TreePath, stacks: Collection[str]) -> bool:
    if LINEN_HOLDER in path[:-1]:
        return True
    below = (path[n:] for n in range(len(path)) if path[:n][-2:] == NNX_TAIL)
    return any(rest[0] in stacks or rest[1:] == (TABLE,) for rest in below)
