"""Lets work that waits on an object store be called off: a task there may run for an hour.

A blocked request cannot be interrupted, so it runs on a thread that nobody has to wait for.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from contextvars import ContextVar
from typing import Any, TypeVar

_POLL_SECONDS = 0.1
_CALLS_AT_ONCE = 16

Result = TypeVar("Result")
Guard = Callable[[], None]
"""Raises once the work should stop."""

_guards: ContextVar[tuple[Guard, ...]] = ContextVar("guards", default=())


class CalledOff(Exception):
    """Stops work whose result nobody is waiting for any more."""


def guarded_by(guard: Guard) -> contextlib.AbstractContextManager[None]:
    """Adds a guard for the duration of a `with` block."""
    return _under((*_guards.get(), guard))


def unguarded() -> contextlib.AbstractContextManager[None]:
    return _under(())


@contextlib.contextmanager
def _under(guards: tuple[Guard, ...]) -> Iterator[None]:
    token = _guards.set(guards)
    try:
        yield
    finally:
        _guards.reset(token)


def check() -> None:
    """Raises if a guard of this context says that the work should stop."""
    for guard in _guards.get():
        guard()


def start(work: Callable[[], Result]) -> futures.Future[Result]:
    """Starts work on a thread. Once the future is cancelled, the work stops at its next `check`."""
    future: futures.Future[Result] = futures.Future()

    def require_wanted() -> None:
        if future.cancelled():
            raise CalledOff

    def run_work() -> None:
        with _under((require_wanted,)), contextlib.suppress(futures.InvalidStateError):
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)

    threading.Thread(target=run_work, daemon=True).start()
    return future


def wait(*any_of: futures.Future[Any]) -> Any:
    """Returns the result of the first future to finish. Checks the guards while it waits."""
    while not (done := futures.wait(any_of, _POLL_SECONDS, futures.FIRST_COMPLETED).done):
        check()
    return done.pop().result()


def run(work: Callable[[], Result]) -> Any:
    """Returns the result of blocking work, unless a guard calls it off first."""
    check()
    future = start(work)
    try:
        return wait(future)
    finally:
        future.cancel()


def run_each(call: Callable[[Any], object], items: Sequence[Any]) -> None:
    """Calls `call` on each item, several at a time. The first failure calls off the rest."""
    check()
    pending = iter(items)

    def drain() -> None:
        for item in pending:
            call(item)

    lanes = [start(drain) for _ in items[:_CALLS_AT_ONCE]]
    try:
        while lanes:
            wait(*lanes)
            lanes = [lane for lane in lanes if not lane.done() or lane.exception()]
    finally:
        for lane in lanes:
            lane.cancel()
