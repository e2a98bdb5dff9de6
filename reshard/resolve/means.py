"""Settles `--init mean`. It takes a pass over the rows, so it comes after every refusal."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from reshard.compare.rows import mean_row
from reshard.engine.reader import Reader
from reshard.layout.optimizers import PARAMETERS
from reshard.model.target import EditedTable, Stack


def with_means(stacks: Iterable[Stack]) -> list[Stack]:
    return [replace(s, members=[(_with_mean(t), at) for t, at in s.members]) for s in stacks]


def _with_mean(table: EditedTable) -> EditedTable:
    contents = table.contents[PARAMETERS]
    if not (contents.new_rows.kind == "row" and table.source and table.may_have_new_rows):
        return table
    with Reader() as reader:
        mean = replace(contents.new_rows, row=mean_row(reader, table.source, PARAMETERS))
    return replace(table, contents={**table.contents, PARAMETERS: replace(contents, new_rows=mean)})
