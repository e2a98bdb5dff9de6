"""The steps of a task. Each knows what it reads, given the memory that it may use."""

from __future__ import annotations

import bisect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from reshard import storage
from reshard.model.output import OutputFile
from reshard.model.tensor import Extent, Tensor
from reshard.storage.base import Store
from reshard.units import MIB

if TYPE_CHECKING:
    from reshard.engine.reader import Reader

_DISTANT_BLOCK_BYTES = 32 * MIB
_LOCAL_BLOCK_BYTES = MIB


class Span(NamedTuple):
    """Some of the bytes of an extent."""

    extent: Extent
    offset: int
    size: int


def row_spans(tensor: Tensor, row: int, count: int) -> Iterator[Span]:
    """Where consecutive rows lie in a tensor that is cut by rows alone."""
    starts, row_bytes = tensor.row_starts, tensor.row_bytes
    assert starts is not None
    index = bisect.bisect_right(starts, row) - 1
    while count and row_bytes:
        chunk, skipped = tensor.chunks[index], row - starts[index]
        rows = min(count, chunk.shape[0] - skipped)
        yield Span(chunk.extent, chunk.skip + skipped * row_bytes, rows * row_bytes)
        row, count, index = row + rows, count - rows, index + 1


class Needs(NamedTuple):
    """What the planner must know of a step to give it memory."""

    least_bytes: int = 0
    subject: str = ""
    """What to name if there is less memory than that."""
    foreseeable: bool = True
    """Whether `Step.reads` lists all that it reads."""
    stores: frozenset[Store] = frozenset()
    """The distant stores that it reads from."""
    window_bytes: int = 0
    """With a smaller window of read-ahead, its requests would be too small."""


def distant_stores(extents: Iterable[Extent]) -> frozenset[Store]:
    stores = (storage.store_for(e.file) for e in extents if isinstance(e.file, str))
    return frozenset(store for store in stores if store.distant)


class Step(ABC):
    @property
    @abstractmethod
    def nbytes(self) -> int:
        """Roughly how much work it is."""

    def needs(self) -> Needs:
        return Needs()

    def reads(self, budget: int) -> Iterator[Span]:
        """The reads that it will make with `budget` bytes of buffers, in order."""
        return iter(())


class Scan(Step):
    """A step that only reads, and returns a small result. It and its result must pickle."""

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

    def reads(self, budget: int) -> Iterator[Span]:
        size = min(budget // 2, _DISTANT_BLOCK_BYTES if self.needs().stores else _LOCAL_BLOCK_BYTES)
        for start in range(self.start, self.stop, size):
            yield Span(self.source, start, min(size, self.stop - start))


@dataclass(frozen=True)
class Put(Step):
    """Writes given bytes, or bytes rendered from the checksums of the parts of `file`."""

    target: Extent
    data: bytes | Callable[[Mapping[int, int]], bytes]
    file: OutputFile | None = None

    @property
    def nbytes(self) -> int:
        return self.target.size
