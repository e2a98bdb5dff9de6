"""torchsnapshot's folders."""

from __future__ import annotations

from reshard import storage
from reshard.containers.paths import marked_folder
from reshard.formats.base import Format
from reshard.model.checkpoint import Checkpoint, ReadOptions
from reshard.model.output import Output, WriteRequest

MARKER = ".snapshot_metadata"


class Snapshot(Format):
    name = "torchsnapshot"

    def recognizes(self, path: str) -> bool:
        return bool(marked_folder(path, MARKER)) or storage.is_folder(f"{path}/batched")

    def read(self, path: str, options: ReadOptions) -> Checkpoint:
        from reshard.formats.pytorch.snapshot.reader import read

        return read(*(marked_folder(path, MARKER) or (path, [])), options)

    def write(self, request: WriteRequest) -> Output:
        from reshard.formats.pytorch.snapshot.writer import SnapshotOutput

        return SnapshotOutput(request)


FORMAT = Snapshot()
