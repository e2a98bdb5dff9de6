"""ColossalAI's cached embeddings, where id i is `weight[idx_map[i]]`."""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from reshard import storage
from reshard.errors import DamagedError, RefusedError
from reshard.model.target import EditedTable
from reshard.model.tensor import Array, Blob, Chunk, Extent, Tensor

_MAP_KEY = re.compile(r"((?:.*?[./])??)(?:cache_weight_mgr[./])?idx_map", re.DOTALL)
_CACHE_KEY = re.compile(r"((?:.*[./])?)cache_weight_mgr\.cuda_cached_weight", re.DOTALL)
_WEIGHT_NAMES = ("weight", "_weight", "cache_weight_mgr.weight")
_SCAN_IDS = 1 << 18
_WINDOW_ROWS = 1 << 20
_MOST_WINDOWS = 64
_WINDOW_LOCK = threading.Lock()


@dataclass(frozen=True)
class Cached:
    owner: str
    """The path of the module, which may be empty."""
    idx_map: Tensor


def find_cached(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Cached], list[str]]:
    """Each weight that has an `idx_map`, by its key, and why other modules cannot be read."""
    found, obstacles, prefixes = {}, [], set()
    for key, idx_map in tensors.items():
        match = key.endswith("idx_map") and _MAP_KEY.fullmatch(key)
        if not match or not (weight := _weight_at(match[1], tensors)):
            continue
        prefixes.add(match[1])
        fits = idx_map.shape == weight.shape[:1] and idx_map.dtype in ("int32", "int64")
        if fits and weight.key not in found:
            found[weight.key] = Cached(match[1][:-1], idx_map)
        else:
            obstacles.append(
                f"{key!r} must be the one map of {weight.key!r}, with an integer for each of its "
                f"{weight.shape[0]:,} rows, but it is {idx_map.dtype}{list(idx_map.shape)}."
            )
    for key in tensors:
        match = key.endswith("cuda_cached_weight") and _CACHE_KEY.fullmatch(key)
        if match and match[1] not in prefixes:
            obstacles.append(
                f"{key!r} is only the cache of a ColossalAI embedding: its state_dict() has "
                "neither the table nor the order of the rows. Call bag.cache_weight_mgr.flush(), "
                'then save {"weight": bag.weight, "idx_map": bag.cache_weight_mgr.idx_map}.'
            )
    return found, obstacles


def _weight_at(prefix: str, tensors: Mapping[str, Tensor]) -> Tensor | None:
    found = (tensors.get(prefix + name) for name in _WEIGHT_NAMES)
    return next((tensor for tensor in found if tensor and len(tensor.shape) == 2), None)


def in_stored_order(table: EditedTable, idx_map: Tensor) -> EditedTable:
    """The table with id i at row `idx_map[i]`."""
    rows = table.shape[0]
    if table.row_map or table.kept_rows < rows:
        raise RefusedError(
            f"Table {table.name!r} cannot get new or remapped rows and the order of "
            f"{idx_map.key!r} in one run. Convert with the edits first, and then with --into."
        )
    if idx_map.row_starts is None:
        raise RefusedError(f"{idx_map.key!r} is a strided view. Save it with .contiguous().")
    extent = Extent(_Inverse(idx_map), 0, rows * 8)
    inverse = Tensor.of(idx_map.key, "int64", 8, (rows,), [Chunk((0,), (rows,), extent)])
    return replace(table, row_map=inverse)


class _Inverse(Blob):
    """The id of each stored row. Found a window at a time, since the map may outgrow memory."""

    def __init__(self, idx_map: Tensor) -> None:
        self.name, self._idx_map = f"the inverse of {idx_map.key}", idx_map

    def read_into(self, offset: int, buffer: memoryview) -> None:
        wanted, row = np.frombuffer(buffer, "<i8"), offset // 8
        rows = self._idx_map.shape[0]
        size = max(_WINDOW_ROWS, rows // _MOST_WINDOWS)
        while len(wanted):
            start = row - row % size
            with _WINDOW_LOCK:
                ids = _ids_of_rows(self._idx_map, start, min(start + size, rows))
            taken = ids[row - start :][: len(wanted)]
            wanted[: len(taken)] = taken
            wanted, row = wanted[len(taken) :], row + len(taken)


@functools.lru_cache(maxsize=2)
def _ids_of_rows(idx_map: Tensor, start: int, stop: int) -> Array:
    ids = np.full(stop - start, -1, np.int64)
    for chunk in idx_map.chunks:
        for first in range(0, chunk.shape[0], _SCAN_IDS):
            offset = chunk.extent.offset + chunk.skip + first * idx_map.itemsize
            size = min(_SCAN_IDS, chunk.shape[0] - first) * idx_map.itemsize
            data = storage.read_range(chunk.extent.file_name, offset, size)
            rows = np.frombuffer(data, idx_map.dtype)
            here = np.flatnonzero((rows >= start) & (rows < stop))
            ids[rows[here] - start] = chunk.start[0] + first + here
    if ids.min() < 0:
        raise DamagedError(
            f"{idx_map.key!r} in {idx_map.chunks[0].extent.file_name} gives no id to row "
            f"{start + int(ids.argmin()):,}, so it is not an order of the rows. Save it again."
        )
    return ids
