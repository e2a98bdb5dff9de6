"""State dicts that `torch.save` wrote."""

from __future__ import annotations

from reshard import storage
from reshard.formats.base import Format
from reshard.formats.keyed.paths import files_ending
from reshard.formats.series import latest
from reshard.model.checkpoint import Checkpoint, ReadOptions
from reshard.model.output import Output, WriteRequest

LEGACY_MAGIC = b"\x80\x02\x8a\x0a"
_ZIP_MAGIC = b"PK\x03\x04"
_SUFFIXES = (".pt", ".pth", ".pth.tar", "pytorch_model.bin")


class StateDict(Format):
    name = "torch"
    suffixes = _SUFFIXES

    def recognizes(self, path: str) -> bool:
        if info := storage.stat(path):
            magic = storage.read_range(path, 0, min(4, info.size))
            zipped = magic == _ZIP_MAGIC and not path.endswith((".npz", ".zip", ".keras"))
            return path.endswith(_SUFFIXES) or zipped or magic == LEGACY_MAGIC
        return bool(files_ending(path, _SUFFIXES))

    def read(self, path: str, options: ReadOptions) -> Checkpoint:
        from reshard.formats.pytorch.state_dict.reader import read

        if storage.stat(path):
            return read(path, [], options)
        return read(*latest(path, files_ending(path, _SUFFIXES)), options)

    def write(self, request: WriteRequest) -> Output:
        from reshard.formats.pytorch.state_dict.writer import StateDictOutput

        return StateDictOutput(request)


FORMAT = StateDict()
