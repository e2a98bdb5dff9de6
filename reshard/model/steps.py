"""The one rule for the step number in a checkpoint's name."""

from __future__ import annotations

import posixpath
import re

_STEP = re.compile(r"(|.*[-_=]|.*step)(\d{1,18})(\.[A-Za-z][A-Za-z\d]*)*", re.DOTALL)


def step_of(path: str) -> int | None:
    """1000 for `run/1000`, `ckpt-1000`, `step_001000` or `epoch=3-step=1000.ckpt`."""
    match = _STEP.fullmatch(posixpath.basename(path))
    return int(match[2]) if match else None
