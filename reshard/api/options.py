"""The keywords of the public functions. Each is a flag of the command line."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypedDict, TypeVar

from reshard.errors import RefusedError, suggestion
from reshard.storage import PathLike

Value = TypeVar("Value")
Pairs = Mapping[str, Value] | Sequence[str] | str | None
"""A mapping, or `NAME=VALUE` strings as on the command line."""
Count = int | str


class SourceOptions(TypedDict, total=False):
    table: Pairs[str]
    source_layouts: PathLike | None


class RunOptions(TypedDict, total=False):
    memory: Count | None
    workers: Count | None
    dask: str | None
    executor: Any
    progress: Callable[[int, int], None] | None


class VerifyOptions(SourceOptions, RunOptions, total=False):
    embedding: str | None
    into: PathLike | None
    layouts: PathLike | None
    key: str | None
    drop: Sequence[str] | str | None
    row_map: Pairs[Any]
    resize: Pairs[Count]
    rename: Pairs[str]
    add: Pairs[tuple[Count, Count] | str]
    optimizer: str | None
    drop_slots: bool
    dtype: str | None
    init: str | None
    seed: Count | None
    slot_init: Pairs[float | str]


class ConvertOptions(VerifyOptions, total=False):
    to: str | None
    devices: Count | None
    cores_per_device: Count | None
    like: PathLike | None
    format: str | None
    step: Count | None
    no_stacking: bool
    stack: Sequence[Sequence[str] | str] | str | None
    batch_size: Count | None
    first_table: str | None
    tf_version: str | None
    dry_run: bool
    overwrite: bool
    resume: bool
    set_latest: bool
    verify: bool


EDITS = ("drop", "row_map", "resize", "rename", "add", "optimizer", "drop_slots", "dtype")
STACKING = ("no_stacking", "stack", "batch_size", "first_table", "tf_version")


def require_known(options: Mapping[str, object], known: Iterable[str]) -> None:
    names = sorted(known)
    for name in options.keys() - set(names):
        raise TypeError(f"Unexpected keyword {name!r}. {suggestion(name, names)}")


def given(options: Mapping[str, object], names: Iterable[str]) -> list[str]:
    """Those of `names` that are set, as flags."""
    unset: tuple[object, ...] = (None, [], (), {})
    return [
        "--" + name.replace("_", "-")
        for name in names
        if options.get(name) is not False and options.get(name) not in unset
    ]


def as_list(value: Sequence[Value] | str | None) -> list[Value | str]:
    return [value] if isinstance(value, str) else list(value or ())


def as_mapping(
    value: Pairs[Value], form: str, name_may_have_equals: bool = False
) -> dict[str, Value | str]:
    """`form` is the flag with its placeholder, for messages."""
    if isinstance(value, Mapping):
        return dict(value)
    pairs: dict[str, Value | str] = {}
    for text in as_list(value):
        name, _, setting = text.rpartition("=") if name_may_have_equals else text.partition("=")
        if not name or not setting:
            raise RefusedError(f"{text!r} does not have the form {form}.")
        if pairs.setdefault(name, setting) != setting:
            raise RefusedError(f"{form} is given twice for {name!r}.")
    return pairs
