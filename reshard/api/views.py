"""`reshard.open`: tables and other tensors as arrays that are read on demand."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from typing_extensions import Self

from reshard.api.keywords import Pairs, make_request, suggesting_keywords
from reshard.compare.rows import stored_rows
from reshard.engine.reader import Reader, flat
from reshard.errors import RefusedError, suggestion
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import Shape
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.names import Names
from reshard.model.tensor import Array, Tensor, as_matrix, numpy_dtype
from reshard.resolve.ownership import find_tensor
from reshard.resolve.sources import read_checkpoint
from reshard.storage import PathLike


class NoSuchTable(RefusedError, KeyError):
    __str__ = RefusedError.__str__


class NoSuchRow(RefusedError, IndexError):
    pass


class TableView:
    """A logical table or slot. Indexing reads only the rows asked for, and checks no checksum."""

    def __init__(self, table: Table, slot: str = PARAMETERS) -> None:
        self._table, self._slot = table, slot

    @property
    def shape(self) -> Shape:
        return self._table.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        stored = self._table.tensors[self._slot].dtype
        return numpy_dtype("float32" if self._table.quantizer else stored)

    @property
    def slots(self) -> dict[str, TableView]:
        names = self._table.slots if self._slot == PARAMETERS else []
        return {slot: TableView(self._table, slot) for slot in names}

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: Any) -> Array:
        rows, *columns = index if isinstance(index, tuple) else (index,)
        ids = self._ids(slice(None) if rows is Ellipsis else rows)
        with Reader() as reader:
            found = stored_rows(reader, self._table, self._slot, ids.reshape(-1))
        whole = np.ascontiguousarray(found).reshape(*ids.shape, self.shape[1])
        if rows is Ellipsis or isinstance(rows, slice):
            return whole[(rows if rows is Ellipsis else slice(None), *columns)]
        # Index arrays for rows and for columns pair up, as in NumPy.
        return whole[(*np.indices(ids.shape, sparse=True), *columns)] if columns else whole

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self[:], dtype)

    def __repr__(self) -> str:
        slot = "" if self._slot == PARAMETERS else f" slot {self._slot!r}"
        return f"<table {self._table.name!r}{slot}: {self.dtype}{list(self.shape)}>"

    def _ids(self, rows: Any) -> Array:
        count = len(self)
        if isinstance(rows, slice):
            return np.arange(*rows.indices(count))
        ids = np.asarray(rows)
        if ids.dtype == bool and ids.shape == (count,):
            return np.flatnonzero(ids)
        if ids.size and ids.dtype.kind not in "iuO":
            raise NoSuchRow(f"Rows are picked by integers, a slice or a mask, not by {ids.dtype}.")
        for row in (ids.min(), ids.max()) if ids.size else ():
            if not -count <= operator.index(row) < count:
                raise NoSuchRow(f"Table {self._table.name!r} has {count:,} rows, so no row {row}.")
        return np.asarray(ids.astype(np.int64) % max(1, count))


class _Tables(Mapping[str, TableView]):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._names = Names(checkpoint.tables)

    def __getitem__(self, label: str) -> TableView:
        try:
            return TableView(self._names.find(label, "tables"))
        except RefusedError as error:
            raise NoSuchTable(str(error), code=error.code) from None

    def __iter__(self) -> Iterator[str]:
        return iter(self._names.by_label)

    def __len__(self) -> int:
        return len(self._names.by_label)

    def __repr__(self) -> str:
        return repr(dict(self))


class TensorView:
    """A tensor that is no table or slot. Indexing reads only the entries of its first axis that
    are asked for, and checks no checksum."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self._tensor.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        tensor = self._tensor
        with contextlib.suppress(TypeError, AttributeError):
            if tensor.itemsize:
                return numpy_dtype(tensor.dtype)
        raise RefusedError(f"Tensor {tensor.key!r} holds {tensor.dtype}, which NumPy cannot.")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"Tensor {self._tensor.key!r} is a scalar, and has no length.")
        return self.shape[0]

    def __getitem__(self, index: Any) -> Array:
        first, *rest = (index if isinstance(index, tuple) else (index,)) or (Ellipsis,)
        is_simple = isinstance(first, slice | int | np.integer) and not isinstance(first, bool)
        if not (self.shape and is_simple):
            return np.asarray(np.asarray(self)[index])
        picked: range | int = range(len(self))[first]
        rows = picked if isinstance(picked, range) else range(picked, picked + 1)
        cells = np.empty((len(rows), *self.shape[1:]), self.dtype)
        if cells.size:
            with Reader() as reader:
                cells = reader.take(self._tensor, np.arange(rows.start, rows.stop, rows.step))
        within: Any = (slice(None) if isinstance(first, slice) else 0, *rest)
        return np.asarray(cells[within])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        cells = np.empty(self.shape, self.dtype)
        with Reader() as reader:
            reader.read_runs(
                self._tensor if self.shape else as_matrix(self._tensor, 1),
                [(0, flat(cells))] if cells.size else [],
            )
        return np.asarray(cells, dtype)

    def __repr__(self) -> str:
        return f"<tensor {self._tensor.key!r}: {self._tensor.dtype}{list(self.shape)}>"


class _Tensors(Mapping[str, TensorView]):
    def __init__(self, checkpoint: Checkpoint) -> None:
        settings = (tensor for table in checkpoint.tables for tensor in table.settings.values())
        self._tensors = {**checkpoint.outside_stacks, **{tensor.key: tensor for tensor in settings}}

    def __getitem__(self, key: str) -> TensorView:
        if tensor := find_tensor(key, self._tensors):
            return TensorView(tensor)
        raise NoSuchTable(
            f"There is no tensor {key!r} outside the tables. {suggestion(key, self._tensors)}",
            code="unknown-tensor",
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def __repr__(self) -> str:
        return repr(dict(self))


class CheckpointView:
    """Holds no file open between reads, so the `with` block is optional."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        checkpoint.require_readable()
        self.path, self.format = checkpoint.path, checkpoint.format
        self.tables: Mapping[str, TableView] = _Tables(checkpoint)
        self.tensors: Mapping[str, TensorView] = _Tensors(checkpoint)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<{self.format} checkpoint {self.path}: {list(self.tables)}>"


@suggesting_keywords
def open(
    src: PathLike,
    *,
    table: Pairs[str] = None,
    slot: Pairs[str] = None,
    source_layouts: PathLike | None = None,
) -> CheckpointView:
    """Opens a checkpoint of any format and layout. Only its metadata is read.

    `table`, `slot` and `source_layouts` say where tables are, as for `convert`.
    """
    return CheckpointView(read_checkpoint(src, make_request(locals()).reading))
