"""Runs independent jobs on threads, on a Dask cluster, or on any `concurrent.futures` executor."""

from __future__ import annotations

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

from reshard.errors import StorageError, import_extra

_JOBS_IN_FLIGHT = 1024
_CONNECT_SECONDS = 15

Result = TypeVar("Result")
Job = Callable[[], Result]
Batches = Generator[list[tuple[int, Result]], None, None]
"""Results with the positions of their jobs: each batch has all that finished since the last."""


def default_workers(remote: bool) -> int:
    """Requests wait on the network rather than on a core."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return 8 if remote else min(usable or 1, 8)


def run_jobs(
    jobs: Sequence[Job[Result]], workers: int, executor: Executor | None
) -> Batches[Result]:
    """Closing the generator stops new jobs. The first failure is raised, after the results that
    came before it."""
    return _on_executor(jobs, executor) if executor else _on_threads(jobs, workers)


def _on_threads(jobs: Sequence[Job[Result]], workers: int) -> Batches[Result]:
    # The threads fetch their own work, so they keep going while the caller syncs or journals.
    pending, stop = iter(list(enumerate(jobs))), threading.Event()
    finished: queue.SimpleQueue[tuple[int, Result] | BaseException] = queue.SimpleQueue()

    def work() -> None:
        try:
            for position, job in pending:
                if stop.is_set():
                    return
                finished.put((position, job()))
        except BaseException as error:
            stop.set()
            finished.put(error)

    threads = [threading.Thread(target=work, daemon=True) for _ in range(min(workers, len(jobs)))]
    for thread in threads:
        thread.start()
    try:
        remaining = len(jobs)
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


def _on_executor(jobs: Sequence[Job[Result]], executor: Executor) -> Batches[Result]:
    from concurrent.futures import wait

    running: dict[Future[Result], int] = {}
    finished: queue.SimpleQueue[Future[Result]] = queue.SimpleQueue()
    submitted = 0
    try:
        while running or submitted < len(jobs):
            while submitted < len(jobs) and len(running) < _JOBS_IN_FLIGHT:
                future = executor.submit(jobs[submitted])
                running[future] = submitted
                future.add_done_callback(finished.put)
                submitted += 1
            done = {future: running.pop(future) for future in _drain(finished)}
            failed = [future for future in done if future.cancelled() or future.exception()]
            yield [(at, future.result()) for future, at in done.items() if future not in failed]
            for future in failed:
                future.result()
    finally:
        wait([future for future in running if not future.cancel()])


def _drain(items: queue.SimpleQueue[Result]) -> list[Result]:
    drained = [items.get()]
    while not items.empty():
        drained.append(items.get())
    return drained


@contextlib.contextmanager
def connect(dask: str | None, executor: Any) -> Iterator[Executor | None]:
    """An executor from a scheduler's address, a Dask client, or an executor itself."""
    with contextlib.ExitStack() as cleanup:
        if dask:
            distributed = import_extra("distributed", "dask", "--dask")
            try:
                client = distributed.Client(dask, timeout=_CONNECT_SECONDS, set_as_default=False)
            except (OSError, ValueError) as error:
                raise StorageError(f"Cannot reach the Dask scheduler {dask}: {error}") from error
            executor = cleanup.enter_context(client)
        # Dask would otherwise take a repeated job for one that it has already done.
        yield executor.get_executor(pure=False) if hasattr(executor, "get_executor") else executor
