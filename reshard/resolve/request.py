"""What the user asked for, parsed and frozen. Nothing below it sees a flag's text."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

from reshard.errors import StrictError
from reshard.layout.table import Shape, TableLayout
from reshard.layout.topology import Topology
from reshard.model.checkpoint import ReadOptions
from reshard.model.target import StackingHints
from reshard.model.tensor import Extent, Tensor
from reshard.remarks import Remark
from reshard.vocabulary.matching import Refresh
from reshard.vocabulary.tokens import Tokens


@dataclass(frozen=True)
class Edits:
    """Tables go by the source's names. The fields are in the order in which they apply."""

    drop: Sequence[str] = ()
    row_map: Mapping[str, Tensor] = field(default_factory=dict)
    vocab: Mapping[str, Refresh] = field(default_factory=dict)
    resize: Mapping[str, int] = field(default_factory=dict)
    widen: Mapping[str, int] = field(default_factory=dict)
    rename: Mapping[str, str] = field(default_factory=dict)
    add: Mapping[str, Shape] = field(default_factory=dict)
    tokens: Mapping[str, Tokens] = field(default_factory=dict)
    ranks: int | None = None
    hash_size: Mapping[str, int] = field(default_factory=dict)
    """By table, where "" stands for any table."""
    changed_since: str | None = None
    expand_rowwise: bool = False
    optimizer: str | None = None
    drop_slots: bool = False
    dtype: str | None = None
    init: str | None = None
    """zeros, mean or normal. None is a truncated normal."""
    init_deviation: float | None = None
    seed: int | None = None
    slot_init: Mapping[str, float] = field(default_factory=dict)

    @property
    def init_chosen(self) -> bool:
        """Whether the user has said how new rows start, which overrides a job's initializer."""
        return self.init is not None or self.seed is not None


@dataclass(frozen=True)
class GivenLayouts:
    origin: str
    """The file or checkpoint that they come from, for messages."""
    by_embedding: Mapping[str, Sequence[TableLayout]]
    topology: Topology | None = None
    optimizers: Mapping[str, str] = field(default_factory=dict)
    assumptions: Sequence[Remark] = ()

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
    has_edits: bool
    """Whether any flag changes the tables. Those that only say what new cells hold do not."""
    asks_for_change: bool
    """Whether any flag changes the tables or their place, even with no target named."""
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
    table_keys: Mapping[str, str]
    """The `--key` of single tables, by their new names."""
    assets: Mapping[str, Extent]
    """`--asset`: the files that replace those of a model, by the names that they have there."""
    with_dense: bool
    dense: Mapping[str, str]
    """`--dense`: the path that each layer of the source has in the checkpoint of `--into`."""
    stacking: StackingHints
    ids: str | None
    headroom: Fraction
    """The factor from observed id limits to suggested ones."""
    step: int | None
    set_latest: bool
    allow_shrink: bool
    edits_until: int | None
    """For a restore: the last step of a checkpoint that the edits are for."""
    strict: bool
    allow: frozenset[str]
    """The codes of the warnings that do not fail a strict run."""

    def blocking(self, remarks: Iterable[Remark]) -> list[Remark]:
        """Returns the warnings that fail this request."""
        warnings = (remark for remark in remarks if remark.level == "warning")
        return [remark for remark in warnings if self.strict and remark.code not in self.allow]

    def gate(self, remarks: Iterable[Remark], report: object = None) -> None:
        """Raises StrictError, which carries `report`, if a warning fails this request."""
        if blocking := self.blocking(remarks):
            firsts = {remark.code: remark for remark in reversed(blocking)}
            lines = "".join(f"\n[{code}] {firsts[code].message}" for code in sorted(firsts))
            flags = " ".join(f"--allow {code}" for code in sorted(firsts))
            error = StrictError(
                f"--strict stops at these warnings. Mend their causes, or accept them with {flags}"
                + lines
            )
            error.report = report
            raise error
