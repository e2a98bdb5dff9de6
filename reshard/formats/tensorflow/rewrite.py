"""Rewrites an object graph for new stacks, and gives each its key."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from reshard.errors import RefusedError
from reshard.formats.tensorflow import graph as graphs
from reshard.formats.tensorflow.graph import Graph
from reshard.formats.tensorflow.reader import BundleCheckpoint
from reshard.layout import messages
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import DEFAULT_EMBEDDING
from reshard.model.output import WriteRequest
from reshard.model.target import EditedTable, Matrix, Stack


def rehome(tables: Sequence[EditedTable], from_tf: bool, key: str | None) -> Sequence[EditedTable]:
    """`key` is the path of the embedding object; TensorFlow itself names what is below it."""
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
        self.removed = {tensor.key for table in request.replaced for tensor in table.all_tensors}
        self.table_keys: dict[str, str] = {}
        self._request = request
        self._graph = Graph(base.graph or b"" if base else b"")
        self._spare: dict[tuple[int, str], int] = {}
        self._live: set[int] = set()
        old_keys = self._graph.keys()
        for path in {table.embedding for table in request.replaced if not table.plain}:
            assert base
            self._strip(base, path)
        by_embedding: dict[str, list[Stack]] = {}
        for stack in request.stacks:
            if not self._stays_in_place(stack):
                by_embedding.setdefault(stack.embedding, []).append(stack)
        for path, stacks in by_embedding.items():
            self._add_embedding(path, stacks)
        if by_embedding or (base and base.graph is not None):
            self._finish(base, old_keys)

    def _strip(self, base: BundleCheckpoint, path: str) -> None:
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

    def _stays_in_place(self, stack: Stack) -> bool:
        """A plain tensor that is still a plain tensor keeps its key and its object."""
        request, table = self._request, stack.members[0][0]
        home = table.source
        if request.into:
            home = next((t for t in request.replaced if t.plain and t.name == table.name), None)
        elif request.base is None or request.key is not None:
            return False
        if home is None or not home.plain or stack.topology or table.slots:
            return False
        self.table_keys[table.name] = self.keys[stack.matrices[0]] = home.tensors[PARAMETERS].key
        return True

    def _add_embedding(self, path: str, stacks: Sequence[Stack]) -> None:
        graph, node = self._graph, self._object_at(path)
        if graphs.EMBEDDING_SIGN not in graph.children(node):
            graph.link(node, graphs.EMBEDDING_SIGN, graph.add(has_values=False))
        variables = graph.link(node, graphs.VARIABLES, graph.add())
        taken = {*graph.children(node), graphs.LAYOUTS}
        for stack in stacks:
            slots = graph.link(variables, stack.name, graph.add())
            for matrix in stack.matrices:
                name = stack.name + ("" if matrix.slot == PARAMETERS else f"/{matrix.slot}")
                if name in taken:
                    raise RefusedError(
                        f"Embedding {path!r} would have two objects named {name!r}. "
                        "--rename the table."
                    )
                taken.add(name)
                variable, self.keys[matrix] = self._add_value(node, path, name)
                graph.link(slots, matrix.slot, variable)
        if stacks[0].topology:
            _, key = self._add_value(node, path, graphs.LAYOUTS)
            self.strings[key] = messages.serialize(at for s in stacks for at in s.layouts)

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
        """Reuses the old node of that name, since other objects may refer to it as well."""
        graph, node = self._graph, self._spare.get((parent, name))
        key = None if node is None else graph.value_key(node)
        if node is None or key is None:
            node, key = graph.add(), graphs.join(path, name) + graphs.VALUE_SUFFIX
            graph.nodes[node].attributes.add(name=graphs.VALUE, full_name=name, checkpoint_key=key)
        self._live.add(node)
        return graph.link(parent, name, node), key

    def _finish(self, base: BundleCheckpoint | None, old_keys: set[str]) -> None:
        gone = self.removed - set(self.table_keys.values())
        nodes = range(1, len(self._graph.nodes))
        dead = {n for n in nodes if n not in self._live and self._graph.value_key(n) in gone}
        graph = self._graph.without(dead)
        self.strings[graphs.GRAPH_KEY] = graph.serialize()
        self.removed.add(graphs.GRAPH_KEY)
        if base and base.graph is None:
            loose = set(base.others)
        else:
            loose = old_keys - graph.keys() - self.removed
        if loose:
            self._request.remarks.warnings.append(
                f"{len(loose)} tensors, such as {min(loose)!r}, belong to no object of the new "
                "checkpoint. They are copied, and tf.train.load_variable reads them by key, but "
                "tf.train.Checkpoint.restore will not."
            )
