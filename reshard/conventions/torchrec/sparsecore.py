"""Finds TorchRec's SparseCore collections, and what a checkpoint shows about their layouts.

Their keys look the same as those of ordinary collections.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from reshard.conventions.torchrec.marker import DEFAULT_CORES_PER_DEVICE, Marker
from reshard.conventions.torchrec.names import STACK_SLOTS
from reshard.errors import DamagedError, listing
from reshard.layout.optimizers import PARAMETERS, singular
from reshard.layout.stored_stacks import StoredStacks, stack_shapes
from reshard.layout.table import TableLayout, find_fault, pad
from reshard.layout.topology import Topology
from reshard.model.tensor import Tensor

BAGS = "embedding_bags"
SLOT_NAMES = {slot: (attribute, singular(slot)) for slot, attribute in STACK_SLOTS.items()}

STACK_KEY = re.compile(
    r"(?:(?P<path>.*)\.)?(?P<kind>embedding_bags|embeddings)\.(?P<stack>[^.]+)\.weight", re.DOTALL
)
_FUSED_KEY = re.compile(
    r"(?P<head>(?:.*\.)?)(?P<stack>[^.]+)\.weight\.(?P=stack)\.weight\.(?P<name>[a-z]+)", re.DOTALL
)
Layouts = Mapping[str, Sequence[TableLayout]]


@dataclass(frozen=True)
class FusedEntry:
    """A slot as the fused optimizer's state dict shows it: the same tensor once more."""

    head: str
    stack: str
    slot: str
    tensor: Tensor


@dataclass(eq=False)
class Collection:
    path: str
    kind: str = BAGS
    stacks: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    """By name, and then by slot."""
    rates: dict[str, Tensor] = field(default_factory=dict)
    fused: list[FusedEntry] = field(default_factory=list)

    def key(self, stack: str, slot: str) -> str:
        if slot == PARAMETERS:
            return self._below(f"{self.kind}.{stack}.weight")
        return self._below(f"{STACK_SLOTS[slot]}.{stack}")

    def rate_key(self, stack: str) -> str:
        return self._below(f"learning_rates.{stack}")

    def _below(self, rest: str) -> str:
        return f"{self.path}.{rest}" if self.path else rest

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: slots[PARAMETERS].shape for name, slots in self.stacks.items()}

    @property
    def tensors(self) -> list[Tensor]:
        in_stacks = [tensor for slots in self.stacks.values() for tensor in slots.values()]
        fused = [entry.tensor for entry in self.fused]
        return list(dict.fromkeys([*in_stacks, *self.rates.values(), *fused]))


def fused_name(stack: str, slot: str) -> tuple[str, str]:
    """Returns the names of the parameter and its state in the fused optimizer's state dict."""
    return f"{stack}.weight", f"{stack}.weight.{singular(slot)}"


def fused_entries(tensors: Mapping[str, Tensor]) -> list[FusedEntry]:
    slots = {singular(slot): slot for slot in STACK_SLOTS}
    matches = (_FUSED_KEY.fullmatch(key) for key in tensors if ".weight." in key)
    return [
        FusedEntry(match["head"], match["stack"], slots[match["name"]], tensors[match[0]])
        for match in matches
        if match and match["name"] in slots
    ]


def find_collections(tensors: Mapping[str, Tensor], marker: Marker | None) -> list[Collection]:
    """Returns every collection that shows any sign of SparseCore."""
    candidates, entries = _candidates(tensors), fused_entries(tensors)
    found = [c for c in candidates if c.rates or any(len(s) > 1 for s in c.stacks.values())]
    # A job may leave keys out of its state dict, and then weaker signs must do.
    named = {(entry.stack, entry.tensor.shape) for entry in entries}
    if marker:
        named |= {(name, members[0][0].stack_shape) for name, members in marker.stacks.items()}
    named -= {item for collection in found for item in collection.shapes.items()}
    found += [c for c in candidates if c not in found and not named.isdisjoint(c.shapes.items())]
    if marker and not found:
        found = [c for c in candidates if _is_padded(c, marker)]
    for entry in entries:
        if owner := _owner(entry, found):
            owner.fused.append(entry)
            owner.stacks[entry.stack].setdefault(entry.slot, entry.tensor)
    return found


def _candidates(tensors: Mapping[str, Tensor]) -> list[Collection]:
    found: dict[tuple[str, str], Collection] = {}
    for key, tensor in tensors.items():
        if len(tensor.shape) != 2 or not (match := STACK_KEY.fullmatch(key)):
            continue
        path, kind, stack = match["path"] or "", match["kind"], match["stack"]
        collection = found.setdefault((path, kind), Collection(path, kind))
        slots = {slot: tensors.get(collection.key(stack, slot)) for slot in STACK_SLOTS}
        collection.stacks[stack] = {PARAMETERS: tensor} | {s: t for s, t in slots.items() if t}
        if rate := tensors.get(collection.rate_key(stack)):
            collection.rates[stack] = rate
    return list(found.values())


