"""A checkpoint as a writer describes it: files made of parts, and a way to publish them."""

from __future__ import annotations

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.followers import Follower
from reshard.model.keys import KeyList
from reshard.model.target import EditedTable, Matrix, Stack
from reshard.model.tensor import Algorithm, Extent
from reshard.remarks import Remarks
from reshard.remarks.edits import DISPLACED
from reshard.units import MIB, ceil_div


@dataclass(frozen=True, slots=True)
class Rows:
    """Rows [start, stop) of a matrix, in C order. The parts of a matrix cover it exactly once."""

    matrix: Matrix
    start: int
    stop: int

    @property
    def size(self) -> int:
        return (self.stop - self.start) * self.matrix.row_bytes


@dataclass(frozen=True, slots=True)
class Copy:
    """Stored bytes as they are (decoded, if they are Packed). Their checksum is checked."""

    extent: Extent

    @property
    def size(self) -> int:
        return self.extent.size


@dataclass(frozen=True, slots=True)
class Trailer:
    """Bytes that depend on the checksums of earlier Rows and Copy parts of the same file."""

    size: int
    render: Callable[[Mapping[int, int]], bytes]
    """Picklable. Takes those checksums by the index of the part."""


Part = bytes | Rows | Copy | Trailer


def size_of(part: Part) -> int:
    return len(part) if isinstance(part, bytes) else part.size


@dataclass(frozen=True, eq=False)
class OutputFile:
    """Where files are streamed, a sharded matrix must be cut as `deal_by_core` cuts it: files come
    in sets, one file per core or per device, with the same rows of each."""

    path: str
    parts: Sequence[Part]
    algorithm: Algorithm | None = None
    """The checksum to compute over each Rows and Copy part."""
    also_checked: Sequence[Extent] = ()
    """Stored extents that its Copy parts are only pieces of. Their checksums are checked too."""
    is_read_again: bool = False
    """Whether publishing reads it, so that it should stay in the page cache."""

    @cached_property
    def offsets(self) -> list[int]:
        """Where each part starts, and last the size of the file."""
        offsets = [0]
        for part in self.parts:
            offsets.append(offsets[-1] + size_of(part))
        return offsets

    @property
    def size(self) -> int:
        return self.offsets[-1]


Checksums = Callable[[OutputFile, int], int]
"""The checksum of a file's part, by its index."""


@dataclass(frozen=True)
class NewTensor:
    """A tensor outside the stacks that gets new contents, and perhaps a new shape or dtype."""

    shape: tuple[int, ...]
    dtype: str
    data: Rows | Copy
    """All its bytes, in C order."""
    follows: tuple[EditedTable, Follower] | None = None
    """For a follower: its table, and what it was in the base."""


@dataclass(frozen=True)
class VocabularyChange:
    """The vocabulary that a table had, and the one that it gets. Tokens are read on demand."""

    table: str
    old: Callable[[], Iterator[str]]
    new: Callable[[], Iterator[str]]
    """Each gives the tokens in order, without the reserved rows."""
    reserved: int


@dataclass(frozen=True, kw_only=True)
class WriteRequest:
    destination: str
    """Absolute, with no trailing slash."""
    names_folder: bool
    """Whether it was typed with a trailing slash, or is an existing folder."""
    stacks: Sequence[Stack]
    source: Checkpoint
    base: Checkpoint | None
    """A checkpoint of the writer's format, of which all but `replaced` must come through: the
    source, or that of `--into`. None when only the tables cross to another format."""
    replaced: Sequence[Table]
    """The tables of `base` that give way to `stacks`. They always make up whole stacks."""
    streaming: bool
    """Whether files must be written front to back, as on an object store."""
    remarks: Remarks
    removed: frozenset[str] = frozenset()
    """The keys that leave `base`: those of `replaced`, and of the followers that are dropped."""
    put: Mapping[str, NewTensor] = field(default_factory=dict)
    """The tensors that take the place of those which `base` has at these keys."""
    history: str | None = None
    """Our note on where the result came from, in place of that of `base`."""
    assets: Mapping[str, Extent] = field(default_factory=dict)
    """The files that take the place of these assets of `base`."""
    vocabularies: Sequence[VocabularyChange] = ()
    key: str | None = None
    table_keys: Mapping[str, str] = field(default_factory=dict)
    """The `--key` of single tables, by their new names."""
    step: int = 0
    """That of `--step`, or else of `--into`, or else of the source."""
    step_is_given: bool = False
    set_latest: bool = False
    memory: int = 0
    """The budget for buffers, for a writer that encodes the rows itself."""
    changed_since: str | None = None

    @property
    def into(self) -> bool:
        """If so, each table has the embedding, name and layout of one in `replaced`."""
        return self.base is not None and self.base is not self.source

    def key_for(self, table: str) -> str | None:
        """Returns the `--key` template that applies to a table, if any does."""
        return self.table_keys.get(table, self.key)

    @cached_property
    def _plain_keys(self) -> dict[str, str]:
        return {t.name: t.tensors[PARAMETERS].key for t in self.replaced if t.plain}

    def warn_if_displaced(self, stack: Stack) -> None:
        """Warns of a plain table that is written as an embedding's, though no flag moved it."""
        table = stack.first
        key = self._plain_keys.get((table.source or table).name)
        if key and not (stack.topology or self.into or self.key_for(table.name) is not None):
            self.remarks.add(DISPLACED(table=table.name, tensor=key, embedding=stack.embedding))


