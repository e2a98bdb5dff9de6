"""Restores one embedding, built or not, from whatever the checkpoint holds for it."""

from __future__ import annotations

import functools
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from reshard.adapter.tensorflow import internals, job
from reshard.adapter.tensorflow.callback import Callback
from reshard.adapter.tensorflow.delivery import Delivery, assign
from reshard.adapter.tensorflow.internals import tf
from reshard.adapter.tensorflow.optimizers import OptimizerSlots, our_share
from reshard.adapter.tensorflow.specs import slice_spec
from reshard.adapter.tensorflow.status import Awaited, Status
from reshard.adapter.tensorflow.stored import StoredCheckpoint, StoredEmbedding
from reshard.conventions.tensorflow.graph import LAYOUTS, VALUE, VARIABLES
from reshard.errors import RefusedError
from reshard.layout.optimizers import PARAMETERS
from reshard.model.report import warn
from reshard.resolve.request import Request
from reshard.restore.filling import Movers
from reshard.restore.variables import Variable, find_variables

_OPENED: weakref.WeakKeyDictionary[Any, StoredCheckpoint] = weakref.WeakKeyDictionary()


def take_over(position: Any, embedding: Any, request: Request) -> None:
    """Variables that are stored just as the job has them are left to TensorFlow."""
    restore = position.checkpoint
    if restore not in _OPENED:
        elsewhere = bool(restore.options.experimental_io_device)
        _OPENED[restore] = StoredCheckpoint(restore.save_path_string, elsewhere)
    checkpoint, tables = _OPENED[restore], job.tables_of(embedding)
    names = {table.layout.name for table in tables} | request.edits.rename.keys()
    stored = checkpoint.embedding(position.proto_id, names)
    where = f"Restoring {stored.path or 'the embedding'} from {checkpoint.prefix}"
    stored = replace(stored, tables=our_share(restore, checkpoint, stored.tables, tables))
    variables, warnings = find_variables(stored.tables, tables, request, where)
    outside = OptimizerSlots(restore, checkpoint)
    if not job.is_sharded(embedding) and any(t.external_slots for t in stored.tables):
        tables = outside.add_to(tables, variables, stored.tables)
        variables, warnings = find_variables(stored.tables, tables, request, where)
    warn(warnings)
    custom = job.tables_with_custom_slots(embedding)
    as_is = {v for v in variables if v.stored_as_is and _is_found(v, custom, outside)}
    aside = {tensor for table in stored.tables for tensor in table.all_tensors}
    aside -= {tensor for variable in as_is for tensor in variable.sources}
    if not aside and (job.is_sharded(embedding) or not stored.bookkeeping):
        return
    moved = [variable for variable in variables if variable.draws and variable not in as_is]
    if moved and not tf.executing_eagerly():
        raise RefusedError(
            f"{where}: resharding needs eager execution. For a graph-mode session, convert the "
            "checkpoint first with reshard-checkpoint convert."
        )
    status = Status(position, {tensor.key for tensor in (*aside, *stored.bookkeeping)})
    for tensor in stored.bookkeeping:
        status.used(tensor.key)
    if job.is_sharded(embedding):
        status.accept(LAYOUTS)
    memory = request.running.memory
    hindrance = "experimental_io_device is set" if restore.options.experimental_io_device else ""
    delivery = Delivery(job.devices_of(embedding), checkpoint.prefix, memory, hindrance)
    warn(delivery.warnings(moved))
    _Restoration(status, checkpoint, stored, moved, memory, outside, delivery).start(embedding)


def _is_found(variable: Variable, custom: set[str], outside: OptimizerSlots) -> bool:
    """Whether TensorFlow would look for a variable in the place where it is stored."""
    slot, names = variable.slot, {layout.name for layout in variable.stack.layouts}
    if slot == PARAMETERS or (variable.stack.name, slot) in outside.hand_overs:
        return True
    is_external = any(slot in table.external_slots for _, table in variable.draws)
    # We cannot help in graph mode, where a job with the same optimizer still finds its slots.
    return not (is_external or names & custom) or not tf.executing_eagerly()


def refuse_older_embedding(position: Any, trackable: Any) -> None:
    """TensorFlow would give it a sharded table as stored, if the name and the shape agreed."""
    sharded = any(child.local_name == LAYOUTS for child in position.object_proto.children)
    if sharded and isinstance(trackable, tf.tpu.experimental.embedding.TPUEmbedding):
        raise RefusedError(
            f"{position.checkpoint.save_path_string} holds SparseCore tables, which the older "
            "TPUEmbedding cannot restore. Convert it first with --to unsharded."
        )


class _Restoration:
    def __init__(
        self,
        status: Status,
        checkpoint: StoredCheckpoint,
        stored: StoredEmbedding,
        variables: Sequence[Variable],
        memory: int,
        outside: OptimizerSlots,
        delivery: Delivery,
    ) -> None:
        self._status, self._memory, self._hand_overs = status, memory, outside.hand_overs
        promised = [(tensor, table.name) for v in variables for tensor, table in v.draws]
        self._movers = Movers(stored.tables, promised)
        self._unused = Counter(tensor for table in stored.tables for tensor in table.all_tensors)
        self._awaited: dict[Callback, Awaited] = {}
        for variable in variables:
            callback = Callback(variable, self._movers, memory, checkpoint, delivery)
            arrive = functools.partial(self._arrive, callback)
            position = status.expect(callback.object_name(), arrive, checkpoint.small_key)
            position.update_resharding_callback(callback)
            self._awaited[callback] = position

    def start(self, embedding: Any) -> None:
        if (variables := internals.built_variables(embedding)) is not None:
            self._finish(variables)
            return
        for callback, position in self._awaited.items():
            internals.defer(embedding, callback.object_name(), position)
        internals.defer(embedding, VARIABLES, self._status.expect(VARIABLES, self._finish))

    def _finish(self, variables: Mapping[str, Mapping[str, Any]]) -> None:
        """Serves the variables that were not made through a callback."""
        for callback, position in list(self._awaited.items()):
            stack, slot = callback.variable.stack.name, callback.variable.slot
            if hand_over := self._hand_overs.get((stack, slot)):
                hand_over(variables[stack][PARAMETERS], position)
            else:
                self._arrive(callback, variables.get(stack, {}).get(slot))
        self._movers.finish(self._memory)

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
                spec = slice_spec(callback.shards.shape, rows)
                return position.value_tensors({VALUE: spec})[VALUE]

            assign(callback.variable, variable, value_of)
        internals.mark_restored(variable, position)
        for table, _ in callback.variable.stack.members:
            tensor = table.contents[callback.variable.slot].source
            if tensor is None:
                self._status.unrestored(f"{callback.variable.slot} of table {table.name!r}")
            elif table.source and table.kept_rows == table.source.shape[0]:
                self._unused[tensor] -= 1
                if not self._unused[tensor]:
                    self._status.used(tensor.key)
