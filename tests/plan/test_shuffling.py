"""Row maps over tables that are far larger than the memory."""

import itertools
import random
import tracemalloc
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
import safetensors.numpy

import reshard
from reshard.engine import tasks
from reshard.engine.initializers import new_cells
from reshard.errors import DamagedError
from reshard.layout.table import build_stack
from reshard.layout.topology import Topology
from reshard.plan import shuffle_steps, shuffling
from reshard.plan.shuffle_steps import Merge
from reshard.units import KIB, MIB
from tests.engine import stacks
from tests.support.values import read_values

ROWS = 12_000
SHAPES = {"a": (ROWS, 8), "b": (700, 8)}
VALUES = stacks.distinct_values(SHAPES)
MAPS = {
    "permutation": lambda rng: rng.permutation(ROWS),
    "repeats, drops and new rows": lambda rng: rng.integers(-ROWS // 9, ROWS, 15_000).clip(-1),
    "mostly one row": lambda rng: rng.integers(0, ROWS, ROWS) * (rng.random(ROWS) < 0.2),
    "only the front": lambda rng: rng.integers(0, ROWS // 3, ROWS).astype(np.uint16),
}


@pytest.fixture
def small_scale(monkeypatch):
    """Lets small tables take the paths of large ones. Returns a setter for the fan-out."""
    monkeypatch.setattr(shuffle_steps, "_NEGLIGIBLE_BYTES", 100 * KIB)

    def fan_out(most):
        for name in "_LOCAL_FAN_OUT", "_DISTANT_FAN_OUT":
            monkeypatch.setattr(shuffling, name, shuffling._FanOut(1, most, most))

    return fan_out


def mapped(source, row_map, extra_rows=0):
    """The source's tables with "a" under the map, and their values."""
    shape = (len(row_map) + extra_rows, 8)
    cells = new_cells(stacks.NEW_ROWS, np.arange(shape[0]), 8)
    cells[np.flatnonzero(row_map >= 0)] = VALUES["a"][row_map[row_map >= 0]]
    tables = [
        stacks.edited(table, shape, row_map) if table.name == "a" else stacks.edited(table)
        for table in source.tables
    ]
    return tables, VALUES | {"a": cells}


def steps_of(plan):
    return [step for phase in plan.phases for task in phase.tasks for step in task.steps]


@pytest.mark.parametrize(("seed", "case"), list(enumerate(itertools.product(MAPS, [3, 7, 256]))))
def test_any_map_through_any_number_of_levels(tmp_path, small_scale, seed, case):
    rng, (kind, fan_out) = random.Random(seed), case
    small_scale(fan_out)
    layouts = stacks.random_layouts(rng, SHAPES, rng.choice([1, 3, 8]))
    source = stacks.checkpoint(tmp_path / "a", layouts, VALUES, rng.choice([0, 0, 2]))
    tables, expected = mapped(source, MAPS[kind](np.random.default_rng(seed)), rng.choice([0, 50]))
    shapes = {name: cells.shape for name, cells in expected.items()}
    layouts = stacks.random_layouts(rng, shapes, rng.choice([1, 5, 12]))
    plan = stacks.plan_into([tmp_path / "b"], tables, layouts, 64 * KIB)
    stacks.execute(plan, 64 * KIB)
    assert (tmp_path / "b").read_bytes() == stacks.stacked(layouts, expected).tobytes()
    assert any("change their order" in reason for reason in plan.scratch_reasons)
    assert any(isinstance(step, Merge) for step in steps_of(plan)) == (fan_out < 256)

    expected["a"][[9001, 777, 4000], 3] = 0
    result = stacks.checkpoint(tmp_path / "c", layouts, expected)
    (difference,) = stacks.verify(source, tables, result, 128 * KIB).differences
    assert difference.row == 777


@pytest.mark.parametrize("memory", [48 * KIB, 384 * KIB])
def test_the_bytes_read_do_not_grow_as_the_memory_shrinks(tmp_path, small_scale, reads, memory):
    layouts = build_stack("s", SHAPES, Topology(2, 2))
    source = stacks.checkpoint(tmp_path / "a", layouts, VALUES)
    tables, expected = mapped(source, np.random.default_rng(0).permutation(ROWS))
    size = (tmp_path / "a").stat().st_size
    stacks.move(tmp_path / "b", tables, layouts, memory)
    assert sum(count for extent, _, count in reads if extent.file == source.path) == size
    assert sum(count for *_, count in reads) < 3 * size

    reads.clear()
    result = stacks.checkpoint(tmp_path / "c", layouts, expected)
    assert stacks.verify(source, tables, result, memory).ok
    assert sum(count for *_, count in reads) < 4 * size


@pytest.mark.parametrize("shuffled", [True, False])
def test_the_source_is_checked_with_or_without_a_shuffle(tmp_path, small_scale, shuffled):
    layouts = build_stack("s", SHAPES, Topology(2, 2))
    source = stacks.checkpoint(tmp_path / "a", layouts, VALUES)
    row_map = np.delete(np.arange(ROWS), np.s_[::17])
    row_map[::500] = -1
    tables, expected = mapped(
        source, row_map[::-1].copy() if not shuffled else row_map * 499 % ROWS
    )
    layouts = build_stack("s", {n: cells.shape for n, cells in expected.items()}, Topology(3, 2))
    plan = stacks.plan_into([tmp_path / "b"], tables, layouts, 128 * KIB)
    assert bool(plan.scratch_reasons) == shuffled
    stacks.execute(plan, 128 * KIB)
    assert (tmp_path / "b").read_bytes() == stacks.stacked(layouts, expected).tobytes()

    # Row 0 is one that the map drops.
    (tmp_path / "a").write_bytes(b"?" + (tmp_path / "a").read_bytes()[1:])
    with pytest.raises(DamagedError, match="checksum"):
        stacks.execute(plan, 128 * KIB)


def test_a_map_that_changes_after_planning_is_noticed(tmp_path, small_scale):
    layouts = build_stack("s", SHAPES, Topology(2, 2))
    row_map = np.random.default_rng(0).permutation(ROWS)
    tables, _ = mapped(stacks.checkpoint(tmp_path / "a", layouts, VALUES), row_map)
    plan = stacks.plan_into([tmp_path / "b"], tables, layouts, 64 * KIB)
    row_map.sort()
    with pytest.raises(DamagedError, match="changed while it was in use"):
        stacks.execute(plan, 64 * KIB)


@pytest.mark.parametrize(("cores", "fan_out", "memory"), [(1, 3, 512), (24, 64, 192)])
def test_on_an_object_store(gcs_bucket, tmp_path, small_scale, cores, fan_out, memory):
    small_scale(fan_out)
    source = stacks.checkpoint(tmp_path / "a", build_stack("s", SHAPES, Topology(2, 2)), VALUES)
    tables, expected = mapped(source, MAPS["repeats, drops and new rows"](np.random.default_rng(0)))
    shapes = {name: cells.shape for name, cells in expected.items()}
    layouts, keys = build_stack("s", shapes, Topology(cores, 1)), [*map(str, range(24))]
    paths = [f"{gcs_bucket.url}/{key}" for key in keys]
    plan = stacks.plan_into(paths, tables, layouts, memory * KIB, bands=24 // cores)
    stacks.execute(plan, memory * KIB)
    # Many cores are written a few at a time, and each of those tasks would read the whole map.
    assert any("core counts" in reason for reason in plan.scratch_reasons) == (cores > 1)
    assert b"".join(map(gcs_bucket.get, keys)) == stacks.stacked(layouts, expected).tobytes()
    assert any("change their order" in reason for reason in plan.scratch_reasons)


@pytest.fixture(scope="module")
def large(make_checkpoint):
    """A checkpoint, the flags of a shuffle, and the values that they should give."""
    source = make_checkpoint({"a": (200_000, 8)})
    order = np.random.default_rng(0).permutation(200_000)
    flags = {"to": "v6e-3", "row_map": {"a": order}, "memory": 2 * MIB, "workers": 1}
    return source, flags, {slot: cells[order] for slot, cells in read_values(source)["a"].items()}


def assert_shuffled(path, expected):
    for slot, cells in read_values(path)["a"].items():
        np.testing.assert_array_equal(cells, expected[slot])


@pytest.mark.parametrize("power_cut", [False, True])
def test_an_interrupted_shuffle_resumes(large, tmp_path, monkeypatch, power_cut):
    source, flags, expected = large

    def only_scratch_passes(task, run_task=tasks.run_task):
        if any(step.picks(task.step_bytes) for step in task.steps):
            raise KeyboardInterrupt
        return run_task(task)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tasks, "run_task", only_scratch_passes)
        reshard.convert(source, tmp_path / "b", **flags)
    for path in tmp_path.glob(".*/scratch/*") if power_cut else ():
        path.write_bytes(b"\xff" * path.stat().st_size)
    report = reshard.convert(source, tmp_path / "b", resume=True, **flags)
    assert (report.bytes_reused == 0) == power_cut
    assert_shuffled(report.destination, expected)
    assert not list(tmp_path.glob(".*"))


def test_in_other_processes(large, tmp_path):
    source, flags, expected = large
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        report = reshard.convert(source, tmp_path / "b", executor=executor, **flags)
    assert report.scratch_bytes
    assert_shuffled(report.destination, expected)


def test_the_dry_run_gives_the_scratch_and_its_reason(large, tmp_path, cli):
    source, flags, _ = large
    words = ["convert", source, tmp_path / "b", "--to=v6e-3", "--memory=2MiB", "--dry-run"]
    for row_map, is_shuffle in (flags["row_map"]["a"], True), (np.arange(9, 200_000), False):
        np.save(tmp_path / "map.npy", row_map)
        status, output, _ = cli(*words, f"--row-map=a={tmp_path}/map.npy")
        assert status == 0
        assert ("MiB of scratch files" in output) == is_shuffle
        assert ("Scratch: The rows of 'a' change their order" in output) == is_shuffle


def test_followers_are_shuffled_too(tmp_path, small_scale, reads):
    random, order = np.random.default_rng(0), np.random.default_rng(1).permutation(ROWS)
    shapes = {"w": (ROWS, 8), "head": (ROWS, 6), "columns": (6, ROWS)}
    tensors = {key: random.random(shape, np.float32) for key, shape in shapes.items()}
    source, result = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    safetensors.numpy.save_file(tensors, source)
    flags = {"table": "w=w", "follow": ["w=head", "w=columns:1"], "row_map": {"w": order}}
    report = reshard.convert(source, result, memory=128 * KIB, workers=1, **flags)
    assert all(repr(key) in report.scratch_reasons[0] for key in shapes)
    read = sum(size for extent, _, size in reads if extent.file == str(source))
    assert read <= source.stat().st_size
    for key, cells in safetensors.numpy.load_file(result).items():
        np.testing.assert_array_equal(cells, tensors[key].take(order, shapes[key].index(ROWS)))
    assert reshard.verify(source, result, memory=128 * KIB, **flags).ok


def test_buffers_stay_within_the_budget(large, tmp_path):
    source, flags, _ = large
    tracemalloc.start()
    try:
        report = reshard.convert(source, tmp_path / "b", verify=True, **flags)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report.verification.ok
    assert peak < 3 * MIB
