"""Orbax checkpoints of jax-tpu-embedding and keras-rs, read and written without JAX."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from reshard.containers.orbax import steps
from reshard.formats.base import Format
from reshard.layout.optimizers import ACCUMULATORS
from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Checkpoint, ReadOptions
from reshard.model.output import Output, WriteRequest
from reshard.model.target import EditedTable, StackingHints
from reshard.remarks import Remarks


class Orbax(Format):
    name = "orbax"
    holds_stacks = prefers_stacks = True
    zero_accumulators = False

    def recognizes(self, path: str) -> bool:
        return steps.recognizes(path)

    def read(self, path: str, options: ReadOptions) -> Checkpoint:
        from reshard.formats.orbax.reader import read

        return read(path, options)

    def write(self, request: WriteRequest) -> Output:
        from reshard.formats.orbax.writer import write

        return write(request)

    def rehome(
        self, tables: Sequence[EditedTable], source: Checkpoint, key: str | None
    ) -> Sequence[EditedTable]:
        from reshard.formats.orbax.homes import rehome
        from reshard.formats.orbax.reader import StepCheckpoint

        if isinstance(source, StepCheckpoint):
            return rehome(tables, source.stored, source.homes, key)
        return rehome(tables, None, {}, key)

    def predict(
        self,
        tables: Sequence[EditedTable],
        topology: Topology,
        hints: StackingHints,
        source: Checkpoint,
        remarks: Remarks,
    ) -> list[TableLayout]:
        from reshard.conventions.jax import prediction
        from reshard.conventions.keras_rs import prediction as keras_rs
        from reshard.formats.orbax.homes import is_for_keras
        from reshard.formats.orbax.reader import StepCheckpoint

        homes = source.homes if isinstance(source, StepCheckpoint) else {}
        rules = keras_rs if is_for_keras(tables[0].embedding, homes) else prediction
        return list(rules.predict(tables, topology, hints, source, remarks))

    def initial_value(self, slot: str, slots: Iterable[str]) -> float:
        return 0.1 if slot == ACCUMULATORS else 0.0


FORMAT = Orbax()
