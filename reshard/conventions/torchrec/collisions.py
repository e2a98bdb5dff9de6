"""TorchRec's managed collisions: buffers beside a table that give each raw id a row.

Each rank has a run of entries, sorted by raw id, for its own run of rows. An id is only looked for
on the rank that its value and the hash size call for. A rank's last row serves all unknown ids.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reshard.errors import DamagedError, RefusedError, listing
from reshard.model.keys import KeyList, Shards, StoredKeys
from reshard.model.tensor import Array, Tensor
from reshard.units import ceil_div

RAW_IDS, ROWS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping"
EDGES, STEP = "_output_segments_tensor", "_current_iter_tensor"
EVICTION_STATE = ("_mch_counts", "_mch_last_access_iter")
DEFAULT_HASH_SIZE = EMPTY = (1 << 63) - 1
MOST_RANKS = 1024

MODULES = "_managed_collision_collection._managed_collision_modules."
_TABLE_KEY = re.compile(
    r"(.*)_embedding_module\.(?:embedding_bags|embeddings)\.([^./]+)\.weight", re.DOTALL
)


@dataclass(frozen=True, eq=False)
class Collisions(StoredKeys):
    """The buffers of an `MCHManagedCollisionModule`."""

    tensors: Mapping[str, Tensor]
    scheme = "managed collisions"

    def open(self, read: Callable[[Tensor], Array]) -> IdMap:
        """Reads all the buffers. `read` gives a tensor's values."""
        id_map = IdMap({name: read(tensor) for name, tensor in self.tensors.items()})
        if fault := id_map.fault():
            ids = self.tensors[RAW_IDS]
            raise DamagedError(
                f"The managed collisions of {ids.key!r} in {ids.chunks[0].extent.file_name} are "
                f"damaged: {fault}. Use another checkpoint."
            )
        return id_map

    def load(self, read: Callable[[Tensor], Array]) -> KeyList:
        return self.open(read).keys


@dataclass(frozen=True, eq=False)
class OtherScheme(StoredKeys):
    """The buffers of any other collision module. They can be copied, but not understood."""

    tensors: Mapping[str, Tensor]
    scheme: str
    is_understood = False

    def load(self, read: Callable[[Tensor], Array]) -> KeyList:
        raise self.refusal()

    def refusal(self) -> RefusedError:
        keys = listing((tensor.key for tensor in self.tensors.values()), most=3)
        return RefusedError(
            f"A table gives raw ids their rows by {self.scheme}, which is not supported: see "
            f"{keys}. Such a table can only be copied as it is. Leave it out with --drop or "
            "--only.",
            code="unsupported-keys",
        )


def find(weights: Tensor, tensors: Mapping[str, Tensor]) -> StoredKeys | None:
    """Returns the buffers of the collision module that is in front of a table, if any is."""
    if not (prefix := buffer_prefix(weights.key)):
        return None
    own = {key.removeprefix(prefix): t for key, t in tensors.items() if key.startswith(prefix)}
    shapes = dict.fromkeys([RAW_IDS, ROWS, *EVICTION_STATE], weights.shape[:1])
    shapes |= {EDGES: (MOST_RANKS + 1,), STEP: (1,)}
    fit = all((t.dtype, t.shape) == ("int64", shapes.get(name)) for name, t in own.items())
    if fit and weights.shape[0] and own.keys() >= {RAW_IDS, ROWS, EDGES, STEP}:
        return Collisions(own)
    if "_hash_zch_identities" in own:
        return OtherScheme(own, "Hash ZCH")
    return OtherScheme(own, "an unknown collision module") if own else None


def buffer_prefix(table_key: str) -> str | None:
    """Returns how the keys of a table's buffers start, if its key is that of such a table."""
    match = _TABLE_KEY.fullmatch(table_key)
    return f"{match[1]}{MODULES}{match[2]}." if match else None


@dataclass(frozen=True, eq=False)
class IdMap:
    """The values of a module's buffers, by name."""

    buffers: Mapping[str, Array]

    @cached_property
    def shards(self) -> Shards:
        edges = self.buffers[EDGES]
        return Shards(tuple(edges[edges >= 0].tolist()), frozenset(self.buffers))

    @cached_property
    def keys(self) -> KeyList:
        ids = self.buffers[RAW_IDS]
        entries = np.flatnonzero(ids != EMPTY)
        entries = entries[np.argsort(ids[entries], kind="stable")]
        return KeyList(ids[entries], self.buffers[ROWS][entries])

    @cached_property
    def ranks(self) -> Array:
        """The rank that holds each of `keys`."""
        return self.ranks_of_rows(self.keys.rows)

    def ranks_of_rows(self, rows: Array) -> Array:
        return np.searchsorted(self.shards.edges[1:], rows, "right").astype(np.int16)

    def by_row(self, name: str) -> Array:
        """Returns a buffer of eviction state in the order of the rows."""
        values = np.empty_like(self.buffers[name])
        values[self.buffers[ROWS]] = self.buffers[name]
        return values

    def fault(self) -> str | None:
        """Returns how the buffers contradict themselves, if they do."""
        rows, edges = self.buffers[ROWS], self.shards.edges
        if edges[:1] != (0,) or edges[-1] != len(rows) or min(np.diff(edges)) < 1:
            return f"the shards' boundaries do not divide its {len(rows):,} rows"
        if rows.min() < 0 or rows.max() >= len(rows) or np.bincount(rows).max() > 1:
            return "its entries do not name each row once"
        ids = np.asarray(self.keys.ids)
        repeated = ids[1:][ids[1:] == ids[:-1]]
        return f"it has the id {repeated[0]} twice" if len(repeated) else None

    def serves(self, shards: Shards) -> bool:
        """Returns whether a job with these shards can take the buffers as they are."""
        if shards.edges != self.shards.edges:
            return False
        ids = self.buffers[RAW_IDS]
        if not np.isin(np.flatnonzero(ids[1:] < ids[:-1]) + 1, shards.edges).all():
            return False
        # After PyTorch's own load on fewer ranks, entries may lie on another rank than their rows.
        entry_ranks = np.repeat(np.arange(shards.ranks, dtype=np.int16), np.diff(shards.edges))
        return np.array_equal(self.ranks_of_rows(self.buffers[ROWS]), entry_ranks)

    def misplaced(self, hash_size: int) -> int:
        """Returns how many ids a job with this hash size would look for on another rank."""
        wanted = rank_of(np.asarray(self.keys.ids), self.shards.ranks, hash_size)
        return int(np.count_nonzero(wanted != self.ranks))


