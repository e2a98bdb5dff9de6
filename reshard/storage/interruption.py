"""Lets work that waits on an object store be called off: a task there may run for an hour."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from concurrent import futures
from contextvars import ContextVar
from typing import TypeVar

_POLL_SECONDS = 0.1

Result = TypeVar("Result")
Guard = Callable[[], None]
"""Raises once the work should stop."""

_guards: ContextVar[tuple[Guard, ...]] = ContextVar("guards", default=())


class CalledOff(Exception):
    """Nobody is waiting for the result any more."""


def guarded_by(guard: Guard) -> contextlib.AbstractContextManager[None]:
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
    for guard in _guards.get():
        guard()


def wait(future: futures.Future[Result]) -> Result:
    try:
        while not future.done():
            futures.wait([future], _POLL_SECONDS)
            check()
    except BaseException:
        future.cancel()
        raise
    return future.result()
