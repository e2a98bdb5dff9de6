"""The reports of `diff` and `inspect --stats` as text. What is worst is listed first."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from reshard.cli import render
from reshard.cli.render import shorten
from reshard.cli.terminal import say
from reshard.errors import listing
from reshard.units import count

if TYPE_CHECKING:
    from reshard.analysis.changes import Change, SlotChange, TableChange
    from reshard.analysis.stats import SlotStats, TensorStats
    from reshard.api.diffing import Diff, RunDiff, Step
    from reshard.api.inspection import Inspection, TableSummary

_MOST_ROWS = 24
_MOST_TENSORS = 5
_MOST_RESHAPED = 3
_MOST_STEPS = 15
_SHORT_NAME = 24
_TENSOR_KEY = 40
_STATS = "NaN", "Infinite", "RMS", "Min", "Max"


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:.3g}"


def _table(headings: Sequence[str], groups: Sequence[Sequence[Sequence[str]]]) -> None:
    """Prints groups of rows, each for one table and its slots, whole or not at all."""
    shown = groups[: max(1, _MOST_ROWS // max(map(len, groups), default=1))]
    rows = [row for group in shown for row in group]
    render.table(headings, rows, len(rows))
    if more := len(groups) - len(shown):
        say(f"... and {count(more, 'more table')}; {render.PICK_SOME}.")


def stats(report: Inspection) -> None:
    render.inspection(report, brief=True)
    tables = sorted(report.tables, key=_is_sound)
    _table(("Values of", *_STATS, "Untouched, at most"), [*map(_stats_rows, tables)])
    followers = [follower for table in report.tables for follower in table.followers]
    dense = {each.key: each.stats for each in (*followers, *report.tensors) if each.stats}
    keys = sorted(dense, key=lambda key: (not _is_faulty(dense[key]), -(dense[key].rms or 0)))
    rows = [
        [
            shorten(key, _TENSOR_KEY),
            f"{dense[key].nan:,}",
            f"{dense[key].inf:,}",
            *_sizes(dense[key]),
        ]
        for key in keys
    ]
    render.table(("Other tensor", *_STATS), rows, _MOST_TENSORS)
    render.remarks(report.remarks)


def _is_faulty(part: TensorStats) -> bool:
    return bool(part.nan or part.inf)


def _is_sound(table: TableSummary) -> bool:
    assert table.stats
    return not any(map(_is_faulty, (table.stats, *table.stats.slots.values())))


def _stats_rows(table: TableSummary) -> list[list[str]]:
    assert table.stats
    share, untouched = "unknown", table.stats.untouched_rows
    if untouched is not None:
        share = f"{untouched:,} ({untouched / max(1, table.shape[0]):.1%})"
    slots = [[f"  {slot}", *_stats_cells(part), ""] for slot, part in table.stats.slots.items()]
    return [[shorten(table.name), *_stats_cells(table.stats), share], *slots]


def _stats_cells(part: SlotStats) -> list[str]:
    counts = [(part.nan, part.nan_rows), (part.inf, part.inf_rows)]
    found = [f"{cells:,} (from row {rows[0]})" if cells else "0" for cells, rows in counts]
    return [*found, *_sizes(part)]


def _sizes(part: TensorStats) -> list[str]:
    return [*map(_number, (part.rms, part.min, part.max))]


def diff(report: Diff) -> None:
    say(f"{report.paths[0]} -> {report.paths[1]}")
    tables = sorted(report.tables, key=lambda t: (not t.is_equal, _urgency(t)), reverse=True)
    headings = "Table", "Rows changed", "Largest change", "Relative", "Rows moved most"
    _table(headings, [*map(_change_rows, tables)])
    moved = sorted((t for t in report.tensors if not t.is_equal), key=_urgency, reverse=True)
    rows = [[shorten(tensor.key, _TENSOR_KEY), *_change_cells(tensor)] for tensor in moved]
    render.table(("Other tensor", "Largest change", "Relative"), rows, _MOST_TENSORS)
    say()
    reshaped = [table for table in tables if table.shapes[0] != table.shapes[1]]
    for table in reshaped[:_MOST_RESHAPED]:
        before, after = map(render.shape, table.shapes)
        say(f"Table {table.name!r} went from {before} to {after}. What both have is compared.")
    if more := reshaped[_MOST_RESHAPED:]:
        say(f"The shape of {count(len(more), 'more table')} changed.")
    for table in [t for t in tables if t.ids_only_in_a or t.ids_only_in_b][:_MOST_RESHAPED]:
        lost, gained = count(table.ids_only_in_a, "id"), table.ids_only_in_b
        say(f"Table {table.name!r} lost {lost}, and gained {gained:,}.")
    for path, names in zip(report.paths, (report.only_in_a, report.only_in_b), strict=True):
        if names:
            say(f"Only in {path}: {listing(names)}.")
    changed = sum(not table.is_equal for table in tables)
    verdict = "Different" if not report.equal else "Equal tables" if moved else "Equal"
    say(f"{verdict}: {changed:,} of {len(tables):,} compared tables changed, counting their slots.")
    if report.tensors:
        say(f"{len(moved):,} of {count(len(report.tensors), 'other tensor')} changed.")


def _urgency(part: Change) -> tuple[bool, float]:
    return bool(part.not_finite_changes), part.relative_change or 0


def _change_cells(part: Change) -> list[str]:
    lost = f", and {part.not_finite_changes:,} not finite" if part.not_finite_changes else ""
    return [_number(part.max_abs_change) + lost, _number(part.relative_change)]


def _change_rows(table: TableChange) -> list[list[str]]:
    slots: Mapping[str, SlotChange] = {f"  {slot}": part for slot, part in table.slots.items()}
    return [
        [
            label,
            f"{part.rows_changed:,} ({_share_of_rows(table, part)})",
            *_change_cells(part),
            ", ".join(str(moved.row) for moved in part.moved_most[:3]),
        ]
        for label, part in ((shorten(table.name), table), *slots.items())
    ]


def _share_of_rows(table: TableChange, part: SlotChange) -> str:
    return f"{part.rows_changed / max(1, min(shape[0] for shape in table.shapes)):.1%}"


def run(report: RunDiff) -> None:
    """Prints a line for each step, about the table that stands out most at that step."""

    def times_usual(table: TableChange) -> float:
        return (table.relative_change or 0) / (report.usual_changes[table.name] or 1)

    def notability(table: TableChange) -> tuple[bool, float]:
        parts = table, *table.slots.values()
        return any(part.not_finite_changes for part in parts), times_usual(table)

    steps = report.steps
    say(f"{report.path}: steps {steps[0].previous_step} to {steps[-1].step}")
    notable = [(step, max(step.tables, key=notability)) for step in steps]
    notable.sort(key=lambda pair: (_not_finite_changes(pair[0]) > 0, notability(pair[1])))
    rows = [
        [
            step.step,
            shorten(table.name, _SHORT_NAME),
            _share_of_rows(table, table),
            _number(table.relative_change),
            f"{times_usual(table):,.1f}x",
            _number(max((each.relative_change or 0 for each in step.tensors), default=None)),
            f"{_not_finite_changes(step):,}",
        ]
        for step, table in sorted(notable[-_MOST_STEPS:], key=lambda pair: pair[0].step)
    ]
    headings = "Step", "Table", "Rows", "Relative", "Of median", "Dense", "Not finite"
    render.table(headings, rows, len(rows))
    if more := len(steps) - len(rows):
        say(f"... and {count(more, 'calmer step')}; --json lists them all.")
    say()
    say(
        "Each line has the table that moved most against its own median, the largest relative "
        "change of a dense tensor, and the cells that turned NaN or infinite, or back."
    )


def _not_finite_changes(step: Step) -> int:
    slots = [part for table in step.tables for part in table.slots.values()]
    return sum(part.not_finite_changes for part in (*step.tables, *slots, *step.tensors))
