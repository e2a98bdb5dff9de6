"""Presents a dense tensor as bytes to copy or, if its cells change, as a plain table to move."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from reshard.engine.reader import Reader
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Table
from reshard.model.output import Copy, NewTensor, Rows
from reshard.model.target import EditedTable, Initializer, SlotSource, Stack
from reshard.model.tensor import Chunk, Extent, Memory, Tensor, as_matrix, numpy_dtype


@dataclass(frozen=True)
class DenseMove:
    """The cells of `source` on their way to `key`, as `dtype` and multiplied by `scale`."""

    key: str
    source: Tensor
    dtype: str
    scale: float = 1.0

    @cached_property
    def table(self) -> EditedTable | None:
        """The new tensor as a plain table, or None if the stored bytes are just right."""
        source, chunks = self.source, self.source.chunks
        is_whole = len(chunks) == 1 and (not source.itemsize or source.fills_extent(chunks[0]))
        if not chunks or (is_whole and self.dtype == source.dtype and self.scale == 1):
            return None
        old = Table.viewing(self.key, source, source.shape[-1] if source.shape[1:] else 1)
        cells = SlotSource(
            old.tensors[PARAMETERS], self.dtype, Initializer("constant"), scale=self.scale
        )
        return EditedTable("dense", self.key, old.shape, old, old.shape[0], {PARAMETERS: cells})

    @cached_property
    def stack(self) -> Stack | None:
        if self.table is None:
            return None
        return Stack("dense", [(self.table, TableLayout.unsharded(self.key, self.table.shape))])

    @property
    def new_tensor(self) -> NewTensor:
        if self.stack:
            (matrix,) = self.stack.matrices
            return NewTensor(self.source.shape, self.dtype, Rows(matrix, 0, matrix.shape[0]))
        nothing = Extent(Memory(self.key, np.empty(0)), 0, 0)
        extent = next((chunk.extent for chunk in self.source.chunks), nothing)
        return NewTensor(self.source.shape, self.dtype, Copy(extent))


def transposed(matrix: Tensor) -> Tensor:
    """Returns a view of a matrix with its axes swapped."""
    chunks = (
        Chunk(c.start[::-1], c.shape[::-1], c.extent, c.skip, matrix.strides_of(c)[::-1])
        for c in matrix.chunks
    )
    in_order = sorted(chunks, key=lambda chunk: chunk.start)
    return replace(matrix, shape=matrix.shape[::-1], chunks=tuple(in_order))


def read_number(tensor: Tensor) -> float:
    """Returns the value of a tensor that has one cell."""
    with Reader() as reader:
        cell = reader.rows(as_matrix(tensor, 1), 0, 1)
    return float(cell.view(numpy_dtype(tensor.dtype))[0, 0])
