"""The paths of a TensorFlow checkpoint's variables, and which of two checkpoints' are the same.

Keys cannot be compared, since a SavedModel calls a layer's kernel `variables/3`. And the two roots
may differ: a training checkpoint holds the model, where a SavedModel is the model.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

from reshard.conventions.tensorflow.checkpoint import BundleCheckpoint
from reshard.conventions.tensorflow.graph import Graph
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table

_MOST_ROOTS = 64
_COUNTERS = ("_iterations", "iter")
_RATES = ("_learning_rate", "learning_rate")
_KERAS_LIST = re.compile(r"_?(all_|trainable_|non_trainable_)?variables")
_POSITION = re.compile(r"_operations|_layers|layer(_with_weights)?-\d+")
_NUMBER = re.compile(r"_\d+(?![^/_])")


class Objects:
    """The object graph of one checkpoint, as far as it tells what a variable is."""

    def __init__(self, checkpoint: BundleCheckpoint) -> None:
        self.checkpoint, self.graph = checkpoint, Graph(checkpoint.graph or b"", checkpoint.path)
        self.optimizers: list[int] = []
        self.lists: set[int] = set()
        """The nodes of Keras's lists of variables, in which a position says nothing by itself."""
        for node in self.graph.reachable():
            children = self.graph.children(node)
            if is_optimizer := self._child_key(node, _COUNTERS) is not None:
                self.optimizers.append(node)
            self.lists.update(
                child
                for name, child in children.items()
                if (is_optimizer or _KERAS_LIST.fullmatch(name))
                and "0" in self.graph.children(child)
            )

    def _child_key(self, node: int, names: Sequence[str]) -> str | None:
        children = self.graph.children(node)
        return next((self.graph.value_key(children[n]) for n in names if n in children), None)

    def counters(self) -> list[str]:
        keys = (self._child_key(node, _COUNTERS) for node in self.optimizers)
        return [*filter(None, keys), *self.checkpoint.others.keys() & {"global_step"}]

    def rate(self, optimizer_path: str) -> str | None:
        """Returns the key of an optimizer's learning rate, unless it has a schedule."""
        return self._child_key(self.graph.node_at(optimizer_path) or 0, _RATES)

    def settings(self) -> set[str]:
        """Returns the keys of the optimizers' own scalars."""
        children = (c for node in self.optimizers for c in self.graph.children(node).values())
        return set(filter(None, map(self.graph.value_key, children)))

    def paths(self) -> dict[str, list[list[str]]]:
        """Returns the paths of each variable: by attributes, if it has one, and by its own name."""
        if self.checkpoint.graph is None:
            return {key: [key.split("/")] for key in self.checkpoint.others}
        paths, found = self.attribute_paths(), {}
        for key, node in self.graph.variables().items():
            words = self.graph.full_name(node).split("/")
            if in_keras := self.checkpoint.optimizer_state.keras_paths.get(key):
                outer = "".join(f"{word}_" for word in words[:-1])
                words.insert(-1, in_keras.removeprefix(outer).removesuffix(f"_{words[-1]}"))
            has_name = _NUMBER.sub("", words[-1]) not in ("", "Variable")
            found[key] = [path for path in (paths.get(node), words if has_name else None) if path]
        return {key: own for key, own in found.items() if own}

    def attribute_paths(self) -> dict[int, list[str]]:
        """Returns the path of each node that attributes lead to, without any position."""
        paths, order = {0: list[str]()}, [0]
        for node in order:
            for name, child in self.graph.children(node).items():
                if not (child in paths or child in self.lists or _POSITION.fullmatch(name)):
                    paths[child] = [*paths[node], name.lstrip("_")]
                    order.append(child)
        return paths

    def layers_of_variables(self) -> dict[int, int]:
        """Returns the object that has each variable as an attribute."""
        order, seen, found = [0], {0, *self.lists, *self.optimizers}, {}
        for node in order:
            for child in self.graph.children(node).values():
                if child not in seen:
                    seen.add(child)
                    order.append(child)
                    if self.graph.value_key(child):
                        found[child] = node
        return found

    def names_in(self, node: int) -> list[str]:
        return [self.graph.full_name(child) for child in self.graph.children(node).values()]

    def anchor(self, table: Table) -> int | None:
        """Returns the node of a table's embedding, or its own if it is a plain variable."""
        if table.plain:
            return self.graph.variables().get(table.tensors[PARAMETERS].key)
        return self.checkpoint.embeddings[table.embedding].node

    def owners_of(self, node: int) -> list[int]:
        """Returns the root, and the nearest objects that lead to this one."""
        parents: dict[int, list[int]] = {}
        for parent in self.graph.reachable():
            for child in self.graph.children(parent).values():
                parents.setdefault(child, []).append(parent)
        order, seen = [node], {0, node}
        for child in order:
            new = [parent for parent in dict.fromkeys(parents.get(child, ())) if parent not in seen]
            seen.update(new)
            order += new
        return [0, *order[:_MOST_ROOTS]]


