"""Keeps two runs from writing to one destination. A dead run's lock is taken over."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
from collections.abc import Callable, Iterator

from reshard import storage
from reshard.storage import local
from reshard.storage.lease import Lease, busy

_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP)


@contextlib.contextmanager
def lock(work: str) -> Iterator[Callable[[], None]]:
    """Holds `work/lock`, and gives a function that raises if the lock has been lost.

    On release, `work` goes too if nothing else is in it.
    """
    with contextlib.ExitStack() as holding:
        if not storage.bucket_of(work):
            if _takes_kernel_lock(work) and _lock_file(work, holding):
                yield lambda: None  # The kernel holds it for as long as the process lives.
                return
            holding.callback(_tidy, os.rmdir, work)
        yield holding.enter_context(Lease(work)).confirm


def _takes_kernel_lock(work: str) -> bool:
    """Chooses between a kernel lock, which is a file, and a lease, which is a folder.

    A lock that is already there decides. Otherwise a mounted bucket gets a lease, since its kernel
    locks hold on one machine only.
    """
    path = f"{work}/lock"
    return os.path.isfile(path) or (storage.store_for(work).seekable and not os.path.isdir(path))


def _lock_file(work: str, holding: contextlib.ExitStack) -> bool:
    """Takes the kernel's lock. Returns False on a file system that has no locks."""
    path = f"{work}/lock"
    local.make_folders(work)
    with local.reporting("lock", path):
        try:
            descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
            holding.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError):
            # The folder is missing if a run that has just ended took it away.
            raise busy(work) from None
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            holding.close()
            os.unlink(path)
            return False
        status = os.fstat(descriptor)
    # The last holder may have unlinked the file between our opening and locking it.
    if local.inode(path) != (status.st_dev, status.st_ino):
        raise busy(work)
    holding.callback(_tidy, os.unlink, work)
    return True


def _tidy(remove: Callable[[str], None], work: str) -> None:
    with contextlib.suppress(OSError):
        remove(f"{work}/lock")
        os.rmdir(work)
