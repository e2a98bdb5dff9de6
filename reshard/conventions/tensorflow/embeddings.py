"""Finds the embeddings of a TensorFlow checkpoint, and tells them from their look-alikes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from reshard.containers.bundle.reader import has_unknown_fields
from reshard.conventions.tensorflow import graph as graphs
from reshard.conventions.tensorflow.graph import Graph
from reshard.errors import DamagedError, listing
from reshard.layout import messages
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.stored_stacks import StoredStacks
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Table
from reshard.model.tensor import Tensor
from reshard.protos.layouts_pb2 import Layout
from reshard.remarks import Remark
from reshard.remarks.tensorflow import UNKNOWN_LAYOUT_FIELDS

Variables = Mapping[str, Mapping[str, Tensor]]
"""The tensors of an embedding, by stack and slot."""

# The older TPUEmbedding's saver only copies its tables between the TPU and its variables.
_KNOWN_SAVERS = ("", "tf.TPUEmbeddingCallback")


@dataclass(frozen=True)
class EmbeddingObject:
    node: int
    bookkeeping: Sequence[Tensor]
    """Its layouts, and the placeholders that a restore for serving leaves behind."""


class EmbeddingFinder:
    """Holds the tables of every embedding object in a graph, or the reason why it has none."""

    def __init__(
        self,
        prefix: str,
        tensors: Mapping[str, Tensor],
        graph: Graph,
        read_string: Callable[[str], bytes],
        describe: Callable[[StoredStacks], list[TableLayout]],
    ) -> None:
        """`describe` gives the layouts of stacks that were stored without any."""
        self.prefix, self.tensors, self.graph = prefix, tensors, graph
        self._read_string, self._describe = read_string, describe
        self.tables: list[Table] = []
        self.embeddings: dict[str, EmbeddingObject] = {}
        self.obstacles: list[str] = []
        self.not_understood: dict[str, str] = {}
        self.notes: list[Remark] = []
        for path, node in graph.embeddings().items():
            self._read_embedding(path, node)

    def _read_embedding(self, path: str, node: int) -> None:
        children = self.graph.children(node)
        if strange := self._strange_part(node):
            self.not_understood[path] = (
                f"{self.prefix}: embedding {path!r} has {strange}, so the order of its rows is "
                "unknown. Restore it in the job that wrote it, copy its tables to a stock "
                "TensorFlow embedding, and save that."
            )
            return
        variables = self._variables(children)
        stored_layouts = self._tensor(children.get(graphs.LAYOUTS))
        bookkeeping = [stored_layouts] if stored_layouts else []
        if not variables:
            if stored_layouts or graphs.STACKING_SIGN in children:
                self.obstacles.append(
                    f"{self.prefix} holds no tables for embedding {path!r}. TensorFlow leaves them "
                    "out of an asynchronous checkpoint, and of one saved before build(). Save "
                    "again after build(), with enable_async=False."
                )
            return
        layouts = self._layouts(path, stored_layouts.key) if stored_layouts else []
        stacks = {layout.stack for layout in layouts}
        placeholders = [self._tensor(children.get(stack)) for stack in sorted(stacks)]
        if layouts and all(tensor and not tensor.shape for tensor in placeholders):
            # A serving model that was restored from SparseCore: its layouts are stale.
            bookkeeping += filter(None, placeholders)
            layouts = self._unsharded(variables)
        elif not layouts and graphs.STACKING_SIGN in children:
            layouts = self._described(path, variables)
            if not layouts:
                return
        elif not layouts:
            layouts = self._unsharded(variables)
        if differing := {layout.stack for layout in layouts} ^ variables.keys():
            raise DamagedError(
                f"The layouts of {path!r} in {self.prefix} contradict its tensors: only one of "
                f"the two has the stack {listing(sorted(differing))}."
            )
        try:
            self.tables += [Table(path, layout, variables[layout.stack]) for layout in layouts]
        except DamagedError as error:
            raise DamagedError(f"{self.prefix}: {error}") from error
        self.embeddings[path] = EmbeddingObject(node, bookkeeping)

    def _strange_part(self, embedding: int) -> str | None:
        """Describes what an embedding keeps in place of a plain variable, if there is any."""
        graph = self.graph
        holder = graph.children(embedding).get(graphs.VARIABLES)
        stacks = {} if holder is None else graph.children(holder)
        members = {
            f"{stack}/{slot}": child
            for stack, node in stacks.items()
            for slot, child in graph.children(node).items()
        }
        for node in (embedding, *members.values()):
            if (saver := graph.nodes[node].registered_saver.name) not in _KNOWN_SAVERS:
                return f"a saver of its own, {saver!r}"
        for name, node in members.items():
            attributes = [attribute.name for attribute in graph.nodes[node].attributes]
            holds_values = attributes or graph.nodes[node].has_checkpoint_values.value
            if holds_values and attributes != [graphs.VALUE]:
                parts = listing(attributes or graph.children(node))
                return f"{name!r} stored as {parts}, and not as one variable"
        return None

    def _tensor(self, node: int | None) -> Tensor | None:
        key = None if node is None else self.graph.value_key(node)
        if key is not None and key not in self.tensors:
            raise DamagedError(f"{self.prefix} lacks {key!r}, which its object graph names.")
        return None if key is None else self.tensors[key]

    def _variables(self, children: Mapping[str, int]) -> Variables:
        if graphs.VARIABLES not in children:
            return {}
        stacks = self.graph.children(children[graphs.VARIABLES])
        nodes = {stack: self.graph.children(node) for stack, node in stacks.items()}
        keys = (self.graph.value_key(node) for slots in nodes.values() for node in slots.values())
        # An asynchronous checkpoint names its tables in the graph, and stores none of them.
        if not any(key in self.tensors for key in keys):
            return {}
        variables = {}
        for stack in stacks:
            slots = {name: self._tensor(child) for name, child in nodes[stack].items()}
            if slots.get(PARAMETERS):
                in_order = sorted(slots.items(), key=lambda item: (item[0] != PARAMETERS, item[0]))
                variables[stack] = {slot: tensor for slot, tensor in in_order if tensor}
        return variables

    def _layouts(self, path: str, key: str) -> list[TableLayout]:
        try:
            layouts = messages.deserialize(self._read_string(key))
        except ValueError as error:
            raise DamagedError(
                f"The layouts of {path!r} in {self.prefix} are damaged: {error}."
            ) from error
        if any(has_unknown_fields(Layout.FromString(each.other_fields)) for each in layouts):
            self.notes.append(UNKNOWN_LAYOUT_FIELDS(embedding=path, path=self.prefix))
        return layouts

    def _unsharded(self, variables: Variables) -> list[TableLayout]:
        return [Table.from_tensor(n, slots[PARAMETERS]).layout for n, slots in variables.items()]

    def _described(self, path: str, variables: Variables) -> list[TableLayout]:
        """Returns the layouts that the user gives for the stacks of TensorFlow 2.16, if any."""
        stacks = {stack: slots[PARAMETERS] for stack, slots in variables.items()}
        counts = {len(tensor.chunks) for tensor in stacks.values()}
        # A sharding policy cuts tensors anywhere. Otherwise each device stores an equal slice.
        is_even = all(len({c.shape for c in tensor.chunks}) == 1 for tensor in stacks.values())
        stored = StoredStacks(
            embedding=path,
            shapes={stack: tensor.shape for stack, tensor in stacks.items()},
            devices=max(counts) if is_even and len(counts) == 1 and counts != {1} else None,
            lack="it stores no layouts, as in TensorFlow 2.16",
        )
        return [replace(layout, batch_per_core=0, features=0) for layout in self._describe(stored)]
