"""All that we rely on beyond TensorFlow's public API. No other module uses a private name."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections import deque
from collections.abc import Callable, Collection, Mapping
from typing import Any

from reshard.errors import RefusedError, import_extra

tf: Any = import_extra("tensorflow", "tensorflow", "The checkpoint adapter")

_RESTORE = "python.checkpoint.restore"
_NAMES = {
    "core.tpu.kernels.sparse_core_layout_pb2": "SparseCoreTableLayout",
    "python.checkpoint.checkpoint_adapter": "AbstractCheckpointAdapter ReshardCallback",
    _RESTORE: "_maybe_get_adapter CheckpointPosition.bind_object CheckpointPosition.checkpoint "
    "CheckpointPosition.object_proto CheckpointPosition.proto_id CheckpointPosition.restore_uid "
    "CheckpointPosition.update_resharding_callback CheckpointPosition.value_tensors",
    "python.tpu.tpu_embedding_base": "TPUEmbeddingBase",
    "python.tpu.tpu_embedding_v2_utils": "_Optimizer._slot_names _Optimizer._slot_initializers",
    "python.tpu.tpu_embedding_v3": "TPUEmbeddingV2.embedding_layouts",
    "python.trackable.base": "ShardInfo Trackable._deferred_dependencies Trackable._update_uid "
    "Trackable._maybe_initialize_trackable Trackable._serialize_to_tensors",
}
# Names that a function must mention: attributes of instances, and a hook that must be called.
_MENTIONS = {
    (_RESTORE, "_queue_children_for_restoration"): "_maybe_get_adapter",
    ("python.checkpoint.checkpoint", "_CheckpointRestoreCoordinator.__init__"): "options "
    "all_python_objects graph_view object_by_proto_id object_graph_proto save_path_string "
    "slot_restorations experimental_skip_slot_variables",
    ("python.tpu.tpu_embedding_base", "TPUEmbeddingBase.__init__"): "_table_config",
    ("python.tpu.tpu_embedding_v3", "TPUEmbeddingV2.build"): "_built _variables",
}


def _unsupported(lack: str) -> RefusedError:
    return RefusedError(
        f"The checkpoint adapter cannot work with TensorFlow {tf.__version__}, which lacks {lack}. "
        "It is tested with 2.17, 2.20 and 2.21. Use one of those, or convert the checkpoint first "
        "with reshard-checkpoint convert."
    )


def _look_up(module: str, name: str) -> Any:
    try:
        found = importlib.import_module(f"tensorflow.{module}")
        return functools.reduce(getattr, name.split("."), found)
    except (ImportError, AttributeError) as error:
        raise _unsupported(f"tensorflow.{module}.{name}") from error


def require_support() -> None:
    for module, names in _NAMES.items():
        for name in names.split():
            _look_up(module, name)
    for (module, function), names in _MENTIONS.items():
        mentioned = inspect.unwrap(_look_up(module, function)).__code__.co_names
        for name in names.split():
            if name not in mentioned:
                raise _unsupported(f"{name} in {function}")


LayoutMessage = _look_up("core.tpu.kernels.sparse_core_layout_pb2", "SparseCoreTableLayout")
AbstractAdapter = _look_up("python.checkpoint.checkpoint_adapter", "AbstractCheckpointAdapter")
ReshardCallback = _look_up("python.checkpoint.checkpoint_adapter", "ReshardCallback")
Position = _look_up(_RESTORE, "CheckpointPosition")
EmbeddingBase = _look_up("python.tpu.tpu_embedding_base", "TPUEmbeddingBase")
ShardInfo = _look_up("python.trackable.base", "ShardInfo")
Trackable = _look_up("python.trackable.base", "Trackable")


def intercept(handles: Callable[[Any, Any], bool]) -> Callable[[], None]:
    """Shows `handles` each position and object before its children are restored.

    Where it says True, TensorFlow's own adapter stays out. Returns a function that undoes this.
    """
    module: Any = importlib.import_module(f"tensorflow.{_RESTORE}")
    stock = module._maybe_get_adapter
    module._maybe_get_adapter = lambda position, trackable: (
        None if handles(position, trackable) else stock(position, trackable)
    )
    return functools.partial(setattr, module, "_maybe_get_adapter", stock)


def table_configs(embedding: Any) -> list[Any]:
    return list(embedding._table_config)


def slot_initializers(table_config: Any) -> dict[str, Any]:
    if (optimizer := table_config.optimizer) is None:
        return {}
    return dict(zip(optimizer._slot_names(), optimizer._slot_initializers(), strict=True))


def built_variables(embedding: Any) -> Mapping[str, Mapping[str, Any]] | None:
    """Returns the embedding's variables by stack and slot, or None before `build`."""
    return embedding._variables if embedding._built else None


