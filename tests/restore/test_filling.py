"""Shards in memory, from compressed chunks and under row maps, held to a layout's definition."""

import random
import tempfile

import numpy as np
import pytest

from reshard.engine.initializers import new_cells
from reshard.errors import DamagedError
from reshard.layout.table import build_stack
from reshard.layout.topology import Topology
from reshard.model.target import Stack
from reshard.plan import shuffle_steps
from reshard.restore import shards
from reshard.restore.filling import ShardFiller
from reshard.restore.shards import Shards
from reshard.restore.variables import Variable
from reshard.units import GIB, KIB
from tests.engine import stacks
from tests.engine.conftest import reads

__all__ = ["reads"]

SHAPES = {"a": (12_000, 8), "b": (3000, 5), "c": (7, 8)}
VALUES = stacks.distinct_values(SHAPES)
ORDERS = {name: np.random.default_rng(0).permutation(rows) for name, (rows, _) in SHAPES.items()}


@pytest.fixture(autouse=True)
def small_scale(monkeypatch, tmp_path):
    monkeypatch.setattr(shuffle_steps, "_NEGLIGIBLE_BYTES", 50 * KIB)
    monkeypatch.setattr(shards, "_LEAST_SPARE", 64 * KIB)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def restored(source, tables, topology, memory, in_turn=False):
    """The whole stack, and its layouts."""
    layouts = build_stack("s", {table.name: table.shape for table in tables}, topology)
    stack = Stack("e", list(zip(tables, layouts, strict=True)))
    filler = ShardFiller(source.tables)
    made = Shards(Variable(stack, stack.matrices[0], {}), filler, memory)
    found = [] if in_turn else [rows for _, rows in made.of_devices(range(made.count))]
    for top in range(0, made.shape[0], made.depth) if in_turn else ():
        if not made.holds(rows := range(top, top + made.depth)):
            made.prepare(rows, {}, ahead=True)
        found.append(made.take(rows))
    filler.finish(memory)
    return np.concatenate(found), layouts


def saved(path, chunks):
    return stacks.checkpoint(path, build_stack("s", SHAPES, Topology(3, 4)), VALUES, chunks)


@pytest.mark.parametrize("seed", range(16))
def test_any_source_edits_and_memory(tmp_path, seed):
    rng, source = random.Random(seed), saved(tmp_path / "a", [0, 3, 7][seed % 3])
    tables, expected = [], {}
    for table in source.tables:
        rows, width = table.shape
        shape = rng.choice([rows, rows // 2 + 1, rows + 99]), rng.choice([width, 8])
        order = rng.choice([None, ORDERS[table.name][: shape[0]]])
        tables.append(stacks.edited(table, shape, order))
        kept = VALUES[table.name][slice(shape[0]) if order is None else order]
        expected[table.name] = new_cells(stacks.NEW_ROWS, np.arange(shape[0]), shape[1])
        expected[table.name][: len(kept), :width] = kept
    topology = Topology(rng.choice([1, 4, 5]), rng.choice([1, 2, 4]))
    found, layouts = restored(source, tables, topology, rng.choice([200 * KIB, GIB]), seed % 2)
    np.testing.assert_array_equal(found, stacks.stacked(layouts, expected))
    assert not list(tmp_path.glob("reshard-*"))


@pytest.mark.parametrize("shuffled", [False, True])
def test_chunks_are_decoded_once_with_no_temporary_files(tmp_path, monkeypatch, shuffled):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    source = saved(tmp_path / "a", chunks=3)
    tables = [stacks.edited(t, row_map=ORDERS[t.name] if shuffled else None) for t in source.tables]
    restored(source, tables, Topology(5, 1), GIB)
    assert 0.99 < stacks.times_decoded(source) < 1.05


@pytest.mark.parametrize("in_turn", [False, True])
def test_all_shards_share_one_shuffle(tmp_path, reads, in_turn):
    source = saved(tmp_path / "a", chunks=0)
    tables = [stacks.edited(table, row_map=ORDERS[table.name]) for table in source.tables]
    restored(source, tables, Topology(8, 1), 100 * KIB, in_turn)
    read = sum(size for extent, _, size in reads if extent.file == source.path)
    assert read < 1.05 * (tmp_path / "a").stat().st_size


def test_with_no_room_for_scratch_the_rows_are_read_directly(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    source = saved(tmp_path / "a", chunks=0)
    tables = [stacks.edited(table, row_map=ORDERS[table.name]) for table in source.tables]
    found, layouts = restored(source, tables, Topology(4, 1), 100 * KIB)
    expected = {name: cells[ORDERS[name]] for name, cells in VALUES.items()}
    np.testing.assert_array_equal(found, stacks.stacked(layouts, expected))


@pytest.mark.parametrize("memory", [100 * KIB, GIB])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_wrong_checksum_is_found(tmp_path, shuffled, memory):
    source = saved(tmp_path / "a", chunks=0)
    (tmp_path / "a").write_bytes(b"?" + (tmp_path / "a").read_bytes()[1:])
    tables = [stacks.edited(t, row_map=ORDERS[t.name] if shuffled else None) for t in source.tables]
    with pytest.raises(DamagedError, match="checksum"):
        restored(source, tables, Topology(4, 1), memory)
