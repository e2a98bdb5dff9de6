"""Runs tasks on a Dask cluster, which does all the scheduling and replaces dead workers."""

from __future__ import annotations

import contextlib
import functools
import io
import logging
import pickle
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, InvalidStateError
from importlib import metadata
from typing import Any, TypeVar

from reshard.errors import ReshardError, StorageError, import_extra
from reshard.model.tensor import Memory, Tensor
from reshard.storage import interruption

CONNECT_SECONDS = 15
_PLUGIN = "reshard-cancellations"
_MOST_INLINE_CHUNKS = 32
_TENSORS_KEPT = 64

Result = TypeVar("Result")


@contextlib.contextmanager
def connect(address: str) -> Iterator[Any]:
    """Yields a client of the scheduler at `address`."""
    import_extra("distributed", "dask", "--dask")
    import distributed

    class Client(distributed.Client):  # type: ignore[misc]
        def start(self, **options: Any) -> None:
            try:
                super().start(**options)
            except BaseException:
                # Left to the garbage collector, it would stall whichever client starts just then.
                self.close()
                raise

    try:
        client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise StorageError(
            f"Cannot reach the Dask scheduler {address}: {error}. "
            "Give the address that `dask scheduler` prints, such as tcp://HOST:8786."
        ) from error
    try:
        yield client
    finally:
        client.close()


class Cluster(Executor):
    """Submits calls to Dask. Each large tensor description is sent once, not with every call."""

    def __init__(self, client: Any) -> None:
        self._client = client
        # Dask would otherwise take a repeated call for one that it has already done.
        self._executor = client.get_executor(pure=False)
        self._shared: weakref.WeakKeyDictionary[Tensor, Any] = weakref.WeakKeyDictionary()
        with _explained():
            _watch_cancellations(client)
        if not client.nthreads():
            logging.getLogger("reshard").warning(
                "The Dask cluster has no workers. Waiting for one."
            )

    def submit(self, call: Callable[..., Result], /, *_: Any, **__: Any) -> Future[Result]:
        payload, tensors = pack(call)
        with _explained():
            shared = [self._share(tensor) for tensor in tensors]
            sent = self._executor.submit(reshard_task, _version(), payload, *shared)
        return _with_failures_explained(sent)

    def _share(self, tensor: Tensor) -> Any:
        # A task and not scattered data, so that it outlives the worker that holds it.
        if tensor not in self._shared:
            self._shared[tensor] = self._client.submit(bytes, freeze(tensor), pure=False)
        return self._shared[tensor]


def _watch_cancellations(client: Any) -> None:
    """Has every worker keep the keys of the tasks that nobody wants any more."""
    import distributed

    # A local class travels by value, so a worker that lacks this package can still start.
    class Cancellations(distributed.WorkerPlugin):  # type: ignore[misc]
        idempotent = True

        def __init__(self) -> None:
            self.keys: set[object] = set()

        def transition(self, key: object, start: str, finish: str, **_: object) -> None:
            # Dask releases a task when it is cancelled, and forgets it once it has ended.
            if finish == "released":
                self.keys.add(key)
            else:
                self.keys.discard(key)

    client.register_plugin(Cancellations(), name=_PLUGIN)


@functools.cache
def _version() -> str:
    return metadata.version("sparsecore-reshard")


def reshard_task(version: str, payload: bytes, *tensors: bytes) -> Any:
    """Runs a packed call on a worker. This name is what the dashboard shows."""
    from distributed import get_worker

    if version != _version():
        raise StorageError(
            f"A Dask worker has sparsecore-reshard {_version()}. Install {version} there."
        )
    worker = get_worker()
    key, cancelled = worker.get_current_task(), worker.plugins[_PLUGIN].keys

    def require_wanted() -> None:
        # Dask lets a cancelled task run on. It could then write into another run's files.
        if key in cancelled:
            raise interruption.CalledOff

    with interruption.guarded_by(require_wanted):
        return unpack(payload, tensors)()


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
    """Turns Dask's errors into ours."""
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


def pack(call: Callable[[], object]) -> tuple[bytes, list[Tensor]]:
    """Pickles a call without its large tensors, and returns those beside it."""
    payload = io.BytesIO()
    packer = _Packer(payload)
    packer.dump(call)
    return payload.getvalue(), list(packer.left_out)


def freeze(tensor: Tensor) -> bytes:
    return zlib.compress(pickle.dumps(tensor), 1)


def unpack(payload: bytes, frozen: Sequence[bytes]) -> Callable[[], Any]:
    tensors = [_thaw(tensor) for tensor in frozen]

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, position: int) -> Tensor:
            return tensors[position]

    call: Callable[[], Any] = Unpacker(io.BytesIO(payload)).load()
    return call


@functools.lru_cache(_TENSORS_KEPT)
def _thaw(frozen: bytes) -> Tensor:
    tensor: Tensor = pickle.loads(zlib.decompress(frozen))
    return tensor


class _Packer(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.left_out: dict[Tensor, int] = {}

    def persistent_id(self, value: object) -> int | None:
        if isinstance(value, Tensor) and _is_large(value):
            return self.left_out.setdefault(value, len(self.left_out))
        return None


def _is_large(tensor: Tensor) -> bool:
    return len(tensor.chunks) > _MOST_INLINE_CHUNKS or any(
        isinstance(chunk.extent.file, Memory) for chunk in tensor.chunks
    )
