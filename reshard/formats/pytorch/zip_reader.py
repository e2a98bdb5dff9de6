"""Finds the members of the zip that `torch.save` writes, whether it is a file or part of one."""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

from reshard import storage
from reshard.errors import RefusedError
from reshard.formats.keyed.parsing import parsing
from reshard.formats.pytorch.unpickler import unpickle
from reshard.model.tensor import Checksum, Extent

PICKLE = "data.pkl"
KIND = "what torch.save writes"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_BYTES = 1536
_BATCH = 512


def open_archives(extents: Sequence[Extent]) -> Iterator[Archive]:
    """Fetches the ends of many at once: they hold all that there is to read about one tensor."""
    for first in range(0, len(extents), _BATCH):
        windows = [_Window(extent) for extent in extents[first : first + _BATCH]]
        ranges = [window.expect(start) for window in windows for start in window.ends]
        with storage.store_for(ranges[0][0]).reader() as reader:
            reader.read(ranges)
        yield from map(Archive, windows)


class _Window(io.RawIOBase):
    """An extent as a file, with some ranges of it at hand."""

    def __init__(self, extent: Extent) -> None:
        self.extent, self._position = extent, 0
        self.ends = sorted({0, max(0, extent.size - _END_BYTES)})
        self._held: dict[int, bytearray] = {}

    def expect(self, start: int, size: int = _END_BYTES) -> tuple[str, int, memoryview]:
        """The read that puts a range at hand."""
        held = self._held[start] = bytearray(min(size, self.extent.size - start))
        return self.extent.file_name, self.extent.offset + start, memoryview(held)

    def holds(self, start: int, size: int) -> bytes | None:
        for first in (start, *self.ends):
            if first in self._held and first <= start <= first + len(self._held[first]) - size:
                return bytes(self._held[first][start - first : start - first + size])
        return None

    def at(self, start: int, size: int) -> bytes:
        held = self.holds(start, size)
        if held is None:
            return storage.read_range(self.extent.file_name, self.extent.offset + start, size)
        return held

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = offset + (0, self._position, self.extent.size)[whence]
        if not 0 <= position <= self.extent.size:
            raise OSError("its directory points outside it")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        left = self.extent.size - self._position
        data = self.at(self._position, left if size < 0 else min(size, left))
        self._position += len(data)
        return data


class Archive:
    def __init__(self, window: _Window) -> None:
        self.extent, self.path, self._window = window.extent, window.extent.file_name, window
        with parsing(self.path, KIND):
            try:
                listed = zipfile.ZipFile(window).infolist()
            except (zipfile.BadZipFile, NotImplementedError, OSError, struct.error) as error:
                raise ValueError(f"its zip directory is cut off or wrong ({error})") from error
            self._entries = {entry.filename.partition("/")[2]: entry for entry in listed}
            # torch.serialization.set_crc32_options(False) leaves every checksum zero.
            self._has_checksums = self._entries[PICKLE].CRC != 0
            self.members = self._locate()
            if "byteorder" in self.members and self.read("byteorder") != b"little":
                raise RefusedError(f"{self.path} is big-endian. Load and save it with PyTorch.")

    def _locate(self) -> dict[str, Extent]:
        window = self._window
        starts = [entry.header_offset for entry in self._entries.values()]
        if not 0 <= min(starts) <= max(starts) <= self.extent.size - _LOCAL_HEADER.size:
            raise ValueError("its directory points outside it")
        if absent := [at for at in starts if window.holds(at, _LOCAL_HEADER.size) is None]:
            with storage.store_for(self.path).reader() as reader:
                reader.read([window.expect(at, _LOCAL_HEADER.size) for at in set(absent)])
        return {name: self._member(name, entry) for name, entry in self._entries.items()}

    def _member(self, name: str, entry: zipfile.ZipInfo) -> Extent:
        header = self._window.at(entry.header_offset, _LOCAL_HEADER.size)
        magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
        start = entry.header_offset + len(header) + name_bytes + extra_bytes
        if magic != b"PK\x03\x04" or start + entry.compress_size > self.extent.size:
            raise ValueError(f"its member {name!r} is not where its directory says")
        if entry.compress_type != zipfile.ZIP_STORED:
            raise RefusedError(
                f"{self.path} is compressed, or is TorchScript, so its rows cannot be read by "
                "range. Load it with PyTorch, and torch.save its state dict."
            )
        checksum = Checksum("crc32", entry.CRC) if self._has_checksums else None
        owner = self.extent.owner or name
        return Extent(self.path, self.extent.offset + start, entry.compress_size, checksum, owner)

    def read(self, name: str) -> bytes:
        """A small member. Call it under `parsing`."""
        member = self.members[name]
        data = self._window.at(member.offset - self.extent.offset, member.size)
        if member.checksum and member.checksum.value != zlib.crc32(data):
            raise ValueError(f"the checksum of its {name} is wrong")
        return data

    def load(self) -> Any:
        """Fresh records of what was saved."""
        with parsing(self.path, KIND):
            return unpickle(self.read(PICKLE), self.path)
