"""What the user asked for, parsed and frozen. Nothing below it sees a flag's text."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from reshard.layout.table import Shape, TableLayout
from reshard.layout.topology import Topology
from reshard.model.checkpoint import ReadOptions
from reshard.model.target import StackingHints
from reshard.model.tensor import Tensor

EDIT_FLAGS = (
    "--drop",
    "--row-map",
    "--vocab",
    "--widen",
    "--expand-rowwise",
    "--resize",
    "--rename",
    "--add",
    "--optimizer",
    "--drop-slots",
    "--dtype",
)


@dataclass(frozen=True)
class Vocabularies:
    old: str
    new: str
    reserved: int | None
    """The rows before the first token."""


@dataclass(frozen=True)
class Edits:
    """Tables go by the source's names. The fields are in the order in which they apply."""

    drop: Sequence[str] = ()
    row_map: Mapping[str, Tensor] = field(default_factory=dict)
    vocab: Mapping[str, Vocabularies] = field(default_factory=dict)
    resize: Mapping[str, int] = field(default_factory=dict)
    widen: Mapping[str, int] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
    add: Mapping[str, Shape] = field(default_factory=dict)
    expand_rowwise: bool = False
    optimizer: str | None = None
    drop_slots: bool = False
    dtype: str | None = None
    init: str | None = None
    """zeros, mean or normal. None is a truncated normal."""
    init_deviation: float | None = None
    seed: int = 0
    slot_init: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class GivenLayouts:
    origin: str
    """The file or checkpoint that they come from, for messages."""
    by_embedding: Mapping[str, Sequence[TableLayout]]
    topology: Topology | None = None
    optimizers: Mapping[str, str] = field(default_factory=dict)
    assumptions: Sequence[str] = ()

    def describing(self, options: ReadOptions) -> ReadOptions:
        """The options for reading the checkpoint that they describe."""
        return replace(
            options, layouts=self.by_embedding, topology=self.topology, optimizers=self.optimizers
        )


@dataclass(frozen=True)
class Running:
    memory: int
    workers: int | None = None
    dask: str | None = None
    executor: Any = None
    progress: Callable[[int, int], None] | None = None


@dataclass(frozen=True, kw_only=True)
class Request:
    given: frozenset[str]
    """The flags that were set, for telling the user which of them had no effect."""
    reading: ReadOptions
    embedding: str | None
    only: Sequence[str]
    edits: Edits
    running: Running

    # At most one of these five says where the tables go.
    topology: Topology | None
    unsharded: bool
    layouts: GivenLayouts | None
    """Beside `like` or `into`, they describe that checkpoint instead."""
    like: str | None
    into: str | None

    format: str | None
    key: str | None
    with_dense: bool
    stacking: StackingHints
    ids: str | None
    headroom: Fraction
    """The factor from observed id limits to suggested ones."""
    step: int | None
    set_latest: bool
    allow_shrink: bool
