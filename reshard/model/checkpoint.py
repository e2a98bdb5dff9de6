"""A checkpoint as a reader describes it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from reshard import limits
from reshard.errors import DamagedError, RefusedError, suggestion
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import Shape, TableLayout
from reshard.layout.topology import Topology
from reshard.model.followers import Claim, Follower, Role
from reshard.model.keys import StoredKeys
from reshard.model.quantizers import Quantizer
from reshard.model.steps import step_of
from reshard.model.tensor import FLOAT_DTYPES, Extent, Tensor, as_matrix
from reshard.remarks import Remark
from reshard.storage.base import FileInfo

DEFAULT_EMBEDDING = "embedding"


@dataclass(frozen=True, eq=False)
class Table:
    embedding: str
    """The path of the object that owns the table."""
    layout: TableLayout
    tensors: Mapping[str, Tensor]
    """The stack that holds it (PARAMETERS), and the stack of each slot."""
    plain: bool = False
    """A tensor that is a table only because `--table` says so."""
    row_index: Tensor | None = None
    """Where present, id i is stored as row `row_index[i]`."""
    external_slots: frozenset[str] = frozenset()
    """The slots that an optimizer keeps outside the table's own object. They stay its own."""
    optional_slots: frozenset[str] = frozenset()
    """Those of them that may stay behind, as `Slot.may_stay_behind` describes."""
    followers: Sequence[Follower] = ()
    """The other tensors that go by its ids."""
    settings: Mapping[str, Tensor] = field(default_factory=dict)
    """What the job stores for the table's stack, such as its learning rate, by name."""
    initial_values: Mapping[str, float] = field(default_factory=dict)
    """The value at which each slot starts, where the checkpoint states it."""
    keys: StoredKeys | None = None
    """Where present, a row belongs to the raw id or token that these give it."""
    quantizer: Quantizer | None = None
    """Where present, its tensor holds codes, and its layout describes the rows that they mean."""

    def __post_init__(self) -> None:
        if self.quantizer:
            self._require_parts(self.quantizer)
            return
        for tensor in self.tensors.values():
            if tensor.shape != self.layout.stack_shape:
                raise DamagedError(
                    f"The layout of table {self.name!r} contradicts tensor {tensor.key!r}: it "
                    f"calls for shape {self.layout.stack_shape}, but {tensor.shape} is stored."
                )
            if tensor.dtype not in FLOAT_DTYPES:
                raise RefusedError(
                    f"Table {self.name!r} cannot be read: tensor {tensor.key!r} holds "
                    f"{tensor.dtype}, and a table holds floating-point numbers."
                )

    def _require_parts(self, quantizer: Quantizer) -> None:
        rows, width = self.layout.shape
        if not quantizer.fits(width, [*self.tensors.values(), *self.scales]):
            raise DamagedError(
                f"Tensor {self.tensors[PARAMETERS].key!r} does not hold table {self.name!r} as "
                f"{rows:,} rows of {width} values in {quantizer}, with no slots."
            )

    @classmethod
    def quantized(
        cls, name: str, width: int, quantizer: Quantizer, parts: Sequence[Tensor]
    ) -> Table:
        """Returns the plain table that these tensors hold, of which the first has the codes."""
        codes, *scales = parts
        return cls(
            DEFAULT_EMBEDDING,
            TableLayout.unsharded(name, (codes.shape[0], width)),
            {PARAMETERS: codes},
            plain=True,
            followers=[Follower(tensor, Role.SCALES) for tensor in scales],
            quantizer=quantizer,
        )

    @classmethod
    def from_tensor(cls, name: str, tensor: Tensor) -> Table:
        """The table that `--table NAME=KEY` makes."""
        if len(tensor.shape) != 2:
            raise RefusedError(
                f"--table {name}: tensor {tensor.key!r} has shape {tensor.shape}, "
                "and a table has two dimensions."
            )
        layout = TableLayout.unsharded(name, (tensor.shape[0], tensor.shape[1]))
        return cls(DEFAULT_EMBEDDING, layout, {PARAMETERS: tensor}, plain=True)

    @staticmethod
    def viewing(name: str, tensor: Tensor, width: int) -> Table:
        """Returns a plain table with any tensor's cells in C order, `width` of them to a row."""
        matrix = as_matrix(tensor, width)
        return _View(
            "", TableLayout.unsharded(name, (matrix.shape[0], width)), {PARAMETERS: matrix}
        )

    @property
    def name(self) -> str:
        return self.layout.name

    @property
    def shape(self) -> Shape:
        rows, width = self.layout.shape
        return self.row_index.shape[0] if self.row_index else rows, width

    @property
    def dtype(self) -> str:
        """That of its weights, as `--dtype` names it."""
        return self.quantizer.dtype if self.quantizer else self.tensors[PARAMETERS].dtype

    @property
    def scales(self) -> list[Tensor]:
        return [follower.tensor for follower in self.followers if follower.role is Role.SCALES]

    @property
    def slots(self) -> list[str]:
        return sorted(set(self.tensors) - {PARAMETERS})

    @property
    def all_tensors(self) -> list[Tensor]:
        index = [self.row_index] if self.row_index else []
        return [*self.tensors.values(), *self.companions, *index]

    @property
    def companions(self) -> list[Tensor]:
        """The tensors of its followers and of its keys."""
        keys = self.keys.tensors.values() if self.keys else ()
        return [*(follower.tensor for follower in self.followers), *keys]


class _View(Table):
    def __post_init__(self) -> None:
        """It may hold integers too, since its cells are only copied."""


@dataclass(frozen=True)
class IdLimits:
    """How many of a stack's ids one core may send to another in a batch."""

    max_ids_per_partition: int
    max_unique_ids_per_partition: int


