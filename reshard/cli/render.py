"""Reports as text."""

from __future__ import annotations

from collections.abc import Sequence

from reshard.api.reports import Conversion, Inspection, StackSummary
from reshard.cli.terminal import say, say_table
from reshard.compare.checkpoints import Verification
from reshard.layout.table import TableLayout
from reshard.units import format_size

_MOST_ROWS = 60
_PICTURED_CORES = 16
_PICTURED_TABLES = 8
_PICTURED_STACKS = 6


def _shape(shape: Sequence[int]) -> str:
    return " x ".join(f"{size:,}" for size in shape) or "scalar"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def _table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    if rows:
        say()
        say_table(headings, rows[:_MOST_ROWS])
    if len(rows) > _MOST_ROWS:
        say(f"... and {len(rows) - _MOST_ROWS:,} more; --json lists them all.")


def _stacks(heading: str, stacks: Sequence[StackSummary]) -> None:
    several = len({stack.embedding for stack in stacks}) > 1
    rows = [
        (
            f"{stack.embedding}:" * several + _shorten(stack.name),
            len(stack.tables),
            _shape(stack.shape),
            f"{stack.devices} x {stack.cores_per_device}" if stack.devices else "unsharded",
            format_size(stack.bytes_per_device),
            f"{stack.padding_bytes / max(1, stack.bytes):.1%}",
        )
        for stack in stacks
    ]
    _table((heading, "Tables", "Shape", "Devices x cores", "Per device", "Padding"), rows)


def _shorten(name: str) -> str:
    return name if len(name) <= 60 else f"{name[:57]}..."


def inspection(report: Inspection, stacks: Sequence[Sequence[TableLayout]]) -> None:
    say(report.path)
    say(
        f"{report.format} format, {format_size(report.bytes)}: "
        f"{_count(len(report.tables), 'table')}, {_count(len(report.tensors), 'other tensor')}"
    )
    _table(
        ("Table", "Shape", "Dtype", "Slots", "Embedding"),
        [
            (t.name, _shape(t.shape), t.dtype, ", ".join(t.slots), t.embedding)
            for t in report.tables
        ],
    )
    _stacks("Stack", [stack for stack in report.stacks if stack.devices])
    for layouts in stacks[:_PICTURED_STACKS]:
        _picture(layouts)
    tensors = sorted(report.tensors, key=lambda tensor: len(tensor.shape) != 2)
    _table(("Other tensor", "Shape", "Dtype"), [(t.key, _shape(t.shape), t.dtype) for t in tensors])


def _picture(layouts: Sequence[TableLayout]) -> None:
    """The id of each table's first row on each core, with a bar between devices."""
    first = layouts[0]
    assert first.topology
    per_device, shown = first.topology.cores_per_device, min(first.cores, _PICTURED_CORES)
    rows = {"core": list(range(shown))}
    for at in layouts[:_PICTURED_TABLES]:
        label = f"{_shorten(at.name)} @{at.offset}"
        rows[label] = [(core - at.rotation) % at.cores for core in range(shown)]
    width, label_width = len(str(first.cores - 1)), max(map(len, rows))
    say()
    say(
        f"Stack {_shorten(first.stack)}: first row id on each core; the next is {first.cores} later"
    )
    for label, cells in rows.items():
        devices = [cells[start : start + per_device] for start in range(0, shown, per_device)]
        line = " | ".join(" ".join(f"{cell:>{width}}" for cell in device) for device in devices)
        say(f"  {label:<{label_width}} | {line} |{' ...' * (shown < first.cores)}")
    if len(layouts) > _PICTURED_TABLES:
        say(f"  ... and {_count(len(layouts) - _PICTURED_TABLES, 'more table')}")


def conversion(report: Conversion) -> None:
    say(f"{report.source} -> {report.destination} ({report.format})")
    _stacks("Before", report.stacks_before)
    _stacks("After", report.stacks_after)
    for heading, lines in ("Changes", report.changes), ("Assumed", report.assumptions):
        if lines:
            say()
            say(f"{heading}:")
        for line in lines:
            say(f"  - {line}")
    say()
    size = format_size(report.bytes_to_move)
    if report.dry_run:
        scratch = f", through {format_size(report.scratch_bytes)} of scratch files"
        say(
            f"Would move {size}{scratch * bool(report.scratch_bytes)}, with "
            f"{_count(report.workers, 'worker')} in {format_size(report.memory)} of memory. "
            "Nothing was written."
        )
    else:
        reused = f", of which {format_size(report.bytes_reused)} were already there"
        say(f"Wrote {size} in {report.seconds:.2f} s{reused * bool(report.bytes_reused)}.")
    if report.verification is not None:
        verification(report.verification)


def verification(report: Verification) -> None:
    checked = f"{format_size(report.bytes_checked)} match their checksums"
    if len(report.paths) == 1:
        say(f"OK: {report.paths[0]}: {checked}.")
    elif report.ok:
        say(
            f"Equal: {_count(report.tables_compared, 'table')} with their slots, and "
            f"{_count(report.tensors_compared, 'other tensor')}, bit for bit. {checked}."
        )
    else:
        say(f"Different: {report.paths[0]} and {report.paths[1]}")
        for difference in report.differences[:_MOST_ROWS]:
            say(f"  - {difference.message}")
