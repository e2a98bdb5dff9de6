"""Our stacking, held to TensorFlow's own stacker."""

import random

import pytest
from tensorflow.core.tpu.kernels import sparse_core_layout_pb2  # noqa: F401
from tensorflow.python.tpu._pywrap_sparse_core_layout import SparseCoreLayoutStacker

from reshard.conventions.tensorflow.stacking import infer_groups, stack_tables
from reshard.layout import messages
from reshard.layout.stacking import Candidate
from reshard.layout.table import by_stack
from reshard.layout.topology import Topology


def stock(tables, topology):
    stacker = SparseCoreLayoutStacker(topology.devices, False, topology.cores_per_device)
    for table in sorted(tables, key=lambda table: table.name):
        stacker.AddTable(table.name, *table.shape, str(table.group), table.samples, 0)
    return set(messages.deserialize(stacker.GetLayouts().SerializeToString()))


def random_model(seed):
    """Sizes are drawn so that each of the three limits often decides."""
    rng = random.Random(seed)
    topology = Topology(rng.choice([1, 2, 3, 5, 8, 16, 64, 1024]), rng.choice([1, 2, 4]))
    most_rows = rng.choice([1_000, 10**7 * topology.devices, 2**31])
    widths = rng.sample([1, 5, 8, 12, 16, 64, 130], 2)
    names = rng.sample(["a", "B", "a_b", "é", "t10", "t2", "x/y", "x.y", "z", "_", "0"], 9)
    tables = [
        Candidate(
            name,
            (rng.randint(1, min(most_rows, 2**31 - 2**16)), rng.choice(widths)),
            group=rng.choice([0, 0, 0, 1]),
            samples=rng.choice([0, 0, 0, rng.randint(1, 300_000)]),
        )
        for name in names[: rng.randint(3, 9)]
    ]
    return tables, topology


def test_random_models_stack_as_in_tensorflow():
    split = 0
    for seed in range(1500):
        tables, topology = random_model(seed)
        ours = stack_tables(tables, topology)
        assert set(ours) == stock(tables, topology), seed
        kinds = {(table.group, -(-table.shape[1] // 8)) for table in tables}
        split += len(by_stack(ours)) > len(kinds)
    assert split > 500


@pytest.mark.parametrize("step", [-2, -1, 0, 1])
@pytest.mark.parametrize(
    ("topology", "rows", "width", "samples"),
    [
        pytest.param(Topology(3, 4), 3 * 2**23, 64, 0, id="bytes per device"),
        pytest.param(Topology(128, 2), 2**31, 8, 0, id="rows"),
        pytest.param(Topology(3, 4), 0, 64, 4 * 2**13, id="activations"),
    ],
)
def test_each_limit_has_its_edge_where_tensorflow_has_it(topology, rows, width, samples, step):
    unit = 8 * topology.cores
    first = Candidate(
        "a",
        (max(1, rows + (step - 1) * unit), width),
        samples=max(0, samples + step * topology.cores_per_device) * bool(samples),
    )
    tables = [first, Candidate("b", (1, width))]
    ours = stack_tables(tables, topology)
    assert set(ours) == stock(tables, topology)
    assert len(by_stack(ours)) == (1 if step < 0 else 2)


def test_inferred_groups_give_the_source_its_own_stacks_again():
    for seed in range(500):
        tables, topology = random_model(seed)
        layouts = stack_tables(tables, topology)
        unlabelled = {t.name: Candidate(t.name, t.shape, None, t.samples) for t in tables}
        stacks = [[unlabelled[at.name] for at in stack] for stack in by_stack(layouts).values()]
        regrouped = [
            Candidate(name, unlabelled[name].shape, group, unlabelled[name].samples)
            for group, names in enumerate(infer_groups(stacks, topology))
            for name in names
        ]
        assert stock(regrouped, topology) == set(layouts), seed


def test_tables_that_only_a_limit_kept_apart_share_a_group():
    big = [[Candidate(name, (6_000_000, 64))] for name in "abc"]
    assert infer_groups(big, Topology(1, 4)) == [["a", "b", "c"]]
    assert infer_groups(big, Topology(8, 4)) == [["a"], ["b"], ["c"]]