class Output(ABC):
    """Making one only reads. Until `commit`, nothing at `path` looks like a new checkpoint."""

    path: str
    """What a user passes to open the result."""
    files: Sequence[OutputFile]
    """The engine writes these, durably, before `commit`."""
    marker: str
    """The file whose presence makes `path` a checkpoint."""
    replaces: Sequence[str]
    """The files and folders now at the destination that a run would overwrite or delete."""
    table_keys: Mapping[str, str] = {}
    """The `--table` flags needed to read the result, if it does not describe itself."""
    slot_keys: Mapping[tuple[str, str], str] = {}
    """The same for `--slot`, where its keys have changed."""
    moved_keys: Mapping[str, str] = {}
    """The new key of each tensor of `put` that moves with its table's name, by its old key."""
    matrix_keys: Sequence[str] = ()
    """Where the tables and slots are stored, in a format that lets `--key` choose."""
    beside: Mapping[str, KeyList] = {}
    """The vocabularies to write next to the result, by path."""
    uses_step = False
    uses_set_latest = False
    uses_id_limits = False
    """Whether those fields of the request have any effect on this output."""

    @property
    def work(self) -> str:
        return work_folder(self.path)

    def as_stored(self, stacks: Sequence[Stack]) -> Sequence[Stack]:
        """The stacks that the files hold, for a format that keeps rows in an order of its own."""
        return stacks

    def prepare(self) -> None:  # noqa: B027
        """Refuses, before the long work, if `commit` could not replace what is there."""

    @abstractmethod
    def discard(self) -> None:
        """Removes what unfinished runs left outside `work`. Never touches a whole checkpoint."""

    @abstractmethod
    def commit(self, checksums: Checksums) -> None:
        """Writes the metadata and publishes in one atomic step. May be repeated after a crash."""

    def tidy(self) -> None:  # noqa: B027
        """Whatever follows publishing. May be repeated."""


def work_folder(path: str) -> str:
    """Holds the lock, the journal and scratch files. Hidden, so that no framework lists it."""
    folder, name = posixpath.split(path)
    return posixpath.join(folder, f".{name}.reshard")


_STREAM_BYTES = 256 * MIB
_MOST_BANDS = 1024


def deal_by_core(
    matrices: Iterable[Matrix], whole: bool = False, by_device: Container[Matrix] = ()
) -> Iterator[list[Rows]]:
    """The parts of files that can be streamed: few, but small enough to spread and to redo.

    With `whole`, the rows of a core are never cut. The matrices in `by_device` get a part per
    device, if that is small enough.
    """
    by_cores: dict[tuple[int, int], list[Matrix]] = {}
    for matrix in matrices:
        span = _cores_per_part(matrix) if matrix in by_device else 1
        by_cores.setdefault((matrix.cores, span), []).append(matrix)
    for (cores, span), group in by_cores.items():
        sets: list[list[Rows]] = [[]]
        filled = 0
        for band in (band for matrix in group for band in _bands(matrix, whole, span)):
            if sets[-1] and filled + band.size > _STREAM_BYTES:
                sets.append([])
                filled = 0
            sets[-1].append(band)
            filled += band.size
        for bands in sets:
            for core in range(0, cores, span):
                yield [_on_core(band, core) for band in bands]


def _cores_per_part(matrix: Matrix) -> int:
    topology = matrix.topology
    if topology and matrix.nbytes <= topology.devices * _STREAM_BYTES:
        return topology.cores_per_device
    return 1


def _bands(matrix: Matrix, whole: bool, span: int) -> list[Rows]:
    depth = matrix.shape[0] // matrix.cores * span
    wanted = ceil_div(depth * matrix.row_bytes, _STREAM_BYTES)
    count = 1 if whole else max(1, min(wanted, depth, _MOST_BANDS // matrix.cores))
    return [Rows(matrix, depth * i // count, depth * (i + 1) // count) for i in range(count)]


def _on_core(band: Rows, core: int) -> Rows:
    shift = core * (band.matrix.shape[0] // band.matrix.cores)
    return Rows(band.matrix, band.start + shift, band.stop + shift)