@dataclass(frozen=True)
class ReadOptions:
    tables: Mapping[str, str] = field(default_factory=dict)
    """`--table`: the key of each plain tensor that is a table, by table name."""
    tables_optional: bool = False
    """Whether a key of `tables` or of `slots` may be absent."""
    layouts: Mapping[str, Sequence[TableLayout]] = field(default_factory=dict)
    """`--source-layouts`, by embedding. "" stands for any embedding."""
    layouts_flag: str = "--source-layouts"
    """The flag that gives `layouts` for this checkpoint, for messages to name."""
    topology: Topology | None = None
    optimizers: Mapping[str, str] = field(default_factory=dict)
    """What else that file says. Optimizers go by table, and "" stands for any table."""
    slots: Mapping[tuple[str, str], str] = field(default_factory=dict)
    """`--slot`: the key of a tensor, by the table and the slot that it is."""
    follow: Sequence[tuple[str, str, int | None]] = ()
    """`--follow`: a table, the key of a tensor that goes by its ids, and the axis if given."""
    widths: Mapping[str, int] = field(default_factory=dict)
    """The width of each table that is looked for, by name. Quantized rows do not show theirs."""
    lone_name: str | None = None
    """The name for a table that is stored by itself, and with none of its own."""
    keep: frozenset[str] = frozenset()
    """`--keep`: the keys of tensors that only look like a table's."""

    def find_tables(self, tensors: Mapping[str, Tensor], suffix: str = "") -> dict[str, Tensor]:
        """The tensor of each `--table`. A key may leave `suffix` out."""
        found = {}
        for name, key in self.tables.items():
            if tensor := tensors.get(key) or tensors.get(key + suffix):
                found[name] = tensor
            elif not self.tables_optional:
                matrices = [k.removesuffix(suffix) for k, t in tensors.items() if len(t.shape) == 2]
                raise RefusedError(
                    f"--table {name}: there is no tensor {key!r}. {suggestion(key, matrices)}"
                )
        return found


@dataclass(frozen=True, eq=False, kw_only=True)
class Checkpoint:
    """A format subclasses this to keep what its writer needs to carry the rest over."""

    format: str
    path: str
    tables: Sequence[Table]
    others: Mapping[str, Tensor]
    """Every tensor that is neither part of a table nor the format's own bookkeeping."""
    files: Mapping[str, FileInfo]
    """Every file of the checkpoint, by path."""
    bookkeeping: Sequence[Tensor] = ()
    """Stored tensors that describe the others. They are checked, but never compared."""
    claims: Sequence[Claim] = ()
    """Which of the `others` are a table's. `resolve.ownership` judges these."""
    step_counters: frozenset[str] = frozenset()
    """The keys of the `others` that count an embedding's steps, and exist only on SparseCore."""
    history: str | None = None
    """Our note on where it came from, if we wrote it."""
    assets: Mapping[str, Extent] = field(default_factory=dict)
    """The files that a whole model keeps beside its weights, such as vocabularies, by name."""
    asset_feeds: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """The keys of all tensors that an asset's ids look up, where the file shows them."""
    notes: Sequence[Remark] = ()
    obstacles: Sequence[str] = ()
    """Why some tables cannot be read. `inspect` warns; whatever needs the tables refuses."""
    knows_devices: bool = True
    """False where only the number of cores is stored."""
    used_given_layouts: bool = False
    """Whether the reader needed `ReadOptions.layouts`."""
    table_hints: Mapping[str, str] = field(default_factory=dict)
    """The keys of the `others` that look like plain tables, by a name for `--table`."""
    loose_tables: ClassVar[bool] = False
    """Whether each table is a tensor by itself, which its framework casts on loading."""

    def __post_init__(self) -> None:
        limits.require(len(self.tables), limits.TABLES, f"Tables in {self.path}")

    @property
    def sharded(self) -> bool:
        return any(table.layout.topology for table in self.tables)

    def assets_for(self, table: Table) -> dict[str, Extent]:
        """Returns the assets that may be the vocabulary of one of its tables."""
        key, feeds = table.tensors[PARAMETERS].key, self.asset_feeds
        return {name: each for name, each in self.assets.items() if key in feeds.get(name, [key])}

    @property
    def optimizer_is_closed(self) -> bool:
        """Whether the slots belong to an optimizer that has no place for those of a new table."""
        return False

    @property
    def step(self) -> int | None:
        """The training step that its name gives, if any."""
        return step_of(self.path)

    @property
    def all_tensors(self) -> list[Tensor]:
        in_tables = [tensor for table in self.tables for tensor in table.all_tensors]
        return list(dict.fromkeys([*in_tables, *self.others.values(), *self.bookkeeping]))

    @property
    def outside_stacks(self) -> dict[str, Tensor]:
        """The `others` and the tensors of the tables' followers and keys, by key."""
        companions = (tensor for table in self.tables for tensor in table.companions)
        return {**self.others, **{tensor.key: tensor for tensor in companions}}

    def id_limits(self) -> Mapping[tuple[str, str], IdLimits]:
        """Those that are stored, by embedding and stack."""
        return {}

    def features(self) -> Mapping[tuple[str, str], Mapping[str, int]]:
        """By embedding and table: the stored features, each with its samples on all devices."""
        return {}

    def require_readable(self) -> None:
        if self.obstacles:
            raise RefusedError("\n".join(self.obstacles))

    def layouts(self) -> dict[str, list[TableLayout]]:
        by_embedding: dict[str, list[TableLayout]] = {}
        for table in self.tables:
            by_embedding.setdefault(table.embedding, []).append(table.layout)
        return by_embedding
