"""Opens the files that `torch.save` wrote, and says what each tensor in them is."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from reshard import limits, storage
from reshard.containers import runs
from reshard.containers.parsing import count, counts, expect, parsing
from reshard.containers.paths import require_files
from reshard.containers.torch.archive import (
    KIND,
    Archive,
    class_of,
    extras_of,
    open_archives,
    packed_in,
    unwrapped,
    view_of,
)
from reshard.containers.torch.pickled import DTYPE_SIZES, Call, Name, attributes
from reshard.containers.torch.tree import PickledTree
from reshard.containers.weight_index import refuse_lfs_pointer
from reshard.errors import DamagedError, RefusedError
from reshard.model.tensor import Chunk, Extent, Tensor

ZIP_MAGIC = b"PK\x03\x04"
LEGACY_MAGIC = b"\x8a\x0a\x6c\xfc\x9c\x46"
"""It follows the few bytes that give the pickle's protocol."""
START_BYTES = 32
_NOTE_PREFIX = "reshard_"
_SHARDED = Name("torch.distributed._shard.sharded_tensor.api", "ShardedTensor")
_SAVE_WHOLE = "Save the whole of it as a plain tensor, or save the model with dcp.save."
# For each of PyTorch's other kinds of tensor: its name, the argument with its shape, and a way out.
_KINDS = {
    "_rebuild_meta_tensor_no_storage": ("meta", 1, "It has no values: save the loaded model."),
    "_rebuild_qtensor": ("quantized", 2, "Save its .dequantize()."),
    "_rebuild_sparse_tensor": ("sparse", None, "Save its .to_dense()."),
    "_rebuild_wrapper_subclass": ("wrapped", 2, _SAVE_WHOLE),
}
_SAVE_AGAIN = "torch.save(torch.load(OLD, map_location='cpu', weights_only=False), NEW)"


@dataclass(frozen=True)
class Sharded:
    """One rank's view of a ShardedTensor."""

    dtype: str
    shape: tuple[int, ...]
    chunks: list[Chunk]


@dataclass
class SavedFile:
    """The tensors of one file: dense ones, a rank's shards, and those that cannot be read."""

    archive: Archive
    tree: PickledTree
    tensors: dict[str, Tensor] = field(default_factory=dict)
    sharded: dict[str, Sharded] = field(default_factory=dict)
    unreadable: dict[str, str] = field(default_factory=dict)
    """Why the rows of some of `tensors` cannot be read."""
    four_bit: set[str] = field(default_factory=set)
    """The keys of the `tensors` that hold the bytes of a `UInt4Tensor`."""
    rank: int = 0
    ranks: int = 1
    notes: dict[str, str] = field(default_factory=dict)
    """Our own members of the zip, which PyTorch ignores."""

    @classmethod
    def of(cls, archive: Archive) -> SavedFile:
        with parsing(archive.path, KIND):
            saved = cls(archive, PickledTree(archive.load(), archive.path))
            for key, place in saved.tree.places.items():
                saved._add(key, place.record)
            names = (name for name in archive.members if name.startswith(_NOTE_PREFIX))
            saved.notes = {name: archive.read(name).decode() for name in names}
        return saved

    def _add(self, key: str, record: Call) -> None:
        if packed := packed_in(record):
            self.four_bit.add(key)
            record = packed
        subclass, extras = class_of(record), extras_of(record)
        if subclass == _SHARDED:
            self._add_shards(key, record)
            return
        if view := view_of(record, self.archive):
            dtype, chunk = view
            self.tensors[key] = Tensor.of(key, dtype, DTYPE_SIZES[dtype], chunk.shape, [chunk])
        else:
            kind, shape, advice = _describe(expect(unwrapped(record), Call))
            self.tensors[key] = Tensor(key, subclass.name if subclass else kind, 0, shape, ())
            self._bar(key, f"a {kind} tensor, whose bytes are not its rows. {advice}")
        if subclass:
            name = f"{subclass.module}.{subclass.name}"
            self._bar(key, f"a {name}, which may hold only some of its rows. {_SAVE_WHOLE}")
        elif isinstance(extras, dict) and (
            extras.get("tensor_model_parallel") or "ds_id" in extras
        ):
            self._bar(key, f"one rank's part of a parameter. {_SAVE_WHOLE}")

    def _bar(self, key: str, what: str) -> None:
        self.unreadable[key] = f"{key!r} in {self.archive.path} is {what}"

    def _add_shards(self, key: str, record: Call) -> None:
        while extras_of(record) is None:
            record = expect(record.arguments[0], Call)
        shards, metadata, group = expect(extras_of(record), tuple)[:3]
        self.rank = count(attributes(group)["global_rank"])
        self.ranks = count(attributes(group)["global_world_size"])
        dtype = expect(expect(unwrapped(record), Call).arguments[1], Name).name
        chunks = []
        for shard in map(attributes, expect(shards, list)):
            box, view = attributes(shard["metadata"]), view_of(shard["tensor"], self.archive)
            if view is None or view[0] != dtype:
                self.tensors[key] = Tensor(key, _SHARDED.name, 0, (), ())
                self._bar(key, "sharded, but not as dense tensors. Save it unquantized.")
                return
            if view[1].shape != counts(box["shard_sizes"]):
                raise ValueError(f"a shard of {key!r} has another shape than it claims")
            chunks.append(replace(view[1], start=counts(box["shard_offsets"])))
        self.sharded[key] = Sharded(dtype, _shape(attributes(metadata)["size"]), chunks)


