"""Keeps two runs from writing to one destination. A dead run's lock is taken over."""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Iterator
from typing import Protocol

from reshard import storage
from reshard.errors import RefusedError
from reshard.storage import local


class Held(Protocol):
    def confirm(self) -> None:
        """Refuses if the lock has been lost."""


def busy(work: str) -> RefusedError:
    return RefusedError(
        f"Another run is writing to this destination (it holds {work}/lock). Wait for it to end."
    )


def lock(work: str) -> contextlib.AbstractContextManager[Held]:
    """Holds `work/lock`. On release, `work` goes too if nothing else is in it."""
    if storage.is_remote(work):
        from reshard.storage.lease import Lease

        return Lease(work)
    return _file_lock(work)


class _KernelLock:
    def confirm(self) -> None:
        """The kernel holds it for as long as the process lives."""


@contextlib.contextmanager
def _file_lock(work: str) -> Iterator[Held]:
    path = f"{work}/lock"
    local.make_folders(work)
    with local.reporting("lock", path):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        with local.reporting("lock", path):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise busy(work) from None
            status = os.fstat(descriptor)
        # The last holder may have unlinked the file between our opening and locking it.
        if local.identity(path) != (status.st_dev, status.st_ino):
            raise busy(work)
        try:
            yield _KernelLock()
        finally:
            with contextlib.suppress(OSError):
                os.unlink(path)
                os.rmdir(work)
    finally:
        os.close(descriptor)
