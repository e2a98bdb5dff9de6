"""torch.distributed.checkpoint, as TorchRec jobs write it on GPUs and on SparseCore."""

from __future__ import annotations

from collections.abc import Sequence

from reshard.containers.dcp import METADATA, SUFFIX
from reshard.containers.paths import files_ending, marked_folder
from reshard.formats.base import Format
from reshard.layout.stacking import in_listed_order
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.job_facts import JobFacts, NextJob
from reshard.model.output import Output, WriteRequest
from reshard.model.target import EditedTable, StackingHints
from reshard.remarks.requests import LATEST_CHOSEN


def _folder(path: str) -> str | None:
    return marked_folder(path, METADATA) or marked_folder(path, f"__0{METADATA}")


class DistributedCheckpoint(Format):
    name = "dcp"
    holds_quantized = True
    holds_stacks = True

    def recognizes(self, path: str) -> bool:
        return bool(files_ending(path, (SUFFIX,)) or _folder(path))

    def read(self, path: str, options: ReadOptions) -> Checkpoint:
        from reshard.formats.dcp.reader import read

        folder = _folder(path) or path
        chosen = [] if path.startswith(folder) else [LATEST_CHOSEN(path=folder, folder=path)]
        return read(folder, chosen, options)

    def write(self, request: WriteRequest) -> Output:
        from reshard.formats.dcp.writer import DcpOutput

        return DcpOutput(request)

    def rehome(
        self, tables: Sequence[EditedTable], source: Checkpoint, key: str | None
    ) -> Sequence[EditedTable]:
        from reshard.formats.dcp.stack_keys import rehome

        return rehome(tables, source, key)

    def given_layouts(self, layouts: Sequence[TableLayout]) -> Sequence[TableLayout]:
        return in_listed_order(layouts)

    def job_facts(
        self, source: Checkpoint, tables: Sequence[Table], hints: StackingHints
    ) -> JobFacts:
        from reshard.conventions.torchrec.stacking import job_facts
        from reshard.formats.dcp.reader import DcpCheckpoint

        assert isinstance(source, DcpCheckpoint)
        return job_facts(tables, source.lookup)

    def predict(self, job: NextJob) -> list[TableLayout]:
        from reshard.conventions.torchrec.stacking import predict
        from reshard.formats.dcp.reader import DcpCheckpoint

        return predict(job, isinstance(job.source, DcpCheckpoint) and bool(job.source.collections))


FORMAT = DistributedCheckpoint()
