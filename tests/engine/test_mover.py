"""The mover and the comparison on random layouts and budgets, held to a layout's definition."""

import random
import tracemalloc
import zlib

import numpy as np
import pytest

import reshard
from reshard.engine.initializers import new_cells
from reshard.engine.tasks import run_task
from reshard.errors import DamagedError, RefusedError
from reshard.model.checkpoint import Table
from reshard.model.tensor import Checksum, Chunk, Extent, Tensor
from reshard.units import KIB, MIB
from tests.engine import stacks
from tests.support.faults import Disk
from tests.support.values import assert_same, read_values

SMALL = {"a": (1500, 8), "b": (1, 3), "c": (777, 7), "d": (4096, 8)}
# Only a table of a few MiB is cut into residue classes, and over several tasks.
LARGE = SMALL | {"d": (150_001, 8)}


def source_for(rng, path, shapes, cores=None):
    values = stacks.distinct_values(shapes)
    return stacks.checkpoint(path, stacks.random_layouts(rng, shapes, cores), values), values


def assert_moves_and_verifies(rng, folder, source, tables, expected):
    layouts = stacks.random_layouts(rng, {table.name: table.shape for table in tables})
    budget = {"memory": rng.choice([200 * KIB, 8 * MIB]), "workers": rng.choice([1, 3])}
    stacks.move(folder / "moved", tables, layouts, **budget)
    assert (folder / "moved").read_bytes() == stacks.stacked(layouts, expected).tobytes()
    result = stacks.checkpoint(folder / "right", layouts, expected)
    assert stacks.verify(source, tables, result, **budget).ok

    name = rng.choice(sorted(expected))
    row, column = rng.randrange(len(expected[name])), expected[name].shape[1] - 1
    # The later rows lie on any core, so some are compared first.
    for later in (row, *rng.choices(range(row, len(expected[name])), k=5)):
        expected[name][later, column if later == row else 0] = 0
    result = stacks.checkpoint(folder / "wrong", layouts, expected)
    (difference,) = stacks.verify(source, tables, result, **budget).differences
    assert (difference.table, difference.row) == (name, row)
    assert f"column {column}" in difference.message


@pytest.mark.parametrize("seed", range(30))
def test_from_one_random_layout_to_another(tmp_path, seed):
    rng = random.Random(seed)
    source, values = source_for(rng, tmp_path / "source", LARGE if seed % 3 == 0 else SMALL)
    tables = [stacks.edited(table) for table in source.tables]
    assert_moves_and_verifies(rng, tmp_path, source, tables, values)


