"""The reports of `diff` and `inspect --stats` as text. The worst tables are listed first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from reshard.cli import render
from reshard.cli.render import shorten
from reshard.cli.terminal import count, say
from reshard.errors import listing

if TYPE_CHECKING:
    from reshard.analysis.changes import SlotChange, TableChange
    from reshard.analysis.stats import SlotStats
    from reshard.api.health import Diff
    from reshard.api.reports import Inspection

_MOST_ROWS = 24
_MOST_RESHAPED = 3


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _table(headings: Sequence[str], groups: Sequence[Sequence[Sequence[str]]]) -> None:
    """Each group is the rows of one table and its slots, and is shown whole or not at all."""
    shown = groups[: max(1, _MOST_ROWS // max(map(len, groups), default=1))]
    rows = [row for group in shown for row in group]
    render.table(headings, rows, len(rows))
    if more := len(groups) - len(shown):
        say(f"... and {count(more, 'more table')}; {render.PICK_SOME}.")


def stats(report: Inspection) -> None:
    render.inspection(report, brief=True)
    sound: list[list[list[str]]] = []
    faulty: list[list[list[str]]] = []
    for table in report.tables:
        assert table.stats
        untouched, slots = table.stats.untouched_rows, table.stats.slots
        share = "unknown"
        if untouched is not None:
            share = f"{untouched:,} ({untouched / max(1, table.shape[0]):.1%})"
        rows = [[shorten(table.name), *_stats_cells(table.stats), share]]
        rows += [[f"  {slot}", *_stats_cells(part), ""] for slot, part in slots.items()]
        is_faulty = any(part.nan or part.inf for part in (table.stats, *slots.values()))
        (faulty if is_faulty else sound).append(rows)
    _table(("Values of", "NaN", "Infinite", "RMS", "Min", "Max", "Untouched rows"), faulty + sound)


def _stats_cells(part: SlotStats) -> list[str]:
    counts = [(part.nan, part.nan_rows), (part.inf, part.inf_rows)]
    found = [f"{cells:,} (from row {rows[0]})" if cells else "0" for cells, rows in counts]
    return [*found, *map(_number, (part.rms, part.min, part.max))]


def diff(report: Diff) -> None:
    say(f"{report.paths[0]} -> {report.paths[1]}")
    tables = sorted(report.tables, key=_urgency, reverse=True)
    headings = "Table", "Rows changed", "Largest change", "Relative", "Rows moved most"
    _table(headings, [*map(_change_rows, tables)])
    say()
    reshaped = [table for table in tables if table.shapes[0] != table.shapes[1]]
    for table in reshaped[:_MOST_RESHAPED]:
        say(_reshaped(table))
    if more := reshaped[_MOST_RESHAPED:]:
        say(f"So did {count(len(more), 'more table')}.")
    for path, names in zip(report.paths, (report.only_in_a, report.only_in_b), strict=True):
        if names:
            say(f"Only in {path}: {listing(names)}.")
    changed = sum(not table.is_equal for table in tables)
    verdict = "Equal" if report.equal else "Different"
    say(f"{verdict}: {changed:,} of {len(tables):,} compared tables changed, counting their slots.")


def _reshaped(table: TableChange) -> str:
    before, after = (f"{rows:,} x {width}" for rows, width in table.shapes)
    return f"Table {table.name!r} went from {before} to {after}. What both have is compared."


def _urgency(table: TableChange) -> tuple[bool, bool, float]:
    return bool(table.not_finite_changes), not table.is_equal, table.relative_change or 0


def _change_rows(table: TableChange) -> list[list[str]]:
    rows = max(1, min(shape[0] for shape in table.shapes))
    slots: Mapping[str, SlotChange] = {f"  {slot}": part for slot, part in table.slots.items()}
    return [
        [
            label,
            f"{part.rows_changed:,} ({part.rows_changed / rows:.1%})",
            _number(part.max_abs_change)
            + f", and {part.not_finite_changes:,} not finite" * bool(part.not_finite_changes),
            _number(part.relative_change),
            ", ".join(str(moved.row) for moved in part.moved_most[:3]),
        ]
        for label, part in ((shorten(table.name), table), *slots.items())
    ]
