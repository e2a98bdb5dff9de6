"""The object graph, through which TensorFlow matches stored values to a model's objects."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from google.protobuf.message import DecodeError

from reshard import limits
from reshard.errors import DamagedError
from reshard.protos.object_graph_pb2 import ObjectGraph, ObjectNode

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE = "VARIABLE_VALUE"
VALUE_SUFFIX = f"/.ATTRIBUTES/{VALUE}"

# Children of an embedding's node.
LAYOUTS = "_sparse_core_table_layouts"
VARIABLES = "_variables"
EMBEDDING_SIGN = "_table_config"
STACKING_SIGN = "_table_to_stacked_table_offset"


def escape(name: str) -> str:
    return name.replace(".", "..").replace("/", ".S")


def unescape(name: str) -> str:
    return re.sub(r"\.([.S])", lambda match: "." if match[1] == "." else "/", name)


def join(path: str, name: str) -> str:
    return f"{path}/{escape(name)}" if path else escape(name)


def slot_key(variable_key: str, optimizer_path: str, name: str) -> str:
    """Returns the key at which TensorFlow stores a slot that an optimizer keeps for a variable."""
    variable_path = variable_key.removesuffix(VALUE_SUFFIX)
    return f"{variable_path}/.OPTIMIZER_SLOT/{optimizer_path}/{escape(name)}{VALUE_SUFFIX}"


class Graph:
    """An object graph that can be edited. A node is known by its position, and the root is 0."""

    def __init__(self, data: bytes = b"", origin: str = "") -> None:
        self._origin = origin
        try:
            self._message = ObjectGraph.FromString(data)
        except DecodeError as error:
            raise DamagedError(f"The object graph of {origin} is damaged.") from error
        self.nodes = self._message.nodes
        if not self.nodes:
            self.add()
        if not all(0 <= other < len(self.nodes) for n in self.nodes for other in _references(n)):
            raise DamagedError(f"The object graph of {origin} names an object that it lacks.")

    def children(self, node: int) -> dict[str, int]:
        return {child.local_name: child.node_id for child in self.nodes[node].children}

    def value_key(self, node: int) -> str | None:
        """Returns the key of a variable's tensor, or None for any other object."""
        return next(
            (a.checkpoint_key for a in self.nodes[node].attributes if a.name == VALUE), None
        )

    def full_name(self, node: int) -> str:
        """Returns the name that a variable had in its program. It need not be unique."""
        return next((a.full_name for a in self.nodes[node].attributes if a.name == VALUE), "")

    def keys(self) -> set[str]:
        return {attribute.checkpoint_key for node in self.nodes for attribute in node.attributes}

    def variables(self) -> dict[str, int]:
        """Returns the node of each variable, by its key."""
        keys = ((self.value_key(node), node) for node in range(len(self.nodes)))
        return {key: node for key, node in keys if key is not None}

    @cached_property
    def _parents(self) -> dict[int, tuple[int, str]]:
        """The last step of the shortest way to each node, as the graph was when first asked."""
        parents, order = {0: (0, "")}, [0]
        for node in order:
            for name, child in self.children(node).items():
                if child not in parents:
                    parents[child] = node, name
                    order.append(child)
        return parents

    def reachable(self) -> list[int]:
        """Returns the nodes that children lead to from the root, nearest first."""
        return list(self._parents)

    def path_to(self, node: int) -> str:
        """Returns the shortest path to a reachable node, as TensorFlow spells it in keys."""
        names: list[str] = []
        while node:
            node, name = self._parents[node]
            names.append(escape(name))
            limits.require(len(names), limits.NESTING, f"Nested objects in {self._origin}")
        return "/".join(reversed(names))

    def node_at(self, path: str) -> int | None:
        node: int | None = 0
        for name in path.split("/") if path else ():
            node = None if node is None else self.children(node).get(unescape(name))
        return node

    def embeddings(self) -> dict[str, int]:
        """Returns the node of every embedding object, by its path."""
        signs = {LAYOUTS, EMBEDDING_SIGN, STACKING_SIGN}
        return {self.path_to(n): n for n in self.reachable() if signs & self.children(n).keys()}

    def add(self, has_values: bool = True) -> int:
        self.nodes.add().has_checkpoint_values.value = has_values
        return len(self.nodes) - 1

    def link(self, parent: int, name: str, child: int) -> int:
        self.nodes[parent].children.add(node_id=child, local_name=name)
        self.nodes[parent].has_checkpoint_values.value = True
        return child

    def unlink(self, parent: int, names: Iterable[str]) -> None:
        unwanted, children = set(names), self.nodes[parent].children
        for position in reversed(range(len(children))):
            if children[position].local_name in unwanted:
                del children[position]

    def without(self, removed: set[int]) -> Graph:
        """Returns a renumbered copy that lacks these nodes and all that only they lead to."""
        order, seen = [0], {0} | removed
        for node in order:
            for child in self.nodes[node].children:
                if child.node_id not in seen:
                    seen.add(child.node_id)
                    order.append(child.node_id)
        kept = set(order)
        for node in list(order):
            for slot in self.nodes[node].slot_variables:
                if (
                    slot.original_variable_node_id in kept
                    and slot.slot_variable_node_id not in seen
                ):
                    seen.add(slot.slot_variable_node_id)
                    order.append(slot.slot_variable_node_id)
        numbers = {old: new for new, old in enumerate(order)}
        nodes = (_renumbered(self.nodes[old], numbers) for old in order)
        return Graph(ObjectGraph(nodes=nodes).SerializeToString())

    def serialize(self) -> bytes:
        return self._message.SerializeToString()


def _references(node: ObjectNode) -> Iterator[int]:
    yield from (child.node_id for child in node.children)
    for slot in node.slot_variables:
        yield from (slot.original_variable_node_id, slot.slot_variable_node_id)


def _renumbered(node: ObjectNode, numbers: dict[int, int]) -> ObjectNode:
    copy = ObjectNode()
    copy.CopyFrom(node)
    del copy.children[:], copy.slot_variables[:]
    for child in node.children:
        if child.node_id in numbers:
            copy.children.add(node_id=numbers[child.node_id], local_name=child.local_name)
    for slot in node.slot_variables:
        if slot.original_variable_node_id in numbers and slot.slot_variable_node_id in numbers:
            copy.slot_variables.add(
                original_variable_node_id=numbers[slot.original_variable_node_id],
                slot_name=slot.slot_name,
                slot_variable_node_id=numbers[slot.slot_variable_node_id],
            )
    return copy
