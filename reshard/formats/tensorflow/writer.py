"""Lays a tensor bundle out over data files, and publishes it by its index."""

from __future__ import annotations

import contextlib
import itertools
import posixpath
from collections.abc import Iterator, Sequence

from reshard import storage
from reshard.errors import DamagedError, RefusedError
from reshard.formats.tensorflow import bundle, encoding, paths, sstable
from reshard.formats.tensorflow.reader import BundleCheckpoint
from reshard.formats.tensorflow.rewrite import Rewrite
from reshard.model.output import (
    Checksums,
    Copy,
    Output,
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


class BundleOutput(Output):
    def __init__(self, request: WriteRequest) -> None:
        base = request.base
        assert base is None or isinstance(base, BundleCheckpoint)
        self.path = _prefix(request)
        self.uses_step, self.uses_set_latest = request.names_folder, True
        self.marker = f"{self.path}.index"
        self.replaces = [*self._data_files(), *([self.marker] if storage.stat(self.marker) else [])]
        self._set_latest = request.set_latest
        self._entries: dict[bytes, BundleEntry] = {}
        rewrite = Rewrite(request, base)
        self.table_keys, self.matrix_keys = rewrite.table_keys, list(rewrite.keys.values())
        loose = [self._add_string(key, value) for key, value in rewrite.strings.items()]
        loose += self._carry_over(base, rewrite.removed, request) if base else []
        self._contents = self._lay_out(rewrite, loose, request)
        # Data files are named by their count. With another, the old checkpoint stays whole.
        if len(self._contents) == self._published_count():
            self._contents.append([])
        self.files = [
            OutputFile(
                bundle.data_path(self.path, shard, len(self._contents)),
                [part for _, part in contents],
                "crc32c",
            )
            for shard, contents in enumerate(self._contents)
        ]
        self._check_state_file(request)
        _warn_of_several_embeddings(request)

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
        for name in map(bundle.index_key, kept):
            for key in (name, *bundle.slice_keys(name, stored.entries[name])):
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
        self, rewrite: Rewrite, loose: list[Keyed], request: WriteRequest
    ) -> list[list[Keyed]]:
        matrices, streaming = list(rewrite.keys), request.streaming
        if streaming:
            # TensorFlow restores float16 only from a tensor that is stored in one piece.
            whole = any(matrix.dtype == "float16" for matrix in matrices)
            filled = [matrix for matrix in matrices if matrix.nbytes]
            by_device = {m for s in request.stacks if _wants_device_slices(s) for m in s.matrices}
            dealt = list(deal_by_core(filled, whole, by_device))
            dealt += [[*_device_slices(matrix)] for matrix in matrices if not matrix.nbytes]
        else:
            dealt = _deal_by_device(matrices)
        for matrix, key in rewrite.keys.items():
            self._new_entry(bundle.index_key(key), bundle.DTYPE_NUMBERS[matrix.dtype], matrix.shape)
        files = [
            [self._add_rows(bundle.index_key(rewrite.keys[rows.matrix]), rows) for rows in parts]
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

    def _check_state_file(self, request: WriteRequest) -> None:
        folder, name = posixpath.split(self.path)
        state = f"{folder}/{paths.STATE_FILE}"
        if not storage.stat(state) or (latest := paths.latest_name(folder)) == name:
            return
        if latest is None and request.set_latest:
            raise RefusedError(
                f"--set-latest would replace {state}, which is no state file. Move it away first."
            )
        if latest is None:
            request.remarks.warnings.append(f"{state} is no state file, and is left as it is.")
        elif not request.set_latest:
            request.remarks.warnings.append(
                f"{state} still names {latest!r}, so a job would resume from that and not from "
                f"{name!r}. --set-latest changes it."
            )

    def _data_files(self) -> dict[str, int]:
        """The data files with our prefix, and the count in each one's name."""
        folder = posixpath.dirname(self.path)
        found = (posixpath.join(folder, name) for name in storage.children(folder))
        matches = map(paths.DATA_FILE.fullmatch, found)
        return {match[0]: int(match[2]) for match in matches if match and match[1] == self.path}

    def _published_count(self) -> int | None:
        if storage.stat(self.marker):
            with contextlib.suppress(DamagedError):
                return bundle.read_index(self.path)[0].num_shards
        return None

    def discard(self) -> None:
        files = self._data_files()
        published = self._published_count() if files else None
        stale = [path for path, count in files.items() if count != published]
        storage.store_for(self.path).remove_files(stale)

    def commit(self, checksums: Checksums) -> None:
        for shard, file in enumerate(self.files):
            for index, (key, part) in enumerate(self._contents[shard]):
                entry = self._entries[key]
                entry.shard_id, entry.offset, entry.size = shard, file.offsets[index], size_of(part)
                if isinstance(part, Rows):
                    entry.crc32c = encoding.mask(checksums(file, index))
        header = BundleHeader(num_shards=len(self.files), version={"producer": bundle.VERSION})
        items = {key: entry.SerializeToString() for key, entry in self._entries.items()}
        storage.put(self.marker, sstable.serialize({b"": header.SerializeToString(), **items}))

    def tidy(self) -> None:
        self.discard()
        state = posixpath.join(posixpath.dirname(self.path), paths.STATE_FILE)
        if not storage.is_folder(state) and (self._set_latest or not storage.stat(state)):
            paths.set_latest(self.path)


def _warn_of_several_embeddings(request: WriteRequest) -> None:
    sharded = {stack.embedding for stack in request.stacks if stack.topology}
    kept = set(request.base.tables) - set(request.replaced) if request.base else set()
    if len(sharded | {table.embedding for table in kept if table.layout.topology}) > 1:
        request.remarks.warnings.append(
            "The result has several SparseCore embeddings, and stock TensorFlow holds each to the "
            "layouts of the first. Call reshard.register() before restoring it."
        )


def _prefix(request: WriteRequest) -> str:
    path = request.destination
    if request.names_folder:
        return f"{path}/{_base_name(request)}"
    data_file = paths.DATA_FILE.fullmatch(path)
    return data_file[1] if data_file else path.removesuffix(".index")


def _base_name(request: WriteRequest) -> str:
    if request.base and not request.step_is_given:
        return posixpath.basename(request.base.path)
    return f"ckpt-{request.step}"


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
