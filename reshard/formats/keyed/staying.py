"""Checks the tensors that a rewrite copies as they are, for faults that are PyTorch's own."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from reshard.conventions import torch_optim
from reshard.conventions.torchrec import names as torchrec
from reshard.errors import RefusedError
from reshard.formats.keyed.reading import KeyedCheckpoint, state_keys
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.output import WriteRequest
from reshard.model.target import EditedTable
from reshard.model.tensor import Tensor
from reshard.remarks.torch import COUNTER_STAYS, STATE_BY_POSITION, VIEW_STAYS


def moves_rows(table: EditedTable) -> bool:
    """Tells whether a table's cells lie elsewhere than in its source, or some are new or gone."""
    old = table.source
    return not old or bool(table.row_map) or table.shape != old.shape


def check(
    request: WriteRequest,
    base: KeyedCheckpoint,
    removed: Collection[str],
    written: Collection[str],
    new_keys: Mapping[Table, str],
) -> None:
    """Refuses or warns of what stays and no longer fits. `new_keys` goes by the base's tables."""
    staying = [tensor for key, tensor in base.tensors.items() if key not in removed]
    state = (key for table in request.replaced for key in state_keys(table))
    gone = {torch_optim.entry_of(key) for key in state if key in removed and key not in written}
    counters = (tensor.key for tensor in staying if tensor.key.endswith("step"))
    if orphans := [key for key in counters if torch_optim.entry_of(key) in gone]:
        request.remarks.add(COUNTER_STAYS(tensors=orphans))
    by_storage: dict[object, list[Tensor]] = {}
    for tensor in (tensor for tensor in staying if tensor.chunks):
        by_storage.setdefault(tensor.chunks[0].extent.address, []).append(tensor)
    id_maps = {} if request.into else torchrec.id_maps(base.tensors)
    for table in (stack.first for stack in request.stacks if not stack.topology):
        if not (table.replaces and (request.into or moves_rows(table))):
            continue
        weights = table.replaces.tensors[PARAMETERS]
        if (map_key := id_maps.get(weights.key)) and not (
            map_key in base.kept or table.replaces.keys
        ):
            raise RefusedError(
                f"The rows of table {table.replaces.name!r} cannot change: {map_key!r} says which "
                "id has each row, and would no longer fit. Change the table in the job itself."
            )
        if views := _overlapping(weights, by_storage):
            request.remarks.add(VIEW_STAYS(tensors=views, key=weights.key))
    _warn_of_swapped_keys(request, base, new_keys)


def _warn_of_swapped_keys(
    request: WriteRequest, base: KeyedCheckpoint, new_keys: Mapping[Table, str]
) -> None:
    """Warns if a table takes another's key, since numbered state stays at its number."""
    old_keys = {table.tensors[PARAMETERS].key for table in request.replaced}
    numbered = [t for key, t in base.tensors.items() if torch_optim.NUMBERED.fullmatch(key)]
    shapes = {tensor.shape for tensor in numbered if tensor.key not in base.kept}
    for old, key in new_keys.items():
        old_key, has_state = old.tensors[PARAMETERS].key, {old.shape, (old.shape[0], 1)} & shapes
        if key != old_key and key in old_keys and has_state:
            request.remarks.add(STATE_BY_POSITION(table=old.name, tensor=key, old_key=old_key))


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