def same_paths(
    host: Objects, source: Objects, tables: Sequence[tuple[Table, Table]]
) -> dict[str, str]:
    """Returns the source's key for each of the host's, from the two objects that are the model.

    Those lead to the same tables by the same path, if any do, and have the most in common.
    `tables` has each table of the source beside the host's that it replaces.
    """
    anchors = {
        host_node: source_node
        for source_table, host_table in tables
        if (host_node := host.anchor(host_table)) is not None
        and (source_node := source.anchor(source_table)) is not None
    }
    host_anchor, source_anchor = next(iter(anchors.items()), (0, 0))
    best: dict[int, int] = {}
    best_score = (0, 0)
    for roots in itertools.product(host.owners_of(host_anchor), source.owners_of(source_anchor)):
        nodes = _pair_nodes(host, source, *roots)
        agree = [nodes[ours] == node for ours, node in anchors.items() if ours in nodes]
        # Where an embedding is paired with the wrong one, so is the tower around it.
        if not all(agree):
            continue
        keys = _pair_keys(host, source, nodes)
        if keys and (score := (len(agree), len(keys))) > best_score:
            best, best_score = nodes, score
    if not best:
        return {}
    best = _without_misnamed(host, source, best)
    return _pair_keys(host, source, _with_untrained(host, source, best))


def _pair_nodes(host: Objects, source: Objects, host_root: int, source_root: int) -> dict[int, int]:
    pairs, order = {host_root: source_root}, [host_root]
    for node in order:
        is_list = node in host.lists or pairs[node] in source.lists
        if is_list and not _list_the_same(host.names_in(node), source.names_in(pairs[node])):
            continue
        theirs = source.graph.children(pairs[node])
        for name, child in host.graph.children(node).items():
            if name in theirs and child not in pairs:
                pairs[child] = theirs[name]
                order.append(child)
    for node in order:
        slots = {
            (slot.original_variable_node_id, slot.slot_name): slot.slot_variable_node_id
            for slot in source.graph.nodes[pairs[node]].slot_variables
        }
        for slot in host.graph.nodes[node].slot_variables:
            wanted = pairs.get(slot.original_variable_node_id, -1), slot.slot_name
            if wanted in slots:
                pairs[slot.slot_variable_node_id] = slots[wanted]
    return pairs


def _without_misnamed(host: Objects, source: Objects, pairs: dict[int, int]) -> dict[int, int]:
    """Leaves out the variables that only their layers' positions pair, against their names.

    A functional model numbers its layers as its graph leads to them, so a Dropout or a swap of
    two arguments shifts them. Layers that were merely renamed still pair.
    """
    our_names, their_names = (
        {node: side.graph.full_name(node) for node in side.layers_of_variables()}
        for side in (host, source)
    )
    our_set, their_set = set(our_names.values()), set(their_names.values())
    by_attribute = host.attribute_paths()

    def is_misnamed(ours: int, theirs: int) -> bool:
        our_name, their_name = our_names.get(ours), their_names.get(theirs)
        if ours in by_attribute or not (our_name and their_name) or our_name == their_name:
            return False
        if _NUMBER.sub("", our_name) == _NUMBER.sub("", their_name):
            return our_set == their_set
        return our_name in their_set or their_name in our_set

    wrong = {ours for ours, theirs in pairs.items() if is_misnamed(ours, theirs)}
    slots = (slot for node in pairs for slot in host.graph.nodes[node].slot_variables)
    wrong |= {s.slot_variable_node_id for s in slots if s.original_variable_node_id in wrong}
    return {ours: theirs for ours, theirs in pairs.items() if ours not in wrong}


def _with_untrained(host: Objects, source: Objects, pairs: dict[int, int]) -> dict[int, int]:
    """Also pairs what is left in an export's list `variables`: statistics and frozen weights.

    No list of the source has those, and a subclassed model's names leave out the layer. But a
    layer's variables lie side by side, so one belongs to the layer of the one before it if that
    has another of its name. Otherwise its name must be the only one left on both sides.
    """
    listed = host.graph.children(0).get("variables", 0)
    if listed not in host.lists:
        return pairs
    entries = list(host.graph.children(listed).values())
    spare = source.layers_of_variables()
    layer_of = dict(spare)
    for node in pairs.values():
        spare.pop(node, None)
    found = dict(pairs)
    for before, entry in zip([None, *entries], entries, strict=False):
        if entry in found:
            continue
        name = host.graph.full_name(entry)
        named = [node for node in spare if source.graph.full_name(node) == name]
        layer = None if before is None else layer_of.get(found.get(before, -1))
        beside = [node for node in named if spare[node] == layer]
        rivals = [e for e in entries if e not in found and host.graph.full_name(e) == name]
        if len(beside) == 1 or len(named) == len(rivals) == 1:
            found[entry] = (beside or named)[0]
            del spare[found[entry]]
    return found


def _list_the_same(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Tells whether two lists name the same variables in the same order.

    A model that a program builds for the second time has other numbers in its layers' names.
    """
    if sorted(ours) == sorted(theirs):
        return ours == theirs
    return [_NUMBER.sub("", name) for name in ours] == [_NUMBER.sub("", name) for name in theirs]


def _pair_keys(host: Objects, source: Objects, nodes: Mapping[int, int]) -> dict[str, str]:
    keys = {}
    our_tensors, their_tensors = host.checkpoint.bundle.tensors, source.checkpoint.bundle.tensors
    for ours, theirs in nodes.items():
        stored = {each.name: each.checkpoint_key for each in source.graph.nodes[theirs].attributes}
        for attribute in host.graph.nodes[ours].attributes:
            key, source_key = attribute.checkpoint_key, stored.get(attribute.name, "")
            # A lookup table is one attribute, and two tensors.
            for end in ("", "-keys", "-values"):
                if key + end in our_tensors and source_key + end in their_tensors:
                    keys[key + end] = source_key + end
    return keys
