"""Chooses the keys of SparseCore stacks, of their learning rates and of their fused optimizer."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from reshard.conventions.torchrec.marker import Lookup, Marker, Member
from reshard.conventions.torchrec.names import SPARSECORE_OPTIMIZERS, no_such_optimizer
from reshard.conventions.torchrec.sparsecore import (
    BAGS,
    STACK_KEY,
    Collection,
    fused_name,
)
from reshard.errors import RefusedError, listing
from reshard.formats.dcp.reader import DcpCheckpoint
from reshard.formats.keyed.reading import KeyedCheckpoint
from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.output import WriteRequest
from reshard.model.target import EditedTable, Matrix, Stack, tables_in
from reshard.model.tensor import Tensor
from reshard.remarks import torch as remarks

DEFAULT_RATE = 0.01
"""TorchRec's own, for a collection that is given none."""

Path = tuple[Any, ...]


def rehome(tables: Sequence[EditedTable], source: Checkpoint, key: str | None) -> list[EditedTable]:
    """Gives each table the path of the collection that will hold it."""
    if key is not None:
        return [replace(table, embedding=_named_by(key).path) for table in tables]
    stored = {t.embedding: old for t in source.tables if (old := _collection_of(t, source))}
    distinct = len({table.name for table in tables}) == len(tables)

    def home(table: EditedTable) -> str:
        if table.embedding in stored:
            return stored[table.embedding].path
        return "" if distinct else table.embedding.replace("/", ".")

    return [replace(table, embedding=home(table)) for table in tables]


def _named_by(key: str) -> Collection:
    match = STACK_KEY.fullmatch(key)
    if not match or match["stack"] != "{table}" or key.count("{") > 1:
        raise RefusedError(
            f"--key {key!r}: a SparseCore collection names its own stacks. Say where it lies in "
            "the state dict, as in model.ebc.embedding_bags.{table}.weight, or with `embeddings` "
            "for `embedding_bags` if it does not pool."
        )
    return Collection(match["path"] or "", match["kind"])


def _collection_of(table: Table | None, source: Checkpoint) -> Collection | None:
    """Returns the collection that held a table in a TorchRec state dict of any format."""
    if table is None or not isinstance(source, KeyedCheckpoint):
        return None
    match = STACK_KEY.fullmatch(table.tensors[PARAMETERS].key.replace("/", "."))
    return Collection(match["path"] or "", match["kind"]) if match else None


def optimizer_root(source: Checkpoint) -> Path:
    """Returns the key of the state dict under which the job saves the optimizer of its tables."""
    if isinstance(source, DcpCheckpoint):
        tensors = [entry.tensor for c in source.collections.values() for entry in c.fused]
        tensors += [tensor for table in source.tables for tensor in table.all_tensors]
        for path in (source.metadata.paths.get(tensor.key, ()) for tensor in tensors):
            if len(path) > 3 and path[-3] == "state":
                return path[:-3]
    return ("optim",)


