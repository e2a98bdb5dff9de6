"""The failures that a user can expect. Each message gives the subject, the cause and a way out."""

from __future__ import annotations

import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any


class ReshardError(Exception):
    """Base of every expected failure. Its `code` never changes between releases."""

    code = "error"

    def __init__(self, *args: object, code: str | None = None) -> None:
        super().__init__(*args)
        if code:
            self.code = code


class RefusedError(ReshardError):
    """The request is malformed, or doing it would lose or misplace something."""

    code = "refused"


class StrictError(RefusedError):
    """Under `strict`, there is a warning that is not allowed."""

    code = "strict"
    report: Any = None
    """The finished report of a function that only reads. None where a change was stopped."""


class DamagedError(ReshardError):
    """A stored file is truncated, corrupt or contradicts itself."""

    code = "damaged"


class StorageError(ReshardError):
    """Reading or writing failed."""

    code = "storage"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence for an unknown name: the nearest known one, or else the choices."""
    import difflib

    choices = list(known)
    by_lower_case = {choice.lower(): choice for choice in choices}
    for nearest in difflib.get_close_matches(name.lower(), by_lower_case, n=1):
        return f"Did you mean {by_lower_case[nearest]!r}?"
    return f"Choose from {listing(choices)}." if choices else "There is none to choose from."


def listing(names: Iterable[str], most: int = 8) -> str:
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise RefusedError(
            f"{purpose} needs {module} ({error}). "
            f"Install it with: pip install 'sparsecore-reshard[{extra}]'"
        ) from error
