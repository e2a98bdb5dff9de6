"""Turns keys into row maps, wherever the source's table or the target's goes by keys.

Both sides come down to a list of keys with a row for each. The side that stores no keys gets them
from `--tokens`, or else from its row numbers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from reshard.compare.keys import aligned, is_numbered, keys_of, read_whole, rows_of
from reshard.conventions.torchrec.collisions import Collisions, IdMap, OtherScheme
from reshard.errors import RefusedError
from reshard.formats.base import Format
from reshard.formats.npy import escaped
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.job import Job
from reshard.model.keys import KeyList, Shards
from reshard.model.names import Names, pair_up
from reshard.model.target import EditedTable, Rekeying, RowCounts
from reshard.model.tensor import Array
from reshard.remarks import Remarks
from reshard.remarks import keys as kinds
from reshard.resolve.changed_rows import changed_keys, noted_order
from reshard.resolve.dealing import Dealer
from reshard.resolve.edits import rekeyed
from reshard.resolve.request import Request
from reshard.resolve.row_maps import count_rows


@dataclass(frozen=True, kw_only=True)
class _Place:
    """What the target has, or wants, in the place of one table."""

    is_column: bool = False
    """Whether it stores a key beside each row."""
    shards: Shards | None = None
    """Those of its managed collisions, if the target dictates them."""
    keeps_module: bool = False
    """Whether the source's collision module comes along, so that the table can stay behind it."""
    stored: Table | None = None
    """The table of `--into` or `--like`, or of the result that is to be verified."""
    id_map: IdMap | None = None
    """That of `stored`."""
    rows: int | None = None
    """Those of a table that exists already, in `--into` or in a job."""


