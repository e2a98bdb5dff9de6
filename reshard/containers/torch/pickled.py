"""What a pickle describes, as inert records. Nothing that it names is imported or called."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from reshard.containers.parsing import expect

DTYPE_SIZES = {
    **dict.fromkeys(["bool", "int8", "uint8", "float4_e2m1fn_x2", "float8_e8m0fnu"], 1),
    **{f"float8_{kind}": 1 for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    **dict.fromkeys(["int16", "uint16", "float16", "bfloat16"], 2),
    **dict.fromkeys(["int32", "uint32", "float32", "complex32"], 4),
    **dict.fromkeys(["int64", "uint64", "float64", "complex64"], 8),
    "complex128": 16,
}
STORAGE_DTYPES = {
    "BFloat16Storage": "bfloat16",
    "BoolStorage": "bool",
    "ByteStorage": "uint8",
    "CharStorage": "int8",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "ShortStorage": "int16",
}


@dataclass(frozen=True)
class Name:
    """A class, function or constant. It is never imported."""

    module: str
    name: str


@dataclass(eq=False, repr=False)
class Call:
    """An object that unpickling would make, and all that would then be done to it."""

    maker: Name | Call
    arguments: tuple[Any, ...] = ()
    state: Any = None
    new: bool = False
    """Whether it is made by `__new__`, and not by a call."""
    items: dict[Any, Any] = field(default_factory=dict)
    keywords: dict[Any, Any] | None = None
    appended: list[Any] = field(default_factory=list)
    setter: Call | None = None
    """The call that gives it its state, where its class has a function for that."""

    module = name = ""
    """As the maker of another object, it has no name."""


SET = Name("builtins", "set")
"""Where a set has no arguments, its members are in `appended`."""


@dataclass(eq=False, repr=False)
class Stored:
    """A reference to bytes outside the pickle."""

    identity: Any


def ordered_dict(items: dict[Any, Any]) -> Call:
    return Call(Name("collections", "OrderedDict"), items=items)


def made_by(value: object, *makers: str) -> Call:
    if not (isinstance(value, Call) and value.maker.name in makers):
        raise TypeError(f"it has something else where {makers[0]} belongs")
    return value


def attributes(value: object) -> dict[Any, Any]:
    """Returns the fields of an object, whether its class keeps them in a dict or in slots."""
    state = expect(value, Call).state
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}
