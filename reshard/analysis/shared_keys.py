"""Lines up two tables by key, so that `diff` compares each id with itself."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeVar

from reshard.analysis.changes import SlotChange, TableChange
from reshard.compare.keys import keys_of, only_rows, rows_of
from reshard.errors import RefusedError
from reshard.model.checkpoint import Table
from reshard.model.keys import KeyList
from reshard.vocabulary.tokens import Tokens

Part = TypeVar("Part", bound=SlotChange)


@dataclass(frozen=True)
class SharedKeys:
    keys: KeyList
    views: tuple[Table, Table]
    """Both tables with just the rows of `keys`, in that order."""
    counts: tuple[int, int]
    """How many keys each table has."""

    @classmethod
    def of(cls, first: Table, second: Table, tokens: Tokens | None) -> SharedKeys:
        """Finds the keys that two tables share. `tokens` are those of a side that stores none."""
        if tokens and bool(first.keys) == bool(second.keys):
            raise RefusedError(
                f"--tokens {first.name}: it needs one side with keys, and one without."
            )
        ours, theirs = _keys(first, second, tokens), _keys(second, first, tokens)
        rows = rows_of(ours, theirs)
        shared = ours.where(rows >= 0)
        views = only_rows(first, shared.rows), only_rows(second, rows[rows >= 0])
        return cls(shared, views, (len(ours), len(theirs)))

    def restated(self, change: TableChange) -> TableChange:
        """Returns the change between the views, in terms of the keys."""
        (first, second), shared = self.counts, len(self.keys)
        return replace(
            self._with_ids(change),
            slots={slot: self._with_ids(part) for slot, part in change.slots.items()},
            shapes=((first, change.shapes[0][1]), (second, change.shapes[1][1])),
            ids_only_in_a=first - shared,
            ids_only_in_b=second - shared,
        )

    def _with_ids(self, part: Part) -> Part:
        moved = [replace(each, row=self.keys.at(int(each.row))) for each in part.moved_most]
        return replace(part, moved_most=moved)


def _keys(table: Table, other: Table, tokens: Tokens | None) -> KeyList:
    if table.keys:
        return keys_of(table)
    if tokens:
        return tokens.as_keys(table.name, table.shape[0])
    # A column of integers may well hold row numbers, as our own export's does. Raw ids never are.
    if (other.keys and other.keys.tensors) or isinstance(keys_of(other).ids, bytes):
        raise RefusedError(
            f"Table {table.name!r} goes by its ids on one side, and by row numbers on the other. "
            "Give the vocabulary that numbers those rows, with --tokens T=FILE.",
            code="needs-tokens",
        )
    return keys_of(table)