class Rekeyer:
    """Gives the edited tables of one request the row maps and the keys that the target needs."""

    def __init__(
        self, request: Request, source: Checkpoint, selected: Sequence[Table], remarks: Remarks
    ) -> None:
        self._request, self._source, self._remarks = request, source, remarks
        edits, names = request.edits, Names(selected)
        self._tokens = {names.find(t, "--tokens"): each for t, each in edits.tokens.items()}
        self._resized = {names.find(label, "--resize") for label in edits.resize}
        sizes = edits.hash_size
        self._hash_sizes = dict.fromkeys(selected, sizes[""]) if "" in sizes else {}
        self._hash_sizes |= {names.find(t, "--hash-size"): n for t, n in sizes.items() if t}
        self._earlier: Checkpoint | None = None
        self._is_job = self._verifies = False

    def for_checkpoint(
        self,
        tables: Sequence[EditedTable],
        format: Format,
        *,
        in_place: bool,
        host: Checkpoint | None,
        like: Checkpoint | None,
        result: Checkpoint | None,
        earlier: Checkpoint | None,
    ) -> list[EditedTable]:
        """Fits the tables to a stored target.

        `in_place` says that it is the source rewritten with plain tables, and `earlier` is the
        checkpoint of `--changed-since`.
        """
        self._verifies, self._earlier = result is not None, earlier
        stored = _counterparts(tables, result or host or (None if format.stores_keys else like))
        hosted, found = _counterparts(tables, host), []
        for table in tables:
            theirs, old = stored.get(table), table.source
            keys = theirs.keys if theirs and old else None
            id_map = keys.open(read_whole) if isinstance(keys, Collisions) else None
            has_module = bool(in_place and old and old.keys and old.keys.tensors)
            if id_map and like and not has_module:
                raise RefusedError(
                    f"Table {table.name!r} of {like.path} has managed collisions, and this result "
                    "has no collision module to fill. Use --into in place of --like."
                )
            place = _Place(
                is_column=format.stores_keys,
                shards=id_map.shards if id_map else None,
                keeps_module=has_module and bool(keys or not theirs),
                stored=theirs,
                id_map=id_map,
                rows=hosted[table].shape[0] if table in hosted else None,
            )
            found.append(self._rekeyed(table, place))
        return found

    def for_job(self, tables: Sequence[EditedTable], job: Job) -> list[EditedTable]:
        """Fits the tables to those of a running job."""
        self._is_job, by_name, found = True, {t.layout.name: t for t in job.tables}, []
        for table in tables:
            wanted, keys = by_name.get(table.name), table.source.keys if table.source else None
            if wanted is None:
                found.append(table)
                continue
            rows = wanted.layout.shape[0]
            # PyTorch itself loads the buffers of a module that we do not know.
            is_loaded = bool(keys and any(t.key in job.loads for t in keys.tensors.values()))
            keeps_module = is_loaded and rows == table.shape[0]
            place = _Place(shards=wanted.shards, keeps_module=keeps_module, rows=rows)
            found.append(self._rekeyed(table, place))
        return found

    def _rekeyed(self, table: EditedTable, place: _Place) -> EditedTable:
        old, theirs = table.source, place.stored.keys if place.stored else None
        if old is None:
            return table
        tokens, target_has_keys = (
            self._tokens.get(old),
            bool(place.is_column or place.shards or theirs),
        )
        has_keys = self._goes_by_keys(table, old, place)
        if tokens and has_keys == target_has_keys:
            advice = "" if has_keys else " --vocab moves rows between two vocabularies."
            raise RefusedError(
                f"--tokens {old.name}: it numbers the rows on the side that has no keys, and here "
                f"{'both sides have' if has_keys else 'neither side has'} keys.{advice}"
            )
        if place.is_column:
            return self._to_column(table, old, place, has_keys)
        if not (has_keys or tokens):
            if target_has_keys:
                scheme = theirs.scheme if theirs else Collisions.scheme
                self._remarks.add(kinds.TARGET_KEEPS_IDS(table=table.name, scheme=scheme))
            return table
        stays_behind_module = place.keeps_module and not tokens
        if stays_behind_module and not (place.shards or self._asks_to_deal(table, old)):
            return table
        if isinstance(theirs, OtherScheme):
            raise theirs.refusal()
        if place.shards or stays_behind_module:
            return self._to_collisions(table, old, place, has_keys)
        return self._to_rows(table, old, place)

    def _goes_by_keys(self, table: EditedTable, old: Table, place: _Place) -> bool:
        """Returns whether the source's rows are found by their keys, and not by their numbers."""
        if old.keys is None:
            return False
        # An export of a plain table has its row numbers for ids, and can be used as that table.
        wants_numbers = table.row_map or (
            place.rows and not place.shards and old not in self._tokens
        )
        if wants_numbers and is_numbered(old):
            return False
        if table.row_map:
            raise RefusedError(
                f"Table {old.name!r} goes by its ids ({old.keys.scheme}), so --row-map and --vocab "
                "do not apply. --tokens puts it in the order of a vocabulary."
            )
        return True

    def _asks_to_deal(self, table: EditedTable, old: Table) -> bool:
        """Returns whether the buffers of the table's collision module cannot simply be copied."""
        request = self._request
        has_new_key = table.name != old.name or request.key or table.name in request.table_keys
        return bool(
            request.edits.ranks or old in self._hash_sizes or table.ids_change or has_new_key
        )

    def _keys_of_plain(self, table: EditedTable, old: Table) -> KeyList:
        """Returns a key for each of the edited table's rows, with the row that it has in `old`."""
        tokens, rows = self._tokens.get(old), table.shape[0]
        keys = tokens.as_keys(old.name, rows) if tokens else KeyList.numbered(rows)
        old_rows = np.where(keys.rows < table.kept_rows, keys.rows, -1)
        if table.row_map:
            count_rows(table, old, table.row_map)  # It refuses rows that the table lacks.
            old_rows = np.where(old_rows >= 0, read_whole(table.row_map)[old_rows], np.int64(-1))
        return replace(keys, rows=old_rows)

    def _to_rows(self, table: EditedTable, old: Table, place: _Place) -> EditedTable:
        """Puts a table with keys in the order of `--tokens`, of its row numbers or of its ids."""
        keys, tokens = keys_of(old), self._tokens.get(old)
        row_map, is_vocabulary = keys.rows, False
        if tokens:
            like = place.stored.shape[0] if place.stored and not self._verifies else None
            rows = None if old in self._resized else place.rows or like
            row_map, about_tokens = tokens.row_map(old.name, self._source.path, keys, rows)
            self._remarks.extend(about_tokens)
        elif place.rows and _may_be_row_numbers(old, keys, place.rows):
            row_map = rows_of(KeyList.numbered(place.rows), keys)
            self._remarks.add(kinds.IDS_ARE_ROWS(table=old.name))
        elif place.rows:
            flag = f"tokens={{{old.name!r}: FILE}}" if self._is_job else f"--tokens {old.name}=FILE"
            raise RefusedError(
                f"Table {old.name!r} is stored by its ids, and the target's goes by row numbers. "
                f"Give the vocabulary that numbers the target's rows, with {flag}.",
                code="needs-tokens",
            )
        else:
            is_vocabulary = True
        if old in self._resized:
            spare = np.full(max(0, table.shape[0] - len(row_map)), -1)
            row_map = np.append(row_map[: table.shape[0]], spare)
        if not len(row_map):
            raise RefusedError(f"Table {old.name!r} has no ids yet. Leave it out with --drop.")
        counts = self._count(old, row_map, len(keys))
        if counts.kept * 10 < min(len(keys), len(row_map)):
            self._remarks.add(kinds.FEW_KEYS_KEPT(table=old.name, kept=counts.kept, old=len(keys)))
        listed = min(len(keys), len(row_map)) if is_vocabulary else 0
        in_order = KeyList(keys.between(0, listed), np.arange(listed))
        ordered_by = tokens.identity if tokens and old not in self._resized else None
        return rekeyed(table, row_map, Rekeying(in_order, counts, is_vocabulary, ordered_by))

    def _to_column(
        self, table: EditedTable, old: Table, place: _Place, has_keys: bool
    ) -> EditedTable:
        """Gives the result one row for each key."""
        if has_keys and old in self._resized:
            raise RefusedError(f"--resize {old.name}: the result has just one row for each id.")
        is_plain_export = not (has_keys or old in self._tokens or self._earlier)
        # Such an export writes the row numbers as it goes, and needs no index of them.
        if is_plain_export and (not place.stored or is_numbered(place.stored)):
            return table
        keys = keys_of(old) if has_keys else self._keys_of_plain(table, old)
        counts = self._count(old, keys.rows, len(keys) if has_keys else old.shape[0])
        if self._earlier:
            order = noted_order(self._source, old) if old in self._tokens else None
            keys = changed_keys(table, keys, order, self._earlier, self._request, self._remarks)
        if place.stored is None:
            row_map, rows = keys.rows, np.arange(len(keys))
        else:
            row_map, rows = aligned(keys, keys_of(place.stored), place.stored.shape[0])
        return rekeyed(table, row_map, Rekeying(replace(keys, rows=rows), counts))

    def _count(self, old: Table, row_map: Array, old_keys: int) -> RowCounts:
        """Reports how many of the source's keys, or of its rows, a row map keeps."""
        is_used = np.zeros(old.shape[0] + 1, bool)
        is_used[row_map] = True  # The last entry takes the -1 of the new rows.
        kept, dropped = int(np.count_nonzero(row_map >= 0)), old_keys - int(is_used[:-1].sum())
        new = len(row_map) - kept
        self._remarks.add(kinds.KEYS_MAPPED(table=old.name, kept=kept, new=new, dropped=dropped))
        if isinstance(old.keys, Collisions):
            self._remarks.add(kinds.UNKNOWN_ROWS_DROPPED(table=old.name))
        return RowCounts(old.name, kept, new, dropped)

    def _to_collisions(
        self, table: EditedTable, old: Table, place: _Place, has_keys: bool
    ) -> EditedTable:
        dealer = Dealer(
            table,
            keys_of(old) if has_keys else self._keys_of_plain(table, old),
            shards=place.shards,
            theirs=place.id_map,
            rows=table.shape[0] if has_keys and old in self._resized else None,
            ranks=self._request.edits.ranks,
            hash_size=self._hash_sizes.get(old),
            remarks=self._remarks,
        )
        return dealer.held_to_result() if self._verifies and place.id_map else dealer.dealt()


