"""One function per command. Each returns the exit status."""

from __future__ import annotations

import contextlib
import functools
import math
import shlex
import sys
import tempfile
from collections.abc import Callable
from importlib import resources
from typing import Any, TypeVar

import reshard
from reshard import storage
from reshard.api.keywords import make_request
from reshard.cli import render, render_fit, render_health, terminal
from reshard.errors import RefusedError, StrictError
from reshard.model.checkpoint import Checkpoint
from reshard.model.report import Report
from reshard.resolve.sources import read_checkpoint
from reshard.units import parse_count

DONE, DIFFERENT = 0, 1
AnyReport = TypeVar("AnyReport", bound=Report)


def _run(
    label: str, work: Callable[..., AnyReport], show: Callable[[AnyReport], None], json: bool
) -> AnyReport:
    """Calls `work(progress=...)` and prints its report, also where that fails `--strict`."""
    try:
        with terminal.progress_bar(label) as progress:
            report = work(progress=progress)
    except StrictError as error:
        # As JSON, the report is printed with the error, in one object.
        if error.report is not None and not json:
            show(error.report)
        raise
    if json:
        terminal.say_json(report.to_dict())
    else:
        show(report)
    return report


def version() -> int:
    terminal.say(f"reshard-checkpoint {reshard.__version__}")
    return DONE


def convert(src: str, dst: str, json: bool, **options: Any) -> int:
    work = functools.partial(reshard.convert, src, dst, **options)
    show = functools.partial(render.conversion, others_from=_origin_of_others(options))
    verification = _run("Converting", work, show, json).verification
    return DONE if verification is None or verification.ok else DIFFERENT


def verify(a: str, b: str | None, json: bool, **options: Any) -> int:
    work = functools.partial(reshard.verify, a, b, **options)
    show = functools.partial(render.verification, others_from=_origin_of_others(options))
    return DONE if _run("Checking", work, show, json).ok else DIFFERENT


def _origin_of_others(options: dict[str, Any]) -> str | None:
    """Says where the result's other tensors come from, unless they are all the source's."""
    into: str | None = options.get("into")
    return f"the source or {into}" if options.get("with_dense") else into


def diff(a: str, b: str | None, json: bool, **options: Any) -> int:
    work: Callable[..., Any] = functools.partial(reshard.diff, a, b, **options)
    if b is not None:
        return DONE if _run("Comparing", work, render_health.diff, json).equal else DIFFERENT
    # The steps of a run are meant to differ.
    _run("Comparing", work, render_health.run, json)
    return DONE


def fit(src: str, slice: list[str], to: list[str] | None, json: bool, **options: Any) -> int:
    slices = [*slice, *(to or ())]
    _run("Counting", lambda progress: reshard.fit(src, slices, **options), render_fit.fit, json)
    return DONE


def inspect(src: str, json: bool, layouts: bool, rows: list[str] | None, **options: Any) -> int:
    if not (layouts or rows):
        work = functools.partial(reshard.inspect, src, **options)
        show = render_health.stats if options.get("stats") else render.inspection
        _run("Reading", work, show, json)
        return DONE
    from reshard.api.inspection import describe

    request = make_request(options)
    if options.get("stats"):
        raise RefusedError("--stats adds to the usual output, which --layouts and --rows replace.")
    if layouts and rows:
        raise RefusedError("--layouts and --rows each replace the usual output. Use one of them.")
    checkpoint = read_checkpoint(src, request.reading)
    checkpoint.require_readable()
    # The report itself is not shown, but its warnings are, and they count under --strict.
    describe(checkpoint, request)
    if rows:
        _print_rows(checkpoint, rows, json)
    else:
        _print_layouts(checkpoint, json)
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
        for index, row in enumerate(ids):
            found.append((label, row, {name: rows[index] for name, rows in values.items()}))
    if json:
        terminal.say_json({"rows": [_row_as_json(*row) for row in found]})
        return
    for label, row, cells in found:
        for slot, values in cells.items():
            heading = f"{label}[{row}] {slot}".rstrip()
            terminal.say(f"{heading}: {' '.join(map(str, values))}")


def _row_as_json(label: str, row: int, cells: dict[str, Any]) -> dict[str, Any]:
    # JSON has no NaN or infinity.
    numbers = {
        name: [x if math.isfinite(x) else str(x) for x in map(float, values)]
        for name, values in cells.items()
    }
    return {"table": label, "id": row, "values": numbers.pop(""), "slots": numbers}


def demo(dir: str | None) -> int:
    """Runs three commands on a small checkpoint that TensorFlow's TPUEmbeddingV2 wrote."""
    with contextlib.ExitStack() as cleanup:
        root = storage.normalize(dir or cleanup.enter_context(tempfile.TemporaryDirectory()))
        source, target = f"{root}/v5p-8/ckpt-1000", f"{root}/v6e-16/ckpt-1000"
        if storage.children(f"{root}/v5p-8") or storage.children(f"{root}/v6e-16"):
            raise RefusedError(f"{root} already has v5p-8 or v6e-16. Give the demo another folder.")
        for file in resources.files("reshard.cli").joinpath("demo_checkpoint").iterdir():
            storage.put(f"{root}/v5p-8/{file.name}", file.read_bytes())
        _announce("inspect", source)
        inspect(source, json=False, layouts=False, rows=None)
        _announce("convert", source, target, "--to", "v6e-16")
        convert(source, target, json=False, to="v6e-16")
        _announce("verify", source, target)
        return verify(source, target, json=False)


def _announce(*words: str) -> None:
    terminal.say()
    terminal.say(f"$ reshard-checkpoint {shlex.join(words)}")