def _is_padded(collection: Collection, marker: Marker) -> bool:
    return all(pad((s[0], s[1]), marker.topology) == s for s in collection.shapes.values())


def _owner(entry: FusedEntry, collections: list[Collection]) -> Collection | None:
    """Returns the collection with the same values, or else the one that the entry's key names."""

    def likeness(collection: Collection) -> tuple[bool, bool, bool]:
        own = collection.stacks[entry.stack].get(entry.slot)
        words = collection.path.split(".")
        named = entry.head.endswith(f".{words[-1]}.")
        return bool(own and own.checksums == entry.tensor.checksums), named, words[0] == "model"

    fitting = [
        collection
        for collection in collections
        if (slots := collection.stacks.get(entry.stack))
        and slots[PARAMETERS].shape == entry.tensor.shape
    ]
    return max(fitting, key=likeness, default=None)


def stored_stacks(
    collection: Collection,
    collections: Sequence[Collection],
    marker: Marker | None,
    own_layouts: Layouts,
    folder: str,
) -> StoredStacks:
    """Gathers the facts about one of the `collections`. We stored `own_layouts` beside them."""
    marked_cores = marker.topology.cores_per_device if marker else None
    stacks = StoredStacks(
        embedding=collection.path,
        shapes=collection.shapes,
        devices=_count_devices(collection, marker),
        cores_per_device=None if marked_cores == DEFAULT_CORES_PER_DEVICE else marked_cores,
        listed_order=True,
        more_lines=["# The job's order need not be the order in a stack's name."],
        advice="In that job, reshard.export_layouts(collection, FILE) writes such a file. Use it "
        "if the job calls stack_tables with a rotation of its own.",
    )
    marked = [
        layout
        for stack in collection.stacks
        for layout, _ in (marker.stacks.get(stack, ()) if marker else ())
    ]
    if own := own_layouts.get(collection.path) or own_layouts.get(""):
        if not set(marked) <= set(own):
            raise DamagedError(
                f"The layouts in {folder} contradict its marker. Use another copy of it."
            )
        return replace(stacks, recorded=own)
    if lack := _lack(collection, collections, marker, marked):
        return replace(stacks, lack=lack)
    return replace(
        stacks,
        recorded=marked,
        recorded_in="the marker of SparseCoreSavePlanner",
        corrected_by=lambda typed: _corrects_default(typed, marked),
    )


def _lack(
    collection: Collection,
    collections: Sequence[Collection],
    marker: Marker | None,
    marked: Sequence[TableLayout],
) -> str | None:
    """Says why the marker does not describe the collection, if it does not."""
    if marker is None:
        return "it was saved without SparseCoreSavePlanner"
    if stack_shapes(marked).keys() != collection.stacks.keys():
        return "SparseCoreSavePlanner was not given their stacked_configs"
    uses = Counter(stack for other in collections for stack in other.stacks)
    if twice := [stack for stack in collection.stacks if uses[stack] > 1]:
        return f"several collections have {listing(twice)}, and its marker describes just one"
    topology = marker.topology
    if (
        stack_shapes(marked) != collection.shapes
        or find_fault(marked)
        or any(layout.padded_shape[0] != pad(layout.shape, topology)[0] for layout in marked)
        or not _is_cut_between_devices(collection, topology.devices)
    ):
        return f"they do not fit its marker, which says {topology}"
    return None


def _count_devices(collection: Collection, marker: Marker | None) -> int | None:
    """Counts the devices by their shards. A single shard may be a merged stack, so says nothing."""
    if marker and _is_cut_between_devices(collection, marker.topology.devices):
        return marker.topology.devices
    counts = {len(slots[PARAMETERS].chunks) for slots in collection.stacks.values()}
    return max(counts) if len(counts) == 1 and max(counts) > 1 else None


def _corrects_default(typed: Sequence[TableLayout], marked: Sequence[TableLayout]) -> bool:
    """Tells whether `typed` only replaces the planner's default number of cores per device.

    Where no table is padded or stacked, the shapes fit a marker with the wrong number too.
    """
    topology = typed[0].topology
    return bool(
        topology
        and marked[0].topology == Topology(topology.devices, DEFAULT_CORES_PER_DEVICE) != topology
        and stack_shapes(typed) == stack_shapes(marked)
    )


def _is_cut_between_devices(collection: Collection, devices: int) -> bool:
    for tensor in (slots[PARAMETERS] for slots in collection.stacks.values()):
        starts = {chunk.start[0] for chunk in tensor.chunks}
        share = tensor.shape[0] // devices
        if tensor.chunks and not all(device * share in starts for device in range(devices)):
            return False
    return True
