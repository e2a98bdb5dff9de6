"""Finds the embeddings of a TensorFlow checkpoint, and tells them from their look-alikes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from reshard.containers.bundle.reader import Bundle, has_unknown_fields
from reshard.conventions.tensorflow import graph as graphs
from reshard.conventions.tensorflow.graph import Graph
from reshard.errors import DamagedError, RefusedError, listing
from reshard.layout import messages
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import ReadOptions, Table
from reshard.model.tensor import Tensor
from reshard.protos.layouts_pb2 import Layout

Variables = Mapping[str, Mapping[str, Tensor]]
"""The tensors of an embedding, by stack and slot."""

# The older TPUEmbedding's saver only copies its tables between the TPU and its variables.
_KNOWN_SAVERS = ("", "tf.TPUEmbeddingCallback")


@dataclass(frozen=True)
class StoredEmbedding:
    node: int
    bookkeeping: Sequence[Tensor]
    """Its layouts, and the placeholders that a restore for serving leaves behind."""


class Scan:
    def __init__(self, prefix: str, bundle: Bundle, graph: Graph, options: ReadOptions) -> None:
        self.prefix, self.bundle, self.graph, self.options = prefix, bundle, graph, options
        self.tables: list[Table] = []
        self.embeddings: dict[str, StoredEmbedding] = {}
        self.obstacles: list[str] = []
        self.not_understood: dict[str, str] = {}
        self.notes: list[str] = []
        self.used_given_layouts = False

    def read_embedding(self, path: str, node: int) -> None:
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
                self.obstacles.append(self._undescribed(path, variables))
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
        self.embeddings[path] = StoredEmbedding(node, bookkeeping)

    def _strange_part(self, embedding: int) -> str | None:
        """Anything but plain variables, where an embedding keeps its tables and slots."""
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
        if key is not None and key not in self.bundle.tensors:
            raise DamagedError(f"{self.prefix} lacks {key!r}, which its object graph names.")
        return None if key is None else self.bundle.tensors[key]

    def _variables(self, children: Mapping[str, int]) -> Variables:
        if graphs.VARIABLES not in children:
            return {}
        stacks = self.graph.children(children[graphs.VARIABLES])
        nodes = {stack: self.graph.children(node) for stack, node in stacks.items()}
        keys = (self.graph.value_key(node) for slots in nodes.values() for node in slots.values())
        # An asynchronous checkpoint names its tables in the graph, and stores none of them.
        if not any(key in self.bundle.tensors for key in keys):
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
            layouts = messages.deserialize(self.bundle.read_string(key))
        except ValueError as error:
            raise DamagedError(
                f"The layouts of {path!r} in {self.prefix} are damaged: {error}."
            ) from error
        if any(has_unknown_fields(Layout.FromString(at.other_fields)) for at in layouts):
            self.notes.append(
                f"The layouts of {path!r} in {self.prefix} have fields that TensorFlow 2.21 does "
                "not write. They are kept, and are taken not to move any row."
            )
        return layouts

    def _unsharded(self, variables: Variables) -> list[TableLayout]:
        return [Table.from_tensor(n, slots[PARAMETERS]).layout for n, slots in variables.items()]

    def _described(self, path: str, variables: Variables) -> list[TableLayout]:
        given = self.options.layouts.get(path) or self.options.layouts.get("", ())
        layouts = [layout for layout in given if layout.stack in variables]
        stored = {stack: slots[PARAMETERS].shape for stack, slots in variables.items()}
        described = {layout.stack: layout.stack_shape for layout in layouts or given}
        if given and described != stored:
            raise RefusedError(
                f"--source-layouts does not fit {path!r} in {self.prefix}: it gives the stacks "
                f"{described}, but {stored} are stored. Check the shapes and the topology."
            )
        self.used_given_layouts |= bool(layouts)
        return [replace(layout, batch_per_core=0, features=0) for layout in layouts]

    def _undescribed(self, path: str, variables: Variables) -> str:
        lines = []
        for stack, slots in variables.items():
            tensor = slots[PARAMETERS]
            devices = len(tensor.chunks)
            lines += [
                f"  # One line for each table in this stack of shape {list(tensor.shape)}:",
                f'  tables {{ table_name: "NAME" stacked_table_name: "{stack}" '
                "unsharded_shape: [ROWS, WIDTH] }",
            ]
        return (
            f"{self.prefix}: the tables of {path!r} are stacked and sharded, but no layouts are "
            "stored, as in TensorFlow 2.16. Describe the job that wrote them in a file, and pass "
            "it with --source-layouts:\n"
            f"  devices: {devices}\n"
            "  cores_per_device: CORES  # 4 on v5p, 2 on v6e\n" + "\n".join(lines)
        )
