"""Finds the state that optimizers keep for a table outside the table's own object.

There are three kinds. The object graph gives a legacy Keras optimizer's slots to their variables.
A newer Keras optimizer keeps a list, in which only the variables' names show what belongs to what.
A name-based checkpoint has `TABLE/Adagrad` and the like.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from reshard import limits
from reshard.conventions.tensorflow import graph as graphs
from reshard.conventions.tensorflow.graph import Graph
from reshard.layout.optimizers import ACCUMULATORS
from reshard.model.tensor import Tensor

KERAS_OPTIMIZERS = ("adagrad", "adam", "ftrl")
"""Those of our optimizers that exist as legacy Keras optimizers."""
KERAS_NAMES = {ACCUMULATORS: "accumulator", "linears": "linear", "momenta": "m", "velocities": "v"}
"""What the legacy Keras optimizers call our slots."""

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
class KeptState:
    """What one optimizer keeps for one variable."""

    path: str
    kind: str = ""
    """The optimizer's name, which Keras makes from its class."""
    variables: Sequence[Tensor] = ()
    """The optimizer's whole list, if it keeps one."""
    names: dict[Tensor, str] = field(default_factory=dict)
    """The name of each piece of state. Empty if only their shape shows whose they are."""


def plain_name(slot: str) -> str:
    """Strips the optimizer's path, which a slot bears if the table has another of its name."""
    return slot.partition("@")[0]


class OptimizerState:
    """The state that the optimizers of a checkpoint keep, by the variable that it is for."""

    def __init__(
        self, graph: Graph, tensors: Mapping[str, Tensor], parts: Mapping[str, str]
    ) -> None:
        """`parts` has the variable of each tensor that is a slot of some of its partitions."""
        self.in_graph: dict[str, OptimizerSlot] = {}
        self.in_lists: dict[str, str] = {}
        """The path of the optimizer that lists each key."""
        self.keras_paths: dict[str, str] = {}
        """A variable's path in Keras, with "_" for "/", where only its state's name has it."""
        self._graph, self._tensors = graph, tensors
        self._by_variable: dict[str, dict[str, KeptState]] = {}
        self._lists: list[KeptState] = []
        self._read_slot_variables()
        self._read_lists()
        self._read_names(tensors)
        for key, variable in parts.items():
            self._add(variable, key, key, KeptState(""))
        self._named = {
            tensor.key
            for by_path in self._by_variable.values()
            for kept in by_path.values()
            for tensor in kept.names
        }
        state = self._named | self.in_lists.keys()
        self._model_shapes = Counter(t.shape for key, t in tensors.items() if key not in state)

    def kept_for(self, weights: Tensor) -> list[KeptState]:
        """Returns what each optimizer keeps for a variable, under the names of Keras 3."""
        found = dict(self._by_variable.get(weights.key, {}))
        if self._model_shapes[weights.shape] == 1 and weights.key not in self.in_lists:
            for listed in self._lists:
                alike = [each.key for each in listed.variables if each.shape == weights.shape]
                if alike and self._named.isdisjoint(alike):
                    found.setdefault(listed.path, listed)
        return [_with_current_names(kept) for kept in found.values()]

    def _add(self, variable: str | None, key: str | None, name: str, optimizer: KeptState) -> None:
        if variable and key and key in self._tensors:
            by_path = self._by_variable.setdefault(variable, {})
            kept = by_path.setdefault(optimizer.path, replace(optimizer, names={}))
            kept.names[self._tensors[key]] = name

    def _tensor(self, node: int) -> Tensor | None:
        return self._tensors.get(self._graph.value_key(node) or "")

    def _read_slot_variables(self) -> None:
        graph = self._graph
        for node in graph.reachable():
            for slot in graph.nodes[node].slot_variables:
                path, name = graph.path_to(node), slot.slot_name
                variable = graph.value_key(slot.original_variable_node_id)
                if variable and (key := graph.value_key(slot.slot_variable_node_id)):
                    kind = graph.full_name(slot.slot_variable_node_id).partition("/")[0]
                    self._add(variable, key, name, KeptState(path, kind))
                    self.in_graph[key] = OptimizerSlot(node, path, name)

    def _read_lists(self) -> None:
        graph, listed, beside = self._graph, dict[int, KeptState](), dict[int, int]()
        for node in graph.reachable():
            children = graph.children(node)
            if graphs.VARIABLES in children and "_iterations" in children:
                entries = list(graph.children(children[graphs.VARIABLES]).values())
                kind = graph.full_name(entries[-1]).partition("/")[0] if entries else ""
                kind = "rmsprop" if "_average_gradients" in children else kind
                variables = list(filter(None, map(self._tensor, entries)))
                self._lists.append(KeptState(graph.path_to(node), kind, variables))
                listed |= dict.fromkeys(entries, self._lists[-1])
                beside |= _weights_beside(graph, children)
        by_name: dict[str, list[Tensor]] = {}
        for key, node in graph.variables().items() if listed else ():
            if node not in listed and key in self._tensors:
                name = graph.full_name(node).replace("/", "_")
                by_name.setdefault(name, []).append(self._tensors[key])
        for node, optimizer in listed.items():
            if not (tensor := self._tensor(node)):
                continue
            self.in_lists[tensor.key] = optimizer.path
            readings = (pair for pair in _readings(graph.full_name(node)) if pair[0] in by_name)
            variable, name = max(readings, key=lambda pair: len(pair[0]), default=(None, ""))
            owners = by_name[variable] if variable else []
            if len(owners) > 1:
                owners = [owner for owner in owners if owner.shape == tensor.shape]
            # Where two variables have one name and shape, the file does not prove whose it is.
            if len(owners) == 1:
                self._add(owners[0].key, tensor.key, name, optimizer)
            elif node in beside and (owner := self._tensor(beside[node])):
                own_name = graph.full_name(beside[node]).rpartition("/")[2]
                entry_name = graph.full_name(node).rpartition("/")[2]
                layer, found, name = entry_name.rpartition(f"_{own_name}_")
                if found and owner.shape == tensor.shape:
                    self._add(owner.key, tensor.key, name, optimizer)
                    self.keras_paths[owner.key] = f"{layer}_{own_name}"

    def _read_names(self, keys: Collection[str]) -> None:
        """Finds the slots whose key is their variable's, after the optimizer's scope if any."""
        for key in keys:
            *parts, suffix = key.split("/", limits.NESTING)
            for cut in range(len(parts) if suffix in _NAME_BASED else 0):
                if (variable := "/".join(parts[cut:])) in keys:
                    path = "/".join([*parts[:cut], suffix.removesuffix("_1")])
                    self._add(variable, key, _NAME_BASED[suffix], KeptState(path))
                    break


