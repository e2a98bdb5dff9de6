"""Copies a checkpoint's rows into the parts of each table that this rank holds."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist

from reshard.adapter.torchrec.tables import Box, LiveCollection, LiveTable
from reshard.errors import RefusedError, listing
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.report import warn
from reshard.model.target import EditedTable, Matrix
from reshard.model.tensor import Array, numpy_dtype
from reshard.remarks import Remark, Remarks
from reshard.resolve.job import JobTable
from reshard.resolve.request import Request
from reshard.restore import blocks
from reshard.restore.restoration import Restoration, Restored
from reshard.units import ceil_div

Tables = Mapping[str, LiveTable]


class Filler:
    """Making one refuses whatever cannot be restored. Only `run` changes the job."""

    def __init__(
        self,
        collections: Sequence[LiveCollection],
        source: Checkpoint,
        request: Request,
        loaded: Collection[str] | None = None,
    ) -> None:
        """`loaded` has the stored keys that `dcp.load` reads itself, if it is running."""
        self._collections, self._request, self._loaded = collections, request, loaded or ()
        self._parts: list[tuple[Restoration, Tables]] = []
        for tables, embedding in _groups(collections, source, request):
            job = [
                JobTable(table.layout, table.slots, dtype=table.dtype, has_epsilon=True)
                for table in tables.values()
            ]
            stored = replace(source, tables=[self._ours(t, tables) for t in source.tables])
            restoration = Restoration(stored, job, replace(request, embedding=embedding), False)
            self._require_same_rows(restoration, source)
            self._parts.append((restoration, tables))
        tables = {name: table for c in collections for name, table in c.tables.items()}
        left = [name for name, table in tables.items() if table.other_state and loaded is None]
        self._warnings = [
            f"The optimizer state of {listing(left)} is not a slot, and stays as it is. From a "
            "distributed checkpoint, reshard.adapter.torchrec.load restores it too."
        ] * bool(left)
        warn(self._warnings)

    def _ours(self, stored: Table, tables: Tables) -> Table:
        """Without the state that is another's to restore, so that none is reported as unread."""
        live = tables.get(self._request.edits.rename.get(stored.name, stored.name))
        elsewhere = live is not None and not live.boxes[PARAMETERS]
        tensors = {
            slot: tensor
            for slot, tensor in stored.tensors.items()
            if slot == PARAMETERS or not (elsewhere or tensor.key in self._loaded)
        }
        foreign = {
            phrase: tensor
            for phrase, tensor in stored.foreign_state.items()
            if not (elsewhere or tensor.key in self._loaded or (live and live.other_state))
        }
        return replace(stored, tensors=tensors, foreign_state=foreign)

    def _require_same_rows(self, restoration: Restoration, source: Checkpoint) -> None:
        """State that `dcp.load` reads does not follow its rows."""
        members = (table for v in restoration.variables for table, _ in v.stack.members)
        mapped = {t.source.tensors[PARAMETERS] for t in members if t.source and t.row_map}
        for table in (table for table in source.tables if table.tensors[PARAMETERS] in mapped):
            if keys := [tensor.key for tensor in table.all_tensors if tensor.key in self._loaded]:
                raise RefusedError(
                    f"The rows of table {table.name!r} are mapped, and {listing(keys)} would not "
                    "follow them. Leave that out of the state dict, and it starts afresh."
                )

    def run(self) -> Restored:
        # A checksum covers a whole stored shard, and a rank reads only a part of each.
        checks = not dist.is_initialized() or dist.get_world_size() == 1
        memory, reports = self._request.running.memory, []
        for restoration, tables in self._parts:
            if checks:
                blocks.check([t for v in restoration.variables for t in v.sources], memory)
            for variable in restoration.variables:
                for table, layout in variable.stack.members:
                    for box in tables[layout.name].boxes[variable.slot]:
                        self._fill(box, table, layout, variable.matrix)
            reports.append(restoration.finish())
        for collection in self._collections:
            collection.forget_cached_rows()
        warnings: list[Remark | str] = [
            *(remark for report in reports for remark in report.remarks),
            *self._warnings,
        ]
        return replace(
            reports[-1],
            tables=[name for report in reports for name in report.tables],
            checked=checks,
            remarks=list(Remarks(warnings)),
        )

    def _fill(self, box: Box, table: EditedTable, layout: TableLayout, matrix: Matrix) -> None:
        height, width = box.cells.shape
        per_core, cells = layout.stack_rows_per_core, box.cells
        if layout.topology:
            cores = range(box.row // per_core, (box.row + height) // per_core)
            depths = range(layout.rows_per_core)
            cells = cells.view(len(cores), per_core, width)[:, layout.offset :]
        else:
            cores, depths, cells = range(1), range(box.row, box.row + height), cells[None]
        # The job has initialized its tables, so new rows keep their values unless told otherwise.
        chosen = table.row_map or self._request.given & {"--init", "--seed"}
        keeps = matrix.slot == PARAMETERS and table.kept_rows < table.shape[0] and not chosen
        rows = table.kept_rows if keeps else layout.padded_shape[0]
        firsts = [(core - layout.rotation) % layout.cores for core in cores]
        ends = [ceil_div(rows - first, layout.cores) for first in firsts]
        if not (wanted := range(depths.start, min(depths.stop, max(ends)))):
            return
        whole_rows = width == matrix.shape[1] and box.cells.is_contiguous()
        direct = whole_rows and cells.device.type == "cpu" and not keeps
        into = _as_numpy(cells) if direct else None
        memory = self._request.running.memory
        for span, block in blocks.blocks(table, layout, matrix, cores, wanted, memory, into):
            made = _as_torch(block, matrix.dtype)[:, :, box.column : box.column + width]
            for index, end in enumerate(ends):
                count, top = max(0, min(end, span.stop) - span.start), span.start - depths.start
                cells[index, top : top + count].copy_(made[index, :count])


def _as_numpy(cells: Any) -> Array:
    """The same memory, by way of integers, since NumPy does not know PyTorch's bfloat16."""
    integers: Array = cells.view(getattr(torch, f"int{8 * cells.element_size()}")).numpy()
    return integers.view(numpy_dtype(str(cells.dtype).removeprefix("torch.")))


def _as_torch(block: Array, dtype: str) -> Any:
    return torch.from_numpy(block.view(f"i{block.itemsize}")).view(getattr(torch, dtype))


def _groups(
    collections: Sequence[LiveCollection], source: Checkpoint, request: Request
) -> list[tuple[Tables, str | None]]:
    """The tables that are restored together, and the stored embedding that they come from."""
    tables = {name: table for c in collections for name, table in c.tables.items()}
    stacks = [{table.layout.stack for table in c.tables.values()} for c in collections]
    distinct = len(tables) == sum(len(collection.tables) for collection in collections)
    if distinct and len(set[str]().union(*stacks)) == sum(map(len, stacks)):
        return [(tables, request.embedding)]
    groups: list[tuple[Tables, str | None]] = []
    for collection in collections:
        paths = [at for at in source.layouts() if f".{at}".endswith(f".{collection.path}")]
        if len(paths) != 1 or request.embedding is not None:
            raise RefusedError(
                f"The job's collections share a table's name, and nothing says which embedding of "
                f"{source.path} belongs to {collection.path!r}. Restore each collection by "
                f"itself, with embedding= from {listing(source.layouts())}."
            )
        groups.append((collection.tables, paths[0]))
    return groups
