"""The commands that answer a question about a checkpoint. Each returns the exit status."""

from __future__ import annotations

from typing import Any

import reshard
from reshard.cli import analysis_health, analysis_render, terminal
from reshard.cli.commands import DIFFERENT, DONE


def fit(src: str, slices: list[str], to: list[str] | None, json: bool, **options: Any) -> int:
    report = reshard.fit(src, [*slices, *(to or ())], **options)
    if json:
        terminal.say_json(report.to_dict())
    else:
        analysis_render.fit(report)
    return DONE


def diff(a: str, b: str, json: bool, **options: Any) -> int:
    with terminal.progress_bar("Comparing") as progress:
        report = reshard.diff(a, b, progress=progress, **options)
    if json:
        terminal.say_json(report.to_dict())
    else:
        analysis_health.diff(report)
    return DONE if report.equal else DIFFERENT