def _weights_beside(graph: Graph, optimizer: Mapping[str, int]) -> dict[int, int]:
    """Returns the weight of each entry in the lists that a Keras 3 optimizer has for its weights.

    Names do not show it in a model that built its layers when first called, since TensorFlow then
    calls every kernel `MODEL/kernel`.
    """
    if "_trainable_variables" not in optimizer:
        return {}
    weights = graph.children(optimizer["_trainable_variables"])
    lists = (graph.children(node) for name, node in optimizer.items() if name != graphs.VARIABLES)
    parallel = (each for each in lists if each.keys() == weights.keys() and each != weights)
    return {entry: weights[index] for each in parallel for index, entry in each.items()}


def _readings(full_name: str) -> Iterator[tuple[str, str]]:
    """Yields each way to split an entry's name into a variable's, with "_" for "/", and a slot's.

    Keras 2 writes `Adam/m/layer/embeddings`, and Keras 3 `adam/layer_embeddings_momentum`.
    """
    parts = full_name.split("/", limits.NESTING)
    for cut in range(1, len(parts)):
        yield "_".join(parts[cut:]), parts[cut - 1]
    words = parts[-1].rsplit("_", limits.NESTING)
    for cut in range(1, len(words)):
        # The name of a bare tf.Variable ends in ":0", which Keras 3 turns into "_0".
        yield "_".join(words[:cut]), "_".join(words[cut:]).removeprefix("0_")


def _with_current_names(kept: KeptState) -> KeptState:
    """Replaces the short names that older optimizers give their state by those of Keras 3."""
    current, kind = {"accum": "accumulator"}, kept.kind.lower()
    if kind.startswith("adafactor"):
        current["v"] = "velocity"
    # Adamax uses Adam's two names for other quantities.
    elif {"m", "v"} <= set(kept.names.values()) and not kind.startswith("adamax"):
        current |= {"m": "momentum", "v": "velocity"}
    return replace(kept, names={t: current.get(name, name) for t, name in kept.names.items()})
