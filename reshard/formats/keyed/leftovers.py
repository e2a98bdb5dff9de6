"""Looks at what a rewrite copies as it is, for tensors that no longer fit the new tables."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from reshard.conventions import torch_optim
from reshard.conventions.torchrec import names as torchrec
from reshard.errors import RefusedError, listing
from reshard.formats.keyed.finding import KeyedCheckpoint
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.output import WriteRequest
from reshard.model.target import EditedTable
from reshard.model.tensor import Tensor


def moves_rows(table: EditedTable) -> bool:
    """Whether its cells lie elsewhere than in its source, or some are new or gone."""
    old = table.source
    return not old or bool(table.row_map) or table.shape != old.shape


def check(
    request: WriteRequest,
    base: KeyedCheckpoint,
    successors: Mapping[Table, EditedTable],
    removed: Collection[str],
    written: Collection[str],
) -> None:
    """`successors` has the table that takes the place of each one that is not dropped."""
    warnings, id_maps = request.remarks.warnings, torchrec.id_maps(base.tensors)
    staying = {key: tensor for key, tensor in base.tensors.items() if key not in removed}
    by_storage: dict[object, list[Tensor]] = {}
    by_entry: dict[str, list[str]] = {}
    for key, tensor in staying.items():
        by_entry.setdefault(_parent(key), []).append(key)
        for chunk in tensor.chunks[:1]:
            by_storage.setdefault(chunk.extent.address, []).append(tensor)
    for old in request.replaced:
        new, weights = successors.get(old), old.tensors[PARAMETERS]
        copies = base.copies.get(weights.key, ())
        if new is None and copies:
            raise RefusedError(
                f"Table {old.name!r} is dropped, but {listing(copies)} is tied to it. "
                f"--keep {copies[0]} leaves that in the checkpoint."
            )
        state = [old.tensors[slot].key for slot in sorted(old.external_slots)]
        state += [tensor.key for tensor in old.foreign_state.values()]
        gone = {_parent(key) for key in state if key in removed and key not in written}
        if orphans := [k for e in sorted(gone) for k in by_entry.get(e, ()) if k.endswith("step")]:
            warnings.append(
                f"{listing(orphans)} stays, but the optimizer state beside it has gone. Load the "
                "model, and start a new optimizer."
            )
        if new is None or not (request.into or moves_rows(new)):
            continue
        if not request.into and (map_key := id_maps.get(weights.key)) and map_key not in base.kept:
            raise RefusedError(
                f"The rows of table {old.name!r} cannot change: {map_key!r} says which id has "
                "each row, and would no longer fit. Change the table in the job itself."
            )
        if views := _overlapping(weights, by_storage):
            warnings.append(
                f"{listing(views)} is a view of {weights.key!r}, and keeps the old values in a "
                "storage of its own."
            )


def warn_of_swapped_keys(
    request: WriteRequest, base: KeyedCheckpoint, new_keys: Mapping[Table, str]
) -> None:
    """Numbered state stays at its number, and so does not follow a table to another's key."""
    old_keys = {table.tensors[PARAMETERS].key for table in request.replaced}
    numbered = [t for key, t in base.tensors.items() if torch_optim.NUMBERED.fullmatch(key)]
    shapes = {tensor.shape for tensor in numbered if tensor.key not in base.kept}
    for old, key in new_keys.items():
        old_key, has_state = old.tensors[PARAMETERS].key, {old.shape, (old.shape[0], 1)} & shapes
        if key != old_key and key in old_keys and has_state:
            request.remarks.warnings.append(
                f"Table {old.name!r} moves to {key!r}, but its optimizer finds state by position. "
                f"The job must give it that parameter where it gave {old_key!r}, or the table "
                "gets another's state. Otherwise start a new optimizer."
            )


def _parent(key: str) -> str:
    return re.sub(r"[^./]*$", "", key, count=1)


def _overlapping(table: Tensor, by_storage: Mapping[object, list[Tensor]]) -> list[str]:
    if len(table.chunks) != 1:
        return []
    start, stop = _span(table)
    neighbours = by_storage.get(table.chunks[0].extent.address, ())
    return [t.key for t in neighbours if _span(t)[0] < stop and start < _span(t)[1]]


def _span(tensor: Tensor) -> tuple[int, int]:
    chunk = tensor.chunks[0]
    steps = zip(chunk.shape, tensor.strides_of(chunk), strict=True)
    return chunk.skip, chunk.skip + tensor.itemsize + sum((size - 1) * by for size, by in steps)
