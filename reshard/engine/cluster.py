"""Runs tasks on a Dask cluster, which does all the scheduling and replaces dead workers."""

from __future__ import annotations

import contextlib
import functools
import logging
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, InvalidStateError
from importlib import metadata
from typing import Any, TypeVar

from reshard.engine import task_pickling
from reshard.errors import ReshardError, StorageError, import_extra
from reshard.model.tensor import Tensor
from reshard.storage import interruption

CONNECT_SECONDS = 15

Result = TypeVar("Result")


@contextlib.contextmanager
def connect(address: str) -> Iterator[Any]:
    distributed = import_extra("distributed", "dask", "--dask")
    # Made in two steps, so that a client that fails to connect can be closed. Left to the garbage
    # collector, it would stall whichever client is starting at that moment.
    client = distributed.Client.__new__(distributed.Client)
    try:
        client.__init__(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        client.close()
        raise StorageError(
            f"Cannot reach the Dask scheduler {address}: {error}. "
            "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
        ) from error
    try:
        yield client
    finally:
        client.close()


class Cluster(Executor):
    """Sends each large description of a tensor once, and not with every task that needs it."""

    def __init__(self, client: Any) -> None:
        self._client = client
        # Dask would otherwise take a repeated call for one that it has already done.
        self._executor = client.get_executor(pure=False)
        self._shared: weakref.WeakKeyDictionary[Tensor, Any] = weakref.WeakKeyDictionary()
        if not client.nthreads():
            logging.getLogger("reshard").warning(
                "The Dask cluster has no workers. Waiting for one."
            )

    def submit(self, call: Callable[..., Result], /, *_: Any, **__: Any) -> Future[Result]:
        payload, tensors = task_pickling.pack(call)
        with _explained():
            shared = [self._share(tensor) for tensor in tensors]
            sent = self._executor.submit(reshard_task, _version(), payload, *shared)
        return _with_failures_explained(sent)

    def _share(self, tensor: Tensor) -> Any:
        # A task and not scattered data, so that it outlives the worker that holds it.
        if tensor not in self._shared:
            self._shared[tensor] = self._client.submit(
                bytes, task_pickling.freeze(tensor), pure=False
            )
        return self._shared[tensor]


@functools.cache
def _version() -> str:
    return metadata.version("sparsecore-reshard")


def reshard_task(version: str, payload: bytes, *tensors: bytes) -> Any:
    """Runs on a worker. Its name is what the dashboard shows."""
    from distributed import get_worker

    if version != _version():
        raise StorageError(
            f"A Dask worker has sparsecore-reshard {_version()}. Install {version} there."
        )
    worker = get_worker()
    task = worker.state.tasks.get(worker.get_current_task())

    def require_wanted() -> None:
        # Dask lets a cancelled task run on. It could then write into another run's files.
        if task is None or task.state == "cancelled":
            raise interruption.CalledOff

    with interruption.guarded_by(require_wanted):
        return task_pickling.unpack(payload, tensors)()


def _with_failures_explained(sent: Future[Result]) -> Future[Result]:
    outcome: Future[Result] = Future()

    def pass_on(_: object) -> None:
        with contextlib.suppress(InvalidStateError):
            if sent.cancelled():
                outcome.cancel()
                return
            try:
                with _explained():
                    result = sent.result()
            except BaseException as error:
                outcome.set_exception(error)
            else:
                outcome.set_result(result)

    outcome.add_done_callback(lambda _: sent.cancel())
    sent.add_done_callback(pass_on)
    return outcome


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    from distributed import KilledWorker

    try:
        yield
    except ReshardError:
        raise
    except KilledWorker as error:
        raise StorageError(
            "Several Dask workers died on one task. Each of a worker's threads needs --memory: "
            "lower that, or give them more. A conversion continues with --resume."
        ) from error
    except Exception as error:
        cause = " ".join(f"{type(error).__name__}: {error}".split())[:300].rstrip(".")
        raise StorageError(
            f"The Dask cluster failed ({cause}). Check that it is up, and that its scheduler and "
            "workers have sparsecore-reshard with the same extras. A conversion continues with "
            "--resume."
        ) from error
