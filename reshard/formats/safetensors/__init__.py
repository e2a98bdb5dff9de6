"""One safetensors file, or a Hugging Face folder of them with an index."""

from __future__ import annotations

from reshard import storage
from reshard.containers.paths import files_ending
from reshard.formats.base import Format
from reshard.formats.keyed.runs import trainer_step
from reshard.model.checkpoint import Checkpoint, ReadOptions
from reshard.model.output import Output, WriteRequest

SUFFIX = ".safetensors"
INDEX_SUFFIX = ".safetensors.index.json"
SINGLE, INDEX = f"model{SUFFIX}", f"model{INDEX_SUFFIX}"


class Safetensors(Format):
    name = "safetensors"
    suffixes = (SUFFIX,)

    def recognizes(self, path: str) -> bool:
        if info := storage.stat(path):
            named = path.endswith((SUFFIX, INDEX_SUFFIX))
            return named or (info.size > 10 and storage.read_range(path, 4, 6) == b'\0\0\0\0{"')
        folders = filter(None, (path, trainer_step(path)))
        return any(files_ending(folder, (SUFFIX, INDEX_SUFFIX)) for folder in folders)

    def read(self, path: str, options: ReadOptions) -> Checkpoint:
        from reshard.formats.safetensors.reader import read

        return read(path, options)

    def write(self, request: WriteRequest) -> Output:
        from reshard.formats.safetensors.writer import write

        return write(request)


FORMAT = Safetensors()