def rank_of(ids: Array, ranks: int, hash_size: int) -> Array:
    """Returns the rank that FBGEMM sends each id to. Ids beyond the hash size go by remainder."""
    unsigned, block = ids.view(np.uint64), ceil_div(hash_size, ranks)
    by_block = unsigned // np.uint64(max(1, block))
    is_within = unsigned < np.uint64(block * ranks)
    return np.where(is_within, by_block, unsigned % np.uint64(ranks)).astype(np.int16)


def fitting_hash_sizes(id_maps: Sequence[IdMap]) -> list[int]:
    """Returns the usual hash sizes that all ids fit, or else the least and the greatest one."""

    def fits(hash_size: int) -> bool:
        return not any(id_map.misplaced(hash_size) for id_map in id_maps)

    if usual := list(filter(fits, (DEFAULT_HASH_SIZE, 0))):
        return usual
    least, greatest = 1, DEFAULT_HASH_SIZE
    for id_map in (id_map for id_map in id_maps if id_map.shards.ranks > 1):
        ids, ranks, count = np.asarray(id_map.keys.ids), id_map.ranks, id_map.shards.ranks
        # An id on rank r lies in [r * block, (r + 1) * block), and block is ceil(size / count).
        least = max(least, int((ids // (ranks + 1)).max(initial=0)) * count + 1)
        later = (ranks > 0) & (ids >= 0)
        greatest = min(greatest, int((ids[later] // ranks[later]).min(initial=greatest)) * count)
    return [least, greatest] if least <= greatest and fits(least) and fits(greatest) else []


def row_wise_edges(rows: int, ranks: int) -> tuple[int, ...]:
    """Returns the boundaries of TorchRec's row-wise sharding, whose last shards may be short."""
    return tuple(min(rows, rank * ceil_div(rows, ranks)) for rank in range(ranks + 1))


def deal(ids: Array, ranks: Array, shards: Shards) -> IdMap:
    """Returns a map that gives ascending ids the first rows of their ranks, which must suffice."""
    raw_ids = np.full(shards.edges[-1], EMPTY)
    counts = np.bincount(ranks, minlength=shards.ranks)
    by_rank = np.split(ids[np.argsort(ranks, kind="stable")], np.cumsum(counts))
    for first, own in zip(shards.edges, by_rank, strict=True):
        raw_ids[first : first + len(own)] = own
    edges = np.full(MOST_RANKS + 1, -1)
    edges[: len(shards.edges)] = shards.edges
    return IdMap({RAW_IDS: raw_ids, ROWS: np.arange(len(raw_ids)), EDGES: edges})


def unknown_row_origins(old: IdMap, new: IdMap, row_map: Array) -> Array:
    """Returns, for each new rank, the row for unknown ids of the old rank with most of its ids."""
    before, after = old.shards.ranks, new.shards.ranks
    old_rows = row_map[new.keys.rows]
    pairs = new.ranks.astype(np.int32) * before + old.ranks_of_rows(old_rows)
    shared = np.bincount(pairs[old_rows >= 0], minlength=after * before).reshape(after, before)
    origins = np.where(
        shared.any(axis=1), shared.argmax(axis=1), np.arange(after) * before // after
    )
    last_rows: Array = np.array(old.shards.edges[1:])[origins] - 1
    return last_rows


def with_state(new: IdMap, names: frozenset[str], old: IdMap | None, row_map: Array) -> IdMap:
    """Adds the step, and the eviction state among `names`. What `old` does not have is zero."""
    # An id's last access is a step, so the count of steps must come along.
    buffers = {**new.buffers, STEP: old.buffers[STEP] if old else np.zeros(1, np.int64)}
    old_rows = row_map[new.buffers[ROWS]]
    for name in sorted(names.intersection(EVICTION_STATE)):
        values = old.by_row(name)[old_rows] if old and name in old.buffers else np.int64(0)
        buffers[name] = np.where(old_rows >= 0, values, 0)
    return IdMap(buffers)
