"""TensorFlow's own statistics judge the id limits."""

import dataclasses

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.tpu import _pywrap_sparse_core_layout

import reshard
from tests.support import cpu_tpu
from tests.support.ids import as_lists, observed, random_ids, random_slice, skewed_ids
from tests.support.tf_job import TABLES, embedding_api

FEATURES = {"user": "user", "item": "item", "item/history": "item", "zip": "zip", "wide": "wide"}
PER_DEVICE = 24


def ragged(ids):
    samples = as_lists(ids)
    values = np.array([id for sample in samples for id in sample], np.int32)
    splits = np.cumsum([0, *map(len, samples)])
    return tf.RaggedTensor.from_row_splits(values, splits, validate=False)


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
        inputs = [ragged(ids[name][start : start + PER_DEVICE]) for name in FEATURES]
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


def pasted(target, **names):
    exec(target.config["tensorflow"], names | {"tf": tf}, names)
    return names["sparse_core_embedding_config"]


def preprocess(config, ids, devices, cores, batch):
    """Runs a real embedding's preprocessing on each device's samples. It raises at a limit.

    Returns how many ids it kept, where one that a sample repeats counts each time.
    """
    tables = {
        name: embedding_api.TableConfig(*shape, name=name, combiner="sum")
        for name, shape in TABLES.items()
    }
    features = [
        embedding_api.FeatureConfig(tables[t], output_shape=[batch]) for t in FEATURES.values()
    ]
    with cpu_tpu.tpu_strategy(devices, cores).scope():
        embedding = embedding_api.TPUEmbeddingV2(
            features, embedding_api.Adagrad(), sparse_core_embedding_config=config
        )
    kept = 0
    for start in range(0, len(ids["user"]), batch):
        inputs = [ragged(ids[name][start : start + batch]) for name in FEATURES]
        for csr, partitions, _ in embedding.enqueue(inputs).values():
            gains, ends = csr.sorted_gains.numpy(), csr.row_pointers.numpy()[:partitions]
            # A partition starts at a multiple of 8, and the cells before it are left unset.
            starts = [0, *(-(-ends[:-1] // 8) * 8)]
            kept += sum(gains[start:end].sum() for start, end in zip(starts, ends, strict=True))
    return kept


def fit(saved, folder, ids, devices, cores, batch):
    np.savez(folder / "ids.npz", **ids)
    size = {"devices": devices, "cores_per_device": cores, "batch_size": batch}
    return reshard.fit(saved[0], ids=folder / "ids.npz", **size).targets[0]


@pytest.mark.parametrize("seed", range(24))
def test_with_the_pasted_lines_nothing_fails_or_is_dropped(saved, tmp_path, seed):
    rng = np.random.default_rng(seed)
    devices, cores, batch = size = random_slice(rng)
    ids = {
        name: random_ids(rng, (devices * batch, rng.choice([1, 4, 100, 300])), TABLES[table][0])
        for name, table in FEATURES.items()
    }
    # Our own figure must be enough, without the default of 64 beneath it.
    earlier = embedding_api.SparseCoreEmbeddingConfig(max_ids_per_chip_per_sample=1)
    config = pasted(fit(saved, tmp_path, ids, *size), sparse_core_embedding_config=earlier)
    total = sum(np.count_nonzero(each >= 0) for each in ids.values())
    assert preprocess(config, ids, devices, cores, batch) == total


def test_samples_with_many_ids_need_our_buffer(saved, tmp_path):
    ids = {name: np.tile(np.arange(100) % TABLES[t][0], (64, 1)) for name, t in FEATURES.items()}
    config = pasted(fit(saved, tmp_path, ids, 4, 2, 16))
    assert preprocess(config, ids, 4, 2, 16) == 5 * 6400
    with pytest.raises(tf.errors.InvalidArgumentError, match="not going to fit all ids"):
        preprocess(dataclasses.replace(config, max_ids_per_chip_per_sample=64), ids, 4, 2, 16)


def test_pasting_keeps_the_rest_of_the_jobs_config(saved, tmp_path):
    ids = write_sample(tmp_path / "ids.npz", 64, seed=6)
    target = fit(saved, tmp_path, ids, 4, 2, 16)
    own = {"initialize_tables_on_host": False, "max_ids_per_chip_per_sample": 999}
    earlier = embedding_api.SparseCoreEmbeddingConfig(**own, max_ids_per_table={"x": 7, "wide": 1})
    config = pasted(target, sparse_core_embedding_config=earlier)
    assert vars(config).items() >= own.items()
    ours = {stack.name: stack.suggested.max_ids_per_partition for stack in target.stacks}
    assert config.max_ids_per_table == {"x": 7, **ours}
