"""Plans for thousands of cores on an object store, made from metadata alone."""

import functools
import pickle

import pytest

from reshard.engine import shipping, tasks
from reshard.errors import RefusedError
from reshard.layout.table import build_stack
from reshard.layout.topology import Topology
from reshard.model.output import OutputFile, deal_by_core
from reshard.model.target import Contents, Initializer, Matrix
from reshard.plan import build
from reshard.plan.parts import matrix_tensors
from reshard.plan.work import Move, Sweep
from reshard.units import GIB, KIB, MIB

MEMORY = 128 * MIB


def stored(cores, shape, name, whole=False):
    topology = Topology(cores, 1)
    (layout,) = build_stack("t", {"t": shape}, topology)
    matrix = Matrix("", "t", "", "float32", layout.stack_shape, topology)
    dealt = enumerate(deal_by_core([matrix], whole))
    files = [OutputFile(f"s3://bucket/{name}-{i}", parts, "crc32c") for i, parts in dealt]
    return layout, matrix, files, matrix_tensors(files)[matrix]


def phases(before, after, size=8 * GIB, memory=MEMORY, whole=False):
    shape = (size // 256, 64)
    source_layout, _, _, source = stored(before, shape, "source")
    layout, matrix, files, target = stored(after, shape, "target", whole)
    contents = Contents(source, "float32", Initializer("constant", 0.0))
    move = Move("t", shape, shape[0], contents, source_layout, (), target, layout)
    return build._route({matrix: [move]}, files, "s3://bucket/scratch", memory, depth=0)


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
        assert max(map(tasks.least_budget, phase.tasks)) <= MEMORY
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


def test_a_task_travels_without_the_other_cores_chunks():
    task = phases(4096, 8192, 64 * GIB)[0].tasks[77]
    payload, shared = shipping.pack(functools.partial(tasks.run_task, task, MEMORY))
    assert shared == []
    assert len(payload) < 4 * KIB < 500 * KIB < len(pickle.dumps(task))
    (sweep,) = shipping.unpack(payload, []).args[0].steps
    assert {chunk.extent.file for chunk in sweep.move.target.chunks} == task.uploads.keys()
