"""The zip that `torch.save` writes, whether it is a file or part of one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from reshard.containers.parsing import parsing
from reshard.containers.torch.unpickler import unpickle
from reshard.containers.zip import Zip, open_zips, zip_parts
from reshard.errors import RefusedError
from reshard.model.output import Copy, Part, Rows
from reshard.model.tensor import Checksum, Extent

PICKLE = "data.pkl"
KIND = "what torch.save writes"
_SAVE_STATE = "load it with PyTorch, and torch.save its state dict."


def open_archives(extents: Sequence[Extent]) -> Iterator[Archive]:
    return map(Archive, open_zips(extents, KIND, f"It may be TorchScript: {_SAVE_STATE}"))


class Archive:
    """An opened archive. Its members go by their names below the folder that holds them all."""

    def __init__(self, archive: Zip) -> None:
        self.extent, self.path, self._zip = archive.extent, archive.path, archive
        self._names = {name.partition("/")[2]: name for name in archive.members}
        if PICKLE not in self._names and not self.extent.owner:
            raise RefusedError(
                f"{self.path} is a zip, but not one that torch.save wrote. If it is an archive of "
                f"a checkpoint, unpack it. If it is an exported model, {_SAVE_STATE}"
            )
        with parsing(self.path, KIND):
            # torch.serialization.set_crc32_options(False) leaves every checksum zero.
            if archive.members[self._names[PICKLE]].checksum == Checksum("crc32", 0):
                archive.ignore_checksums()
            self.members = {name: archive.members[full] for name, full in self._names.items()}
            if "constants.pkl" in self.members:
                raise RefusedError(f"{self.path} is TorchScript: {_SAVE_STATE}")
            if "byteorder" in self.members and self.read("byteorder") != b"little":
                raise RefusedError(f"{self.path} is big-endian. Load and save it with PyTorch.")

    def read(self, name: str) -> bytes:
        """Returns a small member. Call it under `parsing`."""
        return self._zip.read(self._names[name])

    def load(self) -> Any:
        """Returns fresh records of what was saved."""
        with parsing(self.path, KIND):
            return unpickle(self.read(PICKLE))


def archive_parts(
    pickle: bytes, contents: Mapping[str, bytes | Rows | Copy], first_part: int = 0
) -> list[Part]:
    """Returns an archive's parts, for a file that sums crc32 and has `first_part` before them."""
    members = {PICKLE: pickle, "byteorder": b"little", **contents, "version": b"3\n"}
    return zip_parts({f"archive/{name}": [data] for name, data in members.items()}, first_part)
