"""Reports as text. Each fits a screen or two however many tables there are."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from reshard.api.reports import Conversion, QuantizedTable, StackSummary
from reshard.cli.terminal import condense, say, say_table
from reshard.model.history import Origin
from reshard.remarks import Remark, core
from reshard.units import count, format_size

if TYPE_CHECKING:
    from reshard.api.inspection import Inspection, TableSummary
    from reshard.compare.checkpoints import Verification

_MOST_TABLES = 30
_MOST_STACKS = 5
_FEW = 5
_MOST_ORIGINS = 2
_MOST_EDITS = 3
_MOST_TENSORS = 10
_MOST_SENTENCES = 10
_TABLE_NAME, STACK_NAME = 60, 24
_PICTURED_CORES = 16
_PICTURED_TABLES = 8
_THE_REST = "--json lists them all"
PICK_SOME = f"--only GLOB picks some, and {_THE_REST}"


def shorten(name: str, longest: int = _TABLE_NAME) -> str:
    return core.shorten(name, longest)


def shape(sizes: Sequence[int]) -> str:
    return " x ".join(f"{size:,}" for size in sizes) or "scalar"


def table(
    headings: Sequence[str], rows: Sequence[Sequence[object]], most: int, rest: str = _THE_REST
) -> None:
    if rows:
        say()
        say_table(headings, rows[:most])
    if len(rows) > most:
        say(f"... and {len(rows) - most:,} more; {rest}.")


def _list(heading: str, sentences: Sequence[str]) -> None:
    if sentences:
        say()
        say(heading)
    for sentence in sentences[:_MOST_SENTENCES]:
        say(f"  - {sentence}", indent=4)
    if len(sentences) > _MOST_SENTENCES:
        say(f"  ... and {len(sentences) - _MOST_SENTENCES:,} more; {_THE_REST}.")


def remarks(every: Sequence[Remark]) -> None:
    """Prints the changes and the assumptions. The warnings go to standard error."""
    is_shortened = False
    for level, heading in ("change", "Changes:"), ("assumption", "Assumed:"):
        chosen = [remark for remark in every if remark.level == level]
        lines = condense(chosen)
        _list(heading, lines)
        is_shortened |= set(lines) != {remark.message for remark in chosen}
    if is_shortened:
        say("Repeats are shortened here; --json has every sentence whole.")


def _stacks(heading: str, stacks: Sequence[StackSummary], with_limits: bool = False) -> None:
    stacks = sorted(stacks, key=lambda stack: -stack.bytes)
    several = len({stack.embedding for stack in stacks}) > 1
    rows = [
        (
            (f"{stack.embedding}:" if several else "") + shorten(stack.name, STACK_NAME),
            len(stack.tables),
            shape(stack.shape),
            f"{stack.devices} x {stack.cores_per_device}" if stack.devices else "unsharded",
            format_size(stack.bytes_per_device),
            f"{stack.padding_bytes / max(1, stack.bytes):.1%}",
        )
        for stack in stacks
    ]
    table((heading, "Tables", "Shape", "Cores", "Per device", "Padding"), rows, _MOST_STACKS)
    limits = [
        (row[0], stack.max_ids_per_partition, stack.max_unique_ids_per_partition)
        for row, stack in zip(rows, stacks, strict=True)
        if stack.max_ids_per_partition is not None
    ]
    headings = ("Id limits", "max_ids_per_partition", "max_unique_ids_per_partition")
    table(headings, limits if with_limits else [], _MOST_STACKS)


def _quantized(tables: Sequence[QuantizedTable]) -> None:
    """Prints the size and the error of each table, with the largest errors first."""
    rows = [
        (
            shorten(each.table, STACK_NAME),
            format_size(each.bytes),
            f"{each.bytes / max(1, each.float32_bytes):.1%}",
            *("-" if e is None else f"{e:.3g}" for e in (each.max_abs_error, each.rms_error)),
        )
        for each in sorted(tables, key=lambda each: -(each.max_abs_error or 0))
    ]
    table(("Quantized", "Size", "Of float32", "Largest error", "RMS error"), rows, _MOST_TENSORS)


def inspection(report: Inspection, brief: bool = False) -> None:
    """Prints the report. With `brief` it shows less, to leave room for the statistics."""
    say(report.path)
    say(
        f"{report.format} format, {format_size(report.bytes)}: "
        f"{count(len(report.tables), 'table')}, {count(len(report.tensors), 'other tensor')}"
    )
    _history([] if brief else report.history)
    homes = list(dict.fromkeys(table.embedding for table in report.tables))
    if len(homes) == 1 and homes[0]:
        say(f"Embedding: {homes[0]}")
    columns = 5 if homes[1:] else 4
    rows = [
        (t.name, shape(t.shape), t.dtype, ", ".join(t.slots), t.embedding)[:columns]
        for t in report.tables
    ]
    headings = ("Table", "Shape", "Dtype", "Slots", "Embedding")[:columns]
    table(headings, rows, _FEW if brief else _MOST_TABLES, PICK_SOME)
    followers = [
        (follower.key, shape(follower.shape), each.name, follower.role)
        for each in report.tables
        for follower in each.followers
    ]
    table(("Follower", "Shape", "Of table", "Role"), followers, _FEW if brief else _MOST_TENSORS)
    keyed = [(each.name, each.keys) for each in report.tables if each.keys]
    table(("Table", "Ids get their rows from"), keyed, _FEW)
    vocabularies = [(each.name, each.vocabulary) for each in report.tables if each.vocabulary]
    table(("Table", "Vocabulary"), [] if brief else vocabularies, _FEW)
    sharded = [stack for stack in report.stacks if stack.devices]
    _stacks("Stack", sharded, with_limits=True)
    for stack in sharded if len(report.tables) <= _PICTURED_TABLES and not brief else ():
        home = stack.embedding, stack.name
        _picture(stack, [t for t in report.tables if (t.embedding, t.stack) == home])
    tensors = sorted(report.tensors, key=lambda tensor: len(tensor.shape) != 2)
    others = [(tensor.key, shape(tensor.shape), tensor.dtype) for tensor in tensors]
    # With no tables to show, the user has come to look for a key.
    most = _MOST_TENSORS if report.tables else _MOST_TABLES
    table(("Other tensor", "Shape", "Dtype"), [] if brief else others, most)
    _list("These flags take the plain tables among them:", report.table_flags)


def _history(origins: Sequence[Origin]) -> None:
    if earlier := origins[:-_MOST_ORIGINS]:
        say(f"After {count(len(earlier), 'earlier conversion')} ({_THE_REST}):")
    for origin in origins[-_MOST_ORIGINS:]:
        say(f"Converted from {origin.source}" + (f" into {origin.into}" if origin.into else ""))
        for edit in origin.edits[:_MOST_EDITS]:
            say(f"  - {edit}", indent=4)
        if more := origin.edits[_MOST_EDITS:]:
            say(f"  ... and {count(len(more), 'more edit')}; {_THE_REST}.")


def _picture(stack: StackSummary, tables: Sequence[TableSummary]) -> None:
    """Prints the id of each table's first row on each core, with a bar between devices."""
    assert stack.devices and stack.cores_per_device
    per_device, cores = stack.cores_per_device, stack.devices * stack.cores_per_device
    shown = min(cores, _PICTURED_CORES if cores <= 100 else _PICTURED_CORES // 2)
    rows = {"core": list(range(shown))}
    for member in sorted(tables, key=lambda table: table.row_offset):
        label = f"{shorten(member.name)} @{member.row_offset}"
        rows[label] = [(core - member.rotation) % cores for core in range(shown)]
    width, label_width = len(str(cores - 1)), max(map(len, rows))
    say()
    name = shorten(stack.name, STACK_NAME)
    say(f"Stack {name}: first row id on each core; the next is {cores} later")
    for label, cells in rows.items():
        devices = [cells[start : start + per_device] for start in range(0, shown, per_device)]
        line = " | ".join(" ".join(f"{cell:>{width}}" for cell in device) for device in devices)
        say(f"  {label:<{label_width}} | {line} |{' ...' if shown < cores else ''}")


def conversion(report: Conversion, others_from: str | None) -> None:
    say(f"{report.source} -> {report.destination} ({report.format})")
    _stacks("Before", report.stacks_before)
    _stacks("After", report.stacks_after)
    _quantized(report.quantized)
    remarks(report.remarks)
    say()
    size = format_size(report.bytes_to_move)
    if report.dry_run:
        scratch = f", through {format_size(report.scratch_bytes)} of scratch files"
        say(
            f"Would move {size}{scratch if report.scratch_bytes else ''}, with "
            f"{count(report.workers, 'worker')} in {format_size(report.memory)} of memory. "
            "Nothing was written."
        )
        for reason in report.scratch_reasons:
            say(f"Scratch: {reason}", indent=2)
    else:
        reused = f", of which {format_size(report.bytes_reused)} were already there"
        say(f"Wrote {size} in {report.seconds:.2f} s{reused if report.bytes_reused else ''}.")
    if report.verification is not None:
        verification(report.verification, others_from)


def verification(report: Verification, others_from: str | None) -> None:
    """Prints the verdict. `others_from` says whose the other tensors are, if not the source's."""
    checked = f"{format_size(report.bytes_checked)} match their checksums."
    if not report.bytes_checked:
        checked = "No checksums are stored, so none were checked."
    if len(report.paths) == 1:
        say(f"OK: {report.paths[0]} is complete. {checked}")
    elif report.ok:
        say(f"Equal: {_what_was_compared(report, others_from)} {checked}")
    else:
        say(f"Different: {report.paths[0]} and {report.paths[1]}")
        _list("Differences:", [difference.message for difference in report.differences])


def _what_was_compared(report: Verification, others_from: str | None) -> str:
    tables = count(report.tables_compared, "table")
    if report.slots_compared:
        tables += f" with {'its' if report.tables_compared == 1 else 'their'} slots"
    if report.followers_compared:
        tables += f" and {count(report.followers_compared, 'follower')}"
    if not (number := report.tensors_compared - report.followers_compared):
        return f"{tables}, row by row."
    others = count(number, "other tensor")
    if others_from:
        return f"{tables}, row by row. The result also has {others}, unchanged from {others_from}."
    return f"{tables}, row by row, and {others}, only as bytes."
