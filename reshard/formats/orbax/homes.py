"""The places in a step's trees that hold stacks, under the names of JAX or of keras-rs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from reshard.containers.orbax import shardings
from reshard.containers.orbax.items import Item
from reshard.containers.orbax.reader import StoredStep
from reshard.containers.orbax.stored import Leaves, TreePath, damaged
from reshard.conventions.jax import trees
from reshard.conventions.keras_rs import orbax_trees as keras_trees
from reshard.errors import RefusedError
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import DEFAULT_EMBEDDING, Table
from reshard.model.target import EditedTable
from reshard.model.tensor import Tensor

_ITEM, _LAYER = "model", "embedding_layer"


@dataclass(frozen=True, eq=False)
class Home:
    """The mapping in a tree that holds the stacks of one embedding."""

    item: Item
    path: TreePath
    paths: Leaves
    keras: bool = False
    """Whether its leaves are named by keras-rs, and not by jax-tpu-embedding."""

    @cached_property
    def stacks(self) -> Mapping[str, Mapping[str, Tensor]]:
        """The stored tensors, by stack and then by slot."""
        return {
            stack: {slot: self.item.arrays[path].tensor for slot, path in slots.items()}
            for stack, slots in self.paths.items()
        }

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {stack: slots[PARAMETERS].shape for stack, slots in self.stacks.items()}

    @property
    def leaves(self) -> list[TreePath]:
        if self.keras:
            return [path for slots in self.paths.values() for path in slots.values()]
        depth = len(self.path)
        inside = (path for path in self.item.leaves if path[:depth] == self.path)
        return [path for path in inside if path[depth + 1 :] and path[depth] in self.paths]

    @property
    def strays(self) -> list[TreePath]:
        """The arrays below a stack that are neither its table nor a slot."""
        known = {path for slots in self.paths.values() for path in slots.values()}
        return [path for path in self.leaves if path in self.item.arrays and path not in known]

    @property
    def first_table(self) -> TreePath:
        return next(iter(self.paths.values()))[PARAMETERS]

    @property
    def sharding(self) -> str | None:
        return self.item.sharding(self.first_table)

    @property
    def devices(self) -> int | None:
        """The number of devices that its stacks were spread over, if the checkpoint says."""
        if self.keras:
            return keras_trees.count_job_devices(self.item, self.first_table)
        return shardings.count_devices(self.sharding)

    @property
    def saved_as_dicts(self) -> bool:
        """Whether slots precede the table, as in a sorted dict and unlike in a job's variables."""
        return self.leaves[0][len(self.path) + 1] == trees.SLOT


def find_homes(
    items: Mapping[str, Item], own_layouts: Mapping[str, Sequence[TableLayout]]
) -> dict[str, Home]:
    """Returns the homes by the name of their embedding, which is the path of its layer."""
    homes = [
        _home(item, *found) for item in items.values() for found in trees.find_stacks(item).items()
    ]
    for item in items.values():
        homes += [
            _home(item, *found, keras=True) for found in keras_trees.find_stacks(item).items()
        ]
    named = {_name(home, short=True): home for home in homes}
    if len(named) < len(homes):
        named = {_name(home, short=False): home for home in homes}
    # Nothing but our own layouts file marks the tables that we unsharded in a Keras tree.
    for embedding, layouts in own_layouts.items():
        name, path = split_embedding(embedding, items)
        if embedding in named or name not in items or not path:
            continue
        if plain := keras_trees.find_plain(items[name], path, (layout.name for layout in layouts)):
            named[embedding] = _home(items[name], path, plain, keras=True)
    return named


def split_embedding(embedding: str, items: Mapping[str, Item]) -> tuple[str, TreePath]:
    """Returns an embedding's item, and the path of its layer there."""
    name, *layer = ("", *embedding.split("/")) if "" in items else embedding.split("/")
    return name, tuple(layer)


def _name(home: Home, short: bool) -> str:
    path = trees.layer_of(home.path) if short and not home.keras else home.path
    return "/".join(filter(None, (home.item.name, *path))) or DEFAULT_EMBEDDING


def _home(item: Item, path: TreePath, stacks: Leaves, keras: bool = False) -> Home:
    for stack, slots in stacks.items():
        if PARAMETERS not in slots:
            raise damaged(f"Item {item.name!r}", f"stack {stack!r} has slots, but no table")
        if absent := [leaf for leaf in slots.values() if leaf not in item.arrays]:
            raise damaged(f"Item {item.name!r}", f"{'.'.join(absent[0])} is not an array")
    return Home(item, path, stacks, keras)


def is_for_keras(embedding: str, homes: Mapping[str, Home]) -> bool:
    """Tells whether an embedding's stacks take the names and the rules of keras-rs."""
    home = homes.get(embedding)
    return home.keras if home else keras_trees.is_keras(embedding.split("/"))


def rehome(
    tables: Sequence[EditedTable],
    step: StoredStep | None,
    homes: Mapping[str, Home],
    key: str | None,
) -> list[EditedTable]:
    """Chooses each table's layer. `key` is ITEM/PATH of it; the library names what is below."""
    items = step.items if step else {}
    item = _ITEM if _ITEM in items or not items else next(iter(items))

    def in_item(path: str) -> str:
        return f"{item}/{path}".lstrip("/")

    if key is not None:
        path = key.removesuffix("{table}").strip("/")
        if "{table}" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
            raise RefusedError(
                f"--key {key}: in Orbax, give the item and the path of the layer in it, such as "
                f"{_ITEM}/{_LAYER}."
            )
        home = path if "/" in path or path in homes else in_item(path)
        return [replace(table, embedding=home) for table in tables]
    distinct = len({table.name for table in tables}) == len(tables)

    def home_of(table: EditedTable) -> str:
        if table.embedding in homes:
            return table.embedding
        usual = in_item(_LAYER if distinct else table.embedding or _LAYER)
        return _keras_layer(table.source, step) or usual

    return [replace(table, embedding=home_of(table)) for table in tables]


def _keras_layer(table: Table | None, step: StoredStep | None) -> str | None:
    """Returns the layer for a plain table of a Keras model, and None for any other table."""
    if not (step and table and table.plain):
        return None
    item, path = step.places.get(table.tensors[PARAMETERS].key, (None, ()))
    if not (item and keras_trees.is_keras(path)):
        return None
    return item.label("/".join(keras_trees.layer_of_plain_table(path)))
