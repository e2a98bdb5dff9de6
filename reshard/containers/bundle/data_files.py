"""Lays the tensors of a bundle out over its data files, and makes its index."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol

from reshard.containers.bundle import encoding, sstable
from reshard.containers.bundle import reader as bundle
from reshard.errors import RefusedError
from reshard.formats.tensorflow.reader import BundleCheckpoint
from reshard.model.output import (
    Checksums,
    Copy,
    OutputFile,
    Part,
    Rows,
    WriteRequest,
    deal_by_core,
    size_of,
)
from reshard.model.target import Matrix, Stack
from reshard.protos.bundle_pb2 import BundleEntry, BundleHeader
from reshard.units import MIB

_MANY_CORES = 256
_MOST_LOCAL_FILES = 16
_LOCAL_FILE_BYTES = 32 * MIB
_COPIES_PER_OBJECT_BYTES = 256 * MIB

Keyed = tuple[bytes, Part]
"""A part, and the index key of its entry."""


class Changes(Protocol):
    """How a bundle differs from its base."""

    keys: dict[Matrix, str]
    strings: dict[str, bytes]
    removed: set[str]


class DataFiles:
    def __init__(
        self, prefix: str, changes: Changes, request: WriteRequest, count_in_use: int | None = None
    ) -> None:
        base = request.base
        assert base is None or isinstance(base, BundleCheckpoint)
        self._entries: dict[bytes, BundleEntry] = {}
        loose = [self._add_string(key, value) for key, value in changes.strings.items()]
        loose += self._carry_over(base, changes.removed, request) if base else []
        self._contents = self._lay_out(changes.keys, loose, request)
        # Data files are named by their count. With another, the old checkpoint stays whole.
        if len(self._contents) == count_in_use:
            self._contents.append([])
        self.files = [
            OutputFile(
                bundle.data_path(prefix, shard, len(self._contents)),
                [part for _, part in contents],
                "crc32c",
            )
            for shard, contents in enumerate(self._contents)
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

    def _carry_over(
        self, base: BundleCheckpoint, removed: set[str], request: WriteRequest
    ) -> list[Keyed]:
        stored, copies = base.bundle, []
        kept = [key for key in stored.tensors if key not in removed]
        for name in kept:
            for key in stored.entry_keys(name):
                self._new_entry(key, 0, ()).CopyFrom(stored.entries[key])
                if key in stored.extents:
                    copies.append((key, Copy(stored.extents[key])))
        if iterators := [key for key in kept if "/.ATTRIBUTES/ITERATOR" in key]:
            request.remarks.warnings.append(
                f"Saved input iterators, such as {iterators[0]!r}, are copied as they are. They "
                "may not fit a job with another number of hosts or another batch size."
            )
        return list(copies)

    def _lay_out(
        self, keys: Mapping[Matrix, str], loose: list[Keyed], request: WriteRequest
    ) -> list[list[Keyed]]:
        matrices, streaming = list(keys), request.streaming
        if streaming:
            # TensorFlow restores float16 only from a tensor that is stored in one piece.
            whole = any(matrix.dtype == "float16" for matrix in matrices)
            filled = [matrix for matrix in matrices if matrix.nbytes]
            by_device = {m for s in request.stacks if _wants_device_slices(s) for m in s.matrices}
            dealt = list(deal_by_core(filled, whole, by_device))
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
            return [files[0] + loose, *files[1:]]
        ends = itertools.accumulate(size_of(part) for _, part in loose)
        batches = itertools.groupby(loose, lambda _: next(ends) // _COPIES_PER_OBJECT_BYTES)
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
        """The index file, once the data files are written."""
        for shard, file in enumerate(self.files):
            for index, (key, part) in enumerate(self._contents[shard]):
                entry = self._entries[key]
                entry.shard_id, entry.offset, entry.size = shard, file.offsets[index], size_of(part)
                if isinstance(part, Rows):
                    entry.crc32c = encoding.mask(checksums(file, index))
        header = BundleHeader(num_shards=len(self.files), version={"producer": bundle.VERSION})
        items = {key: entry.SerializeToString() for key, entry in self._entries.items()}
        return sstable.serialize({b"": header.SerializeToString(), **items})


def _wants_device_slices(stack: Stack) -> bool:
    """TensorFlow restores those fastest, but streaming them may take another pass over the rows."""
    topology = stack.topology
    if topology is None:
        return False
    # With other slices, a restore takes time in proportion to devices x slices.
    if topology.cores > _MANY_CORES:
        return True
    sources = (table.source.layout for table, _ in stack.members if table.source)
    return all(source.cores % topology.cores_per_device == 0 for source in sources)


def _deal_by_device(matrices: Sequence[Matrix]) -> list[list[Rows]]:
    """A slice per device, as TensorFlow has it, over several files: writes to one take turns."""
    pieces = [rows for matrix in matrices for rows in _device_slices(matrix)]
    total = sum(rows.size for rows in pieces)
    count = max(1, min(_MOST_LOCAL_FILES, len(pieces), total // _LOCAL_FILE_BYTES))
    return [pieces[first::count] for first in range(count)]


def _device_slices(matrix: Matrix) -> Iterator[Rows]:
    devices = matrix.topology.devices if matrix.topology and matrix.nbytes else 1
    height = matrix.shape[0] // devices
    return (Rows(matrix, device * height, (device + 1) * height) for device in range(devices))
