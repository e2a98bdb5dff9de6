"""The steps of a shuffle's passes through scratch files. `plan.shuffling` explains the passes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from reshard.layout.table import TableLayout
from reshard.model.tensor import Tensor
from reshard.plan.steps import ExtentSpan, Ids, Needs, Picks, Step
from reshard.units import MIB, ceil_div

_NEGLIGIBLE_BYTES = MIB


def may_be_shuffled(tensor: Tensor, layout: TableLayout) -> bool:
    """Returns whether a table is so large that reading it again and again would matter."""
    read = tensor.nbytes if tensor.packed else layout.padded_shape[0] * tensor.row_bytes
    return read > _NEGLIGIBLE_BYTES


@dataclass(frozen=True, eq=False)
class Runs:
    """Runs of consecutive rows of a scratch tensor, which are read as if laid end to end."""

    tensor: Tensor
    starts: Ids
    counts: Ids

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    def part(self, start: int, stop: int) -> Runs:
        """Returns the runs that hold rows [start, stop) of these."""
        ends = np.cumsum(self.counts)
        firsts = ends - self.counts
        tops, bottoms = np.clip(firsts, start, stop), np.clip(ends, start, stop)
        kept = tops < bottoms
        return Runs(self.tensor, (self.starts + tops - firsts)[kept], (bottoms - tops)[kept])


@dataclass(frozen=True, eq=False)
class Reply:
    """Where the passes leave the rows that one request asked for."""

    rows: Runs
    """The rows, grouped by the region that they came from."""
    places: Runs
    """For each pick, its place among `rows`. A pick of no row has a place beyond the last."""


@dataclass(frozen=True)
class Blocks:
    """Numbers a table's stored rows core by core, and cuts them into blocks that fit in memory."""

    layout: TableLayout
    rows: int
    """How many numbers a block has."""
    per_core: int
    """How many numbers a core has. It exceeds the core's rows if no block may span two cores."""

    @property
    def count(self) -> int:
        return ceil_div(self.per_core * self.layout.cores, self.rows)

    def numbers(self, positions: Ids, absent: int) -> Ids:
        """Returns the number of each of these rows of the stack, and `absent` for each -1."""
        numbers = positions // self.layout.stack_rows_per_core
        numbers *= self.per_core - self.layout.stack_rows_per_core
        numbers += positions
        numbers -= self.layout.offset
        numbers[positions < 0] = absent
        return numbers

    def stack_rows(self, block: int) -> Iterator[range]:
        """Yields the rows of the stack that a block holds, in the order of their numbers."""
        layout, first = self.layout, block * self.rows
        cores = min(layout.cores, ceil_div(first + self.rows, self.per_core))
        for core in range(first // self.per_core, cores):
            top = max(0, first - core * self.per_core)
            bottom = min(layout.rows_per_core, first + self.rows - core * self.per_core)
            base = core * layout.stack_rows_per_core + layout.offset
            if top < bottom:
                yield range(base + top, base + bottom)


@dataclass(frozen=True, eq=False, kw_only=True)
class ShuffleStep(Step):
    """Writes `height` rows of a scratch tensor, from front to back."""

    height: int
    wanted_bytes: int
    target: ExtentSpan | None = None
    """Where those rows go. It is None if there are none."""

    @property
    def nbytes(self) -> int:
        return self.target.size if self.target else 0

    def needs(self) -> Needs:
        return Needs(foreseeable=False, wanted_bytes=self.wanted_bytes)


@dataclass(frozen=True, eq=False, kw_only=True)
class Sort(ShuffleStep):
    """Sorts requests by region. Writes the places of each request, then the keys of each region.

    A key is the number of a row within its region.
    """

    requests: Sequence[Picks | Runs]
    """A consumer's picks, or the keys of the region that is being cut into smaller ones."""
    counts: Ids
    """How many rows each request wants of each region."""
    blocks: Blocks
    region_rows: int
    dtype: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Gather(ShuffleStep):
    """Reads one block of the table, and writes the row that each key names."""

    tensor: Tensor
    stack_rows: Sequence[range]
    keys: Runs
    checks: bool

    def compressed_rows(self) -> Sequence[tuple[Tensor, range]]:
        return [(self.tensor, rows) for rows in self.stack_rows] if self.tensor.packed else ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Merge(ShuffleStep):
    """Writes the rows of a reply in the order in which they were asked for."""

    reply: Reply
