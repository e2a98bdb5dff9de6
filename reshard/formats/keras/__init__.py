"""Keras 3's `.weights.h5` files, their sharded sets and `.keras` archives, without Keras."""

from __future__ import annotations

from collections.abc import Sequence

from reshard import storage
from reshard.containers.hdf5 import LEGACY_SUFFIXES, SUFFIXES
from reshard.containers.paths import files_ending
from reshard.formats.base import Format
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.job_facts import JobFacts, NextJob
from reshard.model.output import Output, WriteRequest
from reshard.model.target import EditedTable, StackingHints


class Keras(Format):
    name = "keras"
    suffixes = SUFFIXES
    holds_stacks = True
    prefers_stacks = True
    zero_accumulators = False
    lists_state = True
    replaces_vocabularies = True

    def recognizes(self, path: str) -> bool:
        if storage.stat(path):
            return path.endswith((*self.suffixes, *LEGACY_SUFFIXES))
        return bool(files_ending(path, self.suffixes))

    def read(self, path: str, options: ReadOptions) -> Checkpoint:
        from reshard.formats.keras.reader import read

        return read(path, options)

    def write(self, request: WriteRequest) -> Output:
        from reshard.formats.keras.writer import write

        return write(request)

    def rehome(
        self, tables: Sequence[EditedTable], source: Checkpoint, key: str | None
    ) -> Sequence[EditedTable]:
        from reshard.formats.keras.tree_edits import rehome

        return rehome(tables, source, key)

    def job_facts(
        self, source: Checkpoint, tables: Sequence[Table], hints: StackingHints
    ) -> JobFacts:
        from reshard.conventions.keras_rs.stacking import job_facts
        from reshard.formats.keras.reader import KerasCheckpoint

        assert isinstance(source, KerasCheckpoint)
        return job_facts(tables, source.keras_layers)

    def predict(self, job: NextJob) -> list[TableLayout]:
        from reshard.conventions.keras_rs.stacking import predict

        return predict(job)


FORMAT = Keras()
