"""Holds a request against the source's history, so that no edit applies twice, and extends it."""

from __future__ import annotations

import hashlib
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from reshard.engine.reader import Reader
from reshard.errors import RefusedError
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.history import History, Origin, TableHistory
from reshard.model.names import Names
from reshard.model.target import EditedTable
from reshard.model.tensor import Tensor
from reshard.remarks import Remark, Remarks, vocabularies
from reshard.remarks import edits as edit_remarks
from reshard.resolve.request import Edits
from reshard.vocabulary.matching import Refresh

_MOST_ORIGINS, _MOST_EDITS, _MOST_DIGESTS = 10, 20, 100
_DIGEST_ROWS = 1 << 18


def check_edits(
    source: Checkpoint, tables: Sequence[Table], edits: Edits, remarks: Remarks
) -> None:
    """Refuses an OLD vocabulary that a table is not in, and warns of a row map that it has had."""
    history, names = History.of(source), Names(tables)
    for label, refresh in edits.vocab.items():
        known = history.of_table(names.find(label, "--vocab"))
        if known and known.vocabulary not in (None, refresh.digests[0]):
            advice = "Give that one as OLD."
            if known.vocabulary == refresh.digests[1]:
                advice = "Those are NEW's tokens, so this edit has been made already."
            raise RefusedError(
                f"--vocab: table {label!r} of {source.path} is not in the vocabulary of "
                f"{refresh.old.name}, but in that which {known.vocabulary_file} had when it was "
                f"converted. {advice}",
                code="wrong-vocabulary",
            )
        _require_noted_reserved(known, refresh.reserved, label, source.path)
    by_table = refreshes(tables, edits)
    for label, tokens in edits.tokens.items():
        known = history.of_table(table := names.find(label, "--tokens"))
        if table.keys or table in map(names.get, edits.row_map):
            continue
        if table in by_table:
            is_resized = table in map(names.get, edits.resize)
            if not is_resized and tokens.vocabulary.digest() != by_table[table].digests[1]:
                raise RefusedError(
                    f"--tokens: after --vocab, table {label!r} is in the vocabulary of "
                    f"{by_table[table].new.name}, and {tokens.vocabulary.name} has other tokens. "
                    "Give that one.",
                    code="wrong-vocabulary",
                )
        elif known and known.vocabulary:
            if known.vocabulary != tokens.vocabulary.digest():
                raise RefusedError(
                    f"--tokens: table {label!r} of {source.path} is not in the vocabulary of "
                    f"{tokens.vocabulary.name}, but in that which {known.vocabulary_file} had when "
                    "it was converted. Give that one.",
                    code="wrong-vocabulary",
                )
            _require_noted_reserved(known, tokens.reserved, label, source.path)
    for label, row_map in edits.row_map.items():
        known = history.of_table(names.find(label, "--row-map"))
        if known and known.row_maps and _digest(row_map) in known.row_maps:
            remarks.add(vocabularies.ROW_MAP_AGAIN(table=label, path=source.path))


def _require_noted_reserved(
    known: TableHistory | None, reserved: int | None, label: str, path: str
) -> None:
    if known and known.vocabulary and reserved not in (None, known.reserved):
        flag = shlex.quote(f"{label}={known.reserved}")
        raise RefusedError(
            f"Table {label!r} of {path} was converted with its first token in row "
            f"{known.reserved:,}, and not in row {reserved:,}. Pass --reserved {flag}.",
            code="wrong-vocabulary",
        )


def refreshes(tables: Sequence[Table], edits: Edits) -> dict[Table, Refresh]:
    """Returns what `--vocab` asks for each of the tables that it names."""
    names = Names(tables)
    return {names.find(label, "--vocab"): refresh for label, refresh in edits.vocab.items()}


def table_histories(
    tables: Sequence[EditedTable],
    source: Checkpoint,
    base: Checkpoint | None,
    by_table: Mapping[Table, Refresh],
) -> dict[EditedTable, TableHistory]:
    """Returns what the result's note is to say of each table, where there is anything to say."""
    histories = dict.fromkeys(base.tables, History.of(base)) if base else {}
    histories |= dict.fromkeys(source.tables, History.of(source))
    found = {}
    for table in tables:
        if table.source is None:
            continue
        old = histories[table.source].of_table(table.source)
        if not (old or table.row_map or table.rekeying):
            continue
        home = table.replaces or (table.source if base else None)
        key = home.tensors[PARAMETERS].key if home and home.plain else None
        rows = table.shape[0]
        entry = old or TableHistory(table.embedding, table.name, key, rows)
        entry = replace(entry, embedding=table.embedding, name=table.name, key=key, rows=rows)
        found[table] = _after_edits(entry, table, by_table.get(table.source), source.step)
    return found


def _after_edits(
    entry: TableHistory, table: EditedTable, refresh: Refresh | None, step: int | None
) -> TableHistory:
    if rekeying := table.rekeying:
        file, digest, reserved = rekeying.ordered_by or (None, None, 0)
        return replace(entry, vocabulary=digest, vocabulary_file=file, reserved=reserved)
    if refresh:
        old, new = refresh.digests
        earlier = [digest for digest in entry.earlier_vocabularies if digest not in (old, new)]
        return replace(
            entry,
            vocabulary=new,
            vocabulary_file=refresh.new.name,
            reserved=refresh.reserved or 0,
            refreshed_at=step,
            earlier_vocabularies=[*earlier, old][-_MOST_DIGESTS:],
        )
    if table.row_map:
        entry = replace(entry, row_maps=[*entry.row_maps, _digest(table.row_map)][-_MOST_DIGESTS:])
    # After a row map or a resize, only the user knows which tokens the rows have.
    return replace(entry, vocabulary=None, vocabulary_file=None) if table.ids_change else entry


def extended(
    source: Checkpoint,
    base: Checkpoint | None,
    tables: Iterable[TableHistory],
    remarks: Iterable[Remark],
) -> History:
    """Returns the history of the result."""
    edits = [remark.message for remark in remarks if remark.code in edit_remarks.EDIT_CODES]
    if len(edits) > _MOST_EDITS:
        edits[_MOST_EDITS:] = [f"There were {len(edits) - _MOST_EDITS:,} more edits."]
    origin = Origin(source.path, base.path if base and base is not source else None, edits)
    entries = list(tables)
    if base:
        # A plain tensor that this run did not call a table is copied, and so is its entry.
        entries += [entry for entry in History.of(base).tables if entry.key in base.others]
    return History([*History.of(source).origins, origin][-_MOST_ORIGINS:], entries)


def _digest(row_map: Tensor) -> str:
    digest, rows = hashlib.sha256(), row_map.shape[0]
    with Reader() as reader:
        for start in range(0, rows, _DIGEST_ROWS):
            ids = reader.rows(row_map, start, min(start + _DIGEST_ROWS, rows)).view(row_map.dtype)
            digest.update(ids.astype(np.dtype("<i8"), copy=False).data)
    return digest.hexdigest()
