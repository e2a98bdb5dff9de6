"""Tells what kind of file system a local path is on, from Linux's mount table."""

from __future__ import annotations

import functools
import os
import re
import time
from pathlib import Path
from typing import Literal

TABLE = Path("/proc/self/mounts")
DECLARED = "RESHARD_BUCKET_MOUNTS"
"""The variable that names more mounted buckets, separated as in PATH."""
_BUCKET_DRIVERS = ("gcsfuse", "s3fs", "goofys", "geesefs", "rclone", "blobfuse2", "mountpoint-s3")

_Medium = Literal["bucket", "memory", "disk"]


def is_in_bucket(path: str) -> bool:
    # This is asked for every file, so the usual answer must not touch the disk.
    return "bucket" in _mounts().values() and _medium_of(path) == "bucket"


def is_in_memory(path: str) -> bool:
    return _medium_of(path) == "memory"


def is_mount_point(path: str) -> bool:
    """Returns whether something is mounted at `path`. `os.path.ismount` misses a bind mount."""
    return os.path.realpath(path) in _mounts() or os.path.ismount(path)


def _medium_of(path: str) -> _Medium:
    mounts, path = _mounts(), os.path.realpath(path)
    while path not in mounts and path != "/":
        path = os.path.dirname(path)
    return mounts.get(path, "disk")


def _mounts() -> dict[str, _Medium]:
    """Returns the medium at each mount point. The answer is at most a second old."""
    return _read_table(TABLE, os.getenv(DECLARED, ""), int(time.monotonic()))


@functools.lru_cache(maxsize=1)
def _read_table(table: Path, declared: str, _second: int) -> dict[str, _Medium]:
    mounts = {}
    for line in table.read_bytes().splitlines() if table.exists() else ():
        source, point, system_type, *_ = line.split(b" ")
        # The table writes spaces and the like in octal.
        point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), point)
        mounts[os.fsdecode(point)] = _classify(os.fsdecode(source), os.fsdecode(system_type))
    for folder in filter(None, declared.split(os.pathsep)):
        mounts[os.path.realpath(folder)] = "bucket"
    return mounts


def _classify(source: str, system_type: str) -> _Medium:
    if system_type in ("tmpfs", "ramfs"):
        return "memory"
    # blobfuse2, mountpoint-s3 and GKE's gcsfuse all have the plain type. On GKE the source is just
    # the bucket's name, so only a source that is a device or a folder rules a bucket out.
    if system_type == "fuse" and not source.startswith("/"):
        return "bucket"
    return "bucket" if system_type.removeprefix("fuse.") in _BUCKET_DRIVERS else "disk"
