"""Exchanges two local folders in one step, which Python has no call for."""

from __future__ import annotations

import ctypes
import os

from reshard.storage import local

_CURRENT_FOLDER = -100
_EXCHANGE = 2  # Linux's RENAME_EXCHANGE and macOS's RENAME_SWAP.


def swap(one: str, other: str) -> None:
    with local.reporting("replace", other):
        _exchange(os.fsencode(one), os.fsencode(other))
    local.sync(os.path.dirname(other))


def can_swap(scratch: str) -> bool:
    """Returns whether the file system of `scratch` can exchange folders, by trying it there."""
    pair = [os.path.join(scratch, name) for name in ("swap-a", "swap-b")]
    for folder in pair:
        local.make_folders(folder)
    try:
        _exchange(*map(os.fsencode, pair))
    except OSError:
        return False
    return True


def _exchange(one: bytes, other: bytes) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    if hasattr(libc, "renameat2"):
        failed = libc.renameat2(_CURRENT_FOLDER, one, _CURRENT_FOLDER, other, _EXCHANGE)
    elif hasattr(libc, "renamex_np"):
        failed = libc.renamex_np(one, other, _EXCHANGE)
    else:
        raise OSError("this system cannot exchange two folders")
    if failed:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
