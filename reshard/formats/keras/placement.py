"""Puts new tables into the tree of a Keras file, and takes the old ones out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from reshard.containers.hdf5.tree import (
    OFF_SPARSECORE,
    VARS,
    Dataset,
    Tree,
    join,
    text_attribute,
    variable_path,
)
from reshard.conventions.keras_rs.names import ITERATION, OPTIMIZERS
from reshard.conventions.keras_rs.prediction import require_buildable
from reshard.errors import RefusedError, listing
from reshard.formats.keras.note import ATTRIBUTE, Note, NotedStack, NotedTable
from reshard.formats.keras.reader import KerasCheckpoint
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import DEFAULT_EMBEDDING, Checkpoint, Table
from reshard.model.output import WriteRequest
from reshard.model.target import EditedTable, Stack

_INTO = "Save the weights of the new model once, and pass that file as --into."


def rehome(tables: Sequence[EditedTable], source: Checkpoint, key: str | None) -> list[EditedTable]:
    """`key` is the path of a layer: the attribute that holds it, or `layers/CLASS_NAME`."""
    if isinstance(source, KerasCheckpoint):
        if key is not None:
            raise RefusedError(f"--key cannot move tables within a Keras file. {_INTO}")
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


class Placement:
    def __init__(self, request: WriteRequest, base: KerasCheckpoint | None) -> None:
        old = base.stored.tree if base else Tree({"": {}, VARS: {}})
        self.tree = Tree(dict(old.groups), dict(old.datasets))
        self.table_keys: dict[str, str] = {}
        self.matrix_keys: list[str] = []
        self.uses_step = False
        self.by_layer: dict[str, list[Stack]] = {}
        """The new stacks of each `DistributedEmbedding` that changes, sharded or not."""
        self._request, self._base = request, base
        self._note = Note(dict(base.note.stacks), list(base.note.tables)) if base else Note()
        self._homes = {(table.embedding, table.name): table for table in request.replaced}
        leaving = set(request.replaced)
        for stack in request.stacks:
            home = self._home(stack.members[0][0])
            if home and not home.layout.topology and not stack.topology:
                self._keep_in_place(stack, home)
                leaving.discard(home)
            else:
                self.by_layer.setdefault(stack.embedding, []).append(stack)
        for table in (table for table in request.replaced if table in leaving):
            self._take_out(table)
        for layer, stacks in self.by_layer.items():
            self._rebuild(layer, stacks)
        if self._note.stacks or self._note.tables:
            note = {ATTRIBUTE: text_attribute(self._note.serialize())}
            self.tree.groups[""] = {**self.tree.groups[""], **note}

    def _home(self, table: EditedTable) -> Table | None:
        """The table of the base whose place it takes."""
        if self._request.into:
            return self._homes[table.embedding, table.name]
        return table.source if self._base else None

    def _put(self, path: str, dataset: Dataset) -> None:
        parts = path.split("/")
        for depth in range(1, len(parts)):
            if (group := "/".join(parts[:depth])) in self.tree.datasets:
                raise RefusedError(f"{group!r} is a tensor, so no table can lie below it. {_INTO}")
            self.tree.groups.setdefault(group, {})
        self.tree.datasets[path] = dataset

    def _keep_in_place(self, stack: Stack, home: Table) -> None:
        table = stack.members[0][0]
        keys = {slot: tensor.key for slot, tensor in home.tensors.items()}
        if not (home.plain or home.external_slots):
            self._take_out_unsharded(home)
            self._put_unsharded(stack, keys[PARAMETERS].removesuffix(f"/{VARS}/0"))
            return
        if table.slots != home.slots or not self.tree.datasets.keys() >= set(keys.values()):
            raise RefusedError(
                f"The slots of table {table.name!r} would change, but Keras keeps them in the "
                f"numbered list of the model's optimizer. {_INTO}"
            )
        self.table_keys[table.name] = keys[PARAMETERS]
        if table.name != home.name:
            self._request.remarks.changes.append(
                f"Table {table.name!r} stays at {keys[PARAMETERS]!r}, and its layer keeps its name."
            )
        for matrix in stack.matrices:
            self._put(keys[matrix.slot], Dataset.of(matrix))

    def _take_out(self, table: Table) -> None:
        if table.plain or (table.external_slots and not table.layout.topology):
            raise RefusedError(
                f"Table {table.name!r} is a layer of its own, which Keras finds by its position, "
                f"so it can be neither dropped nor put on SparseCore in this file. {_INTO}"
            )
        if table.layout.topology:
            self.by_layer.setdefault(table.embedding, [])
            return
        layer = self._take_out_unsharded(table)
        for group in [at for at in self.tree.groups if f"{at}/".startswith(f"{layer}/")]:
            del self.tree.groups[group]
        if not any(at.embedding == table.embedding and at.topology for at in self._request.stacks):
            self._request.remarks.warnings.append(
                f"The other tables of {table.embedding!r} keep their positions in the file, so a "
                f"layer without {table.name!r} may not find them. {_INTO}"
            )

    def _take_out_unsharded(self, table: Table) -> str:
        key = table.tensors[PARAMETERS].key
        self._note.tables = [at for at in self._note.tables if at.keys[PARAMETERS] != key]
        for tensor in table.tensors.values():
            self.tree.datasets.pop(tensor.key, None)
        return key.removesuffix(f"/{VARS}/0")

    def _rebuild(self, layer: str, stacks: Sequence[Stack]) -> None:
        old = self._base.layers.get(layer) if self._base else None
        datasets = self.tree.datasets
        sharded = [stack for stack in stacks if stack.topology]
        self._note.stacks.pop(layer, None)
        # Off SparseCore the layer has no count of steps, so that waits where Keras does not look.
        waiting = join(layer, ITERATION)
        if old:
            self._require_all_state_moves(layer)
            for matrix in old.matrices:
                del datasets[matrix.key]
            last = [datasets.pop(tensor.key) for tensor in (old.iteration, *old.after)]
        elif self._base and waiting not in datasets and not self._holds_only_ours(layer):
            names = [layout.name for stack in stacks for layout in stack.layouts]
            raise RefusedError(f"The model has no layer that could hold {listing(names)}. {_INTO}")
        else:
            last = [datasets.pop(waiting)] if waiting in datasets else []
        if sharded:
            matrices = self._matrices(layer, sharded)
            variables = [*matrices, *(last or [self._new_iteration(sharded)])]
            for index, dataset in enumerate(variables, len(old.before) if old else 0):
                self._put(variable_path(layer, index), dataset)
        elif last[1:]:
            raise RefusedError(f"{layer!r} has variables of its own after its stacks. {_INTO}")
        elif last:
            self._put(waiting, last[0])
        self._unshard(layer, [stack for stack in stacks if not stack.topology])

    def _holds_only_ours(self, layer: str) -> bool:
        assert self._base
        return any(noted.layer == layer for noted in self._base.note.tables)

    def _require_all_state_moves(self, layer: str) -> None:
        assert self._base
        shapes = {matrix.shape for matrix in self._base.layers[layer].matrices}
        state = [tensor.key for tensor in self._base.unclaimed if tensor.shape in shapes]
        if state and not self._request.into:
            raise RefusedError(
                f"The model's optimizer keeps {listing(state)} for the stacks of {layer!r}, and "
                "their rows would not move. Name each with --slot TABLE:SLOT=KEY, or with --keep "
                "KEY if it is no stack's."
            )

    def _matrices(self, layer: str, stacks: Sequence[Stack]) -> list[Dataset]:
        if "{table}" in (self._request.key or "") and not self._base:
            raise RefusedError("--key with {table} is for --to unsharded: one layer holds stacks.")
        found = []
        for stack in sorted(stacks, key=lambda stack: min(at.name for at in stack.layouts)):
            matrices = {matrix.slot: Dataset.of(matrix) for matrix in stack.matrices}
            external = self._external_keys(stack)
            for slot, key in external.items():
                self._put(key, matrices[slot])
            optimizer = require_buildable(stack, external.keys())
            self._note.stacks.setdefault(layer, []).append(NotedStack(stack.layouts, optimizer))
            found += [matrices[slot] for slot in (PARAMETERS, *OPTIMIZERS[optimizer])]
        return found

    def _external_keys(self, stack: Stack) -> dict[str, str]:
        """Where the model's optimizer keeps state for this stack, which only it can have had."""
        homes = [home for table, _ in stack.members if (home := self._home(table))]
        keys = {slot: home.tensors[slot].key for home in homes for slot in home.external_slots}
        old = {(home.embedding, home.layout.stack) for home in homes}
        before = {t for t in self._request.replaced if (t.embedding, t.layout.stack) in old}
        if keys and (
            len(old) > 1 or before != set(homes) or keys.keys() - stack.members[0][0].slots
        ):
            raise RefusedError(
                f"The model's optimizer keeps {listing(keys.values())} in a numbered list, so "
                f"stack {stack.name!r} must keep its tables and slots. {_INTO}"
            )
        return keys

    def _new_iteration(self, stacks: Sequence[Stack]) -> Dataset:
        self.uses_step = True
        request = self._request
        step = request.step if request.step_is_given else 0
        if not request.step_is_given:
            request.remarks.assumptions.append(
                f"The layer {stacks[0].embedding!r} counts its steps from 0, for Adam and for "
                "schedules of the learning rate (--step)."
            )
        return Dataset((), np.dtype("float32"), None, value=np.float32(step))

    def _unshard(self, layer: str, stacks: Sequence[Stack]) -> None:
        """Off SparseCore, each feature has a numbered layer, and a table lies at its first."""
        if not stacks:
            return
        request = self._request
        if request.key is not None and "{table}" in request.key:
            for stack in stacks:
                self._put_unsharded(stack, request.key.strip("/").replace("{table}", stack.name))
            return
        container = join(layer, OFF_SPARSECORE)
        if any(key.startswith(f"{container}/") for key in self.tree.datasets):
            raise RefusedError(f"{layer!r} already has tables off SparseCore. {_INTO}")
        config = self._base.keras_layers.get(layer) if self._base else None
        sources = {stack: stack.members[0][0].source for stack in stacks}
        names = {source.name: stack.name for stack, source in sources.items() if source}
        features = [names[name] for name in config.features if name in names] if config else []
        if rest := sorted({stack.name for stack in stacks} - set(features)):
            features += rest
            request.remarks.assumptions.append(
                f"The features of {layer!r}, sorted by their keys, look up one table each, in the "
                f"order {listing(features)}. Keras finds tables by that order alone (--into)."
            )
        for stack in stacks:
            position = features.index(stack.name)
            suffix = f"_{position}" if position else ""
            self._put_unsharded(stack, f"{container}/embed_reduce{suffix}")

    def _put_unsharded(self, stack: Stack, layer: str) -> None:
        keys = {matrix.slot: join(layer, "slots", matrix.slot) for matrix in stack.matrices}
        keys[PARAMETERS] = variable_path(layer, 0)
        if keys[PARAMETERS] in self.tree.datasets:
            raise RefusedError(f"Two tables would be the layer {layer!r}. --rename one of them.")
        for matrix in stack.matrices:
            self._put(keys[matrix.slot], Dataset.of(matrix))
        self.tree.groups[join(layer, VARS)] = {"name": text_attribute(stack.name)}
        self._note.tables.append(NotedTable(stack.embedding, stack.name, keys))
        self.matrix_keys += keys.values()
        if len(keys) > 1:
            self._request.remarks.warnings.append(
                "The slots are stored beside their tables, where Keras does not load them: off "
                "SparseCore, the model's optimizer has them. --drop-slots leaves them out."
            )
