"""TensorFlow checkpoints, read and written without TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from reshard.containers.bundle import paths, saved_model
from reshard.conventions.tensorflow.slots import plain_name
from reshard.formats.base import Format
from reshard.formats.tensorflow import reader
from reshard.layout.optimizers import tensorflow_initial_value
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.job_facts import JobFacts, NextJob
from reshard.model.output import Output, WriteRequest
from reshard.model.target import EditedTable, StackingHints


class TensorFlow(Format):
    name = "tf"
    holds_stacks = prefers_stacks = True
    zero_accumulators = False

    def recognizes(self, path: str) -> bool:
        return paths.find_prefix(path) is not None

    def read(self, path: str, options: ReadOptions) -> Checkpoint:
        return reader.read(path, options)

    def write(self, request: WriteRequest) -> Output:
        from reshard.formats.tensorflow.writer import BundleOutput

        return BundleOutput(request)

    def initial_value(self, slot: str, slots: Iterable[str]) -> float:
        return tensorflow_initial_value(plain_name(slot), slots)

    def looks_up_tokens(self, checkpoint: Checkpoint) -> bool:
        # A vocabulary that was given as a list lies in the program, and in no asset.
        return bool(checkpoint.assets) or saved_model.has_lookup(checkpoint.path)

    def rehome(
        self, tables: Sequence[EditedTable], source: Checkpoint, key: str | None
    ) -> Sequence[EditedTable]:
        from reshard.conventions.tensorflow.rewrite import rehome

        return rehome(tables, source.format == self.name, key)

    def job_facts(
        self, source: Checkpoint, tables: Sequence[Table], hints: StackingHints
    ) -> JobFacts:
        from reshard.conventions.tensorflow.stacking import job_facts

        return job_facts(source, tables, hints)

    def predict(self, job: NextJob) -> list[TableLayout]:
        from reshard.conventions.tensorflow.stacking import predict

        return predict(job)


FORMAT = TensorFlow()
