"""Puts new stacks into the trees of a step, and takes the old ones out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard.errors import RefusedError
from reshard.formats.orbax import trees
from reshard.formats.orbax.item_writer import ItemEdit
from reshard.formats.orbax.items import Item, Path
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.formats.orbax.stored import Json
from reshard.formats.orbax.trees import Home
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint
from reshard.model.output import WriteRequest
from reshard.model.target import EditedTable, Stack

_ITEM, _LAYER = "model", "embedding_layer"
_NO_SLOTS = {"value_type": "None", "skip_deserialize": True}
_NEW_ITEM = {"use_ocdbt": True, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
_MIRRORED_KEYS = 3


def rehome(tables: Sequence[EditedTable], source: Checkpoint, key: str | None) -> list[EditedTable]:
    """`key` is ITEM/PATH of the layer; the library itself names what is below it."""
    items = source.items if isinstance(source, StepCheckpoint) else {}
    homes = source.homes if isinstance(source, StepCheckpoint) else {}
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
    return [
        table
        if table.embedding in homes
        else replace(table, embedding=in_item(_LAYER if distinct else table.embedding or _LAYER))
        for table in tables
    ]


class Placement:
    """The edits that the request calls for, by item."""

    def __init__(self, request: WriteRequest, base: StepCheckpoint | None) -> None:
        self.edits: dict[str, ItemEdit] = {}
        self.table_keys: dict[str, str] = {}
        self.stacks: dict[str, list[Stack]] = {}
        """By embedding. A plain tensor that stays one is not among them."""
        self._request = request
        self._items: Mapping[str, Item] = base.items if base else {}
        self._homes: Mapping[str, Home] = base.homes if base else {}
        self._names = (
            {f[len(base.path) + 1 :].partition("/")[0] for f in base.files} if base else ()
        )
        self._plain = {
            array.tensor: (item, path)
            for item in self._items.values()
            for path, array in item.arrays.items()
        }
        self.left = list(dict.fromkeys(t.embedding for t in request.replaced if not t.plain))
        """The embeddings whose old stacks go."""
        for home in map(self._homes.__getitem__, self.left):
            self._edit(home.item).remove(home.leaves)
        for table in (table for table in request.replaced if table.plain):
            item, path = self._plain[table.tensors[PARAMETERS]]
            self._edit(item).remove([path])
        for stack in request.stacks:
            if not self._stays_in_place(stack):
                self.stacks.setdefault(stack.embedding, []).append(stack)
        for embedding, stacks in self.stacks.items():
            self._add(embedding, stacks)
        for embedding in () if request.into else self.left:
            self._mend_mirrors(self._homes[embedding], self.stacks.get(embedding, []))

    def _edit(self, item: Item) -> ItemEdit:
        return self.edits.setdefault(item.name, ItemEdit(item))

    def _stays_in_place(self, stack: Stack) -> bool:
        request, table = self._request, stack.members[0][0]
        old = table.source if request.base and request.key is None else None
        if request.into:
            old = {t.name: t for t in request.replaced if t.plain}.get(table.name)
        if not (old and old.plain) or stack.topology or table.slots:
            return False
        item, path = self._plain[old.tensors[PARAMETERS]]
        self._edit(item).add(path, item.leaves[path], stack.matrices[0], item.sharding(path))
        self.table_keys[table.name] = old.tensors[PARAMETERS].key
        return True

    def _add(self, embedding: str, stacks: Sequence[Stack]) -> None:
        home, empty = self._homes.get(embedding), _NO_SLOTS
        parents: list[Json] = []
        if home and embedding in self.left:
            item, path, new_keys = home.item, home.path, 0
            leaves = home.leaves
            parents = item.leaves[leaves[0]]["key_metadata"][: len(path)]
            unused = (item.leaves[at]["value_metadata"] for at in leaves if at not in item.arrays)
            empty = next(unused, empty)
        else:
            item, path = self._new_home(embedding)
            new_keys = len(path)
        edit, above = self._edit(item), path[len(path) - new_keys :]
        for stack in stacks:
            for matrix in stack.matrices:
                names = (stack.name, *trees.below_stack(matrix.slot))
                leaf = trees.new_leaf(parents, (*above, *names), {})
                edit.add((*path, *names), leaf, matrix, home.sharding if home else None)
            if len(stack.matrices) == 1:
                names = (stack.name, trees.SLOT)
                edit.add((*path, *names), trees.new_leaf(parents, (*above, *names), empty))

    def _new_home(self, embedding: str) -> tuple[Item, Path]:
        name, *layer = ("", *embedding.split("/")) if "" in self._items else embedding.split("/")
        if name not in self._items and name in self._names:
            raise RefusedError(
                f"--key: {name!r} is in the checkpoint, and is not a tree of arrays."
            )
        item, path = self._items.get(name) or Item(name, dict(_NEW_ITEM)), (*layer, *trees.NNX_TAIL)
        leaves = self._edit(item).leaves
        if embedding in self._homes or any(at[: len(path)] == path[: len(at)] for at in leaves):
            raise RefusedError(
                f"The checkpoint already has something else at {embedding!r}. "
                "--key ITEM/PATH puts the tables elsewhere."
            )
        return item, path

    def _mend_mirrors(self, home: Home, stacks: Sequence[Stack]) -> None:
        """An Optax state that masks the tables out still has an empty leaf for each."""
        tail = home.path[-_MIRRORED_KEYS:]
        for item in self._items.values() if tail else ():
            mirrors: dict[Path, list[Path]] = {}
            for path in item.leaves:
                for at in range(max(len(tail), len(path) - 3), len(path)):
                    if path[at] in home.stacks and path[at - len(tail) : at] == tail:
                        mirrors.setdefault(path[:at], []).append(path)
            for above, paths in mirrors.items():
                if item.arrays.keys().isdisjoint(paths):
                    self._mirror(item, above, paths, stacks)

    def _mirror(self, item: Item, above: Path, old: list[Path], stacks: Sequence[Stack]) -> None:
        leaf = item.leaves[next((path for path in old if path[-1] == trees.TABLE), old[0])]
        parents, new = leaf["key_metadata"][: len(above)], {}
        for stack in stacks:
            below = [trees.below_stack(matrix.slot) for matrix in stack.matrices]
            below += [(trees.SLOT,)] * (len(below) == 1)
            for rest in below if len(old[0]) > len(above) + 1 else [()]:
                names = (stack.name, *rest)
                new[(*above, *names)] = trees.new_leaf(parents, names, leaf["value_metadata"])
        if new.keys() != set(old):
            self._edit(item).remove(old)
            for path, empty in new.items():
                self._edit(item).add(path, empty)
