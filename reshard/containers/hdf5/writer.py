"""Lets h5py lay out a file whose datasets are left hollow, for the engine to fill."""

from __future__ import annotations

import bisect
import io
from typing import Any

from reshard.containers.hdf5.reader import h5py
from reshard.containers.hdf5.tree import Attributes, Dataset, Tree
from reshard.model.output import Copy, Rows
from reshard.units import KIB, MIB


class _Recorder(io.RawIOBase):
    """A file that keeps only what is written to it, however far apart."""

    def __init__(self) -> None:
        self.size, self._position = 0, 0
        self.writes: list[tuple[int, bytes]] = []

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.size = self._position if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        self.writes.append((self._position, bytes(data)))
        self._position += len(self.writes[-1][1])
        self.size = max(self.size, self._position)
        return len(self.writes[-1][1])

    def readinto(self, buffer: Any) -> int:
        """The library reads back metadata that has left its cache."""
        piece = bytearray(len(buffer))
        for offset, data in self.writes:
            _overlay(piece, self._position, offset, data)
        memoryview(buffer)[:] = piece
        self._position += len(piece)
        return len(piece)


def _overlay(piece: bytearray, start: int, offset: int, data: bytes) -> None:
    first, last = max(start, offset), min(start + len(piece), offset + len(data))
    if first < last:
        piece[first - start : last - start] = data[first - offset : last - offset]


def hdf5_parts(tree: Tree) -> list[bytes | Rows | Copy]:
    """The same tree always gives the same bytes, since no times are recorded."""
    recorder = _Recorder()
    hollows: dict[int, Rows | Copy] = {}
    # Large datasets start on a page, where the system writes them fastest.
    with h5py.File(recorder, "w", alignment_threshold=MIB, alignment_interval=4 * KIB) as file:
        for path, attributes in sorted(tree.groups.items()):
            _set_attributes(file.require_group(path or "/"), attributes)
        for path, dataset in tree.datasets.items():
            if dataset.data and dataset.data.size:
                made = _create_hollow(file, path, dataset)
                hollows[made.id.get_offset()] = dataset.data
            else:
                shape, dtype, value = dataset.shape, dataset.dtype, dataset.value
                made = file.create_dataset(path, shape, dtype, value, track_times=False)
            _set_attributes(made, dataset.attributes)
    offsets = sorted(hollows)
    starts = [0, *(offset + hollows[offset].size for offset in offsets)]
    stops = [*offsets, recorder.size]
    between = [bytearray(stop - start) for start, stop in zip(starts, stops, strict=True)]
    for offset, data in recorder.writes:
        at = bisect.bisect_right(starts, offset) - 1
        _overlay(between[at], starts[at], offset, data)
    parts: list[bytes | Rows | Copy] = [bytes(between[0])]
    for offset, after in zip(offsets, between[1:], strict=True):
        parts += [hollows[offset], bytes(after)] if after else [hollows[offset]]
    return parts


def _create_hollow(file: Any, path: str, dataset: Dataset) -> Any:
    """Its space is reserved at once, and nothing is written there."""
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    properties.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    properties.set_obj_track_times(False)
    group, _, name = path.rpartition("/")
    kind = h5py.h5t.py_create(dataset.dtype, logical=True)
    space = h5py.h5s.create_simple(dataset.shape)
    parent = file.require_group(group or "/")
    return h5py.Dataset(h5py.h5d.create(parent.id, name.encode(), kind, space, dcpl=properties))


def _set_attributes(owner: Any, attributes: Attributes) -> None:
    for name, (value, dtype) in attributes.items():
        owner.attrs.create(name, value, dtype=dtype)
