"""The one rule for the step number in a checkpoint's name."""

from __future__ import annotations

import posixpath
import re

_STEP = re.compile(r"(|.*[-_=]|.*step)(\d{1,18})(\.[A-Za-z][A-Za-z\d]*)*", re.DOTALL)
_BEFORE_EPOCH = re.compile(r"step[-_=]?(\d{1,18})[-_]epoch[-_=]$")


def step_of(path: str) -> int | None:
    """1000 for `run/1000`, `ckpt-1000`, `epoch=3-step=1000.ckpt` or `step_1000_epoch_3.keras`."""
    if not (match := _STEP.fullmatch(posixpath.basename(path))):
        return None
    earlier = _BEFORE_EPOCH.search(match[1])
    return int(earlier[1] if earlier else match[2])
