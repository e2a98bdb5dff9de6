"""Reads and writes local files and object stores alike. A path is a string or a URL."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import time
from collections.abc import Iterable

from reshard import limits
from reshard.errors import DamagedError, RefusedError
from reshard.storage import local, mounts
from reshard.storage.base import FileInfo, Store, missing
from reshard.storage.mounted_bucket import MountedBucket

PathLike = str | os.PathLike[str]

_URL = re.compile(r"([a-zA-Z][a-zA-Z0-9+]+)://")
_DRAFT_SECONDS = 600
_LOCAL, _MOUNTED_BUCKET = local.LocalStore(), MountedBucket()


def _is_url(path: str) -> bool:
    return _URL.match(path) is not None


def bucket_of(path: str) -> str:
    """Returns the URL of the path's bucket, or "" for a path on this machine."""
    return "/".join(path.split("/")[:3]) if _is_url(path) else ""


def store_for(path: str) -> Store:
    if url := _URL.match(path):
        return _remote_store(url[1])
    return _MOUNTED_BUCKET if mounts.is_in_bucket(path) else _LOCAL


@functools.cache
def _remote_store(scheme: str) -> Store:
    from reshard.storage.remote import RemoteStore

    return RemoteStore(scheme)


def normalize(path: PathLike) -> str:
    """Returns an absolute path or a URL, with no trailing slash."""
    text = os.fspath(path).removeprefix("file://")
    if not text or "\0" in text:
        raise RefusedError(f"{text!r} is not a path.")
    if _is_url(text):
        if not text.partition("://")[2].strip("/"):
            raise RefusedError(f"{text} names no bucket.")
        if re.search("[\ud800-\udfff]", text):
            raise RefusedError(f"{text!r} is not UTF-8, as the name of an object must be.")
        return text.rstrip("/")
    text = os.path.expanduser(text)
    # After a symbolic link, ".." does not undo the name before it.
    folder, name = os.path.split(text.rstrip("/") or "/")
    if ".." in text.split("/"):
        folder = os.path.realpath(folder)
    return os.path.abspath(os.path.join(folder, name))


def canonical(path: str) -> str:
    """Returns the path with its symbolic links and the aliases of its scheme resolved."""
    if _is_url(path):
        return re.sub("^gcs:", "gs:", re.sub("^s3a:", "s3:", path))
    return os.path.realpath(path)


def inside(folder: str, relative: str) -> str:
    """Returns the path of a file that a manifest names. Raises if that leads out of `folder`."""
    parts = relative.replace("\\", "/").split("/")
    if not parts[0] or ".." in parts or "\0" in relative or _is_url(relative):
        raise DamagedError(f"{folder} names the file {relative!r}, which is outside it.")
    return f"{folder}/{relative}"


def identity(path: str) -> object:
    """Returns a value that is equal for all names of one file, hard links and bind mounts too."""
    return (not _is_url(path) and local.inode(path)) or canonical(path)


def stat(path: str) -> FileInfo | None:
    """Returns a file's size and version, or None if `path` is not a file."""
    return store_for(path).stat(path)


def stat_all(paths: Iterable[str]) -> dict[str, FileInfo | None]:
    """Returns the `stat` of each path. On an object store, one listing serves a whole folder."""
    by_folder: dict[str, list[str]] = {}
    for path in paths:
        by_folder.setdefault(path.rpartition("/")[0], []).append(path)
    found: dict[str, FileInfo | None] = {}
    for folder, group in by_folder.items():
        if store_for(folder).distant and len(group) > 2:
            listed = children(folder)
            found |= {path: listed.get(path.rpartition("/")[2]) for path in group}
        else:
            found |= {path: stat(path) for path in group}
    return found


def is_folder(path: str) -> bool:
    return store_for(path).is_folder(path)


def children(folder: str) -> dict[str, FileInfo | None]:
    """Returns a folder's files by name, and its subfolders with None. A missing folder is empty."""
    return store_for(folder).children(folder)


def walk(folder: str) -> dict[str, FileInfo]:
    """Returns every file below a folder, by relative path."""
    found: dict[str, FileInfo] = {}
    pending = [""]
    while pending:
        prefix = pending.pop()
        limits.require(prefix.count("/"), limits.NESTING, f"Nested folders in {folder}")
        for name, info in children(f"{folder}/{prefix}".rstrip("/")).items():
            if info:
                found[prefix + name] = info
            else:
                pending.append(f"{prefix}{name}/")
    return dict(sorted(found.items()))


def read_range(path: str, offset: int, size: int) -> bytes:
    """Reads metadata that is part of a file."""
    limits.require(size, limits.METADATA_BYTES, f"Bytes of metadata in {path}")
    buffer = bytearray(size)
    with store_for(path).reader() as reader:
        reader.read([(path, offset, memoryview(buffer))])
    return bytes(buffer)


def read_file(path: str) -> bytes:
    """Reads a whole file of metadata."""
    info = stat(path)
    if info is None:
        raise missing(path)
    return read_range(path, 0, info.size)


def put(path: str, data: bytes) -> None:
    """Writes a small file atomically and durably, creating its folders."""
    store_for(path).put(path, data)


def remove_old_drafts(folder: str) -> None:
    """Removes the drafts that a killed `put` left in a folder of the user's.

    Every host of a job may be writing the same file, so a recent draft stays.
    """
    if _is_url(folder):
        return
    for name in filter(local.is_draft, children(folder)):
        with contextlib.suppress(OSError):
            if time.time() - os.path.getmtime(f"{folder}/{name}") > _DRAFT_SECONDS:
                os.unlink(f"{folder}/{name}")


def remove(path: str) -> None:
    """Removes a file or a whole folder, if it is there."""
    store_for(path).remove(path)
