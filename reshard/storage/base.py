"""The interface that disks, mounted buckets and object stores share."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from typing_extensions import Self

from reshard.errors import DamagedError, StorageError

Span = tuple[str, int, int]
"""Path, offset and size."""
Range = tuple[str, int, memoryview]
"""Path, offset and the buffer to fill."""


@dataclass(frozen=True)
class FileInfo:
    size: int
    version: str
    """Changes whenever the contents do."""


@dataclass(frozen=True)
class Upload:
    """An object that is written front to back."""

    size: int
    part_bytes: int

    @property
    def buffer_bytes(self) -> int:
        """The memory that it needs: a part, and some room to start on the next meanwhile."""
        return min(self.size, self.part_bytes + self.part_bytes // 8)


class Handles(ABC):
    """Open files, for one thread. Leaving the `with` block on an error abandons them."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(failed=error_type is not None)

    @abstractmethod
    def close(self, failed: bool = False) -> None: ...


class RangeReader(Handles):
    @abstractmethod
    def read(self, ranges: Sequence[Range]) -> None:
        """Fills each buffer from its path and offset."""


class RangeWriter(Handles):
    @abstractmethod
    def write(self, path: str, offset: int, data: memoryview) -> None:
        """On an object store, each write must begin where the last one to `path` ended."""


class Store(ABC):
    seekable = True
    """Whether a file can be filled in any order. If not, one writer streams it front to back."""
    renames_folders = True
    """Whether a folder can be published by renaming it. If not, its marker file is put last."""
    distant = False
    """Whether each request waits on a network, so that few large reads beat many small ones."""

    @abstractmethod
    def stat(self, path: str) -> FileInfo | None: ...

    @abstractmethod
    def is_folder(self, path: str) -> bool: ...

    @abstractmethod
    def children(self, folder: str) -> dict[str, FileInfo | None]: ...

    @abstractmethod
    def put(self, path: str, data: bytes) -> None: ...

    @abstractmethod
    def remove(self, path: str) -> None: ...

    def remove_files(self, paths: Iterable[str]) -> None:
        for path in paths:
            self.remove(path)

    def abort_uploads(self, paths: Collection[str]) -> None:  # noqa: B027
        """Aborts the unfinished uploads of these objects, for which a store would charge."""

    @abstractmethod
    def move(self, path: str, new_path: str) -> None:
        """Replaces `new_path` in one step: even after a crash, it is the old file or the new."""

    @abstractmethod
    def reader(self, foreseen: Iterable[Span] = (), window_bytes: int = 0) -> RangeReader:
        """Returns a reader. A distant store fetches the `foreseen` spans early."""

    @abstractmethod
    def writer(self, uploads: Mapping[str, Upload]) -> RangeWriter:
        """Returns a writer. `uploads` has every object that it will stream, by path."""


def missing(path: str) -> DamagedError:
    return DamagedError(f"{path} is missing. Copy the checkpoint again, with all its files.")


def truncated(path: str, needed: int) -> DamagedError:
    return DamagedError(
        f"{path} is truncated: it should reach byte {needed:,}. Copy the checkpoint again."
    )


class TransientError(StorageError):
    """A failure that another try may get past."""
