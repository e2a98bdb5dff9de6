"""Measures the error of quantized tables whose rows this run has not written itself."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from reshard.compare.differences import RowComparison, compare_tables
from reshard.compare.rows import edited_rows
from reshard.compare.scans import RowScan, run_scans
from reshard.engine.reader import Reader
from reshard.engine.run import Resources
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.quantizers import RoundingError
from reshard.model.target import EditedTable


@dataclass(frozen=True, eq=False, kw_only=True)
class _Rounding(RowScan):
    """Its sides are those of the table's comparison: any source, and the result."""

    table: EditedTable

    def visit(self, reader: Reader, ids: range) -> RoundingError:
        assert self.table.coding
        source = self.sides[0] if len(self.sides) > 1 else None
        rows = edited_rows(reader, self.table, PARAMETERS, source, ids)
        self.sides[-1].read(reader, ids)
        quantizer = self.table.coding.quantizer
        return RoundingError.of(quantizer, quantizer.encode(rows), rows)

    def merge(self, first: RoundingError, second: RoundingError) -> RoundingError:
        return first.plus(second)


def measure(
    tables: Sequence[EditedTable], result: Sequence[Table], resources: Resources
) -> dict[str, RoundingError]:
    """Returns the error of each table, by its full name."""
    scans = [
        _Rounding(label=item.label, sides=item.sides, table=item.table)
        for item in compare_tables(tables, result)
        if isinstance(item, RowComparison)
    ]
    errors = run_scans(scans, (), resources)
    return {scan.table.full_name: errors[scan] for scan in scans}