class StackKeys:
    """What the request's sharded stacks add to the checkpoint, and what leaves it."""

    def __init__(self, request: WriteRequest, base: DcpCheckpoint | None) -> None:
        self._request, self._base = request, base
        self.keys: dict[Matrix, str] = {}
        self.fused: dict[Path, Matrix] = {}
        """The slots that the fused optimizer shows again, by their path in the state dict."""
        self.rates: dict[str, Tensor | None] = {}
        """By key: the stored learning rate to copy, if there is one."""
        self.members: dict[str, dict[str, list[Member]]] = {}
        """The tables of each stack of each collection of the result."""
        replaced = {table.embedding for table in request.replaced if table.layout.topology}
        old = self._stored = base.collections if base else {}
        self.removed = {tensor.key for path in replaced for tensor in old[path].tensors}
        by_path: dict[str, list[Stack]] = {}
        for stack in (stack for stack in request.stacks if stack.topology):
            by_path.setdefault(stack.embedding, []).append(stack)
        for path, stacks in by_path.items():
            self._add(self._collection(path, stacks), stacks, several=len(by_path) > 1)
        self._staying = [path for path in old if path not in replaced]
        names = {name for path in replaced for name in old[path].stacks}
        if base and replaced and names != {stack.name for stack in request.stacks}:
            self._warn_of_param_groups(base)
        if base and replaced and not self.members:
            request.remarks.add(remarks.RATES_DROPPED())

    def _warn_of_param_groups(self, base: DcpCheckpoint) -> None:
        groups = ".".join(map(str, (*optimizer_root(base), "param_groups")))
        if any(f"{key}.".startswith(f"{groups}.") for key in base.metadata.described):
            self._request.remarks.add(remarks.GROUPS_STALE(tensor=groups))

    def marker(self) -> tuple[Marker, dict[str, list[TableLayout]]] | None:
        """Returns the result's marker and its layouts, if it has any stacks.

        The marker knows stacks by name alone, so it leaves out a name that two collections use.
        """
        base, members = self._base, dict(self.members)
        if not (members or self._staying):
            return None
        for path in self._staying if base else ():
            assert base
            members[path] = {}
            for table in (t for t in base.tables if t.embedding == path and t.layout.topology):
                lookup = base.lookup(table) or _usual_lookup(table.name, base.collections[path])
                members[path].setdefault(table.layout.stack, []).append((table.layout, lookup))
        layouts = {
            path: [layout for stack in stacks.values() for layout, _ in stack]
            for path, stacks in members.items()
        }
        topologies = {layout.topology for group in layouts.values() for layout in group}
        if len(topologies) > 1 or not all(layouts.values()):
            raise RefusedError(
                f"A TorchRec checkpoint records one topology, and {listing(members)} would not "
                "be known to share one. Convert all of them at once, without --embedding."
            )
        (topology,) = topologies
        assert topology
        uses = Counter(name for stacks in members.values() for name in stacks)
        stacks = {n: s for group in members.values() for n, s in group.items() if uses[n] == 1}
        return Marker(topology, stacks), layouts

    def _collection(self, path: str, stacks: Sequence[Stack]) -> Collection:
        request = self._request
        if self._base and request.into:
            return self._base.collections[path]
        keys = (request.key_for(table.name) for table in tables_in(stacks))
        named = {key: _named_by(key) for key in keys if key is not None}
        if len({(each.path, each.kind) for each in named.values()}) > 1:
            raise RefusedError(
                f"--key: {listing(named)} would be one collection on SparseCore, which either "
                "pools all its tables or none. Give bags and sequences different paths."
            )
        if named:
            return next(iter(named.values()))
        before = (_collection_of(table.source, request.source) for table in tables_in(stacks))
        return Collection(path, next((old.kind for old in before if old), BAGS))

    def _add(self, collection: Collection, stacks: Sequence[Stack], several: bool) -> None:
        _require_buildable(stacks)
        _require_own_slots(stacks)
        heads = self._fused_heads(collection, stacks, several)
        for stack in stacks:
            for matrix in stack.matrices:
                self.keys[matrix] = collection.key(stack.name, matrix.slot)
                for *above, prefix in heads if matrix.slot != PARAMETERS else ():
                    parameter, state = fused_name(stack.name, matrix.slot)
                    self.fused[(*above, prefix + parameter, state)] = matrix
            self._add_rate(collection, stack, stacks)
            self.members.setdefault(collection.path, {})[stack.name] = [
                (layout, self._lookup(table, collection)) for table, layout in stack.members
            ]

    def _lookup(self, table: EditedTable, collection: Collection) -> Lookup:
        old = _replaced_on_sparsecore(table)
        known = self._base.lookup(old) if self._base and old else None
        if known and (known.pooling is not None) == (collection.kind == BAGS):
            return known
        return _usual_lookup(table.name, collection)

    def _stored_rates(self, stacks: Sequence[Stack]) -> list[Tensor | None]:
        olds = filter(None, map(_replaced_on_sparsecore, tables_in(stacks)))
        return [self._stored[old.embedding].rates.get(old.layout.stack) for old in olds]

    def _add_rate(self, collection: Collection, stack: Stack, stacks: Sequence[Stack]) -> None:
        rates = list(filter(None, self._stored_rates([stack]) or self._stored_rates(stacks)))
        self.rates[collection.rate_key(stack.name)] = rates[0] if rates else None
        if not rates:
            self._request.remarks.add(remarks.DEFAULT_RATE(rate=DEFAULT_RATE))
        elif any(rate.checksums != rates[0].checksums for rate in rates):
            self._request.remarks.add(remarks.RATES_DIFFER(stack=stack.name, tensor=rates[0].key))

    def _fused_heads(
        self, collection: Collection, stacks: Sequence[Stack], several: bool
    ) -> list[Path]:
        """Returns each place of the fused optimizer: a path, and then a prefix for its keys."""
        replaced = filter(None, map(_replaced_on_sparsecore, tables_in(stacks)))
        olds = {self._stored[old.embedding] for old in replaced if old.slots}
        if self._base and olds:
            heads: set[Path] = set()
            for entry in (entry for old in olds for entry in old.fused):
                path = self._base.metadata.paths.get(entry.tensor.key, ())[:-2]
                above = "".join(f"{step}." for step in path)
                heads.add((*path, entry.head.removeprefix(above)))
            return sorted(heads, key=str)
        inner = collection.path.removeprefix("model.")
        prefix = f"{inner}." if several and inner else ""
        return [(*optimizer_root(self._request.source), "state", prefix)]


def _replaced_on_sparsecore(table: EditedTable) -> Table | None:
    """Returns the base's table whose place and settings this one takes, if it is in a stack."""
    return table.replaces if table.replaces and table.replaces.layout.topology else None


def _usual_lookup(name: str, collection: Collection) -> Lookup:
    return Lookup((name,), "SUM" if collection.kind == BAGS else None)


def _require_buildable(stacks: Sequence[Stack]) -> None:
    """Refuses what no TorchRec job could load."""
    for stack in stacks:
        if not stack.name or "." in stack.name:
            raise RefusedError(
                f"TorchRec cannot name a stack {stack.name!r}, since a dot separates the parts of "
                "a key. --rename its tables."
            )
    kinds = {tuple(table.slots): table for table in tables_in(stacks)}
    for slots, table in kinds.items():
        if optimizers.identify(slots) not in SPARSECORE_OPTIMIZERS:
            raise no_such_optimizer(table)
    if len(kinds) > 1:
        raise RefusedError(
            f"Tables {listing(table.name for table in kinds.values())} have different optimizers, "
            "and a SparseCore collection has one. --optimizer gives them the same."
        )


def _require_own_slots(stacks: Sequence[Stack]) -> None:
    """Raises if a slot is another optimizer's, which would not find it in the collection."""
    for table in tables_in(stacks):
        old = _replaced_on_sparsecore(table)
        if old and (outside := old.external_slots.intersection(table.slots)):
            raise RefusedError(
                f"Slot {min(outside)!r} of table {table.name!r} is stored outside its "
                "collection, and a SparseCore stack cannot be written there. Leave it behind "
                "with --drop-slots, or keep it as a plain table's with --to unsharded."
            )
