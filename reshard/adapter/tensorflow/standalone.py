"""An adapter for TensorFlow's own hook, `Trackable._checkpoint_adapter`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from typing_extensions import Self

from reshard.adapter.keywords import restore_request
from reshard.adapter.tensorflow import internals, job
from reshard.adapter.tensorflow.callback import Callback
from reshard.adapter.tensorflow.delivery import Delivery
from reshard.adapter.tensorflow.job import variable_name
from reshard.adapter.tensorflow.stored import StoredCheckpoint, StoredEmbedding
from reshard.errors import RefusedError
from reshard.layout.optimizers import PARAMETERS, tensorflow_initial_value
from reshard.layout.table import TableLayout, by_stack
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.job import JobTable
from reshard.model.tensor import Tensor
from reshard.restore.restoration import Restoration
from reshard.restore.variables import Variable
from reshard.storage import PathLike


class TpuEmbeddingV3CheckpointAdapter(internals.AbstractAdapter):  # type: ignore[misc]
    """Stands where TensorFlow's class of this name stands.

    The hook only renames stored children of an embedding that is not built yet. This class
    refuses what that cannot do, and `reshard.register` does it.
    """

    def __init__(self, layouts: Any = None) -> None:
        """`layouts` is the stored SparseCoreTableLayouts message. None means unsharded."""
        self._layouts = job.from_messages(layouts.tables) if layouts else []
        self._checkpoint: StoredCheckpoint | None = None
        self._job: Sequence[JobTable] = ()
        self._knows_slots = False
        self._callbacks: dict[str, Callback] = {}

    @classmethod
    def create_from_checkpoint(cls, save_path: PathLike) -> Self:
        adapter = cls()
        adapter._checkpoint = StoredCheckpoint(save_path)
        return adapter

    def is_layouts_same(self, embedding_layouts: Mapping[str, Any]) -> bool:
        """Returns whether they place every row as the stored ones do, at any batch size."""
        try:
            layouts = job.from_messages(embedding_layouts.values())
        except RefusedError:
            return False
        found, _ = self._stored([JobTable(layout) for layout in layouts])
        return {table.layout for table in found.tables} == set(layouts)

    def is_applicable(self, trackable: Any) -> bool:
        """Returns whether this object needs resharding, and if so makes its callbacks."""
        if not (isinstance(trackable, internals.EmbeddingBase) and job.is_sharded(trackable)):
            return False
        if self.is_layouts_same(trackable.embedding_layouts):
            return False
        if internals.built_variables(trackable) is not None:
            raise _needs_register("the embedding is already built")
        if job.tables_with_custom_slots(trackable):
            raise _needs_register("its optimizer has a slot_variable_creation_fn")
        self._knows_slots = True
        self._install(job.tables_of(trackable))
        return True

    def initialize_reshard_callbacks(
        self, embedding_layouts: Mapping[str, Any] | None = None
    ) -> None:
        if not embedding_layouts:
            raise _needs_register("the target is unsharded")
        layouts = job.from_messages(embedding_layouts.values())
        found, _ = self._stored([JobTable(layout) for layout in layouts])
        slots = [slot for table in found.tables for slot in table.slots]
        self._knows_slots = self._checkpoint is not None
        self._install([_with_slots(layout, slots) for layout in layouts])

    def get_reshard_callback(self, name: str) -> Callback | None:
        """Returns the callback that the stored child of this name carries, if any."""
        stack, _, slot = name.rpartition("/")
        if name not in self._callbacks and stack in self._callbacks and not self._knows_slots:
            self._install([_with_slots(t.layout, [*t.slots, slot]) for t in self._job])
        return self._callbacks.get(name)

    def _install(self, tables: Sequence[JobTable]) -> None:
        found, children = self._stored(tables)
        source, stored = found.source, found.tables
        if any(table.external_slots or table.followers for table in stored):
            raise _needs_register("an optimizer keeps the stored slots")
        restoration = Restoration(source, restore_request({}), registered=True)
        variables = restoration.resolve(tables, stored, source.others)
        carriers = _carriers(variables, stored, children)
        # The hook never tells us that the restore has ended, so no checksum can wait for that.
        restoration.begin(promised=[])
        self._job, here = tables, Delivery([], "", restoration.memory)
        self._callbacks = {
            name: Callback(variable, restoration, self._checkpoint, here, name)
            for name, variable in carriers.items()
        }

    def _stored(self, tables: Sequence[JobTable]) -> tuple[StoredEmbedding, set[str]]:
        """Returns the stored embedding, and the names of its children."""
        checkpoint, names = self._checkpoint, {table.layout.name for table in tables}
        if checkpoint is None:
            stored = _presumed(self._layouts, tables)
            source = Checkpoint(
                format="tf", path="a checkpoint", tables=stored, others={}, files={}
            )
            keys = {tensor.key for table in stored for tensor in table.all_tensors}
            return StoredEmbedding(source, stored, []), keys
        nodes = list(checkpoint.embeddings)
        if len(nodes) > 1:
            nodes = [node for node in nodes if checkpoint.table_names(node) & names]
        if len(nodes) != 1:
            raise _needs_register(f"no one embedding in {checkpoint.prefix} is clearly the job's")
        children = checkpoint.graph.children(nodes[0])
        return checkpoint.embedding(nodes[0], names), set(children)


def _with_slots(layout: TableLayout, slots: Sequence[str]) -> JobTable:
    return JobTable(layout, {slot: tensorflow_initial_value(slot, slots) for slot in slots})


def _presumed(layouts: Sequence[TableLayout], tables: Sequence[JobTable]) -> list[Table]:
    """Returns the stored tables where there is no checkpoint to look at, with the job's slots."""
    slots = {table.layout.name: [PARAMETERS, *table.slots] for table in tables}
    unsharded = (TableLayout.unsharded(table.layout.name, table.layout.shape) for table in tables)
    stored = []
    for stack, members in by_stack(layouts or unsharded).items():
        tensors = {
            slot: Tensor(variable_name(stack, slot), "float32", 4, members[0].stack_shape, ())
            for layout in members
            for slot in slots.get(layout.name, [PARAMETERS])
        }
        stored += [Table("", layout, tensors) for layout in members]
    return stored


def _carriers(
    variables: Iterable[Variable], stored: Sequence[Table], children: set[str]
) -> dict[str, Variable]:
    """Chooses a stored child to carry each variable's callback.

    It is the one with the variable's name, since TensorFlow would restore that into it anyway, or
    else one that the variable reads, or else any for the same slot.
    """
    by_name = {variable_name(v.stack.name, v.slot): v for v in variables}
    carriers = {name: variable for name, variable in by_name.items() if name in children}
    for name, variable in by_name.items():
        if name in children or not variable.draws:
            continue
        tables = [*(table for _, table in variable.draws), *stored]
        names = (variable_name(table.layout.stack, variable.slot) for table in tables)
        free = next((n for n in names if n in children and n not in carriers), None)
        if free is None:
            raise _needs_register("the job has more stacks than are stored")
        carriers[free] = variable
    return carriers


def _needs_register(cause: str) -> RefusedError:
    return RefusedError(
        f"TensorFlow's hook alone cannot reshard this restore: {cause}. "
        "Call reshard.register() before restoring."
    )
