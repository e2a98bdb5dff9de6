"""Moves TPU SparseCore embedding tables between layouts and frameworks. Imports no framework."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from reshard.errors import DamagedError, RefusedError, ReshardError, StorageError

if TYPE_CHECKING:
    from reshard.adapter.layers import restore_tables
    from reshard.adapter.layouts import export_layouts, load_layouts
    from reshard.adapter.registration import register
    from reshard.api.conversion import convert
    from reshard.api.diffing import diff
    from reshard.api.fitting import fit
    from reshard.api.inspection import inspect
    from reshard.api.verification import verify
    from reshard.api.views import open

__all__ = [
    "DamagedError",
    "RefusedError",
    "ReshardError",
    "StorageError",
    "convert",
    "diff",
    "export_layouts",
    "fit",
    "inspect",
    "load_layouts",
    "open",
    "register",
    "restore_tables",
    "verify",
]

# Loaded on first use, so that a command pays only for what it runs.
_MODULES = {
    "convert": "reshard.api.conversion",
    "diff": "reshard.api.diffing",
    "export_layouts": "reshard.adapter.layouts",
    "fit": "reshard.api.fitting",
    "inspect": "reshard.api.inspection",
    "restore_tables": "reshard.adapter.layers",
    "load_layouts": "reshard.adapter.layouts",
    "open": "reshard.api.views",
    "register": "reshard.adapter.registration",
    "verify": "reshard.api.verification",
}


def __getattr__(name: str) -> object:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("sparsecore-reshard")
    if name == "adapter":
        return importlib.import_module("reshard.adapter")
    if name not in _MODULES:
        raise AttributeError(f"module 'reshard' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
