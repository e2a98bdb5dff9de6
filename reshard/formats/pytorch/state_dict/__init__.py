"""What `torch.save` wrote: one file, a file for each rank, or a Hugging Face set with an index."""

from __future__ import annotations

from reshard import storage
from reshard.containers.paths import files_ending
from reshard.formats.base import Format
from reshard.formats.keyed import runs
from reshard.model.checkpoint import Checkpoint, ReadOptions
from reshard.model.output import Output, WriteRequest

SINGLE = "pytorch_model.bin"
ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46"
"""It follows the few bytes that give the pickle's protocol."""
START_BYTES = 32
_SUFFIXES = (".pt", ".pth", ".pth.tar", SINGLE)


def saved_files(folder: str) -> list[str]:
    found = files_ending(folder, (*_SUFFIXES, ".bin", ".bin.index.json"))
    return [n for n in found if not n.endswith(".bin") or n.endswith(SINGLE) or "-of-" in n]


class StateDict(Format):
    name = "torch"
    suffixes = _SUFFIXES

    def recognizes(self, path: str) -> bool:
        if info := storage.stat(path):
            start = storage.read_range(path, 0, min(START_BYTES, info.size))
            zipped = start.startswith(ZIP_MAGIC) and not path.endswith((".npz", ".zip", ".keras"))
            named = path.endswith((*_SUFFIXES, ".bin.index.json"))
            return named or zipped or LEGACY_MAGIC in start
        step = runs.trainer_step(path)
        return bool(
            saved_files(path) or (step and saved_files(step)) or runs.lightning_folder(path)
        )

    def read(self, path: str, options: ReadOptions) -> Checkpoint:
        from reshard.formats.pytorch.state_dict.reader import read

        return read(path, options)

    def write(self, request: WriteRequest) -> Output:
        from reshard.formats.pytorch.state_dict.writer import write

        return write(request)


FORMAT = StateDict()
