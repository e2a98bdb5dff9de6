"""Restores the leaves of a job's state that are not stacks, with Orbax's own partial restore."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from reshard.containers.orbax.items import Item, array_name
from reshard.containers.orbax.stored import Path
from reshard.errors import RefusedError, listing
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.units import ceil_div

_GB = 10**9


def path_of(keys: Any) -> Path:
    """As Orbax names the leaf."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def check_leaves(source: StepCheckpoint, item: Item, wanted: Mapping[Path, Any]) -> list[str]:
    """A partial restore would leave a missing leaf as it is, and say nothing. Gives warnings."""
    stored = {
        at for at, leaf in item.leaves.items() if not leaf["value_metadata"]["skip_deserialize"]
    }
    if lacking := [array_name(path) for path in wanted if path not in stored]:
        raise RefusedError(
            f"{source.path}/{item.name} lacks the job's {listing(lacking)}. To restore only the "
            "tables, use reshard.restore_tables or reshard.adapter.jax.load_tables."
        )
    for path in filter(item.arrays.__contains__, wanted):
        shape, stored_shape = np.shape(wanted[path]), item.arrays[path].tensor.shape
        # A random key is stored with one more axis, for its words.
        if stored_shape[: len(shape)] != shape:
            raise RefusedError(
                f"{item.label(array_name(path))!r} is stored with shape {stored_shape}, and the "
                f"job's has {shape}. Only tables can change their shape in a restore."
            )
    keys = (array.tensor.key for path, array in item.arrays.items() if path not in wanted)
    unread = [key for key in keys if key in source.others]
    return [f"The job has no {listing(unread)}, so that is left unread."] if unread else []


def restore_leaves(
    source: StepCheckpoint, item: Item, wanted: Mapping[Path, Any], memory: int
) -> dict[Path, Any]:
    """Each value takes the sharding and the dtype of the job's."""
    if not wanted:
        return {}
    folder = epath.Path(source.path) / item.name
    # A handler, unlike a Checkpointer, does not make the processes wait for each other.
    handler = ocp.PyTreeCheckpointHandler(restore_concurrent_gb=ceil_div(memory, _GB))
    with contextlib.closing(handler):
        target = jax.tree.map_with_path(
            lambda keys, _: wanted.get(path_of(keys), ocp.PLACEHOLDER),
            handler.metadata(folder).tree,
        )
        arguments = ocp.checkpoint_utils.construct_restore_args(target)
        restored = handler.restore(folder, args=ocp.args.PyTreeRestore(target, arguments))
    leaves = ((path_of(keys), leaf) for keys, leaf in jax.tree.leaves_with_path(restored))
    return {path: leaf for path, leaf in leaves if path in wanted}
