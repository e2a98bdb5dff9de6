"""A running job, as the target of a restore."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Table
from reshard.model.keys import Shards
from reshard.model.tensor import Array

RowSource = Callable[[range], Array]
"""Gives these rows of a fresh table, at least as wide as the table."""


@dataclass(frozen=True)
class JobTable:
    layout: TableLayout
    slots: Mapping[str, float] = field(default_factory=dict)
    """The initial value of each."""
    initializers: Mapping[str, RowSource] = field(default_factory=dict)
    """The job's own way to make new rows of PARAMETERS or of a slot, where it has one."""
    dtype: str = "float32"
    has_epsilon: bool = False
    """Whether its Adagrad can take a zero accumulator on SparseCore."""
    rowwise: bool = False
    """Whether it has a place for row-wise Adagrad state."""
    shards: Shards | None = None
    """Those of its managed collisions, if it has any."""


@dataclass(frozen=True)
class Job:
    """One embedding of a running job."""

    tables: Sequence[JobTable]
    stored: Sequence[Table]
    """The checkpoint's tables that it is restored from."""
    loads: frozenset[str] = frozenset()
    """The keys of the stored tensors that the framework loads in the same restore."""
