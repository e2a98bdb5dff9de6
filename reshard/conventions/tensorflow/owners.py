"""Decides who keeps each slot of a rewritten checkpoint, so that the job finds it again."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

from reshard.conventions.tensorflow import graph as graphs
from reshard.conventions.tensorflow.slots import KERAS_NAMES, OptimizerSlot
from reshard.errors import RefusedError, listing
from reshard.formats.tensorflow.reader import BundleCheckpoint
from reshard.layout import optimizers
from reshard.model.checkpoint import Table
from reshard.model.output import WriteRequest
from reshard.model.target import EditedTable, Stack

Owner = OptimizerSlot | str | None
"""An optimizer in the object graph, a key that must not change, or None for the embedding."""

_KERAS_OPTIMIZERS = ("adagrad", "adam", "ftrl")


class Owners:
    def __init__(self, request: WriteRequest, base: BundleCheckpoint | None) -> None:
        self._request, self._base = request, base
        self._replaced = {(table.embedding, table.name): table for table in request.replaced}
        self._keys_taken: Counter[str] = Counter()
        self._altered = self._altered_embeddings()
        self._warn_of_shifted_lists()

    def home(self, table: EditedTable) -> Table | None:
        """The table of the base whose place this one takes."""
        if self._request.into:
            return self._replaced.get((table.embedding, table.name))
        return table.source if self._base else None

    def of(self, stack: Stack) -> tuple[Mapping[str, Owner], bool]:
        """The owner of each slot, and whether the table stays the plain tensor that it was."""
        first = stack.members[0][0]
        homes = [(t, home) for t, _ in stack.members if (home := self.home(t))]
        if not homes:
            return self._like_a_peer(first), False
        owners = self._before(*homes[0])
        for table, home in homes[1:]:
            if self._before(table, home) != owners:
                raise RefusedError(
                    f"Tables {homes[0][0].name!r} and {table.name!r} cannot share stack "
                    f"{stack.name!r}, since different objects keep their slots. Keep them apart "
                    "with --no-stacking, or leave the slots behind with --drop-slots."
                )
        home = homes[0][1]
        if stack.topology and not home.layout.topology:
            self._check_for_sparsecore(home, owners)
        moves = not self._request.into and self._request.key is not None
        stays = home.plain and not (moves or stack.topology or None in owners.values())
        for slot, owner in owners.items():
            if isinstance(owner, str) and not self._keeps_key(owner, stack, home, stays, moves):
                owners[slot] = None
                self._request.remarks.changes.append(
                    f"Slot {slot!r} of {listing(table.name for table, _ in homes)} now belongs to "
                    f"embedding {stack.embedding!r}, since its optimizer cannot follow it there."
                )
        return owners, stays

    def _check_for_sparsecore(self, home: Table, owners: Mapping[str, Owner]) -> None:
        """On a CPU any optimizer can train a table. On SparseCore only its embedding's can."""
        paths = {o.optimizer_path for o in owners.values() if isinstance(o, OptimizerSlot)}
        if len(paths) + (None in owners.values()) > 1:
            own = optimizers.identify(slot for slot, owner in owners.items() if owner is None)
            raise RefusedError(
                f"Table {home.name!r} has the slots of two optimizers, one of them at "
                f"{min(paths)!r}, and a SparseCore table has only one. Name the job's, as with "
                f"--optimizer {own or 'adagrad'}."
            )
        self._request.remarks.assumptions += [
            f"The job gives its embedding the Keras optimizer at {path!r}, which keeps the "
            "tables' slots as before (--into)."
            for path in paths
        ]

    def _before(self, table: EditedTable, home: Table) -> dict[str, Owner]:
        """Who kept each slot. The slots of another optimizer go to the Keras one before it."""
        assert self._base
        state, stored = self._base.optimizer_state, dict[str, Owner]()
        for slot in home.slots:
            key = home.tensors[slot].key
            stored[slot] = state.in_graph.get(key, key) if slot in home.external_slots else None
        if set(table.slots) == stored.keys() or not table.slots:
            return {slot: stored[slot] for slot in table.slots}
        keepers = {
            replace(owner, name="") if isinstance(owner, OptimizerSlot) else None
            for owner in stored.values()
        }
        keeper = keepers.pop() if len(keepers) == 1 else None
        if keeper and optimizers.identify(table.slots) in _KERAS_OPTIMIZERS:
            self._request.remarks.assumptions.append(
                f"The job's new optimizer is a legacy Keras one at {keeper.optimizer_path!r}, as "
                "the old one was, and keeps the tables' slots (--into)."
            )
            return {slot: replace(keeper, name=KERAS_NAMES[slot]) for slot in table.slots}
        named = {s: o for s, o in stored.items() if isinstance(o, str) and o not in state.in_lists}
        return {slot: named.get(slot) for slot in table.slots}

    def _like_a_peer(self, table: EditedTable) -> Mapping[str, Owner]:
        """For a stack of added tables, which have the optimizer of their neighbours."""
        peers = (home for home in self._request.replaced if home.embedding == table.embedding)
        peer = min(peers, key=lambda home: (home.slots != table.slots, home.name), default=None)
        owners = self._before(table, peer) if peer else dict.fromkeys(table.slots)
        return {
            s: owner if isinstance(owner, OptimizerSlot) else None for s, owner in owners.items()
        }

    def _keeps_key(self, key: str, stack: Stack, home: Table, stays: bool, moves: bool) -> bool:
        """False where the table leaves its optimizer's reach. Refuses where only the slot would."""
        assert self._base
        if home.plain or self._request.into:
            return stays or self._request.into
        if optimizer := self._base.optimizer_state.in_lists.get(key):
            # Such an optimizer cannot train a SparseCore table.
            if stack.topology or moves:
                return False
            if home.embedding in self._altered:
                raise RefusedError(
                    f"Optimizer {optimizer!r} finds its state by position, and adding, dropping or "
                    f"renaming a table of {home.embedding!r} changes the positions. Leave the "
                    "slots behind with --drop-slots, and restore without that optimizer."
                )
            return True
        self._keys_taken[key] += 1
        old = home.layout.stack
        renamed = stack.name != old and graphs.escape(old) in key.removesuffix(graphs.VALUE_SUFFIX)
        if renamed or self._keys_taken[key] > 1:
            raise RefusedError(
                f"{key!r} is a slot of stack {old!r}, which the target does not have, so whatever "
                "owns that tensor would not find it. Keep the stack as it is, or leave the slots "
                "behind with --drop-slots."
            )
        return True

    def _altered_embeddings(self) -> set[str]:
        """Those that gain, lose or rename a table."""
        before = {(table.embedding, table.name, table) for table in self._request.replaced}
        after = {
            (table.embedding, table.name, self.home(table))
            for stack in self._request.stacks
            for table, _ in stack.members
        }
        return {embedding for embedding, _, _ in before ^ after}

    def _warn_of_shifted_lists(self) -> None:
        listed = self._base.optimizer_state.in_lists if self._base else {}
        stacks = self._request.stacks
        unsharded = {self.home(t) for s in stacks if not s.topology for t, _ in s.members}
        for table in self._request.replaced:
            if table not in unsharded or (table.embedding in self._altered and not table.plain):
                self._request.remarks.warnings += [
                    f"Optimizer {listed[tensor.key]!r} finds its state by position, and the new "
                    "model's variables are at other positions. Restore without that optimizer."
                    for tensor in table.all_tensors
                    if tensor.key in listed
                ]
