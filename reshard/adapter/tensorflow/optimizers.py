"""State that goes by a table's ids and lies outside its embedding: an optimizer's, and followers.

TensorFlow restores those itself while their table is stored just as the job has it. Once the table
changes, we move them with its rows, and then hand them to the object that owns them.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from reshard.adapter.tensorflow import internals
from reshard.adapter.tensorflow.status import Status
from reshard.adapter.tensorflow.stored import StoredCheckpoint
from reshard.conventions.tensorflow.graph import unescape
from reshard.conventions.tensorflow.slots import plain_name
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.job import JobTable
from reshard.restore.variables import Variable

HandOver = Callable[[Any, Any], None]
"""Takes a table's variable and a position. Restores the position into the slot, now or later."""


class OptimizerSlots:
    def __init__(self, restore: Any, checkpoint: StoredCheckpoint) -> None:
        self._restore, self._checkpoint = restore, checkpoint
        self.hand_overs: dict[tuple[str, str], HandOver | None] = {}
        """By the job's table and slot. None where TensorFlow needs no help."""

    def follower_keys(self, stored: Sequence[Table]) -> list[str]:
        """Returns the keys of the followers, and of the slots that no known optimizer keeps."""
        state = self._checkpoint.optimizer_state
        slots = [table.tensors[slot].key for table in stored for slot in table.external_slots]
        followers = [follower.tensor.key for table in stored for follower in table.followers]
        return [
            *followers,
            *(k for k in slots if k not in state.in_graph and k not in state.in_lists),
        ]

    def add_to(
        self, tables: Sequence[JobTable], variables: Sequence[Variable], stored: Sequence[Table]
    ) -> list[JobTable]:
        """Returns the job's plain tables with these slots. `variables` were resolved without."""
        weights = {v.stack.name: v for v in variables if v.slot == PARAMETERS and v.draws}
        sources = {name: variable.draws[0][1] for name, variable in weights.items()}
        same_names = len(tables) == len(stored) == sum(n == t.name for n, t in sources.items())
        extended = []
        for table in tables:
            name, values = table.layout.name, dict(table.slots)
            source = sources.get(name)
            for slot in source.external_slots - values.keys() if source else ():
                optimizer, hand_over = self._find(sources[name].tensors[slot].key, same_names)
                if hand_over or weights[name].stored_as_is:
                    self.hand_overs[name, slot] = hand_over
                    values[slot] = _initial_value(optimizer, slot)
            extended.append(replace(table, slots=values))
        return extended

    def _find(self, key: str, same_names: bool) -> tuple[Any, HandOver | None]:
        """Returns the job's optimizer for a stored slot, and the way to give it the slot."""
        state = self._checkpoint.optimizer_state
        if slot := state.in_graph.get(key):
            optimizer = self.object_at(slot.optimizer_path)
            if internals.keeps_slots(optimizer):
                return optimizer, functools.partial(internals.restore_slot, optimizer, slot.name)
        # With other tables, an optimizer's list has another order.
        elif key in state.in_lists and same_names:
            path, _, name = self._checkpoint.path_of(key).rpartition("/")
            if (holder := self.object_at(path)) is not None:
                hand_over = functools.partial(self._restore_child, holder, unescape(name))
                return self.object_at(state.in_lists[key]), hand_over
        return None, None

    def hand_over_follower(self, key: str, weights: Any, position: Any, status: Status) -> None:
        """Restores the position into the job's variable for a stored follower, now or later."""
        if key in self._checkpoint.optimizer_state.in_graph:
            if hand_over := self._find(key, same_names=False)[1]:
                hand_over(weights, position)
            return
        *holders, name = map(unescape, self._checkpoint.path_of(key).split("/"))

        def descend(depth: int, holder: Any) -> None:
            if depth == len(holders):
                self._restore_child(holder, name, weights, position)
            else:
                further = status.waiting(functools.partial(descend, depth + 1))
                self._restore_child(holder, holders[depth], weights, further)

        descend(0, self._restore.object_by_proto_id[0])

    def _restore_child(self, holder: Any, name: str, _: Any, position: Any) -> None:
        if (child := internals.children(self._restore, holder).get(name)) is None:
            internals.defer(holder, name, position)
        else:
            position.restore(child)

    def object_at(self, path: str) -> Any:
        """Returns the job's object at this path of the checkpoint, if it has one by now."""
        found = self._restore.object_by_proto_id.get(0)
        for name in map(unescape, path.split("/") if path else ()):
            found = None if found is None else internals.children(self._restore, found).get(name)
        return found


def _initial_value(optimizer: Any, slot: str) -> float:
    if plain_name(slot) != ACCUMULATORS:
        return 0.0
    config = optimizer.get_config() if hasattr(optimizer, "get_config") else {}
    return float(config.get("initial_accumulator_value", 0.1))


def without_skipped_slots(
    restore: Any, checkpoint: StoredCheckpoint, stored: Sequence[Table]
) -> Sequence[Table]:
    """Returns the stored tables, less the state that the restore's options say to skip."""
    if not restore.options.experimental_skip_slot_variables:
        return stored
    skipped = checkpoint.optimizer_state.in_graph
    return [
        replace(
            table,
            tensors={slot: t for slot, t in table.tensors.items() if t.key not in skipped},
            external_slots=frozenset(
                slot for slot in table.external_slots if table.tensors[slot].key not in skipped
            ),
            followers=[each for each in table.followers if each.tensor.key not in skipped],
        )
        for table in stored
    ]
