"""Loads the keys of tables, and finds those that two tables share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from reshard.compare.differences import Difference
from reshard.compare.scans import run_scans
from reshard.engine.reader import Reader
from reshard.engine.run import Resources
from reshard.model.checkpoint import Table
from reshard.model.keys import KeyList, StoredKeys
from reshard.model.names import pair_up
from reshard.model.target import EditedTable
from reshard.model.tensor import Array, Tensor
from reshard.units import MIB
from reshard.vocabulary.index import Index

_CHECKING = Resources(memory=8 * MIB, workers=1)
_LOADED: WeakKeyDictionary[StoredKeys, KeyList] = WeakKeyDictionary()


def read_whole(tensor: Tensor) -> Array:
    """Returns a vector's values, once its checksums have been checked."""
    run_scans([], [tensor], _CHECKING)
    with Reader() as reader:
        return reader.rows(tensor, 0, tensor.shape[0]).view(tensor.dtype).reshape(-1)


def keys_of(table: Table) -> KeyList:
    """Returns a table's stored keys, or else its row numbers."""
    if table.keys is None:
        return KeyList.numbered(table.shape[0])
    if table.keys not in _LOADED:
        _LOADED[table.keys] = table.keys.load(read_whole)
    return _LOADED[table.keys]


def rows_of(wanted: KeyList, among: KeyList) -> Array:
    """Returns the row that `among` has for each wanted key, or -1. 7 and "7" are one key."""
    if not (len(wanted) and len(among)):
        return np.full(len(wanted), -1)
    if isinstance(wanted.ids, bytes) or isinstance(among.ids, bytes):
        found = np.concatenate(list(map(Index(among.lines()).lines_of, wanted.lines())))
        return np.where(found >= 0, among.rows[found], -1)
    if np.array_equal(wanted.ids, among.ids):
        return among.rows
    order = np.argsort(among.ids, kind="stable")
    nearest = order[np.searchsorted(among.ids[order], wanted.ids).clip(max=len(order) - 1)]
    return np.where(among.ids[nearest] == wanted.ids, among.rows[nearest], -1)


def aligned(ours: KeyList, theirs: KeyList, rows: int) -> tuple[Array, Array]:
    """Returns the row map that gives their keys our rows, and their row for each of our keys."""
    their_rows, row_map = rows_of(ours, theirs), np.full(rows, -1)
    row_map[their_rows[their_rows >= 0]] = ours.rows[their_rows >= 0]
    return row_map, their_rows


def are_first_rows(rows: Array) -> bool:
    """Returns whether these are the rows 0, 1, 2 and so on."""
    return np.array_equal(rows, np.arange(len(rows)))


def is_numbered(table: Table) -> bool:
    """Returns whether the table has a key for every row, and each is that row's number."""
    keys = keys_of(table)
    if isinstance(keys.ids, bytes) or len(keys) != table.shape[0]:
        return False
    return are_first_rows(keys.ids) and are_first_rows(keys.rows)


def only_rows(table: Table, rows: Array) -> Table:
    """Returns a view of the table with just these rows, in this order."""
    if len(rows) == table.shape[0] and are_first_rows(rows):
        return table
    stored = read_whole(table.row_index)[rows] if table.row_index else rows
    index = Tensor.in_memory(f"the rows of {table.name!r}", np.ascontiguousarray(stored))
    return replace(table, row_index=index)


def compare_keys(
    expected: Sequence[EditedTable], actual: Sequence[Table]
) -> tuple[list[Difference], set[str]]:
    """Returns the differences in the keys and in what is stored with them.

    Also returns the keys of the stored tensors that this has compared. Those of a table that keeps
    its keys as they are stored are left to be compared as any other tensors are.
    """
    differences, compared = list[Difference](), set[str]()
    for ours, index in pair_up(expected, actual).items():
        table, theirs = expected[ours], actual[index]
        if theirs.keys and (table.rekeying or not theirs.keys.tensors):
            compared.update(tensor.key for tensor in theirs.keys.tensors.values())
            for fault in _faults(table, theirs):
                differences.append(Difference(f"Table {table.name!r} {fault}.", table.name))
    return differences, compared


def _faults(expected: EditedTable, actual: Table) -> Iterator[str]:
    assert actual.keys
    rekeying, theirs = expected.rekeying, keys_of(actual)
    ours = rekeying.keys if rekeying else KeyList.numbered(expected.shape[0])
    rows = rows_of(ours, theirs)
    if (rows < 0).any():
        yield f"has the id {ours.at(int(rows.argmin()))!r} only in the first checkpoint"
    elif len(theirs) > len(ours):
        lone = int(rows_of(theirs, ours).argmin())
        yield f"has the id {theirs.at(lone)!r} only in the second checkpoint"
    elif (moved := rows != ours.rows).any():
        yield f"has the id {ours.at(int(moved.argmax()))!r} in another row"
    if rekeying:
        yield from rekeying.faults
        for name, values in rekeying.buffers.items():
            stored = actual.keys.tensors.get(name)
            if not (stored and np.array_equal(read_whole(stored), values)):
                yield f"differs in {name!r}"
