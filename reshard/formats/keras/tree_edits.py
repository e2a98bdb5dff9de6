"""Puts new tables and tensors into the tree of a Keras file, and takes the old ones out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from reshard.containers.hdf5.tree import VARS, Dataset, Tree, join, layer_of, variable_path
from reshard.conventions.keras_rs.names import ITERATION, OFF_SPARSECORE
from reshard.conventions.keras_rs.numbered_variables import DescribedStack
from reshard.conventions.keras_rs.stacking import require_buildable
from reshard.errors import RefusedError, listing
from reshard.formats.keras.note import ATTRIBUTE, HISTORY, Note, NotedTable
from reshard.formats.keras.reader import KerasCheckpoint
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import DEFAULT_EMBEDDING, Checkpoint, Table
from reshard.model.output import Rows, WriteRequest
from reshard.model.target import EditedTable, Matrix, Stack
from reshard.remarks import keras as kinds
from reshard.remarks.keras import INTO_ADVICE


def rehome(tables: Sequence[EditedTable], source: Checkpoint, key: str | None) -> list[EditedTable]:
    """Moves tables to the layer at `key`: the attribute that holds it, or `layers/CLASS_NAME`."""
    if isinstance(source, KerasCheckpoint):
        if key is not None:
            raise RefusedError(f"--key cannot move tables within a Keras file. {INTO_ADVICE}")
        return list(tables)
    if key is not None and not {"", ".", "..", VARS}.isdisjoint(key.strip("/").split("/")):
        raise RefusedError(
            f"--key {key}: in a Keras file, give the path of the layer, such as "
            f"{DEFAULT_EMBEDDING} for a model's attribute of that name."
        )
    if key is not None and "{table}" not in key:
        return [replace(table, embedding=key.strip("/")) for table in tables]
    several = len({table.embedding for table in tables}) > 1
    return [replace(t, embedding=(several and t.embedding) or DEFAULT_EMBEDDING) for t in tables]


class TreeEditor:
    """Makes the `tree` of the result from that of the base."""

    def __init__(self, request: WriteRequest, base: KerasCheckpoint | None) -> None:
        old = base.stored.tree if base else Tree({"": {}, VARS: {}})
        self.tree = Tree(dict(old.groups), dict(old.datasets))
        self.table_keys: dict[str, str] = {}
        self.matrix_keys: list[str] = []
        self.uses_step = False
        self.by_layer: dict[str, list[Stack]] = {}
        """The new stacks of each `DistributedEmbedding` that changes, sharded or not."""
        self._request, self._base, self._remarks = request, base, request.remarks
        self._note = Note(dict(base.note.stacks), dict(base.note.tables)) if base else Note()
        self._ours = {table.layer for table in self._note.tables.values()}
        self._put_other_tensors()
        leaving = dict.fromkeys(request.replaced)
        for stack in request.stacks:
            replaced = stack.first.replaces
            if replaced and not replaced.layout.topology and not stack.topology:
                self._rewrite_in_place(stack, replaced)
                leaving.pop(replaced, None)
            else:
                self.by_layer.setdefault(stack.embedding, []).append(stack)
        self._take_out(list(leaving))
        self._require_followers_stay()
        for layer, stacks in self.by_layer.items():
            self._rebuild(layer, stacks)
        self.tree.set_attribute("", ATTRIBUTE, self._note.serialize())
        self.tree.set_attribute("", HISTORY, request.history)

    def _put(self, path: str, dataset: Dataset) -> None:
        parts = path.split("/")
        for depth in range(1, len(parts)):
            if (group := "/".join(parts[:depth])) in self.tree.datasets:
                raise RefusedError(
                    f"{group!r} is a tensor, so no table can lie below it. {INTO_ADVICE}"
                )
            self.tree.groups.setdefault(group, {})
        self.tree.datasets[path] = dataset

    def _put_other_tensors(self) -> None:
        layers = self._base.layers.values() if self._base else ()
        paths = {key: t.key for layer in layers for key, t in layer.lasting_keys.items()}
        for key, new in self._request.put.items():
            self._put(paths.get(key, key), Dataset.of(new.shape, new.dtype, new.data))

    def _require_followers_stay(self) -> None:
        """Refuses to remove a tensor from the middle of a list, where Keras goes by position."""
        request = self._request
        own = {tensor.key for table in request.replaced for tensor in table.tensors.values()}
        if keys := sorted(request.removed - own - request.put.keys()):
            raise RefusedError(
                f"{listing(keys)} would be left out, but Keras finds variables by their position "
                f"in a list. {INTO_ADVICE}"
            )

    def _rewrite_in_place(self, stack: Stack, replaced: Table) -> None:
        """Writes an unsharded table and its slots at the keys of the table that it replaces."""
        table = stack.first
        keys = {slot: tensor.key for slot, tensor in replaced.tensors.items()}
        if not (replaced.plain or replaced.external_slots):
            self._put_unsharded(stack, self._take_out_unsharded(replaced))
            return
        if table.slots != replaced.slots or not all(k in self.tree.datasets for k in keys.values()):
            raise RefusedError(
                f"The slots of table {table.name!r} would change, but Keras keeps them in the "
                f"numbered list of the model's optimizer. {INTO_ADVICE}"
            )
        layer = layer_of(keys[PARAMETERS])
        if table.is_widened and (own := [key for key in table.followers if layer_of(key) == layer]):
            raise RefusedError(
                f"Table {table.name!r} cannot be widened here, since {listing(own)} of its layer "
                f"would keep the old width. {INTO_ADVICE}"
            )
        self.table_keys[table.name] = keys[PARAMETERS]
        if table.name != replaced.name:
            self._remarks.add(kinds.KEY_STAYS(table=table.name, tensor=keys[PARAMETERS]))
        for matrix in stack.matrices:
            self._put(keys[matrix.slot], _dataset(matrix))

    def _take_out(self, tables: Sequence[Table]) -> None:
        """Removes unsharded tables with their layers, and marks stacked layers for rebuilding."""
        on_sparsecore = {stack.embedding for stack in self._request.stacks if stack.topology}
        emptied = set()
        for table in tables:
            if table.plain or (table.external_slots and not table.layout.topology):
                raise RefusedError(
                    f"Table {table.name!r} is a layer of its own, which Keras finds by its "
                    "position, so it can be neither dropped nor put on SparseCore in this file. "
                    + INTO_ADVICE
                )
            if table.layout.topology:
                self.by_layer.setdefault(table.embedding, [])
                continue
            emptied.add(self._take_out_unsharded(table))
            if table.embedding not in on_sparsecore:
                self._remarks.add(kinds.POSITIONS_STAY(layer=table.embedding, table=table.name))
        for group in list(self.tree.groups):
            if group in emptied or group.rpartition("/")[0] in emptied:
                del self.tree.groups[group]

    def _take_out_unsharded(self, table: Table) -> str:
        """Removes a table that we wrote, with its slots. Returns the path of its layer."""
        key = table.tensors[PARAMETERS].key
        self._note.tables.pop(key, None)
        for tensor in table.tensors.values():
            self.tree.datasets.pop(tensor.key, None)
        return layer_of(key)

    def _rebuild(self, layer: str, stacks: Sequence[Stack]) -> None:
        """Gives a `DistributedEmbedding` its new list of variables, and its unsharded tables."""
        old = self._base.layers.get(layer) if self._base else None
        datasets = self.tree.datasets
        sharded = [stack for stack in stacks if stack.topology]
        self._note.stacks.pop(layer, None)
        # Off SparseCore the layer has no count of steps, so that waits where Keras does not look.
        waiting = join(layer, ITERATION)
        if old:
            for matrix in old.matrices:
                del datasets[matrix.key]
            last = [datasets.pop(tensor.key) for tensor in (old.iteration, *old.after)]
        elif self._base and waiting not in datasets and layer not in self._ours:
            names = [layout.name for stack in stacks for layout in stack.layouts]
            raise RefusedError(
                f"The model has no layer that could hold {listing(names)}. {INTO_ADVICE}"
            )
        else:
            last = [datasets.pop(waiting)] if waiting in datasets else []
        if sharded:
            variables = [*self._matrices(layer, sharded), *(last or [self._new_iteration(layer)])]
            for index, dataset in enumerate(variables, len(old.before) if old else 0):
                self._put(variable_path(layer, index), dataset)
        elif last[1:]:
            raise RefusedError(
                f"{layer!r} has variables of its own after its stacks. {INTO_ADVICE}"
            )
        elif last:
            self._put(waiting, last[0])
        self._unshard(layer, [stack for stack in stacks if not stack.topology])

    def _matrices(self, layer: str, stacks: Sequence[Stack]) -> list[Dataset]:
        """Returns the stacks and their slots in the order of the layer's list, and notes them."""
        templates = (self._request.key_for(t.name) or "" for stack in stacks for t in stack.layouts)
        if not self._base and any("{table}" in template for template in templates):
            raise RefusedError("--key with {table} is for --to unsharded: one layer holds stacks.")
        found = []
        for stack in sorted(stacks, key=lambda stack: min(table.name for table in stack.layouts)):
            matrices = {matrix.slot: _dataset(matrix) for matrix in stack.matrices}
            external = self._external_keys(stack)
            for slot, key in external.items():
                self._put(key, matrices[slot])
            described = DescribedStack(stack.layouts, require_buildable(stack, external.keys()))
            self._note.stacks.setdefault(layer, []).append(described)
            found += [matrices[slot] for slot in described.slots]
        return found

    def _external_keys(self, stack: Stack) -> dict[str, str]:
        """Returns the key of each slot that the model's optimizer keeps for a stack."""
        replaced = [table.replaces for table in stack.tables if table.replaces]
        keys = {slot: old.tensors[slot].key for old in replaced for slot in old.external_slots}
        if not keys:
            return keys
        weights = replaced[0].tensors[PARAMETERS]
        stored = {old for old in self._request.replaced if old.tensors[PARAMETERS] is weights}
        if stored != set(replaced) or keys.keys() - stack.first.slots:
            raise RefusedError(
                f"The model's optimizer keeps {listing(keys.values())} in a numbered list, so "
                f"stack {stack.name!r} must keep its tables and slots. {INTO_ADVICE}"
            )
        return keys

    def _new_iteration(self, layer: str) -> Dataset:
        self.uses_step = True
        step = self._request.step if self._request.step_is_given else 0
        if not self._request.step_is_given:
            self._remarks.add(kinds.STEPS_FROM_ZERO(layer=layer))
        return Dataset((), np.dtype("float32"), None, value=np.float32(step))

    def _unshard(self, layer: str, stacks: Sequence[Stack]) -> None:
        """Writes each table at its own `--key`, or else as keras-rs stores it off SparseCore."""
        request, unplaced = self._request, []
        for stack in stacks:
            key = request.key_for(stack.name) or ""
            if "{table}" in key or stack.name in request.table_keys:
                self._put_unsharded(stack, key.strip("/").replace("{table}", stack.name))
            else:
                unplaced.append(stack)
        if unplaced:
            self._put_off_sparsecore(layer, unplaced)

    def _put_off_sparsecore(self, layer: str, stacks: Sequence[Stack]) -> None:
        """Puts each table in the numbered layer of the first feature that looks it up."""
        container = join(layer, OFF_SPARSECORE)
        if container in self.tree.groups and any(
            key.startswith(f"{container}/") for key in self.tree.datasets
        ):
            raise RefusedError(f"{layer!r} already has tables off SparseCore. {INTO_ADVICE}")
        config = self._base.keras_layers.get(layer) if self._base else None
        sources = {stack: stack.first.source for stack in stacks}
        names = {source.name: stack.name for stack, source in sources.items() if source}
        features = [names[name] for name in config.features if name in names] if config else []
        if rest := sorted({stack.name for stack in stacks} - set(features)):
            features += rest
            self._remarks.add(kinds.FEATURE_ORDER(layer=layer, tables=features))
        first = {name: position for position, name in reversed(list(enumerate(features)))}
        for stack in stacks:
            suffix = f"_{first[stack.name]}" if first[stack.name] else ""
            self._put_unsharded(stack, f"{container}/embed_reduce{suffix}")

    def _put_unsharded(self, stack: Stack, layer: str) -> None:
        keys = {matrix.slot: join(layer, "slots", matrix.slot) for matrix in stack.matrices}
        keys[PARAMETERS] = variable_path(layer, 0)
        if keys[PARAMETERS] in self.tree.datasets:
            raise RefusedError(f"Two tables would be the layer {layer!r}. --rename one of them.")
        for matrix in stack.matrices:
            self._put(keys[matrix.slot], _dataset(matrix))
        self.tree.set_attribute(join(layer, VARS), "name", stack.name)
        self._note.tables[keys[PARAMETERS]] = NotedTable(stack.embedding, stack.name, keys)
        self.matrix_keys += keys.values()
        if len(keys) > 1:
            self._remarks.add(kinds.SLOTS_NOT_LOADED())


def _dataset(matrix: Matrix) -> Dataset:
    return Dataset.of(matrix.shape, matrix.dtype, Rows(matrix, 0, matrix.shape[0]))
