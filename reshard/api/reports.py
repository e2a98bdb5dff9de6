"""What the public functions return. `to_dict` gives just what `--json` prints."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import Shape, TableLayout
from reshard.model.checkpoint import Checkpoint, IdLimits, Table
from reshard.model.names import Names
from reshard.model.quantizers import Quantizer, RoundingError
from reshard.model.report import Report
from reshard.model.target import EditedTable, RowCounts, Stack
from reshard.model.tensor import numpy_dtype

if TYPE_CHECKING:
    from reshard.compare.checkpoints import Verification


@dataclass(frozen=True)
class StackSummary:
    embedding: str
    name: str
    tables: list[str]
    slots: list[str]
    shape: Shape
    devices: int | None
    """None for an unsharded table, as is `cores_per_device`."""
    cores_per_device: int | None
    bytes: int
    """With its slots, as are the next two."""
    bytes_per_device: int
    padding_bytes: int
    max_ids_per_partition: int | None
    """As stored, or as computed from `--ids`. Otherwise None, as is the next."""
    max_unique_ids_per_partition: int | None

    @classmethod
    def of(
        cls,
        embedding: str,
        layouts: Sequence[TableLayout],
        dtypes: dict[str, str],
        limits: IdLimits | None,
        quantizer: Quantizer | None = None,
    ) -> StackSummary:
        first, topology = layouts[0], layouts[0].topology
        cell_bytes = sum(numpy_dtype(dtype).itemsize for dtype in dtypes.values())
        size = first.stack_shape[0] * first.stack_shape[1] * cell_bytes
        padding = size - sum(at.shape[0] * at.shape[1] for at in layouts) * cell_bytes
        if quantizer:
            size = quantizer.nbytes(first.shape)
        return cls(
            embedding=embedding,
            name=first.stack,
            tables=[layout.name for layout in layouts],
            slots=[slot for slot in dtypes if slot != PARAMETERS],
            shape=first.stack_shape,
            devices=topology.devices if topology else None,
            cores_per_device=topology.cores_per_device if topology else None,
            bytes=size,
            bytes_per_device=size // (topology.devices if topology else 1),
            padding_bytes=padding,
            max_ids_per_partition=limits.max_ids_per_partition if limits else None,
            max_unique_ids_per_partition=limits.max_unique_ids_per_partition if limits else None,
        )

    @classmethod
    def of_stack(cls, stack: Stack) -> StackSummary:
        dtypes = {matrix.slot: matrix.dtype for matrix in stack.matrices}
        coding = stack.first.coding
        quantizer = coding.quantizer if coding else None
        return cls.of(stack.embedding, stack.layouts, dtypes, stack.id_limits, quantizer)


def summarize_stacks(checkpoint: Checkpoint, tables: Iterable[Table]) -> list[StackSummary]:
    limits = checkpoint.id_limits()
    stacks: dict[tuple[str, str], list[Table]] = {}
    for table in sorted(tables, key=lambda t: (t.embedding, t.layout.stack, t.layout.offset)):
        stacks.setdefault((table.embedding, table.layout.stack), []).append(table)
    return [
        StackSummary.of(
            embedding,
            [table.layout for table in members],
            {slot: tensor.dtype for slot, tensor in members[0].tensors.items()},
            limits.get((embedding, stack)),
            members[0].quantizer,
        )
        for (embedding, stack), members in stacks.items()
    ]


@dataclass(frozen=True)
class QuantizedTable:
    table: str
    dtype: str
    bytes: int
    """With its scales and padding."""
    float32_bytes: int
    max_abs_error: float | None
    """Of what a lookup gives, over all cells. None in a dry run, as is the next."""
    rms_error: float | None


def summarize_quantized(
    tables: Sequence[EditedTable], errors: Mapping[str, RoundingError] | None
) -> list[QuantizedTable]:
    """Describes those of the tables that are quantized. `errors` is None for a dry run."""
    names, found = Names(tables), []
    for table in tables:
        if not table.coding:
            continue
        quantizer, cells = table.coding.quantizer, math.prod(table.shape)
        largest = rms = None
        if errors is not None:
            largest, sum_of_squares = errors.get(table.full_name, RoundingError())
            # The last digits depend on how the work was cut up.
            rms = float(f"{math.sqrt(sum_of_squares / max(1, cells)):.5g}")
        size = quantizer.nbytes(table.shape)
        found.append(
            QuantizedTable(names.label(table), quantizer.dtype, size, 4 * cells, largest, rms)
        )
    return found


@dataclass(frozen=True)
class Conversion(Report):
    source: str
    destination: str
    format: str
    dry_run: bool
    stacks_before: list[StackSummary]
    stacks_after: list[StackSummary]
    bytes_to_move: int
    """The size of the result's data."""
    bytes_reused: int
    """The part of that which an interrupted run had already written."""
    scratch_bytes: int
    scratch_reasons: list[str]
    """Why the rows pass through scratch files, if they do."""
    memory: int
    workers: int
    seconds: float
    changes: list[str] = field(init=False)
    assumptions: list[str] = field(init=False)
    verification: Verification | None
    row_counts: list[RowCounts]
    """For each table that has a row map or a new vocabulary."""
    quantized: list[QuantizedTable] = field(default_factory=list)
