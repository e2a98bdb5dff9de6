"""The report of `fit` as text. It stays within a screen or two, however large the job is."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from reshard.cli import render
from reshard.cli.render import shorten
from reshard.cli.terminal import printable, say, write
from reshard.units import ceil_div, format_size

if TYPE_CHECKING:
    from reshard.analysis.limits import StackFit
    from reshard.api.fitting import Fit, TargetFit

_MOST_STACKS, _MOST_STACKS_SIDE_BY_SIDE = 8, 3
_MOST_CONFIG_LINES = 36
"""For all targets together."""
_PICTURE_COLUMNS = 64
_LINE_WIDTH = 80
_FRAMEWORKS = {"orbax": "jax", "keras": "keras", "dcp": "torchrec"}


def fit(report: Fit) -> None:
    say(report.source)
    _side_by_side(report.targets)
    say()
    smallest = [name or f"no {kind} slice" for kind, name in report.smallest_slices.items()]
    say(f"The smallest slices that the tables allow: {', '.join(smallest)}.")
    say("This can prove that tables do not fit, but never that a job does.")
    measured = [target for target in report.targets if target.batches]
    for target in measured:
        _limits(target, len(measured))
    render.remarks(report.remarks)
    if measured:
        _config(measured, report.headroom)
    else:
        say()
        say("With --ids FILE, a sample of the job's ids, this also computes its id limits.")


def _side_by_side(targets: Sequence[TargetFit]) -> None:
    columns = [_column(target) for target in targets]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    render.table(["", *(target.slice for target in targets)], rows, len(rows))


def _column(target: TargetFit) -> dict[str, str]:
    hbm = target.hbm_bytes
    share = f"{target.bytes_per_device / hbm:.1%}" if hbm else "unknown"
    column = {
        "Devices x cores": f"{target.devices:,} x {target.cores_per_device}"
        + (" (refused)" if target.cores_refused else ""),
        "Stacks": f"{len(target.stacks):,}",
        "Tables per device": format_size(target.bytes_per_device),
        "HBM per device": format_size(hbm) if hbm else "unknown",
        "Share of HBM": share + (" (too large)" if target.too_large else ""),
    }
    if target.batches:
        stacks = target.stacks
        column |= {
            "Batches x samples": f"{target.batches:,} x {target.batch_size:,}",
            "Most ids per partition": f"{max(s.max_ids_per_partition or 0 for s in stacks):,}",
            "Worst imbalance": f"{max(s.imbalance or 0 for s in stacks):.2f}x",
        }
    return column


def _limits(target: TargetFit, targets: int) -> None:
    stacks = [stack for stack in target.stacks if stack.suggested]
    stacks.sort(key=lambda stack: -max(stack.load_per_core))
    say()
    say(f"{target.slice}: limits per partition, observed -> suggested, busiest stacks first")
    headings = "Stack", "Ids", "Unique ids", "Buffer per core", "Imbalance"
    most = _MOST_STACKS if targets == 1 else _MOST_STACKS_SIDE_BY_SIDE
    render.table(headings, [*map(_limits_row, stacks)], most)
    for stack in stacks[: 2 if targets == 1 else 1]:
        _picture(stack)


def _limits_row(stack: StackFit) -> list[str]:
    new = stack.suggested
    assert new
    return [
        shorten(stack.name, render.STACK_NAME) + (" (ids missing)" if stack.missing else ""),
        f"{stack.max_ids_per_partition:,} -> {new.max_ids_per_partition:,}",
        f"{stack.max_unique_ids_per_partition:,} -> {new.max_unique_ids_per_partition:,}",
        f"{stack.buffer_size_per_core:,} -> {new.buffer_size_per_core:,}",
        f"{stack.imbalance:.2f}x",
    ]


def _picture(stack: StackFit) -> None:
    """Prints a bar for each core, or for the busiest of several, so that no peak is hidden."""
    load, most = stack.load_per_core, max(stack.load_per_core)
    if not most:
        return
    span = ceil_div(len(load), _PICTURE_COLUMNS)
    has_blocks = (sys.stdout.encoding or "").lower().startswith("utf")
    levels = " ▁▂▃▄▅▆▇█" if has_blocks else " .:-=+*%#"
    peaks = [max(load[start : start + span]) for start in range(0, len(load), span)]
    bars = "".join(levels[ceil_div(8 * peak, most)] * max(1, 32 // len(peaks)) for peak in peaks)
    say()
    grouping = f" (each bar is the busiest of {span:,})" if span > 1 else ""
    say(f"Load per core of {shorten(stack.name, render.STACK_NAME)}{grouping}")
    say(f"  core 0 |{bars}| {len(load) - 1:,}")
    say(f"  Core {stack.busiest_core:,} gets {most:,} ids, {stack.imbalance:.2f} times the mean.")
    hot = [hot for hot in stack.hot_ids if hot.core == stack.busiest_core][:3]
    if shares := [f"{shorten(h.table)}[{h.id}] {h.count / most:.1%}" for h in hot]:
        say(f"  Its hottest ids: {', '.join(shares)}", indent=4)


def _config(targets: Sequence[TargetFit], headroom: float) -> None:
    """Prints every framework's lines if there is room, or else those of the target's own."""
    everything = {target.slice: "\n".join(target.config.values()) for target in targets}
    own = {t.slice: t.config[_FRAMEWORKS.get(t.format, "tensorflow")] for t in targets}
    shown = next((c for c in (everything, own) if _height(c) <= _MOST_CONFIG_LINES), {})
    for name, code in shown.items():
        say()
        say(f"To paste for {name}, with {headroom - 1:.0%} headroom, if the job has these stacks:")
        # Code is never wrapped, since it is to be pasted.
        write(sys.stdout, "".join(f"{printable(line)}\n" for line in code.splitlines()))
    if shown is not everything:
        say()
        say("--write-limits and --json give the lines to paste for each framework.")
    for target in targets:
        if target.files:
            say(f"Wrote the limits for {target.slice} to {target.files[0].rpartition('/')[0]}.")


def _height(snippets: dict[str, str]) -> int:
    lines = [line for code in snippets.values() for line in code.splitlines()]
    return sum(len(line) // _LINE_WIDTH + 1 for line in lines)
