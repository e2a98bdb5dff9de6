"""Our note in a result: where it came from, its edits, and which vocabulary each table is in.

A framework does not copy the note into its own next save, so a note is never out of date.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from reshard.errors import DamagedError, RefusedError
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, Table

VERSION = 1


@dataclass(frozen=True)
class Origin:
    """One conversion."""

    source: str
    into: str | None
    edits: list[str]


@dataclass(frozen=True)
class TableHistory:
    embedding: str
    name: str
    key: str | None
    """That of a plain tensor, whose name is whatever `--table` calls it."""
    rows: int
    vocabulary: str | None = None
    """The digest of the tokens that number its rows."""
    vocabulary_file: str | None = None
    reserved: int = 0
    refreshed_at: int | None = None
    """The step of the checkpoint that was given that vocabulary."""
    earlier_vocabularies: list[str] = field(default_factory=list)
    """The latest last."""
    row_maps: list[str] = field(default_factory=list)
    """The digests of those that it has had."""


@dataclass(frozen=True)
class History:
    origins: Sequence[Origin] = ()
    """The latest last."""
    tables: Sequence[TableHistory] = ()

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> History:
        if checkpoint.history is None:
            return cls()
        try:
            note = json.loads(checkpoint.history)
            if note["version"] > VERSION:
                raise RefusedError(
                    f"{checkpoint.path} was written by a newer sparsecore-reshard. Upgrade it."
                )
            origins = [Origin(**entry) for entry in note["origins"]]
            return cls(origins, [TableHistory(**entry) for entry in note["tables"]])
        except (ValueError, LookupError, TypeError, RecursionError) as error:
            raise DamagedError(
                f"{checkpoint.path} is damaged: the note on its origin cannot be read ({error}). "
                "Use another copy of it."
            ) from error

    def serialize(self) -> str:
        return json.dumps({"version": VERSION, **asdict(self)}, separators=(",", ":"))

    def of_table(self, table: Table) -> TableHistory | None:
        """Returns a table's entry: by its key, by its path, or by a name that only one has."""
        fitting = [entry for entry in self.tables if entry.rows == table.shape[0]]
        at_key = [entry for entry in fitting if entry.key == table.tensors[PARAMETERS].key]
        named = [e for e in fitting if e.name == table.name and not (e.key and table.plain)]
        at_path = [entry for entry in named if entry.embedding == table.embedding]
        return next((found[0] for found in (at_key, at_path, named) if len(found) == 1), None)