def for_format(request: Request, format: Format) -> Request:
    """Returns the request as it applies to a format. One that stores keys has no slots."""
    if not format.stores_keys:
        if request.edits.changed_since:
            raise RefusedError(
                "--changed-since needs --format parquet, which stores the id beside each row."
            )
        return request
    if flags := sorted(request.given & {"--into", "--optimizer", "--key"}):
        raise RefusedError(f"{flags[0]} does not apply to a result in the {format.name} format.")
    return replace(request, edits=replace(request.edits, drop_slots=True))


def vocabularies_beside(
    path: str, tables: Sequence[EditedTable], remarks: Remarks
) -> dict[str, KeyList]:
    """Returns the keys that a result at `path` cannot store itself, by the file that gets them."""
    files, names = {}, Names(tables)
    for table in tables:
        if table.rekeying and table.rekeying.is_vocabulary:
            file = f"{path}.{escaped(names.label(table))}.vocab.txt"
            files[file] = table.rekeying.keys
            remarks.add(kinds.VOCABULARY_WRITTEN(table=table.name, file=file))
    return files


def _counterparts(
    tables: Sequence[EditedTable], checkpoint: Checkpoint | None
) -> dict[EditedTable, Table]:
    theirs = checkpoint.tables if checkpoint else ()
    return {tables[ours]: theirs[index] for ours, index in pair_up(tables, theirs).items()}


def _may_be_row_numbers(table: Table, keys: KeyList, rows: int) -> bool:
    """Returns whether a column of ids may well be numbers of these rows. Raw ids never are."""
    if isinstance(keys.ids, bytes) or isinstance(table.keys, Collisions):
        return False
    return bool(len(keys) and keys.ids.min() >= 0 and keys.ids.max() < rows)
