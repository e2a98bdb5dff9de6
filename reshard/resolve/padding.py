"""Holds layouts that the user typed against the stored rows.

No id leads to a table's padding, so its slots keep their initial value there. A trained row in
what a layout calls padding shows that the layout is wrong.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from reshard.engine.reader import Reader
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.tensor import Array, Tensor
from reshard.remarks import Remark
from reshard.remarks.layouts import TRAINED_PADDING, TYPED_LAYOUTS
from reshard.units import MIB

_MOST_ROWS = 16_384
_MOST_DECODED_BYTES = 256 * MIB


def check_typed_layouts(checkpoint: Checkpoint, flag: str) -> list[Remark]:
    """Returns the assumption that `flag` is right, and a warning if the slots contradict it."""
    tables = [table for table in checkpoint.tables if table.layout.topology]
    if not (checkpoint.used_given_layouts and tables):
        return []
    paddings = dict(_read_padding(tables))
    read = sum(map(len, paddings.values()))
    topologies = " and ".join(dict.fromkeys(str(table.layout.topology) for table in tables))
    remarks = [TYPED_LAYOUTS(path=checkpoint.path, flag=flag, topology=topologies, rows=read)]
    trained = {
        table: count for table, cells in paddings.items() if (count := _count_trained(cells))
    }
    if trained:
        names, rows = [table.name for table in trained], sum(trained.values())
        remarks.append(TRAINED_PADDING(tables=names, rows=rows, path=checkpoint.path, flag=flag))
    return remarks


def _read_padding(tables: Sequence[Table]) -> Iterator[tuple[Table, Array]]:
    """Yields the first padding rows of one slot of each table. A step trains all slots alike."""
    by_slot: dict[Tensor, list[Table]] = {}
    for table in tables:
        # A slot that is kept elsewhere may be an average of the weights, whose padding is random.
        if own := [slot for slot in table.slots if slot not in table.external_slots]:
            by_slot.setdefault(table.tensors[own[0]], []).append(table)
    rows_per_table = max(1, _MOST_ROWS // len(tables))
    with Reader() as reader:
        for tensor, members in by_slot.items():
            places = [_padding_rows(table, rows_per_table) for table in members]
            if tensor.packed:
                # Reading a compressed row means decoding all that precedes it.
                reach = _MOST_DECODED_BYTES // len(by_slot) // max(1, tensor.row_bytes)
                places = [rows[rows < reach] for rows in places]
            cells = reader.take(tensor, np.concatenate(places))
            parts = np.split(cells, np.cumsum([len(rows) for rows in places])[:-1])
            for table, part in zip(members, parts, strict=True):
                yield table, part[:, : table.layout.shape[1]]


def _padding_rows(table: Table, most: int) -> Array:
    """Returns the stack rows of the ids that would follow the table's last."""
    first, stop = table.layout.shape[0], table.layout.padded_shape[0]
    return table.layout.locate(np.arange(first, min(stop, first + most)))


def _count_trained(cells: Array) -> int:
    """Counts the rows that differ from the commonest value, since a job chooses its own."""
    if not cells.size:
        return 0
    # Comparing bits makes NaN, with which some tools pad, equal to itself.
    bits = cells.view(f"u{cells.itemsize}")
    values, counts = np.unique(bits, return_counts=True)
    return int((bits != values[counts.argmax()]).any(axis=1).sum())
