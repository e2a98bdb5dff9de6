"""Tensors as `torch.save` pickles them: views of storages that are members of the zip."""

from __future__ import annotations

import math
from dataclasses import replace

from reshard.formats.keyed.parsing import count, counts, expect, parsing, text
from reshard.formats.pytorch.pickled import (
    DTYPE_SIZES,
    STORAGE_DTYPES,
    Call,
    Name,
    Stored,
    ordered_dict,
)
from reshard.formats.pytorch.zip_reader import KIND, Archive
from reshard.model.output import Rows
from reshard.model.tensor import Chunk

_REBUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")
_STORAGES = {dtype: Name("torch", name) for name, dtype in STORAGE_DTYPES.items()}


def member_of(storage: Stored) -> str:
    return f"data/{text(expect(storage.identity, tuple)[2])}"


def view_of(value: object, archive: Archive) -> tuple[str, Chunk] | None:
    """The dtype and the cells, if the record is a dense tensor. Call it under `parsing`."""
    if not isinstance(value, Call):
        return None
    maker, arguments = value.maker.name, value.arguments
    if maker in _PARAMETERS:
        return view_of(arguments[0], archive)
    if maker == "_rebuild_from_type_v2":
        return view_of(Call(expect(arguments[0], Name), expect(arguments[2], tuple)), archive)
    if maker not in _REBUILDERS:
        return None
    storage, offset, shape, strides = arguments[:4]
    if maker.endswith("3"):
        dtype, flags = expect(arguments[6], Name).name, arguments[7:]
    else:
        dtype = STORAGE_DTYPES[expect(expect(storage, Stored).identity[1], Name).name]
        flags = arguments[6:]
    if any(flags):
        return None  # A lazily negated or conjugated view: its bytes are not its values.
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


def record_of(rows: Rows, storage_key: str, like: object = None) -> Call:
    """A tensor that fills the member `data/STORAGE_KEY`. A parameter, if `like` is one."""
    shape = (rows.stop - rows.start, rows.matrix.shape[1])
    storage = Stored(
        ("storage", _STORAGES[rows.matrix.dtype], storage_key, "cpu", math.prod(shape))
    )
    arguments = (storage, 0, shape, _dense_strides(shape), False, ordered_dict({}))
    tensor = Call(Name("torch._utils", "_rebuild_tensor_v2"), arguments)
    if isinstance(like, Call) and like.maker.name in _PARAMETERS:
        return Call(like.maker, (tensor, *like.arguments[1:]))
    return tensor


def _dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
