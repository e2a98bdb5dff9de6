"""Rewrites an object graph for new stacks, and gives each its key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard import limits
from reshard.conventions.tensorflow import graph as graphs
from reshard.conventions.tensorflow.checkpoint import BundleCheckpoint
from reshard.conventions.tensorflow.graph import Graph
from reshard.conventions.tensorflow.slot_keepers import Keeper, SlotKeepers
from reshard.conventions.tensorflow.slots import OptimizerSlot
from reshard.errors import RefusedError
from reshard.layout import messages
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import DEFAULT_EMBEDDING, Table
from reshard.model.output import WriteRequest
from reshard.model.target import EditedTable, Matrix, Stack
from reshard.remarks.tensorflow import KEY_STAYS, OUTSIDE_GRAPH
from reshard.units import format_size


def rehome(tables: Sequence[EditedTable], from_tf: bool, key: str | None) -> Sequence[EditedTable]:
    """Gives each table the path of its embedding object. TensorFlow names what is below that."""
    if key is not None:
        path = key.removesuffix("{table}").strip("/")
        if "{table}" in path or "//" in path:
            raise RefusedError(
                f"--key {key}: in TensorFlow, give the path of the embedding object, such as "
                "model/embedding or model/embedding/{table}."
            )
        return [replace(table, embedding=path) for table in tables]
    if from_tf:
        return tables
    if len({table.name for table in tables}) == len(tables):
        return [replace(table, embedding=DEFAULT_EMBEDDING) for table in tables]
    return [replace(table, embedding=graphs.escape(table.embedding)) for table in tables]


class Rewrite:
    """What changes in a bundle when the request's stacks replace its tables."""

    def __init__(self, request: WriteRequest, base: BundleCheckpoint | None) -> None:
        self.keys: dict[Matrix, str] = {}
        self.strings: dict[str, bytes] = {}
        self.removed = set(request.removed).difference(request.put)
        self.table_keys: dict[str, str] = {}
        self._request = request
        self._graph = Graph(base.graph or b"" if base else b"")
        self._spare: dict[tuple[int, str], int] = {}
        self._live: set[int] = set()
        self._nodes = self._graph.variables()
        self._old_slots = {
            (reference.original_variable_node_id, slot): reference.slot_variable_node_id
            for node in self._graph.nodes
            for reference in node.slot_variables
            if base
            and (key := self._graph.value_key(reference.slot_variable_node_id)) in self.removed
            and (slot := base.optimizer_state.in_graph.get(key))
        }
        old_keys = self._graph.keys()
        self._refuse_shared_tables(base.tables if base else ())
        for path in {table.embedding for table in request.replaced if not table.plain}:
            assert base
            self._strip(base, path)
        keepers = SlotKeepers(request, base)
        by_embedding: dict[str, dict[Stack, Mapping[str, Keeper]]] = {}
        for stack in request.stacks:
            slots, stays = keepers.of(stack)
            if stays and (replaced := stack.first.replaces):
                self._keep_plain(stack, replaced.tensors[PARAMETERS].key, slots)
            else:
                by_embedding.setdefault(stack.embedding, {})[stack] = slots
                request.warn_if_displaced(stack)
        for path, stacks in by_embedding.items():
            self._add_embedding(path, stacks)
        if by_embedding or (base and base.graph is not None):
            self._finish(base, old_keys)

    def _refuse_shared_tables(self, tables: Sequence[Table]) -> None:
        """Raises if two embeddings share a variable, so that rewriting one would ruin the other."""
        users: dict[str, Table] = {}
        for table in tables:
            key = table.tensors[PARAMETERS].key
            first = users.setdefault(key, table)
            if first.embedding != table.embedding and key in self.removed:
                raise RefusedError(
                    f"Embeddings {first.embedding!r} and {table.embedding!r} share the variable "
                    f"{key!r}, so neither can be rewritten."
                )

    def _strip(self, base: BundleCheckpoint, path: str) -> None:
        """Takes the old stacks and layouts out of an embedding object."""
        graph, stored = self._graph, base.embeddings[path]
        self.removed |= {tensor.key for tensor in stored.bookkeeping}
        own = {n: c for n, c in graph.children(stored.node).items() if self._is_removed(c)}
        self._spare |= {(stored.node, name): child for name, child in own.items()}
        graph.unlink(stored.node, [*own, graphs.VARIABLES, graphs.STACKING_SIGN])
        # The older TPUEmbedding has a saver of its own, which no other class would find.
        if not self._request.into:
            graph.nodes[stored.node].ClearField("registered_saver")

    def _is_removed(self, node: int) -> bool:
        return self._graph.value_key(node) in self.removed

    def _keep_plain(self, stack: Stack, key: str, keepers: Mapping[str, Keeper]) -> None:
        """Rewrites a plain table and its slots at their old keys."""
        parameters, *slots = stack.matrices
        table = stack.first
        self.table_keys[table.name] = key
        if table.source and table.source.name != table.name and not self._request.into:
            self._request.remarks.add(KEY_STAYS(table=table.name, tensor=key))
        self._keep_key(parameters, key)
        for matrix in slots:
            self._store_slot(matrix, keepers[matrix.slot], self._nodes.get(key, 0))

    def _keep_key(self, matrix: Matrix, key: str) -> None:
        self.keys[matrix] = key
        if key in self._nodes:
            self._live.add(self._nodes[key])

    def _store_slot(self, matrix: Matrix, keeper: Keeper, variable: int) -> None:
        """Stores a slot of this variable where an optimizer will look for it."""
        if not isinstance(keeper, OptimizerSlot):
            assert keeper
            self._keep_key(matrix, keeper)
            return
        graph, node = self._graph, self._old_slots.get((variable, keeper))
        if node is None:
            key = graphs.slot_key(
                graph.value_key(variable) or "", keeper.optimizer_path, keeper.name
            )
            node = self._add_variable(key, f"{matrix.stack}/{keeper.name}")
            graph.nodes[keeper.optimizer].slot_variables.add(
                original_variable_node_id=variable,
                slot_name=keeper.name,
                slot_variable_node_id=node,
            )
        self._live.add(node)
        self.keys[matrix] = graph.value_key(node) or ""

    def _add_embedding(self, path: str, stacks: Mapping[Stack, Mapping[str, Keeper]]) -> None:
        layouts = [layout for stack in stacks if stack.topology for layout in stack.layouts]
        _require_storable(layouts)
        graph, node = self._graph, self._object_at(path)
        if graphs.EMBEDDING_SIGN not in graph.children(node):
            graph.link(node, graphs.EMBEDDING_SIGN, graph.add(has_values=False))
        variables = graph.link(node, graphs.VARIABLES, graph.add())
        taken = {*graph.children(node), graphs.LAYOUTS}
        for stack, keepers in stacks.items():
            holder, members = graph.link(variables, stack.name, graph.add()), dict[str, int]()
            for matrix in stack.matrices:
                if keeper := keepers.get(matrix.slot):
                    self._store_slot(matrix, keeper, members[PARAMETERS])
                    continue
                name = stack.name + ("" if matrix.slot == PARAMETERS else f"/{matrix.slot}")
                if name in taken:
                    raise RefusedError(
                        f"Embedding {path!r} would have two objects named {name!r}. "
                        "--rename the table."
                    )
                taken.add(name)
                members[matrix.slot], self.keys[matrix] = self._add_value(node, path, name)
                graph.link(holder, matrix.slot, members[matrix.slot])
        if layouts:
            _, key = self._add_value(node, path, graphs.LAYOUTS)
            self.strings[key] = messages.serialize(layouts)

    def _object_at(self, path: str) -> int:
        graph, node = self._graph, 0
        for name in map(graphs.unescape, path.split("/") if path else ()):
            child = graph.children(node).get(name)
            if child is not None and self._is_removed(child):
                graph.unlink(node, [name])
                child = None
            node = graph.link(node, name, graph.add()) if child is None else child
        if graph.nodes[node].attributes or graphs.VARIABLES in graph.children(node):
            raise RefusedError(
                f"The checkpoint already has another object at {path!r}. "
                "--key PATH puts the tables elsewhere."
            )
        return node

    def _add_value(self, parent: int, path: str, name: str) -> tuple[int, str]:
        """Links a variable, and returns its node and key. It reuses the old node of that name,
        since other objects may refer to that as well."""
        graph, node = self._graph, self._spare.get((parent, name))
        key = None if node is None else graph.value_key(node)
        if node is None or key is None:
            key = graphs.join(path, name) + graphs.VALUE_SUFFIX
            node = self._add_variable(key, name)
        self._live.add(node)
        return graph.link(parent, name, node), key

    def _add_variable(self, key: str, name: str) -> int:
        node = self._graph.add()
        attributes = self._graph.nodes[node].attributes
        attributes.add(name=graphs.VALUE, full_name=name, checkpoint_key=key)
        return node

    def _finish(self, base: BundleCheckpoint | None, old_keys: set[str]) -> None:
        nodes = range(1, len(self._graph.nodes))
        dead = {node for node in nodes if node not in self._live and self._is_removed(node)}
        graph = self._graph.without(dead)
        self.strings[graphs.GRAPH_KEY] = graph.serialize()
        self.removed.add(graphs.GRAPH_KEY)
        if base and base.graph is None:
            loose = base.outside_stacks.keys() - self.removed
        else:
            loose = old_keys - graph.keys() - self.removed
        if loose:
            keys = sorted(loose)
            self._request.remarks.add(OUTSIDE_GRAPH(tensors=keys, count=len(keys), example=keys[0]))


def _require_storable(layouts: Sequence[TableLayout]) -> None:
    """Raises if the layouts are too large to be read again."""
    if (size := sum(len(layout.stack) for layout in layouts)) > limits.METADATA_BYTES // 4:
        raise RefusedError(
            f"The layouts of {len(layouts):,} tables would take {format_size(size)}, because "
            "TensorFlow repeats the names of all the tables of a stack in the layout of each. "
            "Switch stacking off in the job, and pass --no-stacking."
        )
