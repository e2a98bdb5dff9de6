"""ColossalAI's cached embeddings, where id i is `weight[idx_map[i]]`."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass

from reshard.model.tensor import Tensor

_MAP_KEY = re.compile(r"((?:.*?[./])??)(?:cache_weight_mgr[./])?idx_map", re.DOTALL)
_CACHE_KEY = re.compile(r"((?:.*[./])?)cache_weight_mgr\.cuda_cached_weight", re.DOTALL)
_WEIGHT_NAMES = ("weight", "_weight", "cache_weight_mgr.weight")


@dataclass(frozen=True)
class Cached:
    owner: str
    """The path of the module, which may be empty."""
    idx_map: Tensor


def find_cached(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Cached], list[str]]:
    """Returns each weight that has an `idx_map`, and why other such modules cannot be read."""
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
