"""The steps that a task is made of. Each says what it reads, given the memory that it may use."""

from __future__ import annotations

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from reshard import storage
from reshard.layout.table import TableLayout
from reshard.model.output import OutputFile
from reshard.model.tensor import Extent, Tensor
from reshard.storage.base import Store
from reshard.units import KIB, MIB

if TYPE_CHECKING:
    from reshard.engine.reader import Reader
    from reshard.plan.shuffle_steps import Reply

_DISTANT_BLOCK_BYTES = 32 * MIB
_LOCAL_BLOCK_BYTES = MIB
_DISTANT_GAP_BYTES = MIB
_LOCAL_GAP_BYTES = 16 * KIB

Ids = NDArray[np.int64]
StoredTable = tuple[Tensor, TableLayout]
"""The rows that one table has in a stored tensor."""


class ExtentSpan(NamedTuple):
    """Some of the bytes of an extent."""

    extent: Extent
    offset: int
    size: int


def row_spans(tensor: Tensor, row: int, count: int) -> Iterator[ExtentSpan]:
    """Yields the bytes that hold consecutive rows of a tensor that is cut by rows alone."""
    starts, row_bytes = tensor.row_starts, tensor.row_bytes
    assert starts is not None
    index = bisect.bisect_right(starts, row) - 1
    while count and row_bytes:
        chunk, skipped = tensor.chunks[index], row - starts[index]
        rows = min(count, chunk.shape[0] - skipped)
        yield ExtentSpan(chunk.extent, chunk.skip + skipped * row_bytes, rows * row_bytes)
        row, count, index = row + rows, count - rows, index + 1


def gap_rows(tensor: Tensor) -> int:
    """Returns how many unwanted rows take as long to read as one more read takes to start."""
    gap = _DISTANT_GAP_BYTES if tensor.distant else _LOCAL_GAP_BYTES
    return gap // max(1, tensor.strides_of(tensor.chunks[0])[0]) + 1


def distant_stores(extents: Iterable[Extent]) -> frozenset[Store]:
    stores = (storage.store_for(e.file) for e in extents if isinstance(e.file, str))
    return frozenset(store for store in stores if store.distant)


class Needs(NamedTuple):
    """What the planner must know of a step to give it memory."""

    least_bytes: int = 0
    subject: str = ""
    """What the error names if there is less memory than that."""
    foreseeable: bool = True
    """Whether `Step.reads` lists all that it reads."""
    stores: frozenset[Store] = frozenset()
    """The distant stores that it reads from."""
    window_bytes: int = 0
    """The window of read-ahead below which its requests would be too small."""
    wanted_bytes: int = 0
    """The memory that it should have, even if fewer workers can then run."""


@dataclass(frozen=True)
class Picks(ABC):
    """Scattered rows of one stored table, which a step takes all at once.

    Two are equal if they name the same rows, even of different slots.
    """

    tensor: Tensor = field(compare=False)
    layout: TableLayout

    @property
    @abstractmethod
    def count(self) -> int:
        """How many positions there are."""

    @abstractmethod
    def positions(self, reader: Reader) -> Ids:
        """Looks up which rows of `tensor` are wanted. Where none is, the position is -1."""


class Step(ABC):
    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Roughly how much work it is."""

    def needs(self) -> Needs:
        return Needs()

    def reads(self, budget: int) -> Iterator[ExtentSpan]:
        """Yields the reads that it will make with `budget` bytes of buffers, in order."""
        return iter(())

    def compressed_rows(self) -> Sequence[tuple[Tensor, range]]:
        """Returns the runs of rows that it reads side by side from compressed tensors."""
        return ()

    def picks(self, budget: int) -> Sequence[Picks]:
        """Returns the scattered rows that it will take with `budget` bytes of buffers, in order."""
        return ()

    def served(self, budget: int, replies: Sequence[Reply | None]) -> Step:
        """Returns a copy that takes each of its picks from the reply, where there is one."""
        raise NotImplementedError


class Scan(Step):
    """A step that writes no file, and returns a small result. It and its result must pickle."""

    @abstractmethod
    def run(self, reader: Reader, budget: int) -> object: ...


@dataclass(frozen=True)
class Transfer(Step):
    """Reads bytes [start, stop) of an extent, to check them, to copy them, or both."""

    source: Extent
    start: int
    stop: int
    target: Extent | None
    checks: bool

    @property
    def nbytes(self) -> int:
        return self.stop - self.start

    def needs(self) -> Needs:
        return Needs(stores=distant_stores([self.source]))

    def reads(self, budget: int) -> Iterator[ExtentSpan]:
        size = min(budget // 2, _DISTANT_BLOCK_BYTES if self.needs().stores else _LOCAL_BLOCK_BYTES)
        for start in range(self.start, self.stop, size):
            yield ExtentSpan(self.source, start, min(size, self.stop - start))


@dataclass(frozen=True)
class Put(Step):
    """Writes given bytes, or bytes rendered from the checksums of the parts of `file`."""

    target: Extent
    data: bytes | Callable[[Mapping[int, int]], bytes]
    file: OutputFile | None = None

    @property
    def nbytes(self) -> int:
        return self.target.size
