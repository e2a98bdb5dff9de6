"""TensorFlow's own statistics judge the id limits."""

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.tpu import _pywrap_sparse_core_layout

import reshard
from tests.support import cpu_tpu
from tests.support.ids import as_lists, observed, skewed_ids
from tests.support.tf_job import TABLES, Job, embedding_api

FEATURES = {"user": "user", "item": "item", "item/history": "item", "zip": "zip", "wide": "wide"}
PER_DEVICE = 24


def tensorflow_needs(ids, devices, cores, layouts):
    """It takes the samples of one device at a time."""
    tables = {
        name: embedding_api.TableConfig(*shape, name=name, layout=layouts[name])
        for name, shape in TABLES.items()
    }
    features = [
        embedding_api.FeatureConfig(tables[t], output_shape=[PER_DEVICE]) for t in FEATURES.values()
    ]
    needs = {}
    for start in range(0, len(ids["user"]), PER_DEVICE):
        inputs = []
        for name in FEATURES:
            samples = as_lists(ids[name][start : start + PER_DEVICE])
            values = np.array([id for sample in samples for id in sample], np.int32)
            splits = np.cumsum([0, *map(len, samples)])
            inputs.append(tf.RaggedTensor.from_row_splits(values, splits, validate=False))
        most, most_unique = embedding_api.TPUEmbeddingV2.compute_sparse_core_stats(
            inputs, features, devices, cores, embedding_api.Adagrad()
        )
        for stack in most:
            found = int(most[stack]), int(most_unique[stack])
            needs[stack] = tuple(map(max, needs.get(stack, found), found))
    return needs


def write_sample(path, samples, seed):
    rng = np.random.default_rng(seed)
    ids = {name: skewed_ids(rng, samples, TABLES[table][0]) for name, table in FEATURES.items()}
    np.savez(path, **ids)
    return ids


@pytest.mark.parametrize("devices, cores, batches", [(1, 2, 3), (2, 4, 2), (8, 2, 1), (64, 4, 1)])
def test_predicted_layouts(saved, tmp_path, devices, cores, batches):
    path = tmp_path / "ids.npz"
    ids = write_sample(path, batches * devices * PER_DEVICE, seed=devices)
    # Without layouts, its statistics fail an assertion here. Its own stacker makes them.
    stacker = _pywrap_sparse_core_layout.SparseCoreLayoutStacker(
        num_partitions=devices, sparse_cores_per_partition=cores, disable_table_stacking=False
    )
    for name, (rows, width) in sorted(TABLES.items()):
        stacker.AddTable(name, rows, width, "adagrad", PER_DEVICE)
    layouts = {layout.table_name: layout for layout in stacker.GetLayouts().tables}
    report = reshard.fit(
        saved[0], devices=devices, cores_per_device=cores, ids=path, batch_size=PER_DEVICE
    )
    assert observed(report.targets[0]) == tensorflow_needs(ids, devices, cores, layouts)


def test_custom_rotations(saved, cli, tmp_path):
    path, file = tmp_path / "ids.npz", tmp_path / "layouts.pbtxt"
    ids = write_sample(path, 2 * 4 * PER_DEVICE, seed=5)
    text = cli("inspect", saved[0], "--layouts")[1]
    file.write_text(
        text.replace("rotation: 4", "rotation: 13").replace("rotation: 8", "rotation: 3")
    )
    assert file.read_text() != text
    report = reshard.fit(saved[0], layouts=file, ids=path, batch_size=PER_DEVICE)
    assert observed(report.targets[0]) == tensorflow_needs(ids, 4, 4, reshard.load_layouts(file))


def test_the_pasted_lines_reach_a_real_embedding(saved, tmp_path):
    write_sample(tmp_path / "ids.npz", 64, seed=6)
    (target,) = reshard.fit(saved[0], "v6e-2x2", ids=tmp_path / "ids.npz", batch_size=16).targets
    names = {"tf": tf}
    exec(target.config["tensorflow"], names)
    with cpu_tpu.tpu_strategy(4, 2).scope():
        embedding = embedding_api.TPUEmbeddingV2(
            Job().features(), sparse_core_embedding_config=names["sparse_core_embedding_config"]
        )
    assert embedding._table_to_max_ids_per_sparse_core == {
        stack.name: stack.suggested.max_ids_per_partition for stack in target.stacks
    }
