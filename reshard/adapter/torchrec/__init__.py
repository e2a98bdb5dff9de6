"""Restores TorchRec's collections in place, on SparseCore or off it."""

from __future__ import annotations

from typing import Any

from reshard.adapter.torchrec.filling import Filler
from reshard.adapter.torchrec.loading import load
from reshard.adapter.torchrec.tables import find_collections
from reshard.errors import RefusedError, listing
from reshard.layout.table import TableLayout
from reshard.resolve.request import Request
from reshard.restore.restoration import Restored, read_source

__all__ = ["load"]


def restore_tables(layer: Any, path: str, request: Request) -> Restored:
    """Fills a collection, or all those of any other module."""
    collections = find_collections(layer)
    return Filler(collections, read_source(path, request), request).run()


def layouts_of(layer: Any) -> list[TableLayout]:
    collections = find_collections(layer)
    stacked = [collection for collection in collections if collection.on_sparsecore]
    if len(stacked) > 1:
        raise RefusedError(
            f"This module has several collections, {listing(c.path for c in stacked)}. Give a dict "
            "of them, by their paths in the checkpoint."
        )
    return [table.layout for c in stacked or collections for table in c.tables.values()]
