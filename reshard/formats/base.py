"""What a format must offer. Formats describe bytes; only the engine moves them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from reshard.errors import RefusedError
from reshard.layout.optimizers import ACCUMULATORS, INITIAL_ACCUMULATOR
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.job_facts import JobFacts, NextJob
from reshard.model.output import Output, WriteRequest
from reshard.model.target import EditedTable, StackingHints


class Format(ABC):
    name: str
    suffixes: tuple[str, ...] = ()
    """A destination with one of these endings is in this format, unless `--format` says not."""
    serves = False
    """Whether it is a served model: always a copy of `--into`, and with no use for slots."""
    holds_stacks = False
    """Whether it can hold sharded stacks as well as plain tables."""
    holds_quantized = False
    """Whether any of its plain tables can become TorchRec's quantized rows."""
    prefers_stacks = False
    """Whether its tables are float32, and keep the source's topology when no target is named."""
    zero_accumulators = True
    """Whether its frameworks start Adagrad at zero, and add an epsilon before they divide."""
    lists_state = False
    """Whether an optimizer finds its state by position, so that none can be taken out."""
    stores_keys = False
    """Whether it is an export with an id beside each row, and with no slots or other tensors."""
    replaces_vocabularies = False
    """Whether its writer decides by itself which stored vocabularies `--vocab` replaces."""

    @property
    def container(self) -> str:
        """The name of the format that reads it back."""
        return self.name

    @abstractmethod
    def recognizes(self, path: str) -> bool:
        """Tells whether the path stands for a checkpoint of this format, even a damaged one."""

    @abstractmethod
    def read(self, path: str, options: ReadOptions) -> Checkpoint:
        """Reads and validates all the metadata, and none of the rows."""

    @abstractmethod
    def write(self, request: WriteRequest) -> Output:
        """Describes the files. Changes nothing, so that a dry run can call it."""

    def looks_up_tokens(self, checkpoint: Checkpoint) -> bool:
        """Returns whether a checkpoint is a whole model that may turn tokens into ids itself."""
        return bool(checkpoint.assets)

    def rehome(
        self, tables: Sequence[EditedTable], source: Checkpoint, key: str | None
    ) -> Sequence[EditedTable]:
        """Moves tables to the embeddings that they will be stacked and written in."""
        return tables

    def given_layouts(self, layouts: Sequence[TableLayout]) -> Sequence[TableLayout]:
        """Returns one embedding of a layouts file as this format's framework would lay it out."""
        return layouts

    def job_facts(
        self, source: Checkpoint, tables: Sequence[Table], hints: StackingHints
    ) -> JobFacts:
        """Returns what a source in this format shows of the job that trained these tables."""
        return JobFacts()

    def predict(self, job: NextJob) -> list[TableLayout]:
        """Returns the layouts that a job of this format's framework would choose."""
        raise RefusedError(f"The {self.name} format holds plain tables. Use --to unsharded.")

    def initial_value(self, slot: str, slots: Iterable[str]) -> float:
        """Returns the value at which its frameworks start one of a table's `slots`."""
        return INITIAL_ACCUMULATOR if slot == ACCUMULATORS and not self.zero_accumulators else 0.0