@pytest.mark.parametrize("seed", range(30))
def test_random_edits(tmp_path, seed):
    rng = random.Random(seed)
    source, values = source_for(rng, tmp_path / "source", SMALL)
    tables, expected, dtype = [], {}, rng.choice(["float32", "float64"])
    for table in source.tables:
        old, (rows, width) = values[table.name], table.shape
        shape = rng.choice([rows, rows // 2 + 1, rows * 2]), width + rng.choice([0, 0, 1, 5])
        origins, row_map = np.arange(min(rows, shape[0])), None
        if rng.random() < 0.4:
            origins = row_map = np.random.default_rng(seed).integers(-1, rows, len(origins))
        tables.append(stacks.edited(table, shape, row_map, dtype=dtype))
        cells = new_cells(stacks.NEW_ROWS, np.arange(shape[0]), shape[1]).astype(dtype)
        cells[np.flatnonzero(origins >= 0), :width] = old[origins[origins >= 0]]
        expected[table.name] = cells
    assert_moves_and_verifies(rng, tmp_path, source, tables, expected)


@pytest.mark.parametrize("seed", range(8))
def test_a_single_column_fills_its_row(tmp_path, seed):
    rng = random.Random(seed)
    source, values = source_for(rng, tmp_path / "source", SMALL)
    columns = {name: cells[:, :1] for name, cells in values.items()}
    stack = stacks.stacked([table.layout for table in source.tables], columns, width=1)
    state = stacks.stored_tensor(tmp_path / "state", stack)
    tables, expected = [], {}
    for table in source.tables:
        rows, width = table.shape[0], table.shape[1] + seed % 2
        row_map = np.arange(rows)[::-1].copy() if seed % 4 > 1 else None
        shape = rows + 3, width
        tables.append(stacks.edited(table, shape, row_map, source=state, repeats_column=True))
        expected[table.name] = new_cells(stacks.NEW_ROWS, np.arange(rows + 3), width)
        expected[table.name][:rows] = columns[table.name][:: 1 if row_map is None else -1]
    assert_moves_and_verifies(rng, tmp_path, source, tables, expected)


def test_a_cast_counts_the_cells_that_are_not_finite(tmp_path):
    rng, values = random.Random(0), stacks.distinct_values(SMALL)
    values["c"][[0, 776], 3], values["d"][5] = np.nan, -np.inf
    source = stacks.checkpoint(tmp_path / "a", stacks.random_layouts(rng, SMALL), values)
    tables = [stacks.edited(table, dtype="float16") for table in source.tables]
    run = stacks.move(tmp_path / "b", tables, stacks.random_layouts(rng, SMALL))
    assert run.losses.not_finite == {"table 'c'": 2, "table 'd'": 8}


@pytest.mark.parametrize("seed", range(4))
def test_a_comparison_reads_each_byte_once_and_checks_it(tmp_path, reads, seed):
    rng = random.Random(seed)
    source, values = source_for(rng, tmp_path / "a", LARGE)
    result, _ = source_for(rng, tmp_path / "b", LARGE)
    tables, sizes = list(map(stacks.edited, source.tables)), 0
    report = stacks.verify(source, tables, result)
    for path in tmp_path / "a", tmp_path / "b":
        sizes += path.stat().st_size
    assert report.ok
    assert sum(size for *_, size in reads) == report.bytes_checked == sizes

    damaged = tmp_path / rng.choice("ab")
    stored = bytearray(damaged.read_bytes())
    # The last byte is padding as a rule, which only the checksum can vouch for.
    stored[rng.choice([-1, values["a"].nbytes])] ^= 1
    damaged.write_bytes(stored)
    with pytest.raises(DamagedError, match="checksum"):
        stacks.verify(source, tables, result)


@pytest.mark.parametrize("second_starts_at", [40, 4100], ids=["overlapping", "apart"])
def test_tables_that_share_one_checksum(tmp_path, reads, second_starts_at):
    stored = np.arange(2100, dtype=np.float32)
    stored.tofile(tmp_path / "a")
    checksum = Checksum("crc32", zlib.crc32(stored))
    extent, tables, values = Extent(str(tmp_path / "a"), 0, stored.nbytes, checksum), [], {}
    for name, skip in ("a", 8), ("b", second_starts_at):
        values[name] = stored[skip // 4 :][:1000].reshape(125, 8)
        chunk = Chunk((0, 0), (125, 8), extent, skip)
        tensor = Tensor.of(name, "float32", 4, (125, 8), [chunk])
        tables.append(stacks.edited(Table.from_tensor(name, tensor)))
    layouts = stacks.random_layouts(random.Random(0), dict.fromkeys(values, (125, 8)))
    stacks.move(tmp_path / "b", tables, layouts)
    assert (tmp_path / "b").read_bytes() == stacks.stacked(layouts, values).tobytes()
    read_twice = 4000 if second_starts_at == 40 else 0
    assert sum(size for *_, size in reads) == stored.nbytes + read_twice
    stored[-1] = 0
    stored.tofile(tmp_path / "a")
    with pytest.raises(DamagedError, match="checksum"):
        stacks.move(tmp_path / "b", tables, layouts)


def test_a_task_reads_what_it_says(tmp_path, reads):
    rng = random.Random(0)
    source, _ = source_for(rng, tmp_path / "a", {"d": LARGE["d"]}, cores=12)
    layouts = stacks.random_layouts(rng, {"d": LARGE["d"]}, cores=8)
    (tmp_path / "b").touch()
    plan = stacks.plan_into([tmp_path / "b"], map(stacks.edited, source.tables), layouts, MIB // 4)
    tasks = plan.phases[0].tasks
    for task in tasks:
        run_task(task)
    assert len(tasks) > 1
    assert reads == [span for task in tasks for span in task.reads()]


def test_too_little_memory_is_refused_with_the_amount_that_will_do(make_checkpoint, tmp_path):
    source = make_checkpoint({"a": (9000, 64)})
    with pytest.raises(RefusedError, match="needs --memory of") as refusal:
        reshard.convert(source, tmp_path / "b", to="v5p-512", memory="64KiB")
    enough = str(refusal.value).partition("--memory of ")[2].partition(", but")[0]
    reshard.convert(source, tmp_path / "b", to="v5p-512", memory=enough)
    assert_same(read_values(tmp_path / "b"), read_values(source))


def test_small_neighbours_share_their_reads_and_writes(make_checkpoint, tmp_path, monkeypatch):
    source = make_checkpoint({f"t{index:02}": (90 + index, 7) for index in range(40)}, to="v6e-5")
    disk = Disk(monkeypatch)
    reshard.convert(source, tmp_path / "b", to="v5p-6")
    assert sum(name in ("preadv", "pwrite") for name, _ in disk.log) < 2 * (10 + 12) + 14
    assert_same(read_values(tmp_path / "b"), read_values(source))


@pytest.fixture(scope="module")
def large(make_checkpoint):
    return make_checkpoint(SMALL | {"a": (600_000, 8)}, to="v5p-24")


@pytest.mark.parametrize(
    "flags",
    [
        {"to": "v6e-5"},
        {"to": "v5p-512", "resize": "a=900k"},
        {"to": "unsharded", "dtype": "float16", "resize": "a=700k", "init": "mean"},
        {"to": "v6e-5", "row_map": {"a": np.random.default_rng(0).integers(-1, 600_000, 100_000)}},
    ],
    ids=["plain", "many cores", "cast", "row map"],
)
def test_buffers_stay_within_the_budget(large, tmp_path, flags):
    reshard.convert(large, tmp_path / "b", dry_run=True, **flags)
    tracemalloc.start()
    try:
        report = reshard.convert(large, tmp_path / "b", memory="4M", verify=True, **flags)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report.verification.ok
    # The plan and the index come on top.
    assert peak < 6 << 20
