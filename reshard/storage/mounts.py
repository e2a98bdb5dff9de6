"""What the mount table says about a local path. Only Linux has one that we read."""

from __future__ import annotations

import functools
import os
import re
import time
from pathlib import Path

TABLE = Path("/proc/self/mounts")
DECLARED = "RESHARD_BUCKET_MOUNTS"
"""The variable that names more mounted buckets, separated as in PATH."""
_BUCKETS = {
    f"fuse.{name}" for name in ("gcsfuse", "s3fs", "goofys", "geesefs", "rclone", "blobfuse2")
}


def is_in_bucket(path: str) -> bool:
    # This is asked for every file, so the usual answer must not touch the disk.
    return not _BUCKETS.isdisjoint(_kinds().values()) and _kind_at(path) in _BUCKETS


def is_in_memory(path: str) -> bool:
    return _kind_at(path) in ("tmpfs", "ramfs")


def is_mount_point(path: str) -> bool:
    """Unlike `os.path.ismount` alone, this sees a bind mount too."""
    return os.path.realpath(path) in _kinds() or os.path.ismount(path)


def _kind_at(path: str) -> str | None:
    kinds, path = _kinds(), os.path.realpath(path)
    while path not in kinds and path != "/":
        path = os.path.dirname(path)
    return kinds.get(path)


def _kinds() -> dict[str, str]:
    """The type of each file system, by its mount point. It is at most a second old."""
    return _read(TABLE, os.getenv(DECLARED, ""), int(time.monotonic()))


@functools.lru_cache(maxsize=1)
def _read(table: Path, declared: str, _second: int) -> dict[str, str]:
    kinds = {}
    for line in table.read_bytes().splitlines() if table.exists() else ():
        _, point, kind, *_ = line.split(b" ")
        # The table writes spaces and the like in octal.
        point = re.sub(rb"\\([0-7]{3})", lambda match: bytes([int(match[1], 8)]), point)
        kinds[os.fsdecode(point)] = os.fsdecode(kind)
    return kinds | {os.path.realpath(p): "fuse.gcsfuse" for p in declared.split(os.pathsep) if p}
