"""torch.distributed.checkpoint, as TorchRec jobs write it on GPUs and on SparseCore."""

from __future__ import annotations

from collections.abc import Sequence

from reshard.containers.dcp import METADATA, SUFFIX
from reshard.containers.paths import files_ending, marked_folder
from reshard.formats.base import Format
from reshard.layout import torchrec_stacking
from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Checkpoint, ReadOptions
from reshard.model.output import Output, WriteRequest
from reshard.model.target import EditedTable, StackingHints
from reshard.remarks import Remarks
from reshard.remarks.requests import LATEST_CHOSEN


def _folder(path: str) -> str | None:
    return marked_folder(path, METADATA) or marked_folder(path, f"__0{METADATA}")


class DistributedCheckpoint(Format):
    name = "dcp"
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
        from reshard.formats.dcp.stacks import rehome

        return rehome(tables, source, key)

    def given_layouts(self, layouts: Sequence[TableLayout]) -> Sequence[TableLayout]:
        return torchrec_stacking.in_listed_order(layouts)

    def predict(
        self,
        tables: Sequence[EditedTable],
        topology: Topology,
        hints: StackingHints,
        source: Checkpoint,
        remarks: Remarks,
    ) -> list[TableLayout]:
        from reshard.conventions.torchrec.prediction import predict

        return predict(tables, topology, hints, source, remarks)


FORMAT = DistributedCheckpoint()
