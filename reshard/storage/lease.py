"""A lock where the kernel has none. It needs only what every store has: an up-to-date listing.

A run puts a ticket into `lock/`, and holds the lock if a listing then shows no other. It renews by
putting its next ticket, and still holds the lock if its last one is there. A rival removes tickets
whose process has ended, or that it has watched go unrenewed. No two clocks are ever compared.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import random
import secrets
import threading
import time
from pathlib import Path

from typing_extensions import Self

from reshard import storage
from reshard.errors import RefusedError, ReshardError, StorageError
from reshard.storage import interruption, local

RENEW_SECONDS = 8.0
EXPIRE_SECONDS = 40.0
_LOOK_SECONDS = 0.5
_ROUNDS = 10

_runs_in_process: set[str] = set()


def busy(work: str) -> RefusedError:
    return RefusedError(
        f"Another run is writing to this destination (it holds {work}/lock). Wait for it to end."
    )


class Lease:
    """Holds the lock in a `with` block. If it is lost, work on object stores in there stops."""

    def __init__(self, work: str) -> None:
        self._work, self._folder = work, f"{work}/lock"
        self._run = f"{_machine()}-{os.getpid()}-{_start_time(os.getpid())}-{secrets.token_hex(8)}"
        self._number, self._renewed_at, self._lost = 0, 0.0, False
        self._renewing, self._released = threading.RLock(), threading.Event()
        self._remove_on_release: set[str] = set()
        self._drafts: set[str] = set()
        self._cleanup = contextlib.ExitStack()

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            _runs_in_process.add(self._run)
            cleanup.callback(self._release)
            self._acquire()
            threading.Thread(target=self._keep_renewing, daemon=True).start()
            cleanup.enter_context(interruption.guarded_by(self._require_held))
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def confirm(self) -> None:
        """Asks the store whether the lock is still held, and raises if it is not."""
        with self._renewing, interruption.unguarded():
            self._lost |= not storage.stat(f"{self._folder}/{self._ticket(self._number)}")
        self._require_held()

    def _ticket(self, number: int) -> str:
        return f"{self._run}.{number}"

    def _put(self, number: int) -> set[str]:
        """Puts a ticket, and returns all the tickets that are there afterwards."""
        self._remove_on_release.add(self._ticket(number))
        storage.put(f"{self._folder}/{self._ticket(number)}", b"sparsecore-reshard\n")
        return self._tickets()

    def _tickets(self) -> set[str]:
        """Lists the tickets, and notes the drafts of tickets that a file system shows too."""
        names = set(storage.children(self._folder))
        self._drafts = set(filter(local.is_draft, names))
        return {name for name in names if not name.startswith(".")}

    def _remove(self, *tickets: str) -> None:
        storage.store_for(self._folder).remove_files(f"{self._folder}/{name}" for name in tickets)
        self._remove_on_release -= set(tickets)

    def _acquire(self) -> None:
        for _ in range(_ROUNDS):
            self._number, self._renewed_at = self._number + 1, time.time()
            rivals = self._put(self._number) - {self._ticket(self._number)}
            if not rivals:
                # A ticket's draft that outlasts this whole run was left by a killed one.
                self._remove_on_release |= self._drafts
                return
            self._remove(self._ticket(self._number))
            self._wait_for(rivals)
        raise busy(self._work)

    def _wait_for(self, rivals: set[str]) -> None:
        """Returns once these tickets are gone. Refuses if a living run holds one."""
        ended = {ticket for ticket in rivals if _is_alive(ticket) is False}
        self._remove(*ended)
        rivals, since, told = rivals - ended, time.monotonic(), False
        while rivals:
            # Two runs that start together both step back. A random wait lets one return first.
            time.sleep(_LOOK_SECONDS * random.uniform(0.2, 1))
            waited, present = time.monotonic() - since, self._tickets()
            if present - rivals or any(map(_is_alive, present)):
                raise busy(self._work)
            rivals = present
            if waited > EXPIRE_SECONDS:
                self._remove(*rivals)
                return
            if rivals and not told:
                told = True
                logging.getLogger("reshard").warning(
                    "Another machine holds %s. Waiting up to %.0f s to see if its run is alive.",
                    self._folder,
                    EXPIRE_SECONDS,
                )

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with contextlib.suppress(ReshardError):
                self._renew()

    def _renew(self) -> None:
        with self._renewing, interruption.unguarded():
            if self._lost or self._released.is_set():
                return
            started, last = time.time(), self._ticket(self._number)
            self._lost = last not in self._put(self._number + 1)
            self._number, self._renewed_at = self._number + 1, started
            self._remove(self._ticket(self._number) if self._lost else last)

    def _require_held(self) -> None:
        # The wall clock, since it also counts the time that a machine was suspended.
        if time.time() - self._renewed_at > EXPIRE_SECONDS * 0.75:
            self._renew()
        if self._lost:
            raise StorageError(
                f"Another run has taken over {self._folder}, since this one stalled. Stopping."
            )

    def _release(self) -> None:
        self._released.set()
        with self._renewing, contextlib.suppress(ReshardError):
            _runs_in_process.discard(self._run)
            self._remove(*self._remove_on_release)


def _is_alive(ticket: str) -> bool | None:
    """Returns whether a ticket's run is still going, or None if its process cannot be seen."""
    run = ticket.rpartition(".")[0]
    match run.split("-"):
        case [machine, pid, start, _] if machine and machine == _machine() and pid.isdigit():
            ours = int(pid) == os.getpid()
            return run in _runs_in_process if ours else _start_time(int(pid)) == start
    return None


def _machine() -> str:
    """Returns a name shared by the processes that can see each other's ids. Needs Linux."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        seen_from = f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()} {os.uname().nodename}"
    except OSError:
        return ""
    return hashlib.sha256(seen_from.encode()).hexdigest()[:16]


def _start_time(pid: int) -> str:
    """Returns when a process started, to tell it from a later one. It is "" for a dead one."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return ""
    return "" if state == b"Z" else fields[18].decode()
