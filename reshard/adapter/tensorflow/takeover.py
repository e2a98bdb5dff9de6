"""Takes over an embedding, built or not, from a restore that TensorFlow is running."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

from reshard.adapter.tensorflow import internals, job
from reshard.adapter.tensorflow.callback import Callback
from reshard.adapter.tensorflow.delivery import Delivery, assign
from reshard.adapter.tensorflow.internals import tf
from reshard.adapter.tensorflow.optimizers import OptimizerSlots, without_skipped_slots
from reshard.adapter.tensorflow.status import Awaited, Status
from reshard.adapter.tensorflow.stored import StoredCheckpoint
from reshard.conventions.tensorflow.graph import LAYOUTS, VALUE, VARIABLES, unescape
from reshard.errors import RefusedError, listing
from reshard.layout.optimizers import PARAMETERS
from reshard.resolve.request import Request
from reshard.restore.restoration import Restoration
from reshard.restore.variables import Variable

# By TensorFlow's object for one restore: its checkpoint, and the nodes that we have taken over.
_RESTORES: weakref.WeakKeyDictionary[Any, tuple[StoredCheckpoint, set[int]]]
_RESTORES = weakref.WeakKeyDictionary()


def take_over(restore: Any, embeddings: Mapping[int, tuple[Any, Request]]) -> None:
    """Restores each embedding from its stored node. None changes until all have been accepted."""
    if not embeddings:
        return
    if restore not in _RESTORES:
        elsewhere = bool(restore.options.experimental_io_device)
        _RESTORES[restore] = StoredCheckpoint(restore.save_path_string, elsewhere), set()
    checkpoint, taken = _RESTORES[restore]
    takeovers = {
        node: _Takeover(internals.Position(restore, node), checkpoint, embedding, request)
        for node, (embedding, request) in embeddings.items()
        if node not in taken
    }
    for node, takeover in takeovers.items():
        taken.add(node)
        takeover.start(embeddings[node][0])


def refuse_older_embedding(position: Any, trackable: Any) -> None:
    """Raises if the older TPUEmbedding would get a sharded table, as stored, for its own."""
    sharded = any(child.local_name == LAYOUTS for child in position.object_proto.children)
    if sharded and isinstance(trackable, tf.tpu.experimental.embedding.TPUEmbedding):
        raise RefusedError(
            f"{position.checkpoint.save_path_string} holds SparseCore tables, which the older "
            "TPUEmbedding cannot restore. Convert it first with --to unsharded."
        )


class _Takeover:
    """Making one refuses whatever cannot be restored. Only `start` changes the job.

    Variables that are stored just as the job has them are left to TensorFlow.
    """

    def __init__(
        self, position: Any, checkpoint: StoredCheckpoint, embedding: Any, request: Request
    ) -> None:
        restore, tables = position.checkpoint, job.tables_of(embedding)
        names = {table.layout.name for table in tables} | request.edits.rename.keys()
        found = checkpoint.embedding(position.proto_id, names, request.reading)
        source, stored = found.source, without_skipped_slots(restore, checkpoint, found.tables)
        outside = OptimizerSlots(restore, checkpoint)
        loads = _loaded_keys(restore, [*source.others, *outside.follower_keys(stored)], request)
        if not job.is_sharded(embedding) and any(table.external_slots for table in stored):
            without_slots = Restoration(source, request, registered=True).resolve(
                tables, stored, loads
            )
            tables = outside.add_to(tables, without_slots, stored)
        restoration = Restoration(source, request, registered=True)
        variables = restoration.resolve(tables, stored, loads)
        custom = job.tables_with_custom_slots(embedding)
        as_is = {v for v in variables if v.stored_as_is and _is_found(v, custom, outside)}
        moved = [variable for variable in variables if variable.changes and variable not in as_is]
        if (moved or restoration.followers) and not tf.executing_eagerly():
            raise RefusedError(
                f"Resharding {checkpoint.prefix} needs eager execution. For a graph-mode session, "
                "convert the checkpoint first with reshard-checkpoint convert."
            )
        if restoration.followers and not checkpoint.readable:
            raise RefusedError(
                f"Only TensorFlow can read {checkpoint.prefix} here, so "
                f"{listing(restoration.followers)} cannot follow their tables. Convert it first."
            )
        hindrance = (
            "experimental_io_device is set" if restore.options.experimental_io_device else ""
        )
        delivery = Delivery(job.devices_of(embedding), source.path, restoration.memory, hindrance)
        restoration.remarks.extend(delivery.warnings(moved))
        for key in restoration.followers:
            if (variable := outside.object_at(checkpoint.path_of(key))) is not None:
                restoration.require_shape(key, (), tuple(variable.shape))
        restoration.begin(promised=moved)
        self._position, self._checkpoint, self._restoration = position, checkpoint, restoration
        # The restore holds its root only weakly, and followers are looked up from there later.
        self._root = outside.object_at("") if restoration.followers else None
        self._bookkeeping, self._outside = found.bookkeeping, outside
        self._callbacks = [Callback(each, restoration, checkpoint, delivery) for each in moved]
        self._unused = Counter(tensor for table in stored for tensor in table.tensors.values())
        self._aside = self._unused.keys() - {tensor for each in as_is for tensor in each.sources}
        self._awaited: dict[Callback, Awaited] = {}
        self._follower_positions: dict[str, Awaited] = {}
        self._stack_of = {table.layout.name: table.layout.stack for table in tables}

    def start(self, embedding: Any) -> None:
        """Fills the embedding's variables, now or when it is built."""
        restoration = self._restoration
        keys = {*restoration.followers, *restoration.withheld, *(each.key for each in self._aside)}
        if not (keys or self._callbacks) and (job.is_sharded(embedding) or not self._bookkeeping):
            return
        keys |= {tensor.key for tensor in self._bookkeeping}
        self._status = status = Status(self._position, keys)
        for tensor in self._bookkeeping:
            status.used(tensor.key)
        if job.is_sharded(embedding):
            status.accept(LAYOUTS)
        for callback in self._callbacks:
            arrive = functools.partial(self._arrive, callback)
            position = status.expect(callback.object_name(), arrive, self._checkpoint.small_key)
            position.update_resharding_callback(callback)
            self._awaited[callback] = position
        if (variables := internals.built_variables(embedding)) is not None:
            self._finish(variables)
            return
        for callback, position in self._awaited.items():
            internals.defer(embedding, callback.object_name(), position)
        internals.defer(embedding, VARIABLES, status.expect(VARIABLES, self._finish))

    def _finish(self, variables: Mapping[str, Mapping[str, Any]]) -> None:
        """Serves the variables that were not made through a callback."""
        for callback, position in list(self._awaited.items()):
            stack, slot = callback.variable.stack.name, callback.variable.slot
            if hand_over := self._outside.hand_overs.get((stack, slot)):
                hand_over(variables[stack][PARAMETERS], position)
            else:
                self._arrive(callback, variables.get(stack, {}).get(slot))
        for key, move in self._restoration.followers.items():
            position = self._status.expect(key, functools.partial(self._arrive_follower, key))
            self._follower_positions[key] = position
            weights = variables[self._stack_of[move.leader.name]][PARAMETERS]
            self._outside.hand_over_follower(key, weights, position, self._status)
        self._restoration.finish()

    def _arrive_follower(self, key: str, variable: Any) -> None:
        position = self._follower_positions[key]
        if not internals.is_restored(variable, position):
            self._restoration.require_shape(key, (), tuple(variable.shape))
            variable.assign(tf.cast(self._restoration.follower_value(key), variable.dtype))
        job.wait_for(job.devices_holding(variable))
        internals.mark_restored(variable, position)
        self._status.used(key)

    def _arrive(self, callback: Callback, variable: Any) -> None:
        if (position := self._awaited.pop(callback, None)) is None:
            return
        if variable is None or tuple(variable.shape) != callback.shards.shape:
            raise RefusedError(
                f"The embedding built no variable {callback.object_name()!r} of shape "
                f"{callback.shards.shape}, which its tables and layouts call for. Convert the "
                "checkpoint first, and restore it without reshard.register()."
            )
        if not (callback.delivered or internals.is_restored(variable, position)):

            def value_of(rows: range) -> Any:
                spec = job.slice_spec(callback.shards.shape, rows)
                return position.value_tensors({VALUE: spec})[VALUE]

            assign(callback.variable, variable, value_of)
        else:
            job.wait_for(job.devices_holding(variable))
        internals.mark_restored(variable, position)
        for table, _ in callback.variable.stack.members:
            tensor = table.contents[callback.variable.slot].source
            if tensor is None:
                self._status.unrestored(f"{callback.variable.slot} of table {table.name!r}")
            elif table.source and (table.row_map or table.kept_rows == table.source.shape[0]):
                self._unused[tensor] -= 1
                if not self._unused[tensor]:
                    self._status.used(tensor.key)


def _is_found(variable: Variable, custom: set[str], outside: OptimizerSlots) -> bool:
    """Returns whether TensorFlow would look for a variable where it is stored."""
    slot, names = variable.slot, {layout.name for layout in variable.stack.layouts}
    if slot == PARAMETERS or (variable.stack.name, slot) in outside.hand_overs:
        return True
    is_external = any(slot in table.external_slots for _, table in variable.draws)
    # We cannot help in graph mode, where a job with the same optimizer still finds its slots.
    return not (is_external or names & custom) or not tf.executing_eagerly()


def _loaded_keys(restore: Any, keys: Collection[str], request: Request) -> Collection[str]:
    """Returns those of the keys that TensorFlow may load, now or into an object that is made later.

    A `tf.train.Checkpoint` gets its children when it is made, so it will not load the others.
    """
    root = restore.object_by_proto_id[0]
    if not isinstance(root, tf.train.Checkpoint) or request.edits.row_map or request.edits.vocab:
        return keys
    children = internals.children(restore, root)
    return {key for key in keys if unescape(key.partition("/")[0]) in children}
