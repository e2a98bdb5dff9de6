"""Accounts for the tensors that look like a table's, and are not known to be."""

from __future__ import annotations

from collections.abc import Sequence

from reshard.errors import listing
from reshard.model.checkpoint import Checkpoint
from reshard.model.target import EditedTable, Remarks


def warn_of_unmoved_state(
    source: Checkpoint, tables: Sequence[EditedTable], remarks: Remarks
) -> None:
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for key, tensor in source.others.items():
        by_shape.setdefault(tensor.shape, []).append(key)
    for table in tables:
        old = table.source
        moved = old and not old.layout.topology and (table.row_map or table.shape != old.shape)
        if old and moved and (alike := by_shape.get(old.shape)):
            remarks.warnings.append(
                f"The rows of table {old.name!r} change, but not those of {listing(alike)}, of "
                "the same shape. If that is its optimizer state or a tied weight, name it with "
                "--table too, and give it the same edit."
            )
