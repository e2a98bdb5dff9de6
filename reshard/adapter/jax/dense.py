"""Restores the leaves of a job's state that are not stacks, with Orbax's own partial restore."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from reshard.adapter.jax.stacks import outside_mesh
from reshard.containers.orbax.items import Item, array_name
from reshard.containers.orbax.stored import TreePath
from reshard.errors import RefusedError, listing
from reshard.model.tensor import Array
from reshard.remarks.restores import TENSORS_UNREAD
from reshard.restore.restoration import Restoration
from reshard.units import ceil_div

_GB = 10**9


def path_of(keys: Any) -> TreePath:
    """Returns Orbax's name for a leaf."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def placeholder(restoration: Restoration, item: Item, path: TreePath, leaf: Any) -> Any:
    """Returns what the job can hold instead of a leaf that is about to be restored.

    That lets JAX free the old value before Orbax makes the new one.
    """
    is_placed = isinstance(leaf, jax.Array) and leaf.committed
    if not is_placed or not restoration.withheld.isdisjoint(keys_of(item, [path])):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)


def keys_of(item: Item, paths: Iterable[TreePath]) -> list[str]:
    """Returns the key of each of these leaves that is stored."""
    return [item.arrays[path].tensor.key for path in paths if path in item.arrays]


def check_leaves(restoration: Restoration, item: Item, wanted: Mapping[TreePath, Any]) -> None:
    """Raises if a leaf is not stored, since a partial restore would pass over it in silence."""
    source = restoration.source
    stored = {
        path for path, leaf in item.leaves.items() if not leaf["value_metadata"]["skip_deserialize"]
    }
    if lacking := [array_name(path) for path in wanted if path not in stored]:
        raise RefusedError(
            f"{source.path}/{item.name} lacks the job's {listing(lacking)}. To restore only the "
            "tables, use reshard.restore_tables or reshard.adapter.jax.load_tables."
        )
    require_same_shapes(restoration, item, wanted)
    others = keys_of(item, (path for path in item.arrays if path not in wanted))
    if unread := [key for key in others if key in source.others]:
        restoration.remarks.add(TENSORS_UNREAD(tensors=unread))


def require_same_shapes(
    restoration: Restoration, item: Item, wanted: Mapping[TreePath, Any]
) -> None:
    for path in filter(item.arrays.__contains__, wanted):
        tensor, shape = item.arrays[path].tensor, np.shape(wanted[path])
        # A random key is stored with more axes, for its words.
        stored = tensor.shape[: len(shape)] if _is_key(wanted[path]) else tensor.shape
        if tensor.key in restoration.withheld:
            if isinstance(wanted[path], jax.ShapeDtypeStruct):
                raise RefusedError(
                    f"{tensor.key!r} starts afresh, so the job must have a value for it, and not "
                    "only a shape."
                )
        else:
            restoration.require_shape(tensor.key, stored, shape)


def restore_leaves(
    restoration: Restoration, item: Item, wanted: Mapping[TreePath, Any]
) -> dict[TreePath, Any]:
    """Returns the stored value of each leaf, with the sharding and the dtype of the job's."""
    keys = {path: item.arrays[path].tensor.key for path in wanted if path in item.arrays}
    leaves = {
        path: leaf for path, leaf in wanted.items() if keys.get(path) not in restoration.withheld
    }
    followers = {path for path in leaves if keys.get(path) in restoration.followers}
    with outside_mesh():
        as_stored = {path: leaf for path, leaf in leaves.items() if path not in followers}
        values = _read_with_orbax(restoration, item, as_stored) if as_stored else {}
        for path in followers:
            values[path] = _spread_like(restoration.follower_value(keys[path]), leaves[path])
        return {path: _placed_like(values[path], leaf) for path, leaf in leaves.items()}


def _read_with_orbax(
    restoration: Restoration, item: Item, wanted: Mapping[TreePath, Any]
) -> dict[TreePath, Any]:
    folder = epath.Path(restoration.source.path) / item.name
    # A handler, unlike a Checkpointer, does not make the processes wait for each other.
    handler = ocp.PyTreeCheckpointHandler(restore_concurrent_gb=ceil_div(restoration.memory, _GB))
    with contextlib.closing(handler):
        target = jax.tree.map_with_path(
            lambda keys, _: wanted.get(path_of(keys), ocp.PLACEHOLDER),
            handler.metadata(folder).tree,
        )
        arguments = ocp.checkpoint_utils.construct_restore_args(target)
        restored = handler.restore(folder, args=ocp.args.PyTreeRestore(target, arguments))
    return {path_of(keys): leaf for keys, leaf in jax.tree.leaves_with_path(restored)}


def _spread_like(cells: Array, leaf: Any) -> Any:
    cells = cells.astype(leaf.dtype, copy=False)
    if (sharding := getattr(leaf, "sharding", None)) is None:
        return cells
    return jax.make_array_from_callback(cells.shape, sharding, cells.__getitem__)


def _is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _placed_like(value: Any, leaf: Any) -> Any:
    """Leaves a value free to move if the job's was. Orbax ties it to one device, and a jitted step
    then refuses it beside the sharded stacks."""
    if not isinstance(leaf, jax.Array) or leaf.committed:
        return value
    if _is_key(leaf):
        return jax.random.wrap_key_data(
            np.asarray(jax.random.key_data(value)), impl=jax.random.key_impl(leaf)
        )
    return jax.device_put(np.asarray(value))
