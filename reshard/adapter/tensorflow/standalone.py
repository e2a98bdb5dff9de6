"""An adapter for TensorFlow's own hook, `Trackable._checkpoint_adapter`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from typing_extensions import Self

from reshard.adapter.tensorflow import internals, job
from reshard.adapter.tensorflow.callback import Callback
from reshard.adapter.tensorflow.delivery import Delivery
from reshard.adapter.tensorflow.job import variable_name
from reshard.adapter.tensorflow.stored import StoredCheckpoint
from reshard.api.keywords import make_request
from reshard.errors import RefusedError
from reshard.layout.optimizers import PARAMETERS, tensorflow_initial_value
from reshard.layout.table import TableLayout, by_stack
from reshard.model.checkpoint import Table
from reshard.model.report import warn
from reshard.model.tensor import Tensor
from reshard.resolve.job import JobTable
from reshard.restore.filling import Movers
from reshard.restore.variables import DEFAULT_MEMORY, Variable, find_variables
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
        """Whether they place every row as the stored ones do. The batch size does not count."""
        try:
            layouts = job.from_messages(embedding_layouts.values())
        except RefusedError:
            return False
        tables, _ = self._stored([JobTable(layout) for layout in layouts])
        return {table.layout for table in tables} == set(layouts)

    def is_applicable(self, trackable: Any) -> bool:
        """If so, the callbacks for it are ready."""
        if not (isinstance(trackable, internals.EmbeddingBase) and job.is_sharded(trackable)):
            return False
        if self.is_layouts_same(trackable.embedding_layouts):
            return False
        if internals.built_variables(trackable) is not None:
            raise _needs_register("the embedding is already built")
        if job.tables_with_custom_slots(trackable):
            raise _needs_register("its optimizer has a slot_variable_creation_fn")
        self._knows_slots = True
        warn(self._install(job.tables_of(trackable)))
        return True

    def initialize_reshard_callbacks(
        self, embedding_layouts: Mapping[str, Any] | None = None
    ) -> None:
        if not embedding_layouts:
            raise _needs_register("the target is unsharded")
        layouts = job.from_messages(embedding_layouts.values())
        stored, _ = self._stored([JobTable(layout) for layout in layouts])
        slots = [slot for table in stored for slot in table.slots]
        self._knows_slots = self._checkpoint is not None
        warn(self._install([_with_slots(layout, slots) for layout in layouts]))

    def get_reshard_callback(self, name: str) -> Callback | None:
        """The callback that the stored child of this name carries, if any."""
        stack, _, slot = name.rpartition("/")
        if name not in self._callbacks and stack in self._callbacks and not self._knows_slots:
            self._install([_with_slots(t.layout, [*t.slots, slot]) for t in self._job])
        return self._callbacks.get(name)

    def _install(self, tables: Sequence[JobTable]) -> list[str]:
        stored, children = self._stored(tables)
        if any(table.external_slots or table.foreign_state for table in stored):
            raise _needs_register("an optimizer keeps the stored slots")
        where = f"Restoring from {self._checkpoint.prefix if self._checkpoint else 'a checkpoint'}"
        movers = Movers(stored)
        variables, warnings = find_variables(stored, tables, make_request({}), where)
        self._job, here = tables, Delivery([], "", DEFAULT_MEMORY)
        self._callbacks = {
            name: Callback(variable, movers, DEFAULT_MEMORY, self._checkpoint, here, name)
            for name, variable in _carriers(variables, stored, children).items()
        }
        return warnings

    def _stored(self, tables: Sequence[JobTable]) -> tuple[Sequence[Table], set[str]]:
        """The stored tables, and the names of the stored embedding's children."""
        checkpoint, names = self._checkpoint, {table.layout.name for table in tables}
        if checkpoint is None:
            stored = _presumed(self._layouts, tables)
            return stored, {tensor.key for table in stored for tensor in table.all_tensors}
        nodes = list(checkpoint.embeddings)
        if len(nodes) > 1:
            nodes = [node for node in nodes if checkpoint.table_names(node) & names]
        if len(nodes) != 1:
            raise _needs_register(f"no one embedding in {checkpoint.prefix} is clearly the job's")
        children = checkpoint.graph.children(nodes[0])
        return checkpoint.embedding(nodes[0], names).tables, set(children)


def _with_slots(layout: TableLayout, slots: Sequence[str]) -> JobTable:
    return JobTable(layout, {slot: tensorflow_initial_value(slot, slots) for slot in slots})


def _presumed(layouts: Sequence[TableLayout], tables: Sequence[JobTable]) -> list[Table]:
    """With no checkpoint to look at, what is stored is taken to have the job's slots."""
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
    """A stored child for each variable: the one with its name, since TensorFlow would restore
    that into it anyway, or else one that it reads, or else any for the same slot."""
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
