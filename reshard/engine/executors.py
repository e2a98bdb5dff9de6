"""Runs independent calls on threads, on a Dask cluster, or on any `concurrent.futures` executor."""

from __future__ import annotations

import contextlib
import contextvars
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future
from typing import Any, TypeVar

from reshard.errors import RefusedError, StorageError
from reshard.storage import interruption

_CALLS_IN_FLIGHT = 4096
_SUBMITTED_AT_ONCE = 64
_IDLE_SECONDS = 1.0

Result = TypeVar("Result")
Waves = Generator[list[tuple[int, Result]], None, None]
"""Results with the positions of their calls: each wave has all that finished since the last."""


def default_workers(distant: bool) -> int:
    """Returns the number of threads. Requests wait on the network, and need no core each."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return 8 if distant else min(usable or 1, 8)


def run_calls(
    calls: Sequence[Callable[[], Result]], workers: int, executor: Executor | None
) -> Waves[Result]:
    """Runs the calls, and yields their results. Closing the generator stops them.

    The first failure is raised after the results that came before it.
    """
    return _on_executor(calls, executor) if executor else _on_threads(calls, workers)


def _on_threads(calls: Sequence[Callable[[], Result]], workers: int) -> Waves[Result]:
    # The threads fetch their own work, so they keep going while the caller syncs or journals.
    pending, stop = iter(list(enumerate(calls))), threading.Event()
    finished: queue.SimpleQueue[tuple[int, Result] | BaseException] = queue.SimpleQueue()

    def require_wanted() -> None:
        if stop.is_set():
            raise interruption.CalledOff

    def work() -> None:
        try:
            with interruption.guarded_by(require_wanted):
                for position, call in pending:
                    require_wanted()
                    finished.put((position, call()))
        except BaseException as error:
            # In this order, the cause comes before the calls that it stops.
            finished.put(error)
            stop.set()

    threads = [
        threading.Thread(target=contextvars.copy_context().run, args=(work,), daemon=True)
        for _ in range(min(workers, len(calls)))
    ]
    for thread in threads:
        thread.start()
    try:
        remaining = len(calls)
        while remaining:
            items = _drain(finished)
            remaining -= len(items)
            yield [item for item in items if not isinstance(item, BaseException)]
            for item in items:
                if isinstance(item, BaseException):
                    raise item
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def _on_executor(calls: Sequence[Callable[[], Result]], executor: Executor) -> Waves[Result]:
    from concurrent.futures import wait

    running: dict[Future[Result], int] = {}
    finished: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
    submitted = 0
    try:
        while running or submitted < len(calls):
            room = min(_SUBMITTED_AT_ONCE, _CALLS_IN_FLIGHT - len(running), len(calls) - submitted)
            for position in range(submitted, submitted + room):
                future = executor.submit(calls[position])
                running[future] = position
                future.add_done_callback(finished.put)
            submitted += room
            if room and finished.empty():
                continue
            done = {future: running.pop(future) for future in _drain(finished)}
            failed = [future for future in done if future.cancelled() or future.exception()]
            yield [(at, future.result()) for future, at in done.items() if future not in failed]
            for future in failed:
                if future.cancelled():
                    raise _lost()
                future.result()
    except BrokenExecutor as error:
        raise _lost() from error
    finally:
        wait([future for future in running if not future.cancel()])


def _lost() -> StorageError:
    return StorageError(
        "The cluster or executor stopped before its work was done. "
        "A conversion continues with --resume."
    )


def _drain(items: queue.SimpleQueue[Result]) -> list[Result]:
    """Returns all that is queued, or nothing after a while, so that the caller can journal."""
    try:
        drained = [items.get(timeout=_IDLE_SECONDS)]
    except queue.Empty:
        interruption.check()
        return []
    while not items.empty():
        drained.append(items.get())
    return drained


@contextlib.contextmanager
def connect(dask: str | None, executor: Any) -> Iterator[Executor | None]:
    """Yields an executor for a scheduler's address, a Dask client, or an executor itself."""
    if dask or hasattr(executor, "get_executor"):
        from reshard.engine import cluster

        with cluster.connect(dask) if dask else contextlib.nullcontext(executor) as client:
            yield cluster.Cluster(client)
    elif executor is None or hasattr(executor, "submit"):
        yield executor
    else:
        raise RefusedError(
            f"executor= takes a Dask client or a concurrent.futures executor, not {executor!r}. "
            "A scheduler's address goes in dask=."
        )
