"""Reads and writes files on local and mounted file systems."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import math
import os
import re
import resource
import secrets
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import BinaryIO, ClassVar

from reshard.errors import StorageError
from reshard.storage import mounts
from reshard.storage.base import (
    FileInfo,
    Range,
    RangeReader,
    RangeWriter,
    Span,
    Store,
    Upload,
    truncated,
)

_ABSENT = (FileNotFoundError, NotADirectoryError)
# macOS refuses a single transfer of 2 GiB or more.
_LARGEST_TRANSFER = 1 << 30
_MOST_OPEN = 64
_LARGE_FILE = 1 << 22
_DRAFT_NAME = re.compile(r"\..*\.[0-9a-f]+\.draft", re.DOTALL)

_draft_folder: ContextVar[str | None] = ContextVar("draft_folder", default=None)
_CURRENT_FOLDER = -100
_EXCHANGE = 2  # Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP.


def _storage_error(action: str, path: str, error: OSError) -> StorageError:
    advice = ""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        advice = " Free some space, then run again with --resume."
    elif error.errno in (errno.ENOSYS, errno.ENOTSUP) and error.filename2:
        advice = (
            " This mount cannot rename a file, so nothing can be published on it in one step. "
            "Name the destination by its bucket's URL."
        )
    return StorageError(f"Cannot {action} {path}: {error.strerror or error}.{advice}")


@contextlib.contextmanager
def reporting(action: str, path: str) -> Iterator[None]:
    """Turns an OSError into a StorageError that says "Cannot ACTION PATH"."""
    try:
        yield
    except OSError as error:
        raise _storage_error(action, path, error) from error


@contextlib.contextmanager
def drafts_in(folder: str) -> Iterator[None]:
    """Makes `put` write its drafts in `folder`, so that a kill leaves none beside the file."""
    token = _draft_folder.set(folder)
    try:
        yield
    finally:
        _draft_folder.reset(token)


def is_draft(path: str) -> bool:
    """Returns whether this is the hidden file that `put` fills before it renames it."""
    return _DRAFT_NAME.fullmatch(os.path.basename(path)) is not None


class LocalStore(Store):
    def stat(self, path: str) -> FileInfo | None:
        with reporting("read", path), contextlib.suppress(*_ABSENT):
            status = os.stat(path)
            if stat.S_ISREG(status.st_mode):
                return FileInfo(status.st_size, str(status.st_mtime_ns))
        return None

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def children(self, folder: str) -> dict[str, FileInfo | None]:
        found = {}
        with reporting("list", folder), contextlib.suppress(*_ABSENT):
            for name in sorted(os.listdir(folder)):
                path = os.path.join(folder, name)
                if os.path.isdir(path) or os.path.isfile(path):
                    found[name] = self.stat(path)
        return found

    def put(self, path: str, data: bytes) -> None:
        folder, name = os.path.split(path)
        folder = _draft_folder.get() or folder
        draft = os.path.join(folder, f".{name[:100]}.{secrets.token_hex(4)}.draft")
        make_folders(folder)
        try:
            with reporting("write", path), open(draft, "wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            self.move(draft, path)
        except BaseException:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            raise

    def remove(self, path: str) -> None:
        with reporting("remove", path), contextlib.suppress(*_ABSENT):
            if os.path.isdir(path) and not os.path.islink(path):
                _unlink_large_files(path)
                shutil.rmtree(path)
            else:
                os.unlink(path)

    def move(self, path: str, new_path: str) -> None:
        make_folders(os.path.dirname(new_path))
        copy_access(new_path, path)
        with reporting("write", new_path):
            os.replace(path, new_path)
        sync(os.path.dirname(new_path))

    def reader(self, foreseen: Iterable[Span] = (), window_bytes: int = 0) -> RangeReader:
        return _Reader(os.O_RDONLY)

    def writer(self, uploads: Mapping[str, Upload]) -> RangeWriter:
        return _Writer(os.O_WRONLY)


def _unlink_large_files(folder: str) -> None:
    """Unlinks them on several threads. Freeing a page takes a third as long as writing it."""
    with os.scandir(folder) as entries:
        large = [e for e in entries if e.stat(follow_symlinks=False).st_size >= _LARGE_FILE]
    with ThreadPoolExecutor() as threads:
        list(threads.map(os.unlink, large))


def inode(path: str) -> tuple[int, int] | None:
    """Returns the numbers of a file's device and inode, or None if it cannot be found."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def walk(folder: str) -> list[str]:
    """Returns the relative paths of the files and links below a folder. It follows no link."""
    levels = os.walk(folder)
    paths = (f"{parent}/{name}" for parent, folders, files in levels for name in folders + files)
    kept = (path for path in paths if os.path.islink(path) or not os.path.isdir(path))
    return sorted(path.removeprefix(f"{folder}/") for path in kept)


