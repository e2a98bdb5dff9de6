"""Finds the embeddings of a TensorFlow checkpoint, and tells them from their look-alikes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from reshard.errors import DamagedError, RefusedError, listing
from reshard.formats.tensorflow import graph as graphs
from reshard.formats.tensorflow import paths
from reshard.formats.tensorflow.bundle import Bundle, read_bundle
from reshard.formats.tensorflow.graph import Graph
from reshard.layout import messages
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.tensor import Tensor

Variables = Mapping[str, Mapping[str, Tensor]]
"""The tensors of an embedding, by stack and slot."""


@dataclass(frozen=True)
class StoredEmbedding:
    node: int
    bookkeeping: Sequence[Tensor]
    """Its layouts, and the placeholders that a restore for serving leaves behind."""


@dataclass(frozen=True, eq=False, kw_only=True)
class BundleCheckpoint(Checkpoint):
    bundle: Bundle
    graph: bytes | None
    """None in a name-based checkpoint."""
    embeddings: Mapping[str, StoredEmbedding]


def read(path: str, options: ReadOptions) -> BundleCheckpoint:
    resolved = paths.resolve(path)
    if resolved is None:
        raise RefusedError(f"There is no TensorFlow checkpoint at {path}.")
    prefix, notes = resolved
    return describe(prefix, read_bundle(prefix), options, notes)


def describe(
    prefix: str, bundle: Bundle, options: ReadOptions, notes: Sequence[str] = ()
) -> BundleCheckpoint:
    has_graph = graphs.GRAPH_KEY in bundle.tensors
    stored_graph = bundle.read_string(graphs.GRAPH_KEY) if has_graph else None
    scan = _Scan(prefix, bundle, Graph(stored_graph or b"", prefix), options)
    for embedding, node in scan.graph.embeddings().items():
        scan.read_embedding(embedding, node)
    bookkeeping = [tensor for stored in scan.embeddings.values() for tensor in stored.bookkeeping]
    bookkeeping += [bundle.tensors[graphs.GRAPH_KEY]] if has_graph else []
    used = {*bookkeeping, *(tensor for table in scan.tables for tensor in table.all_tensors)}
    others = {key: tensor for key, tensor in bundle.tensors.items() if tensor not in used}
    for name, tensor in options.find_tables(others, graphs.VALUE_SUFFIX).items():
        scan.tables.append(Table.from_tensor(name, tensor))
        others.pop(tensor.key, None)
    return BundleCheckpoint(
        format="tf",
        path=prefix,
        tables=scan.tables,
        others=others,
        files=bundle.files,
        bookkeeping=bookkeeping,
        notes=notes,
        obstacles=scan.obstacles,
        used_given_layouts=scan.used_given_layouts,
        bundle=bundle,
        graph=stored_graph,
        embeddings=scan.embeddings,
    )


class _Scan:
    def __init__(self, prefix: str, bundle: Bundle, graph: Graph, options: ReadOptions) -> None:
        self.prefix, self.bundle, self.graph, self.options = prefix, bundle, graph, options
        self.tables: list[Table] = []
        self.embeddings: dict[str, StoredEmbedding] = {}
        self.obstacles: list[str] = []
        self.used_given_layouts = False

    def read_embedding(self, path: str, node: int) -> None:
        children = self.graph.children(node)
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
            return messages.deserialize(self.bundle.read_string(key))
        except ValueError as error:
            raise DamagedError(
                f"The layouts of {path!r} in {self.prefix} are damaged: {error}."
            ) from error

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
