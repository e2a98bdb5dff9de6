"""Tensors as `torch.save` pickles them: views of storages that are members of the zip."""

from __future__ import annotations

import math
from dataclasses import replace

from reshard.containers.parsing import count, counts, expect, parsing, text
from reshard.containers.torch.pickled import (
    DTYPE_SIZES,
    STORAGE_DTYPES,
    Call,
    Name,
    Stored,
    ordered_dict,
)
from reshard.containers.torch.zip_reader import KIND, Archive
from reshard.model.output import Rows
from reshard.model.tensor import Chunk

_REBUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")
_SUBCLASS = "_rebuild_from_type_v2"
_PLAIN_CLASSES = (Name("torch", "Tensor"), Name("torch.nn.parameter", "Parameter"))
_STORAGES = {dtype: Name("torch", name) for name, dtype in STORAGE_DTYPES.items()}


def member_of(storage: Stored) -> str:
    return f"data/{text(expect(storage.identity, tuple)[2])}"


def unwrapped(value: object) -> Call | None:
    """The call that makes the tensor itself, if the record is one of any kind."""
    if not isinstance(value, Call) or value.maker.module not in ("torch._utils", "torch._tensor"):
        return None
    if value.maker.name in _PARAMETERS:
        return unwrapped(value.arguments[0])
    if value.maker.name == _SUBCLASS:
        return unwrapped(Call(expect(value.arguments[0], Name), expect(value.arguments[2], tuple)))
    return value if value.maker.name.startswith("_rebuild_") else None


def view_of(value: object, archive: Archive) -> tuple[str, Chunk] | None:
    """The dtype and the cells, if the record is a dense tensor. Call it under `parsing`."""
    call = unwrapped(value)
    if call is None or call.maker.name not in _REBUILDERS:
        return None
    maker, arguments = call.maker.name, call.arguments
    storage, offset, shape, strides = arguments[:4]
    if maker.endswith("3"):
        dtype, flags = expect(arguments[6], Name).name, arguments[7:]
    else:
        dtype = STORAGE_DTYPES[expect(expect(storage, Stored).identity[1], Name).name]
        flags = arguments[6:]
    if any(flags):
        return None  # A lazily negated or conjugated view: its bytes are not its values.
    if dtype not in DTYPE_SIZES:
        return None
    itemsize, shape, strides = DTYPE_SIZES[dtype], counts(shape), counts(strides)
    steps = zip(shape, strides, _dense_strides(shape), strict=True)
    dense = all(size == 1 or stride == wanted for size, stride, wanted in steps)
    extent = archive.members[member_of(expect(storage, Stored))]
    in_bytes = None if dense else tuple(stride * itemsize for stride in strides)
    return dtype, Chunk((0,) * len(shape), shape, extent, count(offset) * itemsize, in_bytes)


def shard_in(archive: Archive, dtype: str, start: tuple[int, ...], shape: tuple[int, ...]) -> Chunk:
    """The one tensor of an archive, which must be the shard that a manifest says it is."""
    with parsing(archive.path, KIND):
        view = view_of(archive.load(), archive)
        if view is None or (view[0], view[1].shape) != (dtype, shape):
            raise ValueError(
                f"it does not hold the shard of {archive.extent.owner!r} at {start} that the "
                "checkpoint's metadata describes"
            )
    return replace(view[1], start=start)


def class_of(value: Call) -> Name | None:
    """The subclass of Tensor that a tensor's record has, unless it is PyTorch's plain one."""
    if value.maker.name in _PARAMETERS:
        return class_of(expect(value.arguments[0], Call))
    if value.maker.name != _SUBCLASS or value.arguments[1] in _PLAIN_CLASSES:
        return None
    return value.arguments[1] if isinstance(value.arguments[1], Name) else Name("torch", "subclass")


def extras_of(value: Call) -> object:
    """What was set on a tensor from Python: its attributes, or the state of its subclass."""
    return value.arguments[3] if value.maker.name in (_SUBCLASS, _PARAMETERS[1]) else None


def record_of(rows: Rows, storage_key: str) -> Call:
    """A tensor that fills the member `data/STORAGE_KEY`."""
    shape = (rows.stop - rows.start, rows.matrix.shape[1])
    storage = Stored(
        ("storage", _STORAGES[rows.matrix.dtype], storage_key, "cpu", math.prod(shape))
    )
    arguments = (storage, 0, shape, _dense_strides(shape), False, ordered_dict({}))
    return Call(Name("torch._utils", "_rebuild_tensor_v2"), arguments)


def overwrite(old: Call, new: Call) -> None:
    """Changes a record in place, so that all that refer to it see the new cells.

    A parameter stays a parameter, and keeps its attributes.
    """
    if old.maker.name in _PARAMETERS:
        old.arguments = (new, *old.arguments[1:])
    elif old.maker.name == _SUBCLASS and not class_of(old):
        old.arguments = (new.maker, old.arguments[1], new.arguments, *old.arguments[3:])
    else:
        old.maker, old.arguments = new.maker, new.arguments


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
