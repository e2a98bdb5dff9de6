"""torch.distributed.checkpoint, as TorchRec jobs write it."""

from __future__ import annotations

from reshard.formats.base import Format
from reshard.formats.keyed.paths import files_ending, marked_folder
from reshard.model.checkpoint import Checkpoint, ReadOptions
from reshard.model.output import Output, WriteRequest

MARKER = ".metadata"
SUFFIX = ".distcp"


class DistributedCheckpoint(Format):
    name = "dcp"

    def recognizes(self, path: str) -> bool:
        return bool(files_ending(path, (SUFFIX,)) or marked_folder(path, MARKER))

    def read(self, path: str, options: ReadOptions) -> Checkpoint:
        from reshard.formats.pytorch.dcp.reader import read

        return read(*(marked_folder(path, MARKER) or (path, [])), options)

    def write(self, request: WriteRequest) -> Output:
        from reshard.formats.pytorch.dcp.writer import DcpOutput

        return DcpOutput(request)


FORMAT = DistributedCheckpoint()
