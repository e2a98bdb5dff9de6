"""Deals a table's ids over the shards of a job with managed collisions."""

from __future__ import annotations

import shlex
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from reshard.compare.keys import aligned, read_whole
from reshard.conventions.torchrec import collisions
from reshard.conventions.torchrec.collisions import Collisions, IdMap
from reshard.errors import RefusedError
from reshard.model.keys import KeyList, Shards
from reshard.model.target import EditedTable, Rekeying, RowCounts
from reshard.model.tensor import Array
from reshard.remarks import Listed, Remarks
from reshard.remarks import keys as kinds
from reshard.resolve.edits import rekeyed
from reshard.units import count


class Dealer:
    """Gives each id of one table a rank and a row, and brings its eviction state along.

    Args:
        keys: The ids, each with its row in the source.
        shards: Those of the target, if it dictates them. Otherwise the source's are edited.
        theirs: The map that the target has, if it is a stored checkpoint.
        rows, ranks, hash_size: What the flags ask for, if anything.
    """

    def __init__(
        self,
        table: EditedTable,
        keys: KeyList,
        *,
        shards: Shards | None,
        theirs: IdMap | None,
        rows: int | None,
        ranks: int | None,
        hash_size: int | None,
        remarks: Remarks,
    ) -> None:
        old = table.source
        assert old
        self._table, self._name, self._theirs, self._remarks = table, old.name, theirs, remarks
        self._before = old.keys.open(read_whole) if isinstance(old.keys, Collisions) else None
        self._keys = keys if self._before else _as_raw_ids(old.name, keys)
        self._is_dictated = shards is not None
        stored = shards or (self._before and self._before.shards)
        assert stored
        self._rows, self._ranks = rows or stored.edges[-1], ranks or stored.ranks
        self._shards = stored
        self._hash_size = hash_size if stored.hash_size is None else stored.hash_size
        self._require_hash_size_fits(self._before)
        if self._before and (lone := stored.buffers ^ self._before.shards.buffers):
            remarks.add(kinds.EVICTION_DIFFERS(table=old.name, buffers=Listed(sorted(lone))))

    def dealt(self) -> EditedTable:
        """Returns the table with its row map, and with the buffers of its collision module."""
        before, shards = self._before, self._edited_shards()
        self._require_hash_size_fits(self._theirs)
        ranks = self._ranks_of_ids(shards)
        if before and before.serves(shards) and np.array_equal(ranks, before.ranks):
            return self._with_map(before, np.arange(shards.edges[-1]))
        self._require_room(ranks, shards)
        after = collisions.deal(np.asarray(self._keys.ids), ranks, shards)
        row_map, _ = aligned(self._keys, after.keys, shards.edges[-1])
        if before:
            origins = collisions.unknown_row_origins(before, after, row_map)
            row_map[np.array(shards.edges[1:]) - 1] = origins
        ids, over = len(self._keys), count(shards.ranks, "rank")
        self._remarks.add(kinds.IDS_DEALT(table=self._name, ids=ids, ranks=over, rows=len(row_map)))
        unknown_rows = kinds.UNKNOWN_ROWS_COPIED if before else kinds.UNKNOWN_ROWS_FRESH
        self._remarks.add(unknown_rows(table=self._name))
        return self._with_map(after, row_map)

    def held_to_result(self) -> EditedTable:
        """Returns the table as the result to be verified must hold it, given that one's own map."""
        actual, before = self._theirs, self._before
        assert actual
        row_map, rows = aligned(self._keys, actual.keys, actual.shards.edges[-1])
        has_same_shards = before and before.shards.edges == actual.shards.edges
        if has_same_shards and np.array_equal(rows, self._keys.rows):
            row_map = np.arange(len(row_map))
        faults = list(self._faults(actual, row_map))
        rekeying = Rekeying(replace(self._keys, rows=rows), self._counts(), faults=faults)
        return replace(rekeyed(self._table, row_map, rekeying), ignores_new_rows=True)

    def _with_map(self, id_map: IdMap, row_map: Array) -> EditedTable:
        filled = collisions.with_state(id_map, self._shards.buffers, self._before, row_map)
        rekeying = Rekeying(id_map.keys, self._counts(), buffers=filled.buffers)
        return rekeyed(self._table, row_map, rekeying)

    def _counts(self) -> RowCounts:
        kept = int(np.count_nonzero(self._keys.rows >= 0))
        return RowCounts(self._name, kept, len(self._keys) - kept, 0)

    def _edited_shards(self) -> Shards:
        shards = self._shards
        if (self._rows, self._ranks) == (shards.edges[-1], shards.ranks):
            return shards
        if self._is_dictated:
            raise RefusedError(
                f"The target has {shards.edges[-1]:,} rows of table {self._table.name!r} on "
                f"{count(shards.ranks, 'rank')}, which --ranks or --resize contradicts. Leave them "
                "out.",
                code="tables-differ",
            )
        return replace(shards, edges=collisions.row_wise_edges(self._rows, self._ranks))

    def _require_hash_size_fits(self, id_map: IdMap | None) -> None:
        size = self._hash_size
        if id_map and size is not None and (misplaced := id_map.misplaced(size)):
            raise RefusedError(
                f"{misplaced:,} of the {len(id_map.keys):,} stored ids of table {self._name!r} lie "
                f"on other ranks than an input_hash_size of {size} gives them. Use that of the job "
                "which saved them. To change it, convert with --ranks 1 first.",
                code="wrong-hash-size",
            )

    def _ranks_of_ids(self, shards: Shards) -> Array:
        """Returns the new rank of each id. Unless it is stated, the hash size is inferred."""
        ids, before = np.asarray(self._keys.ids), self._before
        if self._hash_size is not None or shards.ranks == 1:
            return collisions.rank_of(ids, shards.ranks, self._hash_size or 0)
        evidence = [each for each in (before, self._theirs) if each and len(each.keys)]
        if before and evidence in ([], [before]) and before.shards.ranks == shards.ranks:
            return before.ranks
        sizes = collisions.fitting_hash_sizes(evidence)
        ways = [collisions.rank_of(ids, shards.ranks, size) for size in sizes]
        agree = all(np.array_equal(way, ways[0]) for way in ways)
        is_usual = bool(sizes) and sizes[0] in (collisions.DEFAULT_HASH_SIZE, 0)
        if not (is_usual or (sizes and agree)):
            facts = f"only show that it is {sizes[0]} to {sizes[1]}" if sizes else "do not show it"
            raise RefusedError(
                f"The input_hash_size of table {self._name!r} is not stored, and the ranks of its "
                f"ids {facts}. Give the job's, with --hash-size N.",
                code="needs-hash-size",
            )
        shown = str(sizes[0]) if is_usual else f"between {sizes[0]} and {sizes[1]}"
        reason = "as the ranks of the stored ids suggest"
        if sizes[0] == collisions.DEFAULT_HASH_SIZE:
            reason = "TorchRec's default, which the stored ids do not contradict"
        self._remarks.add(kinds.HASH_SIZE(table=self._name, size=shown, reason=reason))
        # On one rank, the ids fit every hash size.
        if not (agree and any(each.shards.ranks > 1 for each in evidence)):
            self._remarks.add(kinds.HASH_SIZE_UNPROVEN(table=self._name))
        return ways[0]

    def _require_room(self, ranks: Array, shards: Shards) -> None:
        counts, room = np.bincount(ranks, minlength=shards.ranks), np.diff(shards.edges) - 1
        if (counts > room).any():
            rank, enough = int((counts - room).argmax()), (int(counts.max()) + 1) * shards.ranks
            flag = "." if self._is_dictated else f": --resize {shlex.quote(self._name)}={enough}"
            raise RefusedError(
                f"Rank {rank} of {shards.ranks} would get {counts[rank]:,} ids of table "
                f"{self._name!r} and a row for unknown ids, but it has {room[rank] + 1:,} rows. A "
                f"table of {enough:,} rows would do, as the job's zch_size and "
                f"num_embeddings{flag}",
                code="shard-overflows",
            )

    def _faults(self, actual: IdMap, row_map: Array) -> Iterator[str]:
        """Yields what is wrong with the buffers of a result, apart from which ids it has."""
        before, shards = self._before, actual.shards
        if (self._rows, self._ranks) != (shards.edges[-1], shards.ranks):
            place = f"{shards.edges[-1]:,} rows on {count(shards.ranks, 'rank')}"
            yield f"has {place} in the second checkpoint"
        if self._hash_size is not None:
            is_misplaced = bool(actual.misplaced(self._hash_size))
        else:
            fitting = collisions.fitting_hash_sizes
            shows_size = before and before.shards.ranks > 1 and fitting([before])
            is_misplaced = bool(before and shows_size and not fitting([before, actual]))
        is_copy = before and all(
            np.array_equal(before.buffers[name], actual.buffers[name])
            for name in (collisions.RAW_IDS, collisions.ROWS, collisions.EDGES)
        )
        if is_misplaced or not (is_copy or actual.serves(shards)):
            yield "has ids where the job would not look for them"
        expected = collisions.with_state(actual, shards.buffers, before, row_map)
        if expected.buffers[collisions.STEP] != actual.buffers[collisions.STEP]:
            yield f"differs in {collisions.STEP!r}"
        rows = actual.keys.rows
        for name in (name for name in collisions.EVICTION_STATE if name in actual.buffers):
            if (differs := expected.by_row(name)[rows] != actual.by_row(name)[rows]).any():
                yield f"differs in {name!r} at the id {actual.keys.at(int(differs.argmax()))}"


def _as_raw_ids(table: str, keys: KeyList) -> KeyList:
    """Returns the keys in ascending order. Refuses any that a collision module cannot hold."""
    if isinstance(keys.ids, bytes) or (keys.ids == collisions.EMPTY).any():
        raise RefusedError(
            "The target has managed collisions, whose ids are integers below 2**63 - 1, and "
            f"table {table!r} has other ids."
        )
    order = np.argsort(keys.ids)
    return KeyList(keys.ids[order], keys.rows[order])
