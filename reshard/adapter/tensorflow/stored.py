"""What a checkpoint holds for one embedding, read by us if we can and by TensorFlow if not."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from reshard import storage
from reshard.adapter.tensorflow.internals import tf
from reshard.containers.bundle.reader import Bundle, read_bundle
from reshard.conventions.tensorflow import graph as graphs
from reshard.conventions.tensorflow import plain
from reshard.conventions.tensorflow.checkpoint import BundleCheckpoint
from reshard.errors import RefusedError, StorageError
from reshard.formats.tensorflow import reader
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.tensor import Tensor
from reshard.remarks import Remark
from reshard.remarks.restores import READ_BY_TENSORFLOW
from reshard.resolve.ownership import judge

_OBJECT_STORES = ("gs://", "s3://")


@dataclass(frozen=True)
class StoredEmbedding:
    source: Checkpoint
    """The whole checkpoint, in which each table has its slots and followers."""
    tables: Sequence[Table]
    bookkeeping: Sequence[Tensor]


class StoredCheckpoint:
    def __init__(self, prefix: storage.PathLike, through_tensorflow: bool = False) -> None:
        self.prefix = os.fsdecode(prefix)
        notes: list[Remark] = []
        bundle = None if through_tensorflow else _open(self.prefix, notes)
        self.readable = bundle is not None
        """Whether we can read it ourselves. If not, its tensors have shapes but no bytes."""
        bundle = bundle or _Outline.of(self.prefix)
        described = reader.describe(self.prefix, bundle, ReadOptions())
        self._checkpoint = replace(described, notes=[*notes, *described.notes])
        self.graph = graphs.Graph(self._checkpoint.graph or b"", self.prefix)
        self.optimizer_state = self._checkpoint.optimizer_state

    @cached_property
    def embeddings(self) -> Mapping[int, str]:
        """The path of each embedding, by its node."""
        return {node: path for path, node in self.graph.embeddings().items()}

    @cached_property
    def small_key(self) -> str:
        """The key of a small tensor, since RestoreV2 must be asked for something."""
        return min(self._checkpoint.bookkeeping, key=lambda tensor: tensor.nbytes).key

    def path_of(self, key: str) -> str:
        """Returns the path to the variable that is stored at this key."""
        return self.graph.path_to(self.graph.variables()[key])

    def table_names(self, node: int) -> set[str]:
        return {t.name for t in self._checkpoint.tables if t.embedding == self.embeddings[node]}

    def embedding(
        self, node: int, wanted: Collection[str], options: ReadOptions | None = None
    ) -> StoredEmbedding:
        """Returns what is stored at a node. Raises if its rows cannot be placed.

        `wanted` are the tables to look for in an object that was no embedding.
        """
        source, path = self._checkpoint, self.embeddings.get(node)
        if stored := source.embeddings.get(path) if path is not None else None:
            ours = [table for table in source.tables if table.embedding == path]
        else:
            if path is not None:
                self._refuse_unplaced_rows(path, self.graph.children(node))
            ours = self._variables_as_tables(self.graph.children(node), wanted)
            source = _with_tables(source, ours)
        judged = judge(source, options or ReadOptions())
        places = {(table.embedding, table.name) for table in ours}
        tables = [table for table in judged.tables if (table.embedding, table.name) in places]
        return StoredEmbedding(judged, tables, stored.bookkeeping if stored else [])

    def _refuse_unplaced_rows(self, path: str, children: Collection[str]) -> None:
        if reason := self._checkpoint.not_understood.get(path):
            raise RefusedError(reason)
        if graphs.LAYOUTS in children:
            raise RefusedError(
                f"{self.prefix} holds no tables for embedding {path!r}: TensorFlow leaves them out "
                "of an asynchronous checkpoint. Restore one that was saved with enable_async=False."
            )
        if graphs.STACKING_SIGN in children and graphs.VARIABLES in children:
            raise RefusedError(
                f"{self.prefix}: the tables of {path!r} are stacked and sharded, but no layouts "
                "are stored, as in TensorFlow 2.16, so their rows cannot be placed. Convert it "
                "once with reshard-checkpoint convert --source-layouts, and restore the result."
            )

    def _variables_as_tables(
        self, children: Mapping[str, int], wanted: Collection[str]
    ) -> list[Table]:
        """Returns the variables with a table's name, which TensorFlow would take for tables."""
        keys = {name: self.graph.value_key(child) for name, child in children.items()}
        tensors = {name: self._checkpoint.bundle.tensors[key] for name, key in keys.items() if key}
        tables = []
        for name in sorted(tensors.keys() & wanted):
            full_name = self.graph.full_name(children[name])
            if why := plain.why_out_of_order(tensors[name], full_name, self._checkpoint.others):
                raise RefusedError(f"{self.prefix}: {why}")
            slots = {
                child.removeprefix(f"{name}/"): tensor
                for child, tensor in tensors.items()
                if child.startswith(f"{name}/") and child not in wanted
            }
            layout = Table.from_tensor(name, tensors[name]).layout
            tables.append(Table("", layout, {PARAMETERS: tensors[name], **slots}))
        return tables


def _with_tables(source: BundleCheckpoint, tables: list[Table]) -> BundleCheckpoint:
    """Returns the checkpoint with these tables in it, which were among its other tensors."""
    taken = {tensor for table in tables for tensor in table.all_tensors}
    kept = [table for table in source.tables if table.tensors[PARAMETERS] not in taken]
    others = {key: tensor for key, tensor in source.others.items() if tensor not in taken}
    claims = list(source.claims)
    for table in tables:
        claims += reader.state_claims(table, source.optimizer_state, source.bundle, others)
    return replace(source, tables=[*kept, *tables], others=others, claims=claims)


def _open(prefix: str, notes: list[Remark]) -> Bundle | None:
    """Returns the bundle, or None if only TensorFlow can read it."""
    path = storage.normalize(prefix)
    if not storage.bucket_of(path):
        return read_bundle(path)
    if path.startswith(_OBJECT_STORES):
        try:
            return read_bundle(path)
        except (RefusedError, StorageError) as error:
            # TensorFlow may have a client, or credentials, that we lack.
            notes.append(READ_BY_TENSORFLOW(path=prefix, reason=error))
    return None


@dataclass(frozen=True)
class _Outline(Bundle):
    """A bundle as TensorFlow's reader shows it."""

    reader: Any

    @classmethod
    def of(cls, prefix: str) -> _Outline:
        opened = tf.compat.v1.train.NewCheckpointReader(prefix)
        dtypes = opened.get_variable_to_dtype_map()
        tensors = {
            key: Tensor(key, dtypes[key].name, dtypes[key].size, tuple(shape), ())
            for key, shape in opened.get_variable_to_shape_map().items()
        }
        return cls(tensors, {}, {}, {}, opened)

    def read_string(self, key: str) -> bytes:
        return bytes(self.reader.get_tensor(key))
