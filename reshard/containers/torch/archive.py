"""The zip that `torch.save` writes, and its tensors, which are views of the zip's members."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from reshard.containers.parsing import count, counts, expect, parsing, text
from reshard.containers.torch.pickled import (
    DTYPE_SIZES,
    STORAGE_DTYPES,
    Call,
    Name,
    Stored,
    ordered_dict,
)
from reshard.containers.torch.unpickler import unpickle
from reshard.containers.zip import Zip, open_zips, zip_parts
from reshard.errors import RefusedError
from reshard.model.output import Copy, Part, Rows
from reshard.model.tensor import Checksum, Chunk, Extent, dense_strides

PICKLE = "data.pkl"
KIND = "what torch.save writes"
_SAVE_STATE = "load it with PyTorch, and torch.save its state dict."
_REBUILDERS = ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3")
_PARAMETERS = ("_rebuild_parameter", "_rebuild_parameter_with_state")
_SUBCLASS = "_rebuild_from_type_v2"
_PLAIN_CLASSES = (Name("torch", "Tensor"), Name("torch.nn.parameter", "Parameter"))
_FOUR_BIT = Name("torchrec.tensor_types", "UInt4Tensor")
_STORAGES = {dtype: Name("torch", name) for name, dtype in STORAGE_DTYPES.items()}


def open_archives(extents: Sequence[Extent]) -> Iterator[Archive]:
    return map(Archive, open_zips(extents, KIND, f"It may be TorchScript: {_SAVE_STATE}"))


class Archive:
    """An opened archive. Its members go by their names below the folder that holds them all."""

    def __init__(self, archive: Zip) -> None:
        self.extent, self.path, self._zip = archive.extent, archive.path, archive
        self._names = {name.partition("/")[2]: name for name in archive.members}
        if PICKLE not in self._names and not self.extent.owner:
            raise RefusedError(
                f"{self.path} is a zip, but not one that torch.save wrote. If it is an archive of "
                f"a checkpoint, unpack it. If it is an exported model, {_SAVE_STATE}"
            )
        with parsing(self.path, KIND):
            # torch.serialization.set_crc32_options(False) leaves every checksum zero.
            if archive.members[self._names[PICKLE]].checksum == Checksum("crc32", 0):
                archive.ignore_checksums()
            self.members = {name: archive.members[full] for name, full in self._names.items()}
            if "constants.pkl" in self.members:
                raise RefusedError(f"{self.path} is TorchScript: {_SAVE_STATE}")
            if "byteorder" in self.members and self.read("byteorder") != b"little":
                raise RefusedError(f"{self.path} is big-endian. Load and save it with PyTorch.")

    def read(self, name: str) -> bytes:
        """Returns a small member. Call it under `parsing`."""
        return self._zip.read(self._names[name])

    def load(self) -> Any:
        """Returns fresh records of what was saved."""
        with parsing(self.path, KIND):
            return unpickle(self.read(PICKLE))


def archive_parts(
    pickle: bytes, contents: Mapping[str, bytes | Rows | Copy], first_part: int = 0
) -> list[Part]:
    """Returns an archive's parts, for a file that sums crc32 and has `first_part` before them."""
    members = {PICKLE: pickle, "byteorder": b"little", **contents, "version": b"3\n"}
    return zip_parts({f"archive/{name}": [data] for name, data in members.items()}, first_part)


def member_of(storage: Stored) -> str:
    return f"data/{text(expect(storage.identity, tuple)[2])}"


def unwrapped(value: object) -> Call | None:
    """Returns the call that makes the tensor itself, if the record is any kind of tensor."""
    if not isinstance(value, Call) or value.maker.module not in ("torch._utils", "torch._tensor"):
        return None
    if value.maker.name in _PARAMETERS:
        return unwrapped(value.arguments[0])
    if value.maker.name == _SUBCLASS:
        return unwrapped(Call(expect(value.arguments[0], Name), expect(value.arguments[2], tuple)))
    return value if value.maker.name.startswith("_rebuild_") else None


def view_of(value: object, archive: Archive) -> tuple[str, Chunk] | None:
    """Returns the dtype and the cells of a dense tensor, or else None. Call it under `parsing`."""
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
    steps = zip(shape, strides, dense_strides(shape), strict=True)
    dense = all(size == 1 or stride == wanted for size, stride, wanted in steps)
    extent = archive.members[member_of(expect(storage, Stored))]
    in_bytes = None if dense else tuple(stride * itemsize for stride in strides)
    return dtype, Chunk((0,) * len(shape), shape, extent, count(offset) * itemsize, in_bytes)


def shard_in(archive: Archive, dtype: str, start: tuple[int, ...], shape: tuple[int, ...]) -> Chunk:
    """Returns the one tensor of an archive, which must be the shard that the metadata lists."""
    with parsing(archive.path, KIND):
        view = view_of(archive.load(), archive)
        if view is None or (view[0], view[1].shape) != (dtype, shape):
            raise ValueError(
                f"it does not hold the shard of {archive.extent.owner!r} at {start} that the "
                "checkpoint's metadata describes"
            )
    return replace(view[1], start=start)


def packed_in(value: Call) -> Call | None:
    """Returns the record of the bytes in TorchRec's `UInt4Tensor`, if the record is one."""
    if class_of(value) != _FOUR_BIT:
        return None
    return expect(expect(extras_of(value), dict)["elem"], Call)


def class_of(value: Call) -> Name | None:
    """Returns the class of a tensor's record, unless it is a plain Tensor or Parameter."""
    if value.maker.name in _PARAMETERS:
        return class_of(expect(value.arguments[0], Call))
    if value.maker.name != _SUBCLASS or value.arguments[1] in _PLAIN_CLASSES:
        return None
    return value.arguments[1] if isinstance(value.arguments[1], Name) else Name("torch", "subclass")


def extras_of(value: Call) -> object:
    """Returns what Python set on a tensor: its attributes, or the state of its subclass."""
    return value.arguments[3] if value.maker.name in (_SUBCLASS, _PARAMETERS[1]) else None


def record_of(shape: tuple[int, ...], dtype: str, storage_key: str) -> Call:
    """Returns the record of a tensor that fills the member `data/STORAGE_KEY`."""
    cells, view = math.prod(shape), (0, shape, dense_strides(shape), False, ordered_dict({}))
    if dtype in _STORAGES:
        storage = Stored(("storage", _STORAGES[dtype], storage_key, "cpu", cells))
        return Call(Name("torch._utils", "_rebuild_tensor_v2"), (storage, *view))
    untyped = Name("torch.storage", "UntypedStorage")
    storage = Stored(("storage", untyped, storage_key, "cpu", cells * DTYPE_SIZES[dtype]))
    return Call(Name("torch._utils", "_rebuild_tensor_v3"), (storage, *view, Name("torch", dtype)))


def overwrite(old: Call, new: Call) -> None:
    """Changes a record in place, so that all that refer to it see the new cells.

    A parameter stays a parameter, and keeps its attributes. Four-bit rows keep their wrapper.
    """
    if packed_in(old):
        expect(extras_of(old), dict)["elem"] = new
    elif old.maker.name in _PARAMETERS:
        old.arguments = (new, *old.arguments[1:])
    elif old.maker.name == _SUBCLASS and not class_of(old):
        old.arguments = (new.maker, old.arguments[1], new.arguments, *old.arguments[3:])
    else:
        old.maker, old.arguments = new.maker, new.arguments
