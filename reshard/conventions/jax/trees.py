"""Where a tree keeps stacks: `<stack>.table` and `<stack>.slot.<name>`, or as keras-rs does."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from reshard.containers.orbax.items import Item, count_devices
from reshard.containers.orbax.stored import MAPPING_KEY, SEQUENCE_KEY, Json, Path, damaged
from reshard.formats.orbax import keras_trees
from reshard.formats.orbax.keras_trees import Leaves
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import DEFAULT_EMBEDDING
from reshard.model.tensor import Tensor

TABLE, SLOT = "table", "slot"
NNX_TAIL = ("embedding_table", "value")
LINEN_HOLDER = "sc_embedding_variables"
_HOLDERS = (NNX_TAIL[0], LINEN_HOLDER)
_JAX_SLOTS = {
    ACCUMULATORS: "accumulator",
    "momenta": "momentum",
    "velocities": "velocity",
    "linears": "linear",
}
OUR_SLOTS = {theirs: ours for ours, theirs in _JAX_SLOTS.items()}


@dataclass(frozen=True, eq=False)
class Home:
    """The mapping in a tree that holds the stacks of one embedding."""

    item: Item
    path: Path
    paths: Leaves
    keras: bool = False
    """Whether its leaves are named by keras-rs, and not by jax-tpu-embedding."""

    @cached_property
    def stacks(self) -> Mapping[str, Mapping[str, Tensor]]:
        """By name, and then by slot."""
        return {
            stack: {slot: self.item.arrays[at].tensor for slot, at in slots.items()}
            for stack, slots in self.paths.items()
        }

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {stack: slots[PARAMETERS].shape for stack, slots in self.stacks.items()}

    @property
    def leaves(self) -> list[Path]:
        if self.keras:
            return [path for slots in self.paths.values() for path in slots.values()]
        depth = len(self.path)
        inside = (path for path in self.item.leaves if path[:depth] == self.path)
        return [path for path in inside if path[depth + 1 :] and path[depth] in self.paths]

    @property
    def strays(self) -> list[Path]:
        """Arrays below a stack that are neither its table nor a slot."""
        known = {path for slots in self.paths.values() for path in slots.values()}
        return [at for at in self.leaves if at in self.item.arrays and at not in known]

    @property
    def first_table(self) -> Path:
        return next(iter(self.paths.values()))[PARAMETERS]

    @property
    def sharding(self) -> str | None:
        return self.item.sharding(self.first_table)

    @property
    def devices(self) -> int | None:
        """Over how many its stacks were spread, if the checkpoint says."""
        if self.keras:
            return keras_trees.count_job_devices(self.item, self.first_table)
        return count_devices(self.sharding)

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
    keys = [{"key": name, "key_type": MAPPING_KEY} for name in names]
    if names[-2:-1] == (SLOT,) and names[-1].isdigit():
        keys[-1]["key_type"] = SEQUENCE_KEY
    return {"key_metadata": [*parents, *keys], "value_metadata": value}


def find_homes(
    items: Mapping[str, Item], own_layouts: Mapping[str, Sequence[TableLayout]]
) -> dict[str, Home]:
    """By embedding: the path of the layer, less what the library adds below it."""
    homes = [_home(item, *at) for item in items.values() for at in _find_stacks(item).items()]
    for item in items.values():
        homes += [_home(item, *at, keras=True) for at in keras_trees.find_stacks(item).items()]
    named = {_name(home, short=True): home for home in homes}
    if len(named) < len(homes):
        named = {_name(home, short=False): home for home in homes}
    # Nothing but our own layouts file marks the tables that we unsharded in a Keras tree.
    for embedding, layouts in own_layouts.items():
        name, path = split_embedding(embedding, items)
        if embedding in named or name not in items or not path:
            continue
        if plain := keras_trees.find_plain(items[name], path, (at.name for at in layouts)):
            named[embedding] = _home(items[name], path, plain, keras=True)
    return named


def split_embedding(embedding: str, items: Mapping[str, Item]) -> tuple[str, Path]:
    """Its item, and the path of its layer there."""
    name, *layer = ("", *embedding.split("/")) if "" in items else embedding.split("/")
    return name, tuple(layer)


def _name(home: Home, short: bool) -> str:
    path = home.path
    for tail in (NNX_TAIL[1:], _HOLDERS) if short and not home.keras else ():
        path = path[:-1] if path and path[-1] in tail else path
    return "/".join(filter(None, (home.item.name, *path))) or DEFAULT_EMBEDDING


def _home(item: Item, path: Path, stacks: Leaves, keras: bool = False) -> Home:
    for stack, slots in stacks.items():
        if PARAMETERS not in slots:
            raise damaged(f"Item {item.name!r}", f"stack {stack!r} has slots, but no table")
        if absent := [at for at in slots.values() if at not in item.arrays]:
            raise damaged(f"Item {item.name!r}", f"{'.'.join(absent[0])} is not an array")
    return Home(item, path, stacks, keras)


def _find_stacks(item: Item) -> dict[Path, Leaves]:
    slots: dict[Path, dict[str, Path]] = {}
    for path in item.leaves:
        if path[-1:] == (SLOT,) and path not in item.arrays:
            slots.setdefault(path[:-1], {})
        elif path[-2:-1] == (SLOT,):
            slots.setdefault(path[:-2], {})[OUR_SLOTS.get(path[-1], path[-1])] = path
    found: dict[Path, Leaves] = {}
    for path in item.arrays:
        stack = path[:-1]
        in_holder = not set(_HOLDERS).isdisjoint(stack[-3:-1])
        if stack and path[-1] == TABLE and (stack in slots or in_holder):
            paths = {PARAMETERS: path, **dict(sorted(slots.get(stack, {}).items()))}
            found.setdefault(stack[:-1], {})[stack[-1]] = paths
    return found
