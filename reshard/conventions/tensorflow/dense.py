"""`--with-dense`: matches the other tensors of two checkpoints, as a TensorFlow restore would.

Keys cannot be compared, since a SavedModel calls a layer's kernel `variables/3`. And the two roots
may differ: a training checkpoint holds the model, where a SavedModel is the model.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard.conventions.tensorflow import graph as graphs
from reshard.conventions.tensorflow.graph import Graph
from reshard.errors import RefusedError, listing
from reshard.formats.tensorflow.reader import BundleCheckpoint
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, Table
from reshard.remarks import Remarks

_MOST_ROOTS = 64


def with_dense(
    host: Checkpoint, source: Checkpoint, tables: Sequence[tuple[Table, Table]], remarks: Remarks
) -> Checkpoint:
    """The host with the source's tensors in place of its own. `tables` pairs theirs, in turn."""
    assert isinstance(host, BundleCheckpoint)
    if not isinstance(source, BundleCheckpoint):
        raise RefusedError(
            f"--with-dense: {source.path} is in the {source.format} format, and only tables cross "
            "from one format to another. Leave the flag out to keep the old dense weights."
        )
    if host.graph is None and source.graph is None:
        keys = {key: key for key in host.others if key in source.others}
    else:
        keys = _Matcher(host, source, tables).best_match()
    if host.others and not keys:
        raise RefusedError(
            f"--with-dense: no tensor of {source.path} has the object path of one in {host.path}. "
            "Leave the flag out to keep the old dense weights."
        )
    _require_same_shapes(host, source, keys)
    remarks.changes.append(f"Took {len(keys):,} other tensors from {source.path}.")
    if kept := [_described(host, key) for key in host.others if key not in keys]:
        remarks.warnings.append(
            f"These have no match in the source, and keep their values from {host.path}: "
            f"{listing(kept, len(kept))}."
        )
    bundle = host.bundle.with_tensors(source.bundle, keys)
    return replace(host, bundle=bundle, others={key: bundle.tensors[key] for key in host.others})


def _described(checkpoint: BundleCheckpoint, key: str) -> str:
    name = checkpoint.variable_names.get(key)
    return key.removesuffix(graphs.VALUE_SUFFIX) + (f" ({name})" if name else "")


def _require_same_shapes(
    host: BundleCheckpoint, source: BundleCheckpoint, keys: Mapping[str, str]
) -> None:
    for key, source_key in keys.items():
        old, new = host.others[key], source.others[source_key]
        # A variable has one shape for good, but a lookup table takes any number of entries.
        fixed = host.graph is None or key.endswith(graphs.VALUE_SUFFIX)
        if old.dtype != new.dtype or (fixed and old.shape != new.shape):
            raise RefusedError(
                f"--with-dense: {_described(host, key)!r} is {old.dtype}{list(old.shape)} in "
                f"{host.path}, and {new.dtype}{list(new.shape)} in the source. The model has "
                "changed, so export it again with TensorFlow."
            )


class _Matcher:
    def __init__(
        self,
        host: BundleCheckpoint,
        source: BundleCheckpoint,
        tables: Sequence[tuple[Table, Table]],
    ) -> None:
        self._host, self._source = host, source
        self._host_graph = Graph(host.graph or b"", host.path)
        self._source_graph = Graph(source.graph or b"", source.path)
        self._anchors = {
            host_node: source_node
            for source_table, host_table in tables
            if (host_node := _anchor(host, self._host_graph, host_table)) is not None
            and (source_node := _anchor(source, self._source_graph, source_table)) is not None
        }

    def best_match(self) -> dict[str, str]:
        """The source's key for each of the host's, from the two objects that are the model.

        They lead to the same tables by the same path, if any do, and have the most in common.
        """
        host_anchor, source_anchor = next(iter(self._anchors.items()), (0, 0))
        roots = itertools.product(
            _owners_of(self._host_graph, host_anchor), _owners_of(self._source_graph, source_anchor)
        )
        best: dict[str, str] = {}
        best_score = (0, 0)
        for host_root, source_root in roots:
            nodes = self._pair_nodes(host_root, source_root)
            agree = [nodes[ours] == node for ours, node in self._anchors.items() if ours in nodes]
            # Where an embedding is paired with the wrong one, so is the tower around it.
            if not all(agree):
                continue
            keys = self._pair_keys(nodes)
            if keys and (score := (len(agree), len(keys))) > best_score:
                best, best_score = keys, score
        return best

    def _pair_nodes(self, host_root: int, source_root: int) -> dict[int, int]:
        pairs, order = {host_root: source_root}, [host_root]
        for node in order:
            theirs = self._source_graph.children(pairs[node])
            for name, child in self._host_graph.children(node).items():
                if name in theirs and child not in pairs:
                    pairs[child] = theirs[name]
                    order.append(child)
        for node in order:
            slots = {
                (slot.original_variable_node_id, slot.slot_name): slot.slot_variable_node_id
                for slot in self._source_graph.nodes[pairs[node]].slot_variables
            }
            for slot in self._host_graph.nodes[node].slot_variables:
                wanted = pairs.get(slot.original_variable_node_id, -1), slot.slot_name
                if wanted in slots:
                    pairs[slot.slot_variable_node_id] = slots[wanted]
        return pairs

    def _pair_keys(self, nodes: Mapping[int, int]) -> dict[str, str]:
        keys = {}
        for ours, theirs in nodes.items():
            stored = {a.name: a.checkpoint_key for a in self._source_graph.nodes[theirs].attributes}
            for attribute in self._host_graph.nodes[ours].attributes:
                key, source_key = attribute.checkpoint_key, stored.get(attribute.name, "")
                # A lookup table is one attribute, and two tensors.
                for end in ("", "-keys", "-values"):
                    if key + end in self._host.others and source_key + end in self._source.others:
                        keys[key + end] = source_key + end
        return keys


def _anchor(checkpoint: BundleCheckpoint, graph: Graph, table: Table) -> int | None:
    """The node of a table's embedding, or of the table itself if it is a plain variable."""
    if table.plain:
        return graph.variables().get(table.tensors[PARAMETERS].key)
    return checkpoint.embeddings[table.embedding].node


def _owners_of(graph: Graph, node: int) -> list[int]:
    """The root, and the nearest objects that lead to this one."""
    parents: dict[int, list[int]] = {}
    for parent in graph.reachable():
        for child in graph.children(parent).values():
            parents.setdefault(child, []).append(parent)
    order, seen = [node], {0, node}
    for child in order:
        new = [parent for parent in dict.fromkeys(parents.get(child, ())) if parent not in seen]
        seen.update(new)
        order += new
    return [0, *order[:_MOST_ROOTS]]
