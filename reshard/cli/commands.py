"""One function per command. Each returns the exit status."""

from __future__ import annotations

import math
import sys
from dataclasses import replace
from typing import Any

import reshard
from reshard.api.inspection import describe
from reshard.api.keywords import make_request
from reshard.cli import analysis_health, render, terminal
from reshard.errors import RefusedError
from reshard.model.checkpoint import Checkpoint
from reshard.resolve.sources import read_checkpoint
from reshard.units import parse_count

DONE, DIFFERENT = 0, 1


def version(**_: Any) -> int:
    terminal.say(f"reshard-checkpoint {reshard.__version__}")
    return DONE


def inspect(src: str, json: bool, layouts: bool, rows: list[str] | None, **options: Any) -> int:
    request = make_request(options)
    if options.get("stats") and (layouts or rows):
        raise RefusedError("--stats adds to the usual output, which --layouts and --rows replace.")
    checkpoint = read_checkpoint(src, request.reading)
    if layouts and rows:
        raise RefusedError("--layouts and --rows each replace the usual output. Use one of them.")
    if layouts or rows:
        checkpoint.require_readable()
    with terminal.progress_bar("Reading") as progress:
        running = replace(request.running, progress=progress)
        report = describe(checkpoint, replace(request, running=running))
    if layouts:
        _print_layouts(checkpoint, json)
    elif rows:
        _print_rows(checkpoint, rows, json)
    elif json:
        terminal.say_json(report.to_dict())
    else:
        render.inspection(report, brief=bool(options.get("stats")))
        if options.get("stats"):
            analysis_health.stats(report.tables)
    return DONE


def _print_layouts(checkpoint: Checkpoint, json: bool) -> None:
    from reshard.layout.file import format_layouts

    sharded = {path: group for path, group in checkpoint.layouts().items() if group[0].topology}
    if not sharded:
        raise RefusedError(f"{checkpoint.path} has no SparseCore tables, so it has no layouts.")
    terminal.write(sys.stdout, format_layouts(sharded, "json" if json else "text"))


def _print_rows(checkpoint: Checkpoint, requests: list[str], json: bool) -> None:
    from reshard.api.views import CheckpointView

    tables, found = CheckpointView(checkpoint).tables, []
    for request in requests:
        label, _, typed = request.rpartition(":")
        if not label:
            raise RefusedError(f"--rows {request}: give a table and ids, as in user:0,17.")
        ids = [parse_count(text, "--rows", least=0) for text in typed.rstrip(",").split(",")]
        table = tables[label]
        values = {name: view[ids] for name, view in {"": table, **table.slots}.items()}
        for at, row in enumerate(ids):
            found.append((label, row, {name: rows[at] for name, rows in values.items()}))
    if json:
        terminal.say_json({"rows": [_row_as_json(*row) for row in found]})
        return
    for label, row, cells in found:
        for slot, values in cells.items():
            terminal.say(f"{label}[{row}]{f' {slot}' * bool(slot)}: {' '.join(map(str, values))}")


def _row_as_json(label: str, row: int, cells: dict[str, Any]) -> dict[str, Any]:
    # JSON has no NaN or infinity.
    numbers = {
        name: [x if math.isfinite(x) else str(x) for x in map(float, values)]
        for name, values in cells.items()
    }
    return {"table": label, "id": row, "values": numbers.pop(""), "slots": numbers}


def convert(src: str, dst: str, json: bool, **options: Any) -> int:
    with terminal.progress_bar("Converting") as progress:
        report = reshard.convert(src, dst, progress=progress, **options)
    if json:
        terminal.say_json(report.to_dict())
    else:
        render.conversion(report)
    return DONE if report.verification is None or report.verification.ok else DIFFERENT


def verify(a: str, b: str | None, json: bool, **options: Any) -> int:
    with terminal.progress_bar("Checking") as progress:
        report = reshard.verify(a, b, progress=progress, **options)
    if json:
        terminal.say_json(report.to_dict())
    else:
        render.verification(report)
    return DONE if report.ok else DIFFERENT
