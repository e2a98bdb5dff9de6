"""Puts new stacks into the trees of a step, and takes the old ones out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard.containers.orbax.item_writer import ItemEdit
from reshard.containers.orbax.items import Item
from reshard.containers.orbax.stored import Json, Path
from reshard.conventions.jax import optimizer_state, trees
from reshard.conventions.jax.trees import Home
from reshard.conventions.keras_rs.prediction import require_buildable
from reshard.errors import RefusedError, listing
from reshard.formats.orbax import keras_trees
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.formats.orbax.rehoming import is_for_keras
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.names import Names
from reshard.model.output import WriteRequest
from reshard.model.target import EditedTable, Matrix, Stack

_NO_SLOTS = {"value_type": "None", "skip_deserialize": True}
_NEW_ITEM = {"use_ocdbt": True, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
_MIRRORED_KEYS = 3


class Placement:
    """The edits that the request calls for, by item."""

    def __init__(self, request: WriteRequest, base: StepCheckpoint | None) -> None:
        self.edits: dict[str, ItemEdit] = {}
        self.table_keys: dict[str, str] = {}
        self.slot_keys: dict[tuple[str, str], str] = {}
        self.stacks: dict[str, list[Stack]] = {}
        """By embedding. A plain tensor that stays one is not among them."""
        self._request = request
        self._items: Mapping[str, Item] = base.items if base else {}
        self._homes: Mapping[str, Home] = base.homes if base else {}
        self._names = (
            {f[len(base.path) + 1 :].partition("/")[0] for f in base.files} if base else ()
        )
        self._places = {
            array.tensor: (item, path)
            for item in self._items.values()
            for path, array in item.arrays.items()
        }
        self.left = list(dict.fromkeys(t.embedding for t in request.replaced if not t.plain))
        """The embeddings whose old stacks go."""
        for home in map(self._homes.__getitem__, self.left):
            self._edit(home.item).remove(home.leaves)
        for table in request.replaced:
            for slot in table.tensors if table.plain else table.external_slots:
                item, path = self._places[table.tensors[slot]]
                self._edit(item).remove([path])
        self._by_name = {(t.embedding, t.name): t for t in request.replaced}
        for stack in request.stacks:
            if not self._stays_in_place(stack):
                self.stacks.setdefault(stack.embedding, []).append(stack)
                request.warn_if_displaced(stack)
        for embedding, stacks in self.stacks.items():
            self._add(embedding, stacks)
        if base and not request.into:
            self._require_state_follows(base)
            for embedding in self.left:
                self._mend_mirrors(self._homes[embedding], self.stacks.get(embedding, []))

    def _edit(self, item: Item) -> ItemEdit:
        return self.edits.setdefault(item.name, ItemEdit(item))

    def _predecessor(self, table: EditedTable) -> Table | None:
        """The table of the base that this one replaces."""
        if self._request.into:
            return self._by_name.get((table.embedding, table.name))
        return table.source if self._request.base else None

    def _put_back(self, old: Table, matrix: Matrix) -> None:
        tensor = old.tensors[matrix.slot]
        item, path = self._places[tensor]
        self._edit(item).add(path, item.leaves[path], matrix, item.sharding(path))

    def _stays_in_place(self, stack: Stack) -> bool:
        """A plain tensor does, with the state that its optimizer keeps elsewhere."""
        table = stack.members[0][0]
        old = self._predecessor(table) if self._request.into or not self._request.key else None
        if not (old and old.plain) or stack.topology:
            return False
        if new_slots := set(table.slots) - old.external_slots:
            if not old.external_slots:
                return False
            raise RefusedError(
                f"The optimizer of table {old.name!r} has no place for {listing(new_slots)}. Leave "
                "out --optimizer."
            )
        for matrix in stack.matrices:
            self._put_back(old, matrix)
        key = self.table_keys[table.name] = old.tensors[PARAMETERS].key
        if table.name != old.name:
            self._request.remarks.changes.append(f"Table {table.name!r} stays at its key, {key!r}.")
        self.slot_keys |= {(table.name, slot): old.tensors[slot].key for slot in table.slots}
        return True

    def _own_matrices(self, stack: Stack) -> list[Matrix]:
        """Leaves the slots that an optimizer keeps for a stack with it, and gives the others."""
        olds = [old for table, _ in stack.members if (old := self._predecessor(table))]
        owned = [old for old in olds if old.external_slots and not old.plain]
        outside = [m for m in stack.matrices if owned and m.slot in owned[0].external_slots]
        if outside and {old.layout.stack for old in olds} != {stack.name}:
            raise RefusedError(
                f"An optimizer keeps {owned[0].tensors[outside[0].slot].key!r} for stack "
                f"{owned[0].layout.stack!r}, and would not find it for the new stack "
                f"{stack.name!r}. Keep the stacks as they are, with --stack or --layouts."
            )
        for matrix in outside:
            self._put_back(owned[0], matrix)
            key = owned[0].tensors[matrix.slot].key
            self.slot_keys |= {(table.name, matrix.slot): key for table, _ in stack.members}
        return [matrix for matrix in stack.matrices if matrix not in outside]

    def _add(self, embedding: str, stacks: Sequence[Stack]) -> None:
        home, empty = self._homes.get(embedding), _NO_SLOTS
        keras = is_for_keras(embedding, self._request.base)
        parents: list[Json] = []
        if home and embedding in self.left:
            item, path, new_keys = home.item, home.path, 0
            leaves = home.leaves
            parents = item.leaves[leaves[0]]["key_metadata"][: len(path)]
            unused = (item.leaves[at]["value_metadata"] for at in leaves if at not in item.arrays)
            empty = next(unused, empty)
        else:
            item, path = self._new_home(embedding, keras)
            new_keys = len(path)
        edit, above = self._edit(item), path[len(path) - new_keys :]
        for stack in stacks:
            matrices = self._own_matrices(stack)
            if keras and stack.topology and not self._request.into:
                require_buildable(stack, [m.slot for m in stack.matrices if m not in matrices])
            for matrix in matrices:
                names = (stack.name, *trees.below_stack(matrix.slot))
                if keras:
                    names = keras_trees.leaf(stack.name, matrix.slot, bool(stack.topology))
                if (*path, *names) in edit.leaves:
                    raise _occupied(embedding)
                leaf = trees.new_leaf(parents, (*above, *names), {})
                edit.add((*path, *names), leaf, matrix, home.sharding if home else None)
            if len(matrices) == 1 and not keras:
                names = (stack.name, trees.SLOT)
                edit.add((*path, *names), trees.new_leaf(parents, (*above, *names), empty))
        if keras:
            edit.move_mesh(path, stacks[0].topology.devices if stacks[0].topology else 1)

    def _new_home(self, embedding: str, keras: bool) -> tuple[Item, Path]:
        name, layer = trees.split_embedding(embedding, self._items)
        if name not in self._items and name in self._names:
            raise RefusedError(
                f"--key: {name!r} is in the checkpoint, and is not a tree of arrays."
            )
        item = self._items.get(name) or Item(name, dict(_NEW_ITEM))
        path = layer if keras else (*layer, *trees.NNX_TAIL)
        in_the_way = [at for at in self._edit(item).leaves if at[: len(path)] == path[: len(at)]]
        # A Keras layer keeps its stacks beside its other weights.
        if embedding in self._homes or any(not keras or len(at) <= len(path) for at in in_the_way):
            raise _occupied(embedding)
        return item, path

    def _require_state_follows(self, base: StepCheckpoint) -> None:
        optimizer_state.require_mirrors_alike(base.homes, self.left, self.stacks)
        accounted = {t.key for table in base.tables for t in table.all_tensors} | base.kept
        names, items = Names(base.tables), self._items.values()
        for stack in self._request.stacks:
            for table, layout in stack.members:
                old = table.source
                if not old or (old.plain and table.name not in self.table_keys):
                    continue
                if (
                    table.row_map
                    or replace(layout, name=old.name, stack=old.layout.stack) != old.layout
                ):
                    item, path = self._places[old.tensors[PARAMETERS]]
                    label = names.label(old)
                    optimizer_state.require_state_named(label, item, path, items, accounted)

    def _mend_mirrors(self, home: Home, stacks: Sequence[Stack]) -> None:
        """An Optax state that masks the tables out still has an empty leaf for each."""
        tail = home.path[-_MIRRORED_KEYS:]
        for item in self._items.values() if tail and not home.keras else ():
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


def _occupied(embedding: str) -> RefusedError:
    return RefusedError(
        f"The checkpoint already has something else at {embedding!r}. "
        "--key ITEM/PATH puts the tables elsewhere."
    )
