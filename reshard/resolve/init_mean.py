"""Settles `--init mean`. It takes a pass over the rows, so it comes after every refusal."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from reshard.compare.keys import keys_of, only_rows
from reshard.compare.rows import mean_row
from reshard.engine.reader import Reader
from reshard.errors import RefusedError
from reshard.layout.optimizers import PARAMETERS
from reshard.model.target import EditedTable, Stack


def with_means(stacks: Iterable[Stack]) -> list[Stack]:
    """Returns the stacks with the mean row in each initializer that waits for one."""
    return [replace(s, members=[(_with_mean(t), at) for t, at in s.members]) for s in stacks]


def _with_mean(table: EditedTable) -> EditedTable:
    contents = table.contents[PARAMETERS]
    has_new_cells = table.may_have_new_rows or table.is_widened
    if not (contents.new_rows.kind == "row" and table.source and has_new_cells):
        return table
    source = table.source
    if source.keys:
        # The rows that have no id are untrained.
        source = only_rows(source, np.sort(keys_of(source).rows))
    with Reader() as reader:
        row = mean_row(reader, source, PARAMETERS)
    if not all(map(math.isfinite, row)):
        raise RefusedError(
            f"--init mean: table {table.source.name!r} has a NaN or an infinity, which every new "
            "row would get. `reshard-checkpoint inspect --stats` finds it. Use a healthy "
            "checkpoint, or --init zeros.",
            code="not-finite",
        )
    mean = replace(contents.new_rows, row=row + (0.0,) * (table.shape[1] - len(row)))
    return replace(table, contents={**table.contents, PARAMETERS: replace(contents, new_rows=mean)})
