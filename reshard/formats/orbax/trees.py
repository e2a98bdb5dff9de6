"""Where a tree keeps its stacks: `...<stack>.table`, beside `...<stack>.slot.<name>`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from reshard.formats.orbax.items import Item, Path
from reshard.formats.orbax.stored import Json, damaged
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS
from reshard.model.checkpoint import DEFAULT_EMBEDDING
from reshard.model.tensor import Tensor

TABLE, SLOT = "table", "slot"
NNX_TAIL = ("embedding_table", "value")
_HOLDERS = (NNX_TAIL[0], "sc_embedding_variables")
_SEQUENCE_KEY, _MAPPING_KEY = 1, 2
_JAX_SLOTS = {
    ACCUMULATORS: "accumulator",
    "momenta": "momentum",
    "velocities": "velocity",
    "linears": "linear",
}
_OUR_SLOTS = {theirs: ours for ours, theirs in _JAX_SLOTS.items()}


@dataclass(frozen=True, eq=False)
class Home:
    """The mapping in a tree that holds the stacks of one embedding."""

    item: Item
    path: Path
    stacks: Mapping[str, Mapping[str, Tensor]]
    """By name, and then by slot."""

    @property
    def leaves(self) -> list[Path]:
        depth = len(self.path)
        inside = (path for path in self.item.leaves if path[:depth] == self.path)
        return [path for path in inside if path[depth + 1 :] and path[depth] in self.stacks]

    @property
    def strays(self) -> list[Path]:
        """Arrays below a stack that are neither its table nor a slot."""
        known = {tensor for slots in self.stacks.values() for tensor in slots.values()}
        arrays = self.item.arrays
        return [at for at in self.leaves if at in arrays and arrays[at].tensor not in known]

    @property
    def sharding(self) -> str | None:
        return self.item.sharding((*self.path, next(iter(self.stacks)), TABLE))

    @property
    def saved_as_dicts(self) -> bool:
        """A job's own variables list the table first. The keys of a dict are sorted."""
        return self.leaves[0][len(self.path) + 1] == SLOT


def below_stack(slot: str) -> Path:
    return (TABLE,) if slot == PARAMETERS else (SLOT, _JAX_SLOTS.get(slot, slot))


def stack_of(leaf: Path) -> Path:
    """The path of the stack that a leaf belongs to, or else its own."""
    if leaf[-2:-1] == (SLOT,):
        return leaf[:-2]
    return leaf[:-1] if leaf[-1:] in ((TABLE,), (SLOT,)) else leaf


def new_leaf(parents: Sequence[Json], names: Path, value: Json) -> Json:
    """`parents` are stored keys, and `names` follow them. Older slots are a plain tuple."""
    keys = [{"key": name, "key_type": _MAPPING_KEY} for name in names]
    if names[-2:-1] == (SLOT,) and names[-1].isdigit():
        keys[-1]["key_type"] = _SEQUENCE_KEY
    return {"key_metadata": [*parents, *keys], "value_metadata": value}


def find_homes(items: Iterable[Item]) -> dict[str, Home]:
    """By embedding: the path of the layer, less what the library adds below it."""
    homes = [home for item in items for home in _homes(item)]
    named = {_name(home, short=True): home for home in homes}
    return named if len(named) == len(homes) else {_name(home, short=False): home for home in homes}


def _name(home: Home, short: bool) -> str:
    path = home.path
    for tail in (NNX_TAIL[1:], _HOLDERS) if short else ():
        path = path[:-1] if path and path[-1] in tail else path
    return "/".join(filter(None, (home.item.name, *path))) or DEFAULT_EMBEDDING


def _homes(item: Item) -> list[Home]:
    slots: dict[Path, dict[str, Path]] = {}
    for path in item.leaves:
        if path[-1:] == (SLOT,) and path not in item.arrays:
            slots.setdefault(path[:-1], {})
        elif path[-2:-1] == (SLOT,):
            slots.setdefault(path[:-2], {})[_OUR_SLOTS.get(path[-1], path[-1])] = path
    found: dict[Path, dict[str, dict[str, Tensor]]] = {}
    for path in item.arrays:
        stack = path[:-1]
        in_holder = not set(_HOLDERS).isdisjoint(stack[-3:-1])
        if stack and path[-1] == TABLE and (stack in slots or in_holder):
            paths = {PARAMETERS: path, **dict(sorted(slots.get(stack, {}).items()))}
            if absent := [at for at in paths.values() if at not in item.arrays]:
                raise damaged(f"Item {item.name!r}", f"{'.'.join(absent[0])} is not an array")
            tensors = {slot: item.arrays[at].tensor for slot, at in paths.items()}
            found.setdefault(stack[:-1], {})[stack[-1]] = tensors
    return [Home(item, path, stacks) for path, stacks in found.items()]
