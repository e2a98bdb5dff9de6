"""NumPy's arrays: one table in a file, or a folder with a file for each table."""

from __future__ import annotations

from reshard import storage
from reshard.containers.paths import files_ending
from reshard.formats.base import Format
from reshard.model.checkpoint import Checkpoint, ReadOptions
from reshard.model.output import Output, WriteRequest, work_folder

SUFFIX = ".npy"
MARKER = "reshard_tables.json"
SLOTS = "slots"
"""The subfolder that keeps slots apart from the tables."""


class Npy(Format):
    name = "npy"
    suffixes = (SUFFIX,)

    def recognizes(self, path: str) -> bool:
        if storage.stat(path):
            return path.endswith((SUFFIX, ".npz", f"/{MARKER}"))
        if storage.stat(f"{path}/{MARKER}"):
            return True
        # A bucket or a volume shows the files of an unfinished run, which are no checkpoint yet.
        unfinished = (work_folder(path), f"{path}/.reshard")
        return bool(files_ending(path, (SUFFIX,))) and not any(map(storage.is_folder, unfinished))

    def read(self, path: str, options: ReadOptions) -> Checkpoint:
        from reshard.formats.npy.reader import read

        return read(path.removesuffix(f"/{MARKER}"), options)

    def write(self, request: WriteRequest) -> Output:
        from reshard.formats.npy.writer import write

        return write(request)


FORMAT = Npy()
