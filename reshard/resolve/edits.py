"""Applies the edits that choose tables, their names and their rows. `contents` fills them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from reshard import limits
from reshard.compare.keys import are_first_rows
from reshard.errors import RefusedError, listing
from reshard.layout.table import Shape
from reshard.model.checkpoint import DEFAULT_EMBEDDING, Checkpoint, Table
from reshard.model.names import Names, expand_stars
from reshard.model.target import EditedTable, Rekeying
from reshard.model.tensor import Array, Tensor
from reshard.remarks import Remarks
from reshard.resolve.history import check_edits
from reshard.resolve.request import Edits
from reshard.vocabulary.matching import map_vocabulary


def unedited(table: Table) -> EditedTable:
    return EditedTable(table.embedding, table.name, table.shape, table, table.shape[0], {})


def resized(table: EditedTable, rows: int) -> EditedTable:
    return replace(table, shape=(rows, table.shape[1]), kept_rows=min(rows, table.kept_rows))


def rekeyed(table: EditedTable, row_map: Array, rekeying: Rekeying) -> EditedTable:
    """Returns the table with the rows that its keys call for, in place of any other row map."""
    rows = len(row_map)
    lookup = None if are_first_rows(row_map) else Tensor.in_memory(f"{table.name}'s ids", row_map)
    return replace(
        table, shape=(rows, table.shape[1]), kept_rows=rows, row_map=lookup, rekeying=rekeying
    )


def apply_edits(
    source: Checkpoint, tables: Sequence[Table], edits: Edits, remarks: Remarks
) -> list[EditedTable]:
    """Returns these tables of the source with their new names, shapes and row maps."""
    check_edits(source, tables, edits, remarks)
    names, edited = Names(tables), {table: unedited(table) for table in tables}

    def kept(label: str, flag: str) -> Table:
        if (table := names.find(label, flag)) not in edited:
            raise RefusedError(f"{flag}: table {label!r} is also dropped.")
        return table

    for label in dict.fromkeys(edits.drop):
        del edited[kept(label, "--drop")]
    for label, row_map in edits.row_map.items():
        table = kept(label, "--row-map")
        edited[table] = _mapped(edited[table], row_map)
    for label, refresh in edits.vocab.items():
        table = kept(label, "--vocab")
        row_map, about_tokens = map_vocabulary(table, refresh)
        edited[table] = _mapped(edited[table], row_map)
        remarks.extend(about_tokens)
    for label, rows in edits.resize.items():
        table = kept(label, "--resize")
        edited[table] = resized(edited[table], rows)
    for label, width in edits.widen.items():
        table = kept(label, "--widen")
        if width < table.shape[1]:
            raise RefusedError(
                f"--widen {label}: the table is already {table.shape[1]} wide, and "
                f"{width} would lose columns."
            )
        edited[table] = replace(edited[table], shape=(edited[table].shape[0], width))
    for label, name in expand_stars(edits.rename, map(names.label, edited)).items():
        table = kept(label, "--rename")
        edited[table] = replace(edited[table], name=name.removeprefix(f"{table.embedding}:"))
    added = (_added(label, shape, tables) for label, shape in edits.add.items())
    result = [*edited.values(), *added]
    for new in result:
        limits.require(new.shape[0], limits.ROWS, f"Rows of table {new.name!r}")
        limits.require(new.shape[1], limits.WIDTH, f"Width of table {new.name!r}")
    Names(result)
    return result


def _mapped(table: EditedTable, row_map: Tensor) -> EditedTable:
    if table.row_map:
        raise RefusedError(f"Table {table.name!r} can take one --row-map or --vocab, not two.")
    rows = row_map.shape[0]
    return replace(table, shape=(rows, table.shape[1]), kept_rows=rows, row_map=row_map)


def _added(label: str, shape: Shape, tables: Sequence[Table]) -> EditedTable:
    paths = sorted({table.embedding for table in tables}, key=len, reverse=True)
    for path in paths:
        if label.startswith(f"{path}:"):
            return EditedTable(path, label.removeprefix(f"{path}:"), shape, None, 0, {})
    if len(paths) > 1:
        raise RefusedError(
            f"--add {label}: say PATH:{label}, with one of the embeddings {listing(paths)}."
        )
    return EditedTable(paths[0] if paths else DEFAULT_EMBEDDING, label, shape, None, 0, {})
