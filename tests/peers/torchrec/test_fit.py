"""TorchRec's own FDO client and table configs take our limits."""

import numpy as np
import pytest
import torchrec
from torchrec.experimental.torch_tpu import SparseCoreEmbeddingConfig
from torchrec.experimental.torch_tpu.datasets.fdo.csv_file_fdo_client import CSVFileFDOClient

import reshard
from tests.support.ids import skewed_ids

TABLES = {"country": (40, 5), "item": (200, 8), "query": (100, 16), "user": (300, 8)}


@pytest.fixture
def target(tmp_path):
    rng, demo = np.random.default_rng(0), f"{reshard.__path__[0]}/cli/demo_checkpoint"
    np.savez(tmp_path / "ids.npz", **{t: skewed_ids(rng, 512, n) for t, (n, _) in TABLES.items()})
    options = {"ids": tmp_path / "ids.npz", "batch_size": 64, "write_limits": tmp_path}
    return reshard.fit(demo, "v6e-4", format="dcp", **options).targets[0]


def test_the_fdo_client_finds_limits_for_each_table_and_stack(target, tmp_path):
    loaded = CSVFileFDOClient(tmp_path).load().table_stats
    assert [len(stack.tables) for stack in target.stacks] == [3, 1]
    for stack in target.stacks:
        for name in (stack.name, *stack.tables):
            found, ours = loaded[name], stack.suggested
            assert found.observed_max_ids == ours.max_ids_per_partition
            assert found.observed_max_unique_ids == ours.max_unique_ids_per_partition


def test_the_pasted_lines_reach_the_stacks(target):
    from torchrec.experimental.torch_tpu.modules import table_stacking

    tables = [
        SparseCoreEmbeddingConfig(
            torchrec.EmbeddingBagConfig(rows, width, name=name, feature_names=[name])
        )
        for name, (rows, width) in TABLES.items()
    ]
    exec(target.config["torchrec"], {"tables": tables})
    size = {"global_device_count": 4, "num_sc_per_device": 2}
    table_stacking.auto_stack_tables(tables, batch_size=64, **size)
    assert {
        stack.stack_name: (stack.max_ids_per_partition, stack.suggested_coo_buffer_size_per_device)
        for stack in table_stacking.prepare_tables_for_stacking(tables, **size)
    } == {
        stack.name: (
            stack.suggested.max_ids_per_partition,
            2 * stack.suggested.buffer_size_per_core,
        )
        for stack in target.stacks
    }
