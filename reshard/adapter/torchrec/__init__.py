"""Restores TorchRec's collections in place, on SparseCore or off it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from reshard.adapter.torchrec.filling import Filler
from reshard.adapter.torchrec.loading import load
from reshard.adapter.torchrec.tables import find_collections
from reshard.errors import RefusedError, ReshardError, listing
from reshard.layout.table import TableLayout
from reshard.resolve.request import Request
from reshard.restore.restoration import Restored, read_source

__all__ = ["load"]


def restore_tables(layer: Any, path: str, request: Request) -> Restored:
    """Fills a collection, or all those of any other module."""
    collections = find_collections(layer)
    with _failing_together() if request.strict else contextlib.nullcontext():
        filler = Filler(collections, read_source(path, request), request)
    return filler.run()


@contextlib.contextmanager
def _failing_together() -> Iterator[None]:
    """Raises on every rank if one fails. A rank sees only the warnings about its own shards."""
    failure = None
    try:
        yield
    except ReshardError as error:
        failure = error
    failures = [failure]
    if dist.is_initialized():
        failures *= dist.get_world_size()
        dist.all_gather_object(failures, failure)
    if first := failure or next(filter(None, failures), None):
        raise first


def layouts_of(layer: Any) -> list[TableLayout]:
    collections = find_collections(layer)
    stacked = [collection for collection in collections if collection.on_sparsecore]
    if len(stacked) > 1:
        raise RefusedError(
            f"This module has several collections, {listing(c.path for c in stacked)}. Give a dict "
            "of them, by their paths in the checkpoint."
        )
    return [table.layout for c in stacked or collections for table in c.tables.values()]