def strategy_of(embedding: Any) -> Any:
    return embedding._strategy


def shard_devices(embedding: Any) -> list[str]:
    return [
        str(device) for replica in embedding._strategy.extended._tpu_devices for device in replica
    ]


def embedding_in(layer: Any) -> Any:
    """Returns the embedding itself, or the one that a layer of tensorflow-recommenders holds."""
    inner = getattr(layer, "tpu_embedding", layer)
    return getattr(inner, "_tpu_embedding", inner)


def is_restored(trackable: Any, position: Any) -> bool:
    """Returns whether an object has its value from this restore, or from a later one."""
    trackable._maybe_initialize_trackable()
    return bool(trackable._update_uid >= position.restore_uid)


def mark_restored(trackable: Any, position: Any) -> None:
    if not is_restored(trackable, position):
        trackable._update_uid = position.restore_uid
    position.bind_object(trackable)


def defer(owner: Any, name: str, position: Any) -> None:
    """Makes TensorFlow call `position.restore` with the child of this name, once there is one."""
    owner._maybe_initialize_trackable()
    owner._deferred_dependencies.setdefault(name, []).append(position)


def undefer(restore: Any, parent: int, name: str) -> None:
    """Stops an object that the restore has already passed from waiting for this child."""
    if (owner := restore.object_by_proto_id.get(parent)) is not None:
        owner._maybe_initialize_trackable()
        waiting = owner._deferred_dependencies.get(name, [])
        waiting[:] = [position for position in waiting if position.checkpoint is not restore]


def children(restore: Any, trackable: Any) -> dict[str, Any]:
    """Returns the objects that a restore would reach from this one, by name."""
    return {child.name: child.ref for child in restore.graph_view.list_children(trackable)}


def matched_objects(restore: Any) -> dict[int, Any]:
    """Returns the job's object for each stored node that has one by now, nearest the root first."""
    found = {0: restore.object_by_proto_id[0]}
    queue = deque(found)
    while queue:
        node = queue.popleft()
        stored_children = restore.object_graph_proto.nodes[node].children
        by_name = children(restore, found[node]) if stored_children else {}
        for child in stored_children:
            if child.node_id not in found and child.local_name in by_name:
                found[child.node_id] = by_name[child.local_name]
                queue.append(child.node_id)
    return found


def keeps_slots(optimizer: Any) -> bool:
    return hasattr(optimizer, "_create_or_restore_slot_variable")


def restore_slot(optimizer: Any, name: str, variable: Any, position: Any) -> None:
    """Restores an optimizer's slot, now if the optimizer can make it, or else when it does."""
    slot = optimizer._create_or_restore_slot_variable(
        slot_variable_position=position, slot_name=name, variable=variable
    )
    if slot is not None:
        position.restore(slot)


def forget_slots(restore: Any, nodes: Collection[int]) -> None:
    """Stops TensorFlow from restoring any slot that is one of these nodes, or belongs to one."""
    pending = restore.slot_restorations
    for variable in list(pending):
        pending[variable] = [s for s in pending[variable] if s.slot_variable_id not in nodes]
        if variable in nodes or not pending[variable]:
            del pending[variable]


class StandIn(Trackable):  # type: ignore[misc,valid-type]
    """Counts as a variable in a restore's status, where a table is less than a whole one."""

    def __init__(self, description: str) -> None:
        self.description = description

    def __repr__(self) -> str:
        return f"<{self.description}>"

    def _serialize_to_tensors(self) -> dict[str, Any]:
        return {}
