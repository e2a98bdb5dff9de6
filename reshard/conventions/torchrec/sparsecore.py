"""Tells TorchRec's SparseCore collections from ordinary ones, whose keys look the same."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from reshard.conventions.torchrec.marker import Marker
from reshard.layout.optimizers import ACCUMULATORS, PARAMETERS
from reshard.layout.table import pad
from reshard.model.tensor import Tensor

BAGS = "embedding_bags"
SLOT_NAMES = {
    ACCUMULATORS: ("accumulators", "accumulator"),
    "momenta": ("momentums", "momentum"),
    "velocities": ("velocities", "velocity"),
}
"""What the collection calls each slot, and what its fused optimizer calls it."""

STACK_KEY = re.compile(
    r"(?:(?P<path>.*)\.)?(?P<kind>embedding_bags|embeddings)\.(?P<stack>[^.]+)\.weight", re.DOTALL
)
_FUSED_KEY = re.compile(
    r"(?P<head>(?:.*\.)?)(?P<stack>[^.]+)\.weight\.(?P=stack)\.weight\.(?P<name>[a-z]+)", re.DOTALL
)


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
        return self._below(f"{SLOT_NAMES[slot][0]}.{stack}")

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
    return f"{stack}.weight", f"{stack}.weight.{SLOT_NAMES[slot][1]}"


def fused_entries(tensors: Mapping[str, Tensor]) -> list[FusedEntry]:
    slots = {names[1]: slot for slot, names in SLOT_NAMES.items()}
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
        slots = {slot: tensors.get(collection.key(stack, slot)) for slot in SLOT_NAMES}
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
        return bool(own and have_same_checksums(own, entry.tensor)), named, words[0] == "model"

    fitting = [
        collection
        for collection in collections
        if (slots := collection.stacks.get(entry.stack))
        and slots[PARAMETERS].shape == entry.tensor.shape
    ]
    return max(fitting, key=likeness, default=None)


def have_same_checksums(first: Tensor, second: Tensor) -> bool:
    sums = [[chunk.extent.checksum for chunk in tensor.chunks] for tensor in (first, second)]
    return sums[0] == sums[1]
