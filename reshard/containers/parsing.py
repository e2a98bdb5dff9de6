"""Checks on metadata that was decoded from JSON or from a pickle, and so may hold anything."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any, TypeVar

from reshard.errors import DamagedError
from reshard.model.tensor import Chunk, Extent, Tensor

T = TypeVar("T")
_MALFORMED = (LookupError, ValueError, TypeError, AttributeError, ArithmeticError, RecursionError)


@contextlib.contextmanager
def parsing(path: str, kind: str) -> Iterator[None]:
    """Turns any error that a value of the wrong form causes into a DamagedError."""
    try:
        yield
    except _MALFORMED as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DamagedError(
            f"{path} is damaged, or is not {kind}: {cause[:300].rstrip('.')}. "
            "Use another copy of it."
        ) from error


def expect(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"it has {type(value).__name__} where {kind.__name__} belongs")
    return value


def text(value: object) -> str:
    """Returns a string. Raises if it has lone surrogates, which no path or message can hold."""
    return expect(value, str).encode().decode()


def count(value: object) -> int:
    number = expect(value, int)
    if not 0 <= number < 1 << 62:
        raise ValueError("it has a negative or impossible size")
    return number


def counts(values: object) -> tuple[int, ...]:
    if not isinstance(values, list | tuple) or len(values) > 32:
        raise TypeError("it has a shape or a range that is not a short list")
    return tuple(map(count, values))


def json_object(data: bytes | str) -> dict[str, Any]:
    found: dict[str, Any] = expect(json.loads(data, object_pairs_hook=_without_twins), dict)
    return found


def _without_twins(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if text(key) in found:
            raise ValueError(f"it has the key {key!r} twice")
        found[key] = value
    return found


def objects(value: object) -> Iterator[dict[str, Any]]:
    """Yields every mapping in decoded JSON, however deep it lies."""
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    for child in value if isinstance(value, list) else ():
        yield from objects(child)


def opaque(key: str, extent: Extent, dtype: str = "bytes") -> Tensor:
    """Returns a tensor of bytes that are only ever copied and compared."""
    return Tensor.of(key, dtype, 0, (), [Chunk((), (), extent)])
