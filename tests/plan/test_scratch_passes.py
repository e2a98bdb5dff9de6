"""Plans for thousands of cores on an object store, made from metadata alone."""

import functools
import pickle

import pytest

from reshard.engine import cluster, tasks
from reshard.engine.reader import Reader
from reshard.errors import RefusedError
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import build_stack
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Table
from reshard.model.output import OutputFile, deal_by_core
from reshard.model.target import Matrix, Stack
from reshard.plan.build import build_plan
from reshard.plan.parts import matrix_tensors
from reshard.plan.sweeps import Sweep, Tile
from reshard.units import GIB, KIB, MIB
from tests.engine.stacks import edited

MEMORY = 128 * MIB


def stored(cores, shapes, name, whole=False):
    topology = Topology(cores, 1)
    layouts = build_stack("t", shapes, topology)
    matrix = Matrix("e", "t", PARAMETERS, "float32", layouts[0].stack_shape, topology)
    dealt = enumerate(deal_by_core([matrix], whole))
    files = [OutputFile(f"s3://bucket/{name}-{i}", parts, "crc32c") for i, parts in dealt]
    return layouts, files, matrix_tensors(files)[matrix]


def phases(before, after, size=8 * GIB, memory=MEMORY, whole=False, tables=1):
    shape = (size // 256 // tables, 64)
    shapes = {f"t{index:03}": shape for index in range(tables)}
    source_layouts, _, source = stored(before, shapes, "source")
    layouts, files, _ = stored(after, shapes, "target", whole)
    tables = [edited(Table("e", layout, {PARAMETERS: source})) for layout in source_layouts]
    stack = Stack("e", list(zip(tables, layouts, strict=True)))
    return build_plan([stack], files, "s3://bucket/scratch", memory, 1, Reader).phases


def sweeps(phase):
    return [step for task in phase.tasks for step in task.steps if isinstance(step, Sweep)]


@pytest.mark.parametrize(
    ("before", "after", "passes"),
    [(32, 64, 1), (1024, 2048, 1), (48, 64, 1), (1024, 1, 2), (1, 1024, 3), (1021, 64, 2)],
)
def test_passes_keep_reads_and_uploads_within_bounds(before, after, passes):
    planned = phases(before, after)
    assert len(planned) == passes
    assert [phase.scratch for phase in planned] == [True] * (passes - 1) + [False]
    for phase in planned:
        read = sum((s.stop - s.start) * len(s.residues) * 256 for s in sweeps(phase))
        assert 8 * GIB <= read <= 2.01 * 8 * GIB
        assert max(task.upload_bytes for task in phase.tasks) <= MEMORY * 5 / 8
        written = [path for task in phase.tasks for path in task.uploads]
        assert sorted(written) == sorted(file.path for file in phase.files)


def test_more_memory_saves_a_pass():
    assert len(phases(1, 1024, memory=GIB)) == 2


@pytest.mark.parametrize("size", [6 * MIB, 50 * MIB + KIB, 3 * GIB, 500 * GIB])
def test_parts_are_within_both_stores_limits(size):
    (task,) = phases(1, 1, size, whole=True)[0].tasks
    (upload,) = task.uploads.values()
    if upload.part_bytes < upload.size:
        assert upload.part_bytes >= 5 * MIB
        assert upload.part_bytes % (256 * KIB) == 0
    assert upload.size <= 10_000 * upload.part_bytes


def test_an_object_that_is_too_large_is_refused():
    with pytest.raises(RefusedError, match="needs --memory of"):
        phases(1, 1, 2000 * GIB, whole=True)
    with pytest.raises(RefusedError, match="one object of"):
        phases(1, 1, 6000 * GIB, memory=8 * GIB, whole=True)


def test_a_task_travels_without_its_large_tensors():
    task = phases(1024, 2048, 64 * GIB)[0].tasks[77]
    payload, shared = cluster.pack(functools.partial(tasks.run_task, task))
    assert len(payload) < 4 * KIB < 200 * KIB < len(pickle.dumps(task))
    (arrived,) = cluster.unpack(payload, list(map(cluster.freeze, shared))).args
    sent, received = ([(s.extent.address, s.offset) for s in t.reads()] for t in (task, arrived))
    assert sent == received != []


@pytest.mark.parametrize(("before", "after"), [(1, 1024), (1024, 1)])
def test_many_small_tables_are_relayed_like_one_large_one(before, after):
    for phase in phases(before, after, GIB // 2, tables=256):
        assert sum(s.stop - s.start for s in sweeps(phase)) * 256 <= 1.1 * GIB
        for task in phase.tasks:
            # Whatever their rotations, a task's tables come from the same few cores.
            drawn_on = {
                run.row // sweep.move.in_order.stack_rows_per_core
                for sweep in task.steps
                for run in sweep.source_runs(Tile(sweep.stride, sweep.residues[0], 0, 1024))
            }
            assert len(drawn_on) <= 32
