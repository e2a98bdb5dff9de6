"""The one rule for the step number in a checkpoint's name."""

from __future__ import annotations

import posixpath
import re

_STEP = re.compile(r"(|.*[-_=]|.*step)(\d{1,18})(\.[A-Za-z][A-Za-z\d]*)*", re.DOTALL)
_CALLED_STEP = re.compile(r"(?<![A-Za-z])steps?[-_=]?(\d{1,18})(?!\d)")


def step_of(path: str) -> int | None:
    """1000 for `run/1000`, `ckpt-1000`, `epoch=3-step=1000.ckpt` or `step_1000_epoch_3.keras`."""
    name = posixpath.basename(path)
    if not (last := _STEP.fullmatch(name)):
        return None
    return int([last[2], *_CALLED_STEP.findall(name)][-1])
