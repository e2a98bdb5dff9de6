"""Copies a checkpoint's rows into the parts of each table that this rank holds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from reshard.adapter.torchrec.collisions import LiveCollisions
from reshard.adapter.torchrec.tables import Box, LiveCollection, LiveTable, is_on_host, local_parts
from reshard.errors import RefusedError, listing
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.followers import Role
from reshard.model.names import expand_stars
from reshard.model.target import EditedTable
from reshard.model.tensor import Array, numpy_dtype
from reshard.remarks.restores import COLUMN_SHARDS_DIFFER, ROWWISE_NOT_RESTORED, STATE_NOT_RESTORED
from reshard.resolve.follower_moves import follower_moves
from reshard.resolve.request import Request
from reshard.restore import blocks
from reshard.restore.restoration import Restoration, Restored
from reshard.restore.variables import Variable
from reshard.units import ceil_div

Tables = Mapping[str, LiveTable]
_STAGED_SHARE = 3 / 4


class Filler:
    """Making one refuses whatever cannot be restored. Only `run` changes the job."""

    def __init__(
        self,
        collections: Sequence[LiveCollection],
        source: Checkpoint,
        request: Request,
        loaded: Mapping[str, Any] | None = None,
    ) -> None:
        """`loaded` is the part of the state dict that is left to `dcp.load`, if that is running."""
        self._collections, self._loaded = collections, loaded or {}
        self.restoration = restoration = Restoration(source, request)
        self._boxes: list[tuple[Variable, Box]] = []
        self._buffers: list[tuple[LiveCollisions, Mapping[str, Array]]] = []
        self.settled: set[str] = set()
        """How the keys end of the collision modules' buffers that PyTorch must not load."""
        for tables, embedding in _groups(collections, source, request):
            job = [table.job_table() for table in tables.values()]
            stored = [self._ours(table, tables) for table in restoration.stored_for(job, embedding)]
            for variable in restoration.resolve(job, stored, self._loaded):
                live = tables[variable.stack.layouts[0].name]
                self._boxes += [(variable, box) for box in live.boxes[variable.slot]]
                if live.rowwise is not None:
                    self._add_rowwise(variable, live.rowwise)
                if live.collisions and variable.slot == PARAMETERS:
                    self._add_collisions(variable.stack.first, live.collisions)
            if loaded is None and (left := [name for name, t in tables.items() if t.other_state]):
                restoration.remarks.add(STATE_NOT_RESTORED(tables=left))
        for key, move in restoration.followers.items():
            restoration.require_shape(key, move.shape, tuple(self._loaded[key].size()))
        # A checksum covers a whole stored shard, and a rank reads only a part of each.
        self._checks = not dist.is_initialized() or dist.get_world_size() == 1
        restoration.begin(self._checks)

    def _ours(self, stored: Table, tables: Tables) -> Table:
        """Leaves out the state that another rank restores, so that none is reported as unread."""
        renames = expand_stars(self.restoration.request.edits.rename, [stored.name])
        live = tables.get(renames.get(stored.name, stored.name))
        if live is None or live.boxes[PARAMETERS]:
            return stored
        followers = [
            f for f in stored.followers if not f.role.is_state or f.tensor.key in self._loaded
        ]
        tensors = {
            s: t for s, t in stored.tensors.items() if s == PARAMETERS or t.key in self._loaded
        }
        return replace(stored, tensors=tensors, followers=followers)

    def _add_rowwise(self, weights: Variable, state: Any) -> None:
        """Adds a table's row-wise state, which has a run of all the rows for each column shard."""
        ((table, _),), restoration = weights.stack.members, self.restoration
        moves = follower_moves([weights.stack], keys_change=True)
        move = next((each for each in moves if each.follower.role is Role.ROWWISE), None)
        if move is None:
            edits = restoration.request.edits
            if table.source and not (edits.drop_slots or edits.optimizer or self._is_loaded(state)):
                remark = ROWWISE_NOT_RESTORED(path=restoration.source.path, tables=[table.name])
                restoration.remarks.add(remark)
            return
        rows, variable = table.shape[0], Variable.of_follower(move)
        old, new = move.table.shape[0] // rows, state.size()[0] // rows
        if old != new:
            restoration.remarks.add(COLUMN_SHARDS_DIFFER(table=table.name, old=old, new=new))
        for (offset, *_), cells in local_parts(state):
            shard, row = divmod(offset, rows)
            box = Box(shard * old // new * rows + row, 0, cells.view(-1, 1))
            self._boxes.append((variable, box))

    def _add_collisions(self, table: EditedTable, collisions: LiveCollisions) -> None:
        """Adds the buffers of a table's collision module. Those of a new table stay empty."""
        if table.rekeying:
            self._buffers.append((collisions, table.rekeying.buffers))
        if table.rekeying or not table.source:
            self.settled |= collisions.keys

    def _is_loaded(self, tensor: Any) -> bool:
        return any(each is tensor for each in self._loaded.values())

    def run(self) -> Restored:
        restoration, memory = self.restoration, self.restoration.memory
        if self._checks:
            blocks.check({tensor for each, _ in self._boxes for tensor in each.sources}, memory)
        for variable, box in self._boxes:
            fill = _fill_on_host if is_on_host(box.cells) else _fill_on_device
            fill(box, variable, memory)
        for collisions, buffers in self._buffers:
            collisions.fill(buffers)
        for key in restoration.followers:
            whole = _as_torch(restoration.follower_value(key))
            for offsets, cells in local_parts(self._loaded[key]):
                place = zip(offsets, cells.shape, strict=True)
                cells.copy_(whole[tuple(slice(start, start + size) for start, size in place)])
        for collection in self._collections:
            collection.forget_cached_rows()
        return restoration.finish()


def _fill_on_device(box: Box, variable: Variable, memory: int) -> None:
    """Makes the rows on the host, and sends them in as few copies as `memory` allows.

    On a TPU, each copy into a part of a tensor makes a new buffer for the whole of it.
    """
    keeps_rows = any(_keeps_new_rows(variable, table) for table, _ in variable.stack.members)
    row_bytes = box.cells.shape[1] * box.cells.element_size()
    most_rows = max(1, int(memory * _STAGED_SHARE) // row_bytes)
    for rows in _pieces(len(box.cells), variable.stack.layouts[0].stack_rows_per_core, most_rows):
        cells = box.cells if len(rows) == len(box.cells) else box.cells[rows.start : rows.stop]
        staged = torch.empty(cells.shape, dtype=cells.dtype, device="cpu")
        if keeps_rows:
            staged.copy_(cells)
        spare = int(memory * (1 - _STAGED_SHARE))
        _fill_on_host(Box(box.row + rows.start, box.column, staged), variable, spare)
        cells.copy_(staged)
        del staged


def _pieces(height: int, core_height: int, most_rows: int) -> Iterator[range]:
    """Cuts a box's rows into runs that are each some whole cores, or a part of one."""
    group = max(core_height, most_rows // core_height * core_height)
    for start in range(0, height, group):
        stop = min(height, start + group)
        yield from (range(top, min(stop, top + most_rows)) for top in range(start, stop, most_rows))


def _keeps_new_rows(variable: Variable, table: EditedTable) -> bool:
    """Returns whether the table has new rows that keep the values which the job gave them."""
    has_grown = table.name in variable.initializers and table.kept_rows < table.shape[0]
    return has_grown or variable.keeps_values_of(table)


def _fill_on_host(box: Box, variable: Variable, memory: int) -> None:
    """Fills a box that is some whole cores of a stack, or a part of one core."""
    height, width = box.cells.shape
    core_height = variable.stack.layouts[0].stack_rows_per_core
    first_core, top = divmod(box.row, core_height)
    cores = range(first_core, first_core + ceil_div(height, core_height))
    by_core = box.cells.view(len(cores), -1, width) if len(cores) > 1 else box.cells[None]
    for table, layout in variable.stack.members:
        start = max(top, layout.offset)
        stop = min(top + by_core.shape[1], layout.offset + layout.rows_per_core)
        if start < stop:
            depths = range(start - layout.offset, stop - layout.offset)
            part = replace(box, cells=by_core[:, start - top : stop - top])
            _fill_table(part, variable, table, layout, cores, depths, memory)


def _fill_table(
    box: Box,
    variable: Variable,
    table: EditedTable,
    layout: TableLayout,
    cores: range,
    depths: range,
    memory: int,
) -> None:
    """Fills a box of [core, depth, width] that lies within one table."""
    cells, matrix, keeps = box.cells, variable.matrix, _keeps_new_rows(variable, table)
    rows = table.kept_rows if keeps else layout.padded_shape[0]
    firsts = [(core - layout.rotation) % layout.cores for core in cores]
    ends = [ceil_div(rows - first, layout.cores) for first in firsts]
    if not (wanted := range(depths.start, min(depths.stop, max(ends)))):
        return
    has_whole_rows = cells.shape[2] == matrix.shape[1] and cells[0].is_contiguous()
    is_direct = has_whole_rows and cells.dtype == getattr(torch, matrix.dtype) and not keeps
    into = _as_numpy(cells) if is_direct else None
    for span, block in blocks.blocks(table, layout, matrix, cores, wanted, memory, into):
        made = _as_torch(block)[:, :, box.column : box.column + cells.shape[2]]
        for index, end in enumerate(ends):
            count, top = max(0, min(end, span.stop) - span.start), span.start - depths.start
            cells[index, top : top + count].copy_(made[index, :count])


def _as_numpy(cells: Any) -> Array:
    """Returns the same memory, by way of integers, since NumPy lacks PyTorch's bfloat16."""
    integers: Array = cells.view(getattr(torch, f"int{8 * cells.element_size()}")).numpy()
    return integers.view(numpy_dtype(str(cells.dtype).removeprefix("torch.")))


def _as_torch(block: Array) -> Any:
    return torch.from_numpy(block.view(f"i{block.itemsize}")).view(getattr(torch, block.dtype.name))


def _groups(
    collections: Sequence[LiveCollection], source: Checkpoint, request: Request
) -> list[tuple[Tables, str | None]]:
    """Returns the tables that are restored together, each with their stored embedding."""
    tables = {name: table for c in collections for name, table in c.tables.items()}
    stacks = [{table.layout.stack for table in c.tables.values()} for c in collections]
    distinct = len(tables) == sum(len(collection.tables) for collection in collections)
    if distinct and len(set[str]().union(*stacks)) == sum(map(len, stacks)):
        return [(tables, request.embedding)]
    groups: list[tuple[Tables, str | None]] = []
    for collection in collections:
        paths = [path for path in source.layouts() if f".{path}".endswith(f".{collection.path}")]
        if len(paths) != 1 or request.embedding is not None:
            raise RefusedError(
                f"The job's collections share a table's name, and nothing says which embedding of "
                f"{source.path} belongs to {collection.path!r}. Restore each collection by "
                f"itself, with embedding= from {listing(source.layouts())}."
            )
        groups.append((collection.tables, paths[0]))
    return groups
