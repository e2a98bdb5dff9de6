"""Tied weights: tensors that are a table again under another key, as a model's output layer is."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from reshard.engine.reader import Reader
from reshard.model.tensor import Tensor
from reshard.units import KIB, MIB

_SAMPLES, _SAMPLE_BYTES, _BLOCK_BYTES = 8, 16 * KIB, 4 * MIB


def storage_of(tensor: Tensor) -> object:
    """Returns a value that is equal for tensors that are the same cells of the same storage."""
    boxes = tuple((c.start, c.shape, c.extent.address, c.skip, c.strides) for c in tensor.chunks)
    return (tensor.dtype, boxes) if boxes else tensor.key


def find_copies(
    tables: Iterable[Tensor], candidates: Mapping[str, Tensor], hinted: Callable[[str, str], bool]
) -> dict[str, list[str]]:
    """Returns the keys among `candidates` that are tied to each table, by the table's key.

    Shared storage proves a tie. A format that cannot share stores the cells twice, but so does a
    frozen copy of the model, so equal cells count only where `hinted(other, table)` holds. Just a
    sample of them is read here. Whatever overwrites such a copy must call `same_cells` first.
    """
    by_storage: dict[object, list[str]] = {}
    by_kind: dict[object, list[str]] = {}
    for key, tensor in candidates.items():
        by_storage.setdefault(storage_of(tensor), []).append(key)
        by_kind.setdefault((tensor.dtype, tensor.shape), []).append(key)
    found, taken = {}, set[str]()
    for table in tables:
        copies = [other for other in by_storage.get(storage_of(table), ()) if other != table.key]
        for other in by_kind.get((table.dtype, table.shape), ()):
            is_new = other not in (table.key, *copies)
            if is_new and hinted(other, table.key) and _same_sample(table, candidates[other]):
                copies.append(other)
        found[table.key] = [copy for copy in copies if copy not in taken]
        taken.update(copies)
    return found


def same_cells(first: Tensor, second: Tensor) -> bool:
    """Tells whether tensors of one shape and dtype are equal. Stops at the first difference."""
    step = _rows_in(_BLOCK_BYTES, first)
    shared = storage_of(first) == storage_of(second)
    return shared or _same_rows(first, second, range(0, first.shape[0], step), step)


def _same_sample(first: Tensor, second: Tensor) -> bool:
    """Compares the first rows, the last rows, and some that are spread evenly between them."""
    size = _rows_in(_SAMPLE_BYTES, first)
    last = max(0, first.shape[0] - size)
    starts = {last * number // (_SAMPLES - 1) for number in range(_SAMPLES)}
    return _same_rows(first, second, sorted(starts), size)


def _rows_in(size: int, tensor: Tensor) -> int:
    return max(1, size // max(1, tensor.row_bytes))


def _same_rows(first: Tensor, second: Tensor, starts: Iterable[int], size: int) -> bool:
    with Reader() as reader:
        for start in starts:
            stop = min(start + size, first.shape[0])
            if not np.array_equal(
                reader.rows(first, start, stop), reader.rows(second, start, stop)
            ):
                return False
    return True
