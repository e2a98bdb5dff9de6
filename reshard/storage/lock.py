"""Keeps two runs from writing to one destination. A dead run's lock is taken over."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from typing import Protocol

from reshard import storage
from reshard.errors import RefusedError
from reshard.storage import local

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


class Held(Protocol):
    def confirm(self) -> None:
        """Refuses if the lock has been lost."""


def busy(work: str) -> RefusedError:
    return RefusedError(
        f"Another run is writing to this destination (it holds {work}/lock). Wait for it to end."
    )


@contextlib.contextmanager
def lock(work: str) -> Iterator[Held]:
    """Holds `work/lock`. On release, `work` goes too if nothing else is in it."""
    path = f"{work}/lock"
    with contextlib.ExitStack() as holding:
        if not storage.bucket_of(work):
            local.make_folders(work)
            if not os.path.isdir(path) and _lock_file(work, holding):
                yield _KernelLock()
                return
            holding.callback(_tidy, os.rmdir, work)
        from reshard.storage.lease import Lease

        yield holding.enter_context(Lease(work))


class _KernelLock:
    def confirm(self) -> None:
        """The kernel holds it for as long as the process lives."""


def _lock_file(work: str, holding: contextlib.ExitStack) -> bool:
    """False on a file system that has no locks."""
    path = f"{work}/lock"
    with local.reporting("lock", path):
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        holding.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise busy(work) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            holding.close()
            os.unlink(path)
            return False
        status = os.fstat(descriptor)
    # The last holder may have unlinked the file between our opening and locking it.
    if local.identity(path) != (status.st_dev, status.st_ino):
        raise busy(work)
    holding.callback(_tidy, os.unlink, work)
    return True


def _tidy(remove: Callable[[str], None], work: str) -> None:
    with contextlib.suppress(OSError):
        remove(f"{work}/lock")
        os.rmdir(work)
