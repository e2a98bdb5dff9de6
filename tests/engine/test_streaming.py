"""Streamed files, cut into bands, and passes through scratch files, on an object store."""

import random

import numpy as np
import pytest

from reshard.engine.initializers import new_cells
from reshard.engine.run import Execution, Resources
from reshard.engine.sinks import FileSink
from reshard.units import KIB
from tests.engine import stacks

SHAPES = {"a": (1500, 5), "b": (1000, 8), "c": (70, 8)}


@pytest.mark.parametrize(
    ("before", "after", "bands", "memory", "passes"),
    [(1, 24, 1, 64, 2), (1, 12, 2, 999, 1), (6, 10, 3, 999, 1), (12, 1, 3, 256, 1)],
)
def test_wider_tables_in_bands(gcs_bucket, tmp_path, before, after, bands, memory, passes):
    rng, values = random.Random(1), stacks.distinct_values(SHAPES)
    source = stacks.checkpoint(tmp_path / "a", stacks.random_layouts(rng, SHAPES, before), values)
    shapes = {name: (rows + 9, width + 24) for name, (rows, width) in SHAPES.items()}
    layouts, expected = stacks.random_layouts(rng, shapes, after), {}
    for name, (rows, width) in shapes.items():
        expected[name] = new_cells(stacks.NEW_ROWS, np.arange(rows), width)
        expected[name][:-9, :-24] = values[name]
    tables = [stacks.edited(table, shapes[table.name]) for table in source.tables]
    keys = [f"out/{number}" for number in range(after * bands)]
    paths = [f"{gcs_bucket.url}/{key}" for key in keys]
    plan = stacks.plan_into(paths, tables, layouts, memory * KIB, bands=bands)
    Execution(plan, Resources(memory * KIB, 1), FileSink()).execute()
    assert b"".join(map(gcs_bucket.get, keys)) == stacks.stacked(layouts, expected).tobytes()
    assert len(plan.phases) == passes
