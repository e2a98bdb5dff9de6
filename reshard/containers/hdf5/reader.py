"""Lets h5py read a file's metadata, on any store, and say where each dataset's bytes lie."""

from __future__ import annotations

import io
import math
import struct
from typing import Any

import numpy as np

from reshard import limits, storage
from reshard.containers.hdf5.tree import Attributes, Dataset, Tree, join
from reshard.errors import DamagedError, RefusedError, import_extra
from reshard.model.output import Copy
from reshard.model.tensor import Chunk, Extent, Memory, Tensor
from reshard.storage.window import Window
from reshard.units import KIB, MIB, round_up

h5py = import_extra("h5py", "keras", "A Keras file")

_BUFFER_BYTES = 32 * KIB
_HELD_BYTES = 32 * MIB
"""The most that is decoded into memory, for the datasets that are not one run of bytes."""
_HEAP, _HEAP_ENTRY = b"GCOL\x01", struct.Struct("<H6xQ")
# h5py reports the library's failures as any of these.
_HDF5_ERRORS = (OSError, RuntimeError, LookupError, ValueError, TypeError, OverflowError)


class _Guarded(io.BufferedReader):
    """Checks each heap of strings as it is read, since HDF5 loops for ever on a zeroed entry."""

    def readinto(self, buffer: Any) -> int:
        start, count = self.tell(), super().readinto(buffer)
        if bytes(memoryview(buffer)[: len(_HEAP)]) == _HEAP and count >= _HEAP_ENTRY.size:
            self._check_heap(start)
            self.seek(start + count)
        return count

    def _check_heap(self, start: int) -> None:
        # The header has the form of an entry, and the entry numbered 0 is the free space.
        offset, stop = start + _HEAP_ENTRY.size, start + self._entry(start)[1]
        while offset + _HEAP_ENTRY.size <= stop:
            number, size = self._entry(offset)
            if not number and size < _HEAP_ENTRY.size:
                raise ValueError(f"its heap of strings is broken at byte {offset:,}")
            offset += _HEAP_ENTRY.size + round_up(size, 8) if number else size

    def _entry(self, offset: int) -> tuple[int, ...]:
        self.seek(offset)
        return _HEAP_ENTRY.unpack(self.read(_HEAP_ENTRY.size).ljust(_HEAP_ENTRY.size, b"\0"))


def read_hdf5(extent: Extent) -> tuple[Tree, dict[str, Tensor]]:
    """Reads the tree and the tensors of a whole file, or of a member of an archive."""
    path = extent.file_name
    with storage.store_for(path).reader() as reader:
        window = Window(reader, path, extent.offset, extent.size)
        try:
            with h5py.File(_Guarded(window, _BUFFER_BYTES), "r") as file:
                walk = _Walk(extent)
                walk.group(file, "")
        except _HDF5_ERRORS as error:
            raise DamagedError(
                f"{path} is damaged, or is not an HDF5 file: {str(error)[:300].rstrip('.')}. "
                "Use another copy of it."
            ) from error
    return walk.tree, walk.tensors


class _Walk:
    """Collects the groups and datasets of an open file."""

    def __init__(self, extent: Extent) -> None:
        self.tree = Tree()
        self.tensors: dict[str, Tensor] = {}
        self._extent, self._held = extent, 0
        self._seen: set[int] = set()

    def group(self, group: Any, path: str) -> None:
        limits.require(
            path.count("/"), limits.NESTING, f"Nested groups in {self._extent.file_name}"
        )
        self.tree.groups[path] = _attributes(group)
        for name in group:
            inner = join(path, name.encode().decode() if isinstance(name, str) else name.decode())
            if not isinstance(group.get(name, getlink=True), h5py.HardLink):
                raise self._foreign(inner, "is a link")
            child = group[name]
            if (address := h5py.h5o.get_info(child.id).addr) in self._seen:
                raise self._foreign(inner, "is a second name for something else")
            self._seen.add(address)
            if isinstance(child, h5py.Group):
                self.group(child, inner)
            elif not isinstance(child, h5py.Dataset) or child.shape is None:
                raise self._foreign(inner, "is not an array")
            elif child.external or child.is_virtual:
                raise self._foreign(inner, "is stored in another file")
            else:
                self._dataset(child, inner)

    def _foreign(self, path: str, fact: str) -> RefusedError:
        return RefusedError(
            f"{self._extent.file_name}: {path!r} {fact}, which Keras never writes. Load the "
            "weights with Keras, and save them again."
        )

    def _dataset(self, stored: Any, path: str) -> None:
        shape, dtype, attributes = stored.shape, stored.dtype, _attributes(stored)
        size, offset = math.prod(shape) * dtype.itemsize, stored.id.get_offset()
        is_bfloat16 = dtype.itemsize == 2 and str(attributes.get("dtype", [""])[0]) == "bfloat16"
        name, origin = "bfloat16" if is_bfloat16 else dtype.name, (0,) * len(shape)
        if dtype.hasobject:
            value = self._decoded(stored, path, size)
            text = repr(np.asarray(value, object).tolist()).encode()
            chunk = Chunk(origin, shape, Extent.in_memory(path, text))
            self.tensors[path] = Tensor.of(path, "string", 0, shape, [chunk])
            self.tree.datasets[path] = Dataset(shape, dtype, None, attributes, value)
            return
        # h5py may present a type as a wider one, or in another byte order, than it is stored in.
        as_is = stored.id.get_type() == h5py.h5t.py_create(dtype, logical=True) and dtype.isnative
        if offset is not None and as_is:
            if stored.id.get_storage_size() != size or offset + size > self._extent.size:
                raise ValueError(f"the bytes of {path!r} do not fit its shape")
            whole = self._extent
            own = Extent(whole.file, whole.offset + offset, size, owner=path)
            # An archive has one checksum for all the datasets, so reading any of them checks it.
            chunk = Chunk(origin, shape, *((whole, offset) if whole.checksum else (own, 0)))
        else:
            dtype = dtype.newbyteorder("=")
            value = np.array(self._decoded(stored, path, size), dtype, order="C")
            own = Extent(Memory(path, value), 0, size)
            chunk = Chunk(origin, shape, own)
        self.tensors[path] = Tensor.of(path, name, dtype.itemsize, shape, [chunk])
        self.tree.datasets[path] = Dataset(shape, dtype, Copy(own) if size else None, attributes)

    def _decoded(self, stored: Any, path: str, size: int) -> Any:
        self._held += size
        if self._held > _HELD_BYTES:
            raise self._foreign(path, "is large, and is compressed, chunked or big-endian")
        return stored[()]


def _attributes(owner: Any) -> Attributes:
    return {name: (owner.attrs[name], owner.attrs.get_id(name).dtype) for name in owner.attrs}
