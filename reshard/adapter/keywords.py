"""The keywords of the restoring functions, declared once for all of them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypedDict, TypeVar, get_type_hints

from reshard.api.keywords import Count, Pairs, Strings, make_request, suggesting_keywords
from reshard.resolve.request import Request
from reshard.storage import PathLike
from reshard.units import GIB

DEFAULT_MEMORY = 4 * GIB

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class _EditKeywords(TypedDict, total=False):
    """Every restore takes these. All but the first three mean what they do in `convert`."""

    edits_until: Count | None
    """The edits apply only to a checkpoint of this step or an earlier one."""
    allow_shrink: bool
    """Consent to lose the last rows of a table that is now smaller."""
    memory: Count | None
    """The budget for extra host memory, 4 GiB by default."""
    strict: bool
    allow: Strings
    slot: Pairs[str]
    follow: Mapping[str, Strings] | Strings
    keep: Strings
    drop: Strings
    row_map: Pairs[Any]
    vocab: Pairs[tuple[PathLike, PathLike] | str]
    tokens: Pairs[PathLike]
    vocab_format: str | None
    reserved: Pairs[Count]
    resize: Pairs[Count]
    widen: Pairs[Count]
    rename: Pairs[str]
    add: Pairs[tuple[Count, Count] | str]
    expand_rowwise: bool
    drop_slots: bool
    dtype: Any
    init: str | None
    seed: Count | None
    slot_init: Pairs[float | str]


class RegisterKeywords(_EditKeywords, total=False):
    """Those of `register`, where TensorFlow opens the checkpoint."""

    optimizer: str | None


class NnxKeywords(_EditKeywords, total=False):
    """Those of JAX's `restore_checkpoint`, whose `optimizer` is the job's own object."""

    table: Pairs[str]
    source_layouts: PathLike | None
    embedding: str | None
    only: Strings


class RestoreKeywords(RegisterKeywords, NnxKeywords, total=False):
    """Those of every other restore."""


def naming_keywords(
    declared: type[Any],
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """Lists the declared keywords in a function's signature, in place of its `**keywords`.

    So `help` shows them, and a mistyped one is answered with the nearest.
    """

    def decorate(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        signature = inspect.signature(function)
        *own, _ = signature.parameters.values()
        named = [
            inspect.Parameter(
                name, inspect.Parameter.KEYWORD_ONLY, default=False if kind is bool else None
            )
            for name, kind in get_type_hints(declared).items()
            if name not in signature.parameters
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *named])
        return suggesting_keywords(function)

    return decorate


def restore_request(keywords: Mapping[str, Any]) -> Request:
    return make_request(keywords, DEFAULT_MEMORY)
