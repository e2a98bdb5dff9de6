"""Orbax checkpoints of jax-tpu-embedding and keras-rs, read and written without JAX."""

from __future__ import annotations

from collections.abc import Sequence

from reshard.containers.orbax import step_folders
from reshard.formats.base import Format
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.job_facts import JobFacts, NextJob
from reshard.model.output import Output, WriteRequest
from reshard.model.target import EditedTable, StackingHints


class Orbax(Format):
    name = "orbax"
    holds_stacks = prefers_stacks = True
    zero_accumulators = False

    def recognizes(self, path: str) -> bool:
        return step_folders.recognizes(path)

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

    def job_facts(
        self, source: Checkpoint, tables: Sequence[Table], hints: StackingHints
    ) -> JobFacts:
        from reshard.conventions.keras_rs import stacking as keras_rs
        from reshard.formats.orbax.reader import StepCheckpoint

        assert isinstance(source, StepCheckpoint)
        names = {table.embedding for table in tables if table.layout.topology}
        if any(source.homes[name].keras for name in names):
            return keras_rs.job_facts(tables, source.keras_layers)
        return source.job.facts(tables, all(source.descriptions[n].knows_devices for n in names))

    def predict(self, job: NextJob) -> list[TableLayout]:
        from reshard.conventions.jax import stacking as jax
        from reshard.conventions.keras_rs import stacking as keras_rs
        from reshard.formats.orbax.homes import is_for_keras
        from reshard.formats.orbax.reader import StepCheckpoint

        homes = job.source.homes if isinstance(job.source, StepCheckpoint) else {}
        for_keras = is_for_keras(job.edited[0].embedding, homes)
        return keras_rs.predict(job) if for_keras else jax.predict(job)


FORMAT = Orbax()
