"""Random layouts, tile sizes and task sizes, held to the definition of a layout."""

import random
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf

import reshard
from reshard.engine import mover
from reshard.layout.file import format_layouts
from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology
from reshard.plan import seeking
from tests.support.faults import Disk
from tests.support.tf_job import Job
from tests.support.values import assert_same

SHAPES = {"a": (1500, 8), "b": (1, 3), "c": (777, 7), "d": (4096, 8)}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("mover") / "ckpt"
    return prefix, Job(3, 4, SHAPES).save(prefix)


def random_layouts(rng):
    topology = Topology(rng.choice([1, 2, 3, 5, 6, 8, 12, 48]), rng.choice([1, 2, 4]))
    cores, width = topology.cores, rng.choice([8, 16])
    # Tables that stay neighbours are moved in batches.
    names = rng.choice([sorted(SHAPES), rng.sample(sorted(SHAPES), len(SHAPES))])
    depths = [-(-SHAPES[name][0] // cores) + rng.choice([0, 0, 1, 9]) for name in names]
    return [
        TableLayout(
            *(name, "s", topology, SHAPES[name], (depths[i] * cores, width), sum(depths)),
            offset=sum(depths[:i]),
            rotation=rng.randrange(2 * cores),
        )
        for i, name in enumerate(names)
    ]


@pytest.mark.parametrize("seed", range(20))
def test_a_chain_of_random_layouts(source, tmp_path, monkeypatch, seed):
    rng, (prefix, values) = random.Random(seed), source
    for hop in range(3):
        monkeypatch.setattr(seeking, "_TASK_BYTES", rng.choice([5_000, 30_000, 1 << 20]))
        monkeypatch.setattr(seeking, "_CLASS_BYTES", rng.choice([100, 5_000, 1 << 20]))
        monkeypatch.setattr(seeking, "_LANE_BYTES", 0)
        monkeypatch.setattr(mover, "_PIECE_BYTES", rng.choice([700, 1 << 20]))
        layouts = random_layouts(rng)
        (tmp_path / "layouts").write_bytes(format_layouts({"": layouts}))
        budget = {"memory": rng.choice(["160k", "8M"]), "workers": rng.choice([1, 3])}
        report = reshard.convert(
            prefix, tmp_path / str(hop), layouts=tmp_path / "layouts", **budget
        )
        prefix = report.destination
        for slot, key, padding in ("parameters", "s", 0), ("accumulators", "s.Saccumulators", 0.1):
            expected = np.full(layouts[0].stack_shape, padding, np.float32)
            for at in layouts:
                row = np.arange(at.shape[0])
                core = (row + at.rotation) % at.cores
                place = core * at.stack_rows_per_core + at.offset + row // at.cores
                expected[place, : at.shape[1]] = values[at.name][slot]
            found = tf.train.load_variable(prefix, f"embedding/{key}/.ATTRIBUTES/VARIABLE_VALUE")
            np.testing.assert_array_equal(found, expected)


def test_small_neighbours_share_their_reads_and_writes(tmp_path, monkeypatch):
    job = Job(5, 2, {f"t{index:02}": (90 + index, 7) for index in range(40)})
    values, disk = job.save(tmp_path / "a"), Disk(monkeypatch)
    reshard.convert(tmp_path / "a", tmp_path / "b", to="v5p-6")
    assert sum(name in ("preadv", "pwrite") for name, _ in disk.log) < 2 * (10 + 12) + 10
    assert_same(job.but(devices=3, cores=4).restore(tmp_path / "b"), values)


@pytest.fixture(scope="module")
def large(source, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("large") / "ckpt"
    reshard.convert(source[0], prefix, to="v5p-24", resize="a=600k")
    return prefix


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
