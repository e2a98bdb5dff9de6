"""TensorFlow checkpoints, read and written without TensorFlow."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from reshard.containers.bundle import paths
from reshard.conventions.tensorflow.slots import plain_name
from reshard.formats.base import Format
from reshard.formats.tensorflow import reader
from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.output import Output, WriteRequest
from reshard.model.target import EditedTable, StackingHints
from reshard.remarks import Remarks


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
        return super().initial_value(plain_name(slot), slots)

    def rehome(
        self, tables: Sequence[EditedTable], source: Checkpoint, key: str | None
    ) -> Sequence[EditedTable]:
        from reshard.conventions.tensorflow.rewrite import rehome

        return rehome(tables, source.format == self.name, key)

    def with_dense(
        self,
        host: Checkpoint,
        source: Checkpoint,
        pairs: Sequence[tuple[Table, Table]],
        remarks: Remarks,
    ) -> Checkpoint:
        from reshard.conventions.tensorflow.dense import with_dense

        return with_dense(host, source, pairs, remarks)

    def predict(
        self,
        tables: Sequence[EditedTable],
        topology: Topology,
        hints: StackingHints,
        source: Checkpoint,
        remarks: Remarks,
    ) -> list[TableLayout]:
        from reshard.conventions.tensorflow.prediction import predict

        return predict(tables, topology, hints, source, remarks)


FORMAT = TensorFlow()
