"""Edits one restore's copy of the object graph, so that its status tells the truth.

TensorFlow matches stored nodes to variables one to one, by name. Nodes that are not to be matched
so are moved aside, and marked as used once all their rows are in place.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection
from typing import Any

from reshard.adapter.tensorflow import internals
from reshard.conventions.tensorflow.graph import VALUE
from reshard.errors import RefusedError

# A restore holds the objects that it has matched only weakly.
_STAND_INS: weakref.WeakKeyDictionary[Any, list[internals.StandIn]] = weakref.WeakKeyDictionary()


class Awaited(internals.Position):  # type: ignore[misc]
    """A position whose object, when it appears, goes to `arrive` and is not read by TensorFlow."""

    def __init__(self, restore: Any, node: int, arrive: Callable[[Any], None]) -> None:
        super().__init__(restore, node)
        self._arrive = arrive

    def restore(self, trackable: Any, reader: object = None) -> None:
        with internals.tf.init_scope():
            self._arrive(trackable)


class Status:
    def __init__(self, position: Any, keys: Collection[str]) -> None:
        """Takes the stored tensors with these keys out of TensorFlow's hands."""
        self._restore, self._embedding = position.checkpoint, position.proto_id
        self._nodes = self._restore.object_graph_proto.nodes
        # The first node with a key is the stored one. Those of `expect` only borrow it.
        self._stored: dict[str, int] = {}
        for number, node in enumerate(self._nodes):
            for attribute in node.attributes:
                if attribute.checkpoint_key in keys:
                    self._stored.setdefault(attribute.checkpoint_key, number)
        for key, number in self._stored.items():
            if number in self._restore.object_by_proto_id:
                raise RefusedError(
                    f"{key!r} must be resharded, but the model also tracks that variable outside "
                    "its embedding, where TensorFlow has restored it as it is stored. Restore "
                    "without that reference or, for a follower, with the embedding already in the "
                    "model. Or convert the checkpoint first."
                )
        names = self._unlink(set(self._stored.values()))
        internals.forget_slots(self._restore, names.keys())
        # TensorFlow does not descend into a node without values, but can still name its children.
        self._aside = self._add(self._embedding, "(resharded)", has_values=False)
        for number, name in names.items():
            self._nodes[self._aside].children.add(node_id=number, local_name=name)

    def _unlink(self, numbers: set[int]) -> dict[int, str]:
        names = {number: key for key, number in self._stored.items()}
        for parent, node in enumerate(self._nodes):
            for index in reversed(range(len(node.children))):
                if (child := node.children[index]).node_id in numbers:
                    if parent == self._embedding:
                        names[child.node_id] = child.local_name
                    internals.undefer(self._restore, parent, child.local_name)
                    del node.children[index]
        return names

    def _add(self, parent: int, name: str, has_values: bool = True) -> int:
        self._nodes.add().has_checkpoint_values.value = has_values
        self._nodes[parent].children.add(node_id=len(self._nodes) - 1, local_name=name)
        return len(self._nodes) - 1

    def accept(self, name: str) -> None:
        """Counts the embedding's child of this name as restored, and leaves it its value."""
        self._add(self._embedding, name)

    def expect(self, name: str, arrive: Callable[[Any], None], key: str | None = None) -> Awaited:
        """Returns a position for an object of the job. With a `key`, it can give a value."""
        number = self._add(self._aside, name)
        if key:
            self._nodes[number].attributes.add(name=VALUE, checkpoint_key=key)
        return Awaited(self._restore, number, arrive)

    def waiting(self, arrive: Callable[[Any], None]) -> Awaited:
        """Returns a position that only waits for an object, and does not count in the status."""
        return Awaited(self._restore, self._aside, arrive)

    def used(self, key: str) -> None:
        position = internals.Position(self._restore, self._stored[key])
        internals.mark_restored(self._stand_in(key), position)

    def unrestored(self, description: str) -> None:
        self._restore.all_python_objects.add(self._stand_in(description))

    def _stand_in(self, description: str) -> internals.StandIn:
        stand_ins = _STAND_INS.setdefault(self._restore, [])
        stand_ins.append(internals.StandIn(description))
        return stand_ins[-1]