def _describe(call: Call) -> tuple[str, tuple[int, ...], str]:
    special = ("special", 2, "Save a plain, dense copy of it.")
    kind, argument, advice = _KINDS.get(call.maker.name, special)
    try:
        sizes = call.arguments[argument] if argument else expect(call.arguments[1], tuple)[2]
        return kind, _shape(sizes), advice
    except (LookupError, TypeError):
        return kind, (), advice  # Its shape is only a hint, which some rare kinds keep elsewhere.


def _shape(sizes: Any) -> tuple[int, ...]:
    return counts(sizes.arguments[0] if isinstance(sizes, Call) else sizes)


def open_file(path: str) -> SavedFile:
    size = require_files([path])[path].size
    start = storage.read_range(path, 0, min(size, START_BYTES))
    refuse_lfs_pointer(path, start)
    if LEGACY_MAGIC in start:
        raise RefusedError(
            f"{path} has the format of torch.save before 1.6, which is not read. If you trust "
            f"the file, save it again: {_SAVE_AGAIN}"
        )
    if start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise RefusedError(
            f"{path} is a plain pickle, which is not read. If you trust the file, load it with "
            "pickle, and write it with torch.save."
        )
    if start.startswith(b"\x1f\x8b"):
        raise RefusedError(f"{path} is compressed with gzip. Unpack it first.")
    (archive,) = open_archives([Extent(path, 0, size)])
    return SavedFile.of(archive)


def all_ranks(one: SavedFile) -> list[SavedFile]:
    """Opens the files of all ranks, whose paths differ from this one's only in their number."""
    limits.require(one.ranks, limits.DATA_FILES, "Ranks of a checkpoint")
    path, missing = one.archive.path, None
    for paths in _numberings(path, one.rank, one.ranks):
        if absent := next((other for other in paths if not storage.stat(other)), None):
            missing = missing or absent
            continue
        ranks = [one if other == path else open_file(other) for other in paths]
        if all((found.rank, found.ranks) == (rank, one.ranks) for rank, found in enumerate(ranks)):
            return ranks
    part = f"{path} has only the shards of rank {one.rank} of {one.ranks}"
    if missing:
        raise DamagedError(f"{part}, and {missing} is missing. Copy the files of all ranks.")
    raise RefusedError(
        f"{part}. Put the files of all ranks in one folder, as rank0.pt, rank1.pt and so on."
    )


def _numberings(path: str, rank: int, ranks: int) -> Iterator[list[str]]:
    """Yields the paths of all ranks, once for each number in the path that may be the rank."""
    folder = posixpath.dirname(path)
    by_folder = runs.is_numbered_part(folder) or posixpath.basename(folder).isdigit()
    start = len(posixpath.dirname(folder) if by_folder else folder)
    for number in reversed(list(re.compile(r"\d{1,18}").finditer(path, start))):
        if int(number[0]) == rank:
            before, after = path[: number.start()], path[number.end() :]
            for width in dict.fromkeys([len(number[0]), 1]):
                yield [f"{before}{other:0{width}}{after}" for other in range(ranks)]


def join_shards(ranks: Sequence[SavedFile]) -> dict[str, Tensor]:
    """Returns each ShardedTensor, from the shards of all ranks."""
    tensors = {}
    for key in dict.fromkeys(key for file in ranks for key in file.sharded):
        views = [file.sharded[key] for file in ranks if key in file.sharded]
        if any(key in file.unreadable for file in ranks):
            continue
        dtype, shape = views[0].dtype, views[0].shape
        if any((view.dtype, view.shape) != (dtype, shape) for view in views):
            raise DamagedError(
                f"The ranks beside {ranks[0].archive.path} disagree on the shape or the dtype of "
                f"{key!r}. Use the files of one step of one job."
            )
        chunks = [chunk for view in views for chunk in view.chunks]
        tensors[key] = Tensor.of(key, dtype, DTYPE_SIZES[dtype], shape, chunks)
    return tensors


def have_same_member(first: Tensor, second: Tensor) -> bool:
    """Tells whether their checksums show that two ranks saved the same cells."""

    def summary(tensor: Tensor) -> object:
        chunks = [(c.skip, c.strides, c.extent.size, c.extent.checksum) for c in tensor.chunks]
        return tensor.dtype, tensor.shape, chunks

    return summary(first) == summary(second) and all(c.extent.checksum for c in first.chunks)
