"""Puts new stacks and tensors into the trees of a step, and takes the old ones out."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest

from reshard.containers.orbax import shardings
from reshard.containers.orbax.item_writer import NewArray
from reshard.containers.orbax.items import Item
from reshard.containers.orbax.stored import Json, TreePath
from reshard.containers.orbax.writer import StepEdit
from reshard.conventions.jax import trees
from reshard.conventions.keras_rs import orbax_trees as keras_trees
from reshard.conventions.keras_rs.stacking import require_buildable
from reshard.errors import RefusedError, listing
from reshard.formats.orbax.homes import Home, is_for_keras, split_embedding
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.formats.orbax.state import require_mirrors_alike
from reshard.layout.optimizers import PARAMETERS
from reshard.model.output import NewTensor, WriteRequest
from reshard.model.target import Matrix, Stack
from reshard.remarks.jax import STAYS_AT_KEY

_NEW_ITEM = {"use_ocdbt": True, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}


class TreeEdits:
    """Works out the `edit` of the step's trees that a request calls for."""

    def __init__(self, request: WriteRequest, base: StepCheckpoint | None) -> None:
        self.edit = StepEdit(base.stored if base else None)
        self.table_keys: dict[str, str] = {}
        self.slot_keys: dict[tuple[str, str], str] = {}
        self.stacks: dict[str, list[Stack]] = {}
        """The new stacks by embedding. A plain tensor that stays at its key is not among them."""
        self.vacated = list(dict.fromkeys(t.embedding for t in request.replaced if not t.plain))
        """The embeddings whose old stacks go."""
        self.homes: Mapping[str, Home] = base.homes if base else {}
        self._request = request
        self._items: Mapping[str, Item] = base.items if base else {}
        self._places = base.stored.places if base else {}
        for home in (self.homes[embedding] for embedding in self.vacated):
            self.edit.of(home.item).remove(home.leaves)
        for item, path in (self._places[key] for key in sorted(request.removed)):
            self.edit.of(item).remove([path])
        for key, tensor in request.put.items():
            self._put(key, tensor)
        for stack in request.stacks:
            if not self._rewrite_in_place(stack):
                self.stacks.setdefault(stack.embedding, []).append(stack)
                request.warn_if_displaced(stack)
        for embedding, stacks in self.stacks.items():
            self._add_embedding(embedding, stacks)
        if base and not request.into:
            require_mirrors_alike(self.homes, self.vacated, self.stacks)
            for embedding in self.vacated:
                self._mend_masked_state(self.homes[embedding], self.stacks.get(embedding, []))

    def _put(self, key: str, contents: Matrix | NewTensor) -> None:
        """Stores new contents in place of the array that the base has at `key`."""
        if key not in self._places:
            raise RefusedError(
                f"{key!r} is not an array of an Orbax tree, so it cannot be changed."
            )
        item, path = self._places[key]
        sharding = item.sharding(path)
        if isinstance(contents, Matrix) and contents.topology:
            sharding = shardings.over_devices(contents.topology.devices, sharding)
        self.edit.of(item).replace(path, NewArray.of(contents), sharding)

    def _rewrite_in_place(self, stack: Stack) -> bool:
        """Rewrites a plain table and its slots at their old keys. Returns whether it did."""
        table = stack.first
        is_sent_elsewhere = self._request.key_for(table.name) and not self._request.into
        old = None if is_sent_elsewhere else table.replaces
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
            self._put(old.tensors[matrix.slot].key, matrix)
        key = self.table_keys[table.name] = old.tensors[PARAMETERS].key
        if table.name != old.name:
            self._request.remarks.add(STAYS_AT_KEY(table=table.name, tensor=key))
        self.slot_keys |= {(table.name, slot): old.tensors[slot].key for slot in table.slots}
        return True

    def _put_external_slots(self, stack: Stack) -> list[str]:
        """Rewrites the slots that an optimizer keeps for a stack at their keys, and names them."""
        olds = [table.replaces for table in stack.tables if table.replaces]
        owner = next((old for old in olds if old.external_slots and not old.plain), None)
        external = [m for m in stack.matrices if owner and m.slot in owner.external_slots]
        for matrix in external:
            assert owner
            key = owner.tensors[matrix.slot].key
            if {old.layout.stack for old in olds} != {stack.name}:
                raise RefusedError(
                    f"An optimizer keeps {key!r} for stack {owner.layout.stack!r}, and would not "
                    f"find it for the new stack {stack.name!r}. Keep the stacks as they are, with "
                    "--stack or --layouts."
                )
            self._put(key, matrix)
            self.slot_keys |= {(table.name, matrix.slot): key for table in stack.tables}
        return [matrix.slot for matrix in external]

    def _add_embedding(self, embedding: str, stacks: Sequence[Stack]) -> None:
        home, keras = self.homes.get(embedding), is_for_keras(embedding, self.homes)
        parents: list[Json] = []
        empty = trees.NO_SLOTS
        if home and embedding in self.vacated:
            item, holder, leaves = home.item, home.path, home.leaves
            parents = item.leaves[leaves[0]]["key_metadata"][: len(holder)]
            unused = (item.leaves[path] for path in leaves if path not in item.arrays)
            empty = next((leaf["value_metadata"] for leaf in unused), empty)
        else:
            item, holder = self._new_home(embedding, keras)
        edit, topology = self.edit.of(item), stacks[0].topology
        old_sharding = home.sharding if home and home.devices else None
        for stack in stacks:
            external = self._put_external_slots(stack)
            if keras and stack.topology and not self._request.into:
                require_buildable(stack, external)
            devices = stack.topology.devices if stack.topology else None
            sharding = shardings.over_devices(devices, old_sharding) if devices else None
            matrices = [matrix for matrix in stack.matrices if matrix.slot not in external]
            for names, matrix in zip_longest(_leaf_names(stack, matrices, keras), matrices):
                path = (*holder, *names)
                if path in edit.leaves:
                    raise _occupied(embedding)
                leaf = trees.new_leaf(parents, path[len(parents) :], {} if matrix else empty)
                edit.add_leaf(path, leaf, path if keras else (*holder, stack.name))
                if matrix:
                    edit.fill(path, NewArray.of(matrix), sharding)
        if keras:
            # Keras restores with no target, so the layer's other arrays must name the new devices.
            edit.move_mesh(holder, keras_trees.MESH_AXIS, topology.devices if topology else 1)

    def _new_home(self, embedding: str, keras: bool) -> tuple[Item, TreePath]:
        name, layer = split_embedding(embedding, self._items)
        files = self.edit.base.files if self.edit.base else ()
        if name not in self._items and any(file.partition("/")[0] == name for file in files):
            raise RefusedError(
                f"--key: {name!r} is in the checkpoint, and is not a tree of arrays."
            )
        item = self._items.get(name) or Item(name, dict(_NEW_ITEM))
        holder = layer if keras else (*layer, *trees.NNX_TAIL)
        leaves = self.edit.of(item).leaves
        in_the_way = [path for path in leaves if path[: len(holder)] == holder[: len(path)]]
        # A Keras layer keeps its stacks beside its other weights.
        blocked = any(not keras or len(path) <= len(holder) for path in in_the_way)
        if embedding in self.homes or blocked:
            raise _occupied(embedding)
        return item, holder

    def _mend_masked_state(self, home: Home, stacks: Sequence[Stack]) -> None:
        """Gives an Optax state that masks the tables out an empty leaf for each new array."""
        for item in () if home.keras else self._items.values():
            for mirror, old in trees.find_masked(item, home.path, home.paths).items():
                leaf = item.leaves[next((path for path in old if path[-1] == trees.TABLE), old[0])]
                parents, value = leaf["key_metadata"][: len(mirror)], leaf["value_metadata"]
                new: list[TreePath] = [(stack.name,) for stack in stacks]
                if len(old[0]) > len(mirror) + 1:
                    new = [names for s in stacks for names in _leaf_names(s, s.matrices, False)]
                if {(*mirror, *names) for names in new} == set(old):
                    continue
                edit = self.edit.of(item)
                edit.remove(old)
                for names in new:
                    empty = trees.new_leaf(parents, names, value)
                    edit.add_leaf((*mirror, *names), empty, (*mirror, names[0]))


def _leaf_names(stack: Stack, matrices: Sequence[Matrix], keras: bool) -> list[TreePath]:
    """Returns the keys that lead from a home to each matrix, and last to any empty leaf."""
    slots = [matrix.slot for matrix in matrices]
    if keras:
        return [keras_trees.below_layer(stack.name, slot, bool(stack.topology)) for slot in slots]
    return [(stack.name, *below) for below in trees.below_stack(slots)]


def _occupied(embedding: str) -> RefusedError:
    return RefusedError(
        f"The checkpoint already has something else at {embedding!r}. "
        "--key ITEM/PATH puts the tables elsewhere."
    )
