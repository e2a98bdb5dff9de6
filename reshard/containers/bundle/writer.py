"""Lays the tensors of a bundle out over its data files, and makes its index."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass

from reshard.containers.bundle import encoding, sstable
from reshard.containers.bundle import reader as bundle
from reshard.errors import RefusedError
from reshard.model.output import (
    Checksums,
    Copy,
    NewTensor,
    OutputFile,
    Part,
    Rows,
    deal_by_core,
    size_of,
)
from reshard.model.target import Matrix
from reshard.protos.bundle_pb2 import BundleEntry, BundleHeader
from reshard.units import MIB

_MOST_LOCAL_FILES = 16
_LOCAL_FILE_BYTES = 32 * MIB
_COPIES_PER_OBJECT_BYTES = 256 * MIB

Keyed = tuple[bytes, Part]
"""A part, and the index key of its entry."""


@dataclass(frozen=True, kw_only=True)
class BundleContents:
    """What a new bundle holds: all of `base` that is not `removed`, and the new tensors."""

    base: bundle.Bundle | None
    removed: Container[str]
    matrices: Mapping[Matrix, str]
    """The key of each matrix, which is stored in slices."""
    by_device: Container[Matrix]
    """The matrices that get one slice for each device even where files are streamed."""
    tensors: Mapping[str, NewTensor]
    strings: Mapping[str, bytes]
    history: str | None


class BundleWriter:
    def __init__(
        self, prefix: str, contents: BundleContents, streaming: bool, count_in_use: int | None
    ) -> None:
        """`count_in_use` is the number of data files of a bundle that is at `prefix` already."""
        self._entries: dict[bytes, BundleEntry] = {}
        self._unsummed: set[bytes] = set()
        self._history = contents.history
        unsliced = [self._add_string(key, value) for key, value in contents.strings.items()]
        unsliced += self._carry_over(contents.base, contents.removed) if contents.base else []
        unsliced += [self._add_tensor(key, tensor) for key, tensor in contents.tensors.items()]
        self._contents = self._lay_out(contents, unsliced, streaming)
        # Data files are named by their count. With another, the old checkpoint stays whole.
        if len(self._contents) == count_in_use:
            self._contents.append([])
        self.files = [
            OutputFile(
                bundle.data_path(prefix, shard, len(self._contents)),
                [part for _, part in parts],
                "crc32c",
            )
            for shard, parts in enumerate(self._contents)
        ]

    def _new_entry(self, key: bytes, dtype: int, shape: Sequence[int]) -> BundleEntry:
        if key in self._entries:
            raise RefusedError(
                f"Two tensors would have the key {key!r}. --key or --rename a table."
            )
        entry = self._entries[key] = BundleEntry(dtype=dtype, shape={})
        for size in shape:
            entry.shape.dim.add(size=size)
        return entry

    def _add_string(self, key: str, value: bytes) -> Keyed:
        stored, checksum = encoding.encode_string(value)
        self._new_entry(bundle.index_key(key), bundle.STRING, ()).crc32c = encoding.mask(checksum)
        return bundle.index_key(key), stored

    def _add_tensor(self, key: str, tensor: NewTensor) -> Keyed:
        if tensor.dtype not in bundle.DTYPE_NUMBERS:
            raise RefusedError(f"TensorFlow cannot store {key!r} as {tensor.dtype}.")
        name = bundle.index_key(key)
        self._new_entry(name, bundle.DTYPE_NUMBERS[tensor.dtype], tensor.shape)
        # Strings and variants have checksums of their own kind, which only their source can give.
        stored = tensor.data.extent.checksum if isinstance(tensor.data, Copy) else None
        if stored and stored.framed and stored.value is not None:
            self._entries[name].crc32c = encoding.mask(stored.value)
        else:
            self._unsummed.add(name)
        return name, tensor.data

    def _carry_over(self, base: bundle.Bundle, removed: Container[str]) -> list[Keyed]:
        keys = [
            key for name in base.tensors if name not in removed for key in base.entry_keys(name)
        ]
        for key in keys:
            self._new_entry(key, 0, ()).CopyFrom(base.entries[key])
        return [(key, Copy(base.extents[key])) for key in keys if key in base.extents]

    def _lay_out(
        self, contents: BundleContents, unsliced: list[Keyed], streaming: bool
    ) -> list[list[Keyed]]:
        """Returns the parts of each data file."""
        keys, matrices = contents.matrices, list(contents.matrices)
        if streaming:
            # TensorFlow restores float16 only from a tensor that is stored in one piece.
            whole = any(matrix.dtype == "float16" for matrix in matrices)
            filled = [matrix for matrix in matrices if matrix.nbytes]
            dealt = list(deal_by_core(filled, whole, contents.by_device))
            dealt += [[*_device_slices(matrix)] for matrix in matrices if not matrix.nbytes]
        else:
            dealt = _deal_by_device(matrices)
        for matrix, key in keys.items():
            self._new_entry(bundle.index_key(key), bundle.DTYPE_NUMBERS[matrix.dtype], matrix.shape)
        files = [
            [self._add_rows(bundle.index_key(keys[rows.matrix]), rows) for rows in parts]
            for parts in dealt
        ]
        if not streaming:
            return [files[0] + unsliced, *files[1:]]
        ends = itertools.accumulate(size_of(part) for _, part in unsliced)
        batches = itertools.groupby(unsliced, lambda _: next(ends) // _COPIES_PER_OBJECT_BYTES)
        return files + [list(batch) for _, batch in batches]

    def _add_rows(self, name: bytes, rows: Rows) -> Keyed:
        height, width = rows.matrix.shape
        if rows.stop - rows.start == height:
            return name, rows
        piece = self._entries[name].slices.add()
        bounds = [(rows.start, rows.stop - rows.start), (0, width)]
        for start, length in bounds:
            piece.extent.add(start=start, length=length)
        key = encoding.slice_key(name, bounds)
        self._new_entry(key, self._entries[name].dtype, [length for _, length in bounds])
        return key, rows

    def index(self, checksums: Checksums) -> bytes:
        """Returns the index file, once the data files are written."""
        for shard, file in enumerate(self.files):
            for index, (key, part) in enumerate(self._contents[shard]):
                entry = self._entries[key]
                entry.shard_id, entry.offset, entry.size = shard, file.offsets[index], size_of(part)
                if isinstance(part, Rows) or key in self._unsummed:
                    entry.crc32c = encoding.mask(checksums(file, index))
        header = BundleHeader(num_shards=len(self.files), version={"producer": bundle.VERSION})
        items = {key: entry.SerializeToString() for key, entry in self._entries.items()}
        note = (self._history or "").encode("utf-8", "surrogateescape")
        return sstable.serialize({b"": header.SerializeToString(), **items}, note)


def _deal_by_device(matrices: Sequence[Matrix]) -> list[list[Rows]]:
    """Deals a slice for each device over several files, since writes to one file take turns."""
    pieces = [rows for matrix in matrices for rows in _device_slices(matrix)]
    total = sum(rows.size for rows in pieces)
    count = max(1, min(_MOST_LOCAL_FILES, len(pieces), total // _LOCAL_FILE_BYTES))
    return [pieces[first::count] for first in range(count)]


def _device_slices(matrix: Matrix) -> Iterator[Rows]:
    devices = matrix.topology.devices if matrix.topology and matrix.nbytes else 1
    height = matrix.shape[0] // devices
    return (Rows(matrix, device * height, (device + 1) * height) for device in range(devices))