def make_folders(folder: str) -> None:
    """Creates a folder and its parents so that they outlast a power cut."""
    if not os.path.isdir(folder):
        parent = os.path.dirname(folder)
        make_folders(parent)
        with reporting("create the folder", folder):
            try:
                os.mkdir(folder)
            except FileExistsError:
                # Another run may have made it, and even removed it again.
                if os.path.isfile(folder) or (os.path.islink(folder) and not os.path.isdir(folder)):
                    raise
        sync(parent)


def copy_access(old: str, new: str) -> None:
    """Gives a file the mode and owners of the one that it replaces, as far as we are allowed."""
    with contextlib.suppress(OSError):
        status = os.stat(old)
        os.chmod(new, stat.S_IMODE(status.st_mode))
        os.chown(new, -1, status.st_gid)
        os.chown(new, status.st_uid, -1)


def open_new(path: str) -> BinaryIO:
    make_folders(os.path.dirname(path))
    # Never truncate what is there: it may be a link to someone else's data.
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)
    return open(path, "xb")


def create(path: str, size: int) -> None:
    """Makes a new file of its final size, for tasks to fill in any order."""
    with reporting("create", path), open_new(path) as file:
        file.truncate(size)
        # In memory there are no blocks to find, and reserving would clear every page in advance.
        if not mounts.is_in_memory(path):
            _reserve_blocks(file.fileno(), size)


def _reserve_blocks(descriptor: int, size: int) -> None:
    """Reserves all of a file's blocks at once, for speed. A full disk shows only when writing."""
    # Not os.posix_fallocate: where it is unsupported, that writes to every block instead.
    if fallocate := getattr(ctypes.CDLL(None), "fallocate64", None):
        fallocate(descriptor, 0, ctypes.c_int64(0), ctypes.c_int64(size))


def sync(path: str, uncache: bool = False) -> None:
    """Makes a file's bytes, or a folder's names, durable."""
    with reporting("write", path):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            if uncache and hasattr(os, "posix_fadvise"):
                with contextlib.suppress(OSError):
                    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        except OSError as error:
            # Some mounted file systems cannot sync a folder.
            if not (os.path.isdir(path) and error.errno in (errno.EINVAL, errno.ENOTSUP)):
                raise
        finally:
            os.close(descriptor)


class _Descriptors:
    """Keeps a few files open: a checkpoint may have more than a process may hold."""

    _in_process: ClassVar[set[int]] = set()

    def __init__(self, flags: int) -> None:
        self._flags = flags
        self._open: dict[str, int] = {}
        allowed = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_in_process = allowed // 4 if allowed > 0 else math.inf

    def descriptor(self, path: str) -> int:
        if path not in self._open:
            crowded = len(self._in_process) >= self._most_in_process
            if len(self._open) >= (1 if crowded else _MOST_OPEN):
                self._close(next(iter(self._open)))
            self._open[path] = os.open(path, self._flags)
            self._in_process.add(self._open[path])
        return self._open[path]

    def _close(self, path: str) -> None:
        descriptor = self._open.pop(path)
        self._in_process.discard(descriptor)
        with reporting("close", path):
            os.close(descriptor)

    def close(self, failed: bool = False) -> None:
        for path in list(self._open):
            self._close(path)


class _Reader(_Descriptors, RangeReader):
    def read(self, ranges: Sequence[Range]) -> None:
        for path, offset, buffer in ranges:
            try:
                while buffer:
                    count = _read_at(self.descriptor(path), buffer[:_LARGEST_TRANSFER], offset)
                    if not count:
                        raise truncated(path, offset + len(buffer))
                    buffer, offset = buffer[count:], offset + count
            except OSError as error:
                raise _storage_error("read", path, error) from error


def _read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    if hasattr(os, "preadv"):
        return os.preadv(descriptor, [buffer], offset)
    data = os.pread(descriptor, len(buffer), offset)
    buffer[: len(data)] = data
    return len(data)


class _Writer(_Descriptors, RangeWriter):
    def write(self, path: str, offset: int, data: memoryview) -> None:
        try:
            while data:
                count = os.pwrite(self.descriptor(path), data[:_LARGEST_TRANSFER], offset)
                data, offset = data[count:], offset + count
        except OSError as error:
            raise _storage_error("write", path, error) from error


def swap(one: str, other: str) -> None:
    """Exchanges two folders in one step, which Python has no call for."""
    with reporting("replace", other):
        _exchange(os.fsencode(one), os.fsencode(other))
    sync(os.path.dirname(other))


def can_swap(scratch: str) -> bool:
    """Returns whether the file system of `scratch` can exchange folders, by trying it there."""
    pair = [os.path.join(scratch, name) for name in ("swap-a", "swap-b")]
    for folder in pair:
        make_folders(folder)
    try:
        _exchange(*map(os.fsencode, pair))
    except OSError:
        return False
    return True


def _exchange(one: bytes, other: bytes) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_CURRENT_FOLDER, one, _CURRENT_FOLDER, other, _EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(one, other, _EXCHANGE)
    else:
        raise OSError("this system cannot exchange two folders")
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
