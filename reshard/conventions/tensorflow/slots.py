"""Finds the state that optimizers keep for a table outside the table's own object.

There are three kinds. The object graph gives a legacy Keras optimizer's slots to their variables.
A newer Keras optimizer keeps a list, in which only the variables' names show what belongs to what.
A name-based checkpoint has `TABLE/Adagrad` and the like.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from reshard import limits
from reshard.containers.bundle.reader import Bundle
from reshard.conventions.tensorflow import graph as graphs
from reshard.conventions.tensorflow.graph import Graph
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.tensor import FLOAT_DTYPES, Tensor

KERAS_NAMES = {ACCUMULATORS: "accumulator", "linears": "linear", "momenta": "m", "velocities": "v"}
"""What the legacy Keras optimizers call our slots."""

_OUR_NAMES = {"accumulator": ACCUMULATORS, "accum": ACCUMULATORS, "linear": "linears"}
_ADAM_PAIRS = (("m", "v"), ("momentum", "velocity"))
_NAME_BASED = {
    "Adagrad": "accumulator",
    "Adam": "m",
    "Adam_1": "v",
    "Ftrl": "accumulator",
    "Ftrl_1": "linear",
    "Momentum": "momentum",
}


@dataclass(frozen=True)
class OptimizerSlot:
    """A slot that its optimizer finds through the object graph, whatever its key."""

    optimizer: int
    optimizer_path: str
    name: str


@dataclass(frozen=True)
class _Found:
    key: str
    name: str
    optimizer_path: str
    may_be_adam: bool = True
    """Adamax and RMSprop use Adam's names for other quantities."""


def plain_name(slot: str) -> str:
    """Without the optimizer's path, which a slot bears if the table has another of its name."""
    return slot.partition("@")[0]


class OptimizerState:
    def __init__(self, graph: Graph, bundle: Bundle, candidates: Mapping[str, Tensor]) -> None:
        """`candidates` are the tensors that may become slots."""
        self.in_graph: dict[str, OptimizerSlot] = {}
        self.in_lists: dict[str, str] = {}
        """The path of the optimizer that lists each key."""
        self._candidates = candidates
        self._by_variable: dict[str, list[_Found]] = {}
        self._rmsprops: set[str] = set()
        self._read_slot_variables(graph)
        self._read_lists(graph)
        self._read_names(bundle.tensors)
        for key, variable in bundle.parts.items():
            self._by_variable.setdefault(variable, []).append(_Found(key, key, ""))

    def attach(self, table: Table) -> Table:
        """The table with all such state. What is not a number per cell becomes foreign state."""
        parameters = table.tensors[PARAMETERS]
        found = self._by_variable.get(parameters.key, [])
        found = [slot for slot in found if slot.key in self._candidates]
        if not found:
            return table
        tensors, foreign = dict(table.tensors), {}
        for slot in found:
            tensor, name = self._candidates[slot.key], _our_name(slot, found)
            if name in tensors:
                name = f"{name}@{slot.optimizer_path}"
            if tensor.shape == parameters.shape and tensor.dtype in FLOAT_DTYPES:
                tensors[slot.key if name in tensors else name] = tensor
            else:
                foreign[f"optimizer state {slot.key!r} of shape {list(tensor.shape)}"] = tensor
        external = frozenset(tensors.keys() - table.tensors.keys())
        return replace(table, tensors=tensors, foreign_state=foreign, external_slots=external)

    def _add(self, graph: Graph, variable: int, slot: int, name: str, path: str) -> str | None:
        variable_key, key = graph.value_key(variable), graph.value_key(slot)
        if variable_key is None or key is None:
            return None
        other = graph.full_name(slot).startswith("Adamax/") or path in self._rmsprops
        found = _Found(key, name, path, may_be_adam=not other)
        self._by_variable.setdefault(variable_key, []).append(found)
        return key

    def _read_slot_variables(self, graph: Graph) -> None:
        for node in graph.reachable():
            for slot in graph.nodes[node].slot_variables:
                path, name = graph.path_to(node), slot.slot_name
                nodes = slot.original_variable_node_id, slot.slot_variable_node_id
                if key := self._add(graph, *nodes, name, path):
                    self.in_graph[key] = OptimizerSlot(node, path, name)

    def _read_lists(self, graph: Graph) -> None:
        listed: dict[int, str] = {}
        for node in graph.reachable():
            children = graph.children(node)
            if graphs.VARIABLES in children and "_iterations" in children:
                entries = graph.children(children[graphs.VARIABLES]).values()
                listed |= dict.fromkeys(entries, graph.path_to(node))
                if "_average_gradients" in children:
                    self._rmsprops.add(graph.path_to(node))
        by_name: dict[str, list[int]] = {}
        for node in graph.variables().values() if listed else ():
            if node not in listed:
                by_name.setdefault(graph.full_name(node).replace("/", "_"), []).append(node)
        for node, path in listed.items():
            readings = (pair for pair in _readings(graph.full_name(node)) if pair[0] in by_name)
            variable, name = max(readings, key=lambda pair: len(pair[0]), default=(None, ""))
            # Where two variables have one name, the file does not prove whose the state is.
            owners = by_name[variable] if variable else []
            if len(owners) == 1 and (key := self._add(graph, owners[0], node, name, path)):
                self.in_lists[key] = path

    def _read_names(self, keys: Collection[str]) -> None:
        """The key of such a slot is its variable's, after the optimizer's scope if it had one."""
        for key in keys:
            *parts, suffix = key.split("/", limits.NESTING)
            for cut in range(len(parts) if suffix in _NAME_BASED else 0):
                if (variable := "/".join(parts[cut:])) in keys:
                    optimizer = "/".join([*parts[:cut], suffix.removesuffix("_1")])
                    found = _Found(key, _NAME_BASED[suffix], optimizer)
                    self._by_variable.setdefault(variable, []).append(found)
                    break


def _readings(full_name: str) -> Iterator[tuple[str, str]]:
    """Each way to read an entry's name as a variable's, with "_" for "/", and a slot's.

    Keras 2 writes `Adam/m/layer/embeddings`, and Keras 3 `adam/layer_embeddings_momentum`.
    """
    parts = full_name.split("/", limits.NESTING)
    for cut in range(1, len(parts)):
        yield "_".join(parts[cut:]), parts[cut - 1]
    words = parts[-1].rsplit("_", limits.NESTING)
    for cut in range(1, len(words)):
        yield "_".join(words[:cut]), "_".join(words[cut:])


def _our_name(slot: _Found, all_slots: Sequence[_Found]) -> str:
    beside = {other.name for other in all_slots if other.optimizer_path == slot.optimizer_path}
    for pair in _ADAM_PAIRS:
        if slot.name in pair and beside >= set(pair) and slot.may_be_adam:
            return "momenta" if slot.name == pair[0] else "velocities"
    return _OUR_NAMES.get(slot.name, slot.name)
