"""Decides who keeps each slot of a rewritten checkpoint, so that the job finds it again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from reshard.conventions.tensorflow import graph as graphs
from reshard.conventions.tensorflow.checkpoint import BundleCheckpoint
from reshard.conventions.tensorflow.slots import KERAS_NAMES, KERAS_OPTIMIZERS, OptimizerSlot
from reshard.errors import RefusedError
from reshard.layout import optimizers
from reshard.model.checkpoint import Table
from reshard.model.output import WriteRequest
from reshard.model.target import EditedTable, Stack
from reshard.remarks import tensorflow as said

Keeper = OptimizerSlot | str | None
"""An optimizer in the object graph, a key that must not change, or None for the embedding."""


class SlotKeepers:
    def __init__(self, request: WriteRequest, base: BundleCheckpoint | None) -> None:
        self._request, self._base = request, base
        self._keys_taken: Counter[str] = Counter()
        self._altered = self._altered_embeddings()
        self._warn_of_shifted_lists()

    def of(self, stack: Stack) -> tuple[Mapping[str, Keeper], bool]:
        """Returns the keeper of each slot, and whether the table stays a plain tensor."""
        first = stack.first
        successors = [(t, replaced) for t, _ in stack.members if (replaced := t.replaces)]
        if not successors:
            return self._like_a_peer(first), False
        keepers = self._old_keepers(*successors[0])
        for table, replaced in successors[1:]:
            if self._old_keepers(table, replaced) != keepers:
                raise RefusedError(
                    f"Tables {successors[0][0].name!r} and {table.name!r} cannot share stack "
                    f"{stack.name!r}, since different objects keep their slots. Keep them apart "
                    "with --no-stacking, or leave the slots behind with --drop-slots."
                )
        replaced = successors[0][1]
        if stack.topology and not replaced.layout.topology:
            self._check_for_sparsecore(replaced, keepers)
        moves = not self._request.into and self._request.key_for(first.name) is not None
        stays = replaced.plain and not (moves or stack.topology or None in keepers.values())
        for slot, keeper in keepers.items():
            if isinstance(keeper, str) and not self._keeps_key(
                keeper, stack, replaced, stays, moves
            ):
                keepers[slot] = None
                tables = [table.name for table, _ in successors]
                self._request.remarks.add(
                    said.SLOT_TO_EMBEDDING(slot=slot, tables=tables, embedding=stack.embedding)
                )
        return keepers, stays

    def _check_for_sparsecore(self, replaced: Table, keepers: Mapping[str, Keeper]) -> None:
        """Raises if a table that enters SparseCore has the slots of more than one optimizer."""
        paths = {o.optimizer_path for o in keepers.values() if isinstance(o, OptimizerSlot)}
        if len(paths) + (None in keepers.values()) > 1:
            own = optimizers.identify(slot for slot, keeper in keepers.items() if keeper is None)
            raise RefusedError(
                f"Table {replaced.name!r} has the slots of two optimizers, one of them at "
                f"{min(paths)!r}, and a SparseCore table has only one. Name the job's, as with "
                f"--optimizer {own or 'adagrad'}."
            )
        self._request.remarks.extend(said.SAME_KERAS_OPTIMIZER(path=path) for path in paths)

    def _old_keepers(self, table: EditedTable, replaced: Table) -> dict[str, Keeper]:
        """Returns who kept each slot. A new optimizer takes the place of a legacy Keras one."""
        assert self._base
        state, stored = self._base.optimizer_state, dict[str, Keeper]()
        for slot in replaced.slots:
            key = replaced.tensors[slot].key
            stored[slot] = state.in_graph.get(key, key) if slot in replaced.external_slots else None
        if set(table.slots) == stored.keys() or not table.slots:
            return {slot: stored[slot] for slot in table.slots}
        distinct = {
            replace(keeper, name="") if isinstance(keeper, OptimizerSlot) else None
            for keeper in stored.values()
        }
        only = distinct.pop() if len(distinct) == 1 else None
        if only and optimizers.identify(table.slots) in KERAS_OPTIMIZERS:
            self._request.remarks.add(said.NEW_KERAS_OPTIMIZER(path=only.optimizer_path))
            return {slot: replace(only, name=KERAS_NAMES[slot]) for slot in table.slots}
        named = {s: o for s, o in stored.items() if isinstance(o, str) and o not in state.in_lists}
        return {slot: named.get(slot) for slot in table.slots}

    def _like_a_peer(self, table: EditedTable) -> Mapping[str, Keeper]:
        """Returns the keepers of an added table's slots, which are those of its neighbours."""
        peers = (
            replaced for replaced in self._request.replaced if replaced.embedding == table.embedding
        )
        peer = min(
            peers, key=lambda replaced: (replaced.slots != table.slots, replaced.name), default=None
        )
        keepers = self._old_keepers(table, peer) if peer else dict.fromkeys(table.slots)
        return {
            s: keeper if isinstance(keeper, OptimizerSlot) else None
            for s, keeper in keepers.items()
        }

    def _keeps_key(self, key: str, stack: Stack, replaced: Table, stays: bool, moves: bool) -> bool:
        """Returns whether a slot stays at its key. It cannot if its optimizer loses the table.

        Raises if the optimizer would still train the table, and could no longer find the slot.
        """
        assert self._base
        if replaced.plain or self._request.into:
            return stays or self._request.into
        if optimizer := self._base.optimizer_state.in_lists.get(key):
            # Such an optimizer cannot train a SparseCore table.
            if stack.topology or moves:
                return False
            if replaced.embedding in self._altered:
                raise RefusedError(
                    f"Optimizer {optimizer!r} finds its state by position, and adding, dropping or "
                    f"renaming a table of {replaced.embedding!r} changes the positions. Leave the "
                    "slots behind with --drop-slots, and restore without that optimizer."
                )
            return True
        self._keys_taken[key] += 1
        old = replaced.layout.stack
        renamed = stack.name != old and graphs.escape(old) in key.removesuffix(graphs.VALUE_SUFFIX)
        if renamed or self._keys_taken[key] > 1:
            raise RefusedError(
                f"{key!r} is a slot of stack {old!r}, which the target does not have, so whatever "
                "owns that tensor would not find it. Keep the stack as it is, or leave the slots "
                "behind with --drop-slots."
            )
        return True

    def _altered_embeddings(self) -> set[str]:
        """Returns the embeddings that gain, lose or rename a table."""
        before = {(table.embedding, table.name, table) for table in self._request.replaced}
        after = {
            (table.embedding, table.name, table.replaces)
            for stack in self._request.stacks
            for table, _ in stack.members
        }
        return {embedding for embedding, _, _ in before ^ after}

    def _warn_of_shifted_lists(self) -> None:
        listed = self._base.optimizer_state.in_lists if self._base else {}
        stacks = self._request.stacks
        unsharded = {t.replaces for s in stacks if not s.topology for t, _ in s.members}
        for table in self._request.replaced:
            if table not in unsharded or (table.embedding in self._altered and not table.plain):
                self._request.remarks.extend(
                    said.STATE_BY_POSITION(path=listed[tensor.key])
                    for tensor in table.all_tensors
                    if tensor.key in listed
                )
