"""All that we rely on beyond TensorFlow's public API. No other module uses a private name."""

from __future__ import annotations

import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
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
    "all_python_objects object_by_proto_id object_graph_proto save_path_string",
    ("python.tpu.tpu_embedding_base", "TPUEmbeddingBase.__init__"): "_table_config",
    ("python.tpu.tpu_embedding_v3", "TPUEmbeddingV2.build"): "_built _variables",
}


def _unsupported(lack: str) -> RefusedError:
    return RefusedError(
        f"The checkpoint adapter cannot work with TensorFlow {tf.__version__}, which lacks {lack}. "
        "It is tested with 2.17 and 2.21. Use one of those, or convert the checkpoint first with "
        "reshard-checkpoint convert."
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
    """Shows `handles` each position and object before its children are restored. Where it says
    True, TensorFlow's own adapter stays out. Returns what undoes this."""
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
    """By stack and slot. None before `build`."""
    return embedding._variables if embedding._built else None


def is_restored(trackable: Any, position: Any) -> bool:
    """Whether it has its value from this restore, or from a later one."""
    trackable._maybe_initialize_trackable()
    return bool(trackable._update_uid >= position.restore_uid)


def mark_restored(trackable: Any, position: Any) -> None:
    if not is_restored(trackable, position):
        trackable._update_uid = position.restore_uid
    position.bind_object(trackable)


def defer(owner: Any, name: str, position: Any) -> None:
    """TensorFlow calls `position.restore` with the child of this name, once there is one."""
    owner._deferred_dependencies.setdefault(name, []).append(position)


class StandIn(Trackable):  # type: ignore[misc,valid-type]
    """Counts as a variable in a restore's status, where a table is less than a whole one."""

    def __init__(self, description: str) -> None:
        self.description = description

    def __repr__(self) -> str:
        return f"<{self.description}>"

    def _serialize_to_tensors(self) -> dict[str, Any]:
        return {}
