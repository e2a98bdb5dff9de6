"""Checkpoints that other versions of TensorFlow, and other people, wrote."""

import json

import numpy as np
import pytest
import tensorflow as tf

import reshard
from tests.support.samples import sample
from tests.support.tf_job import Job, build, values_of
from tests.support.values import assert_same, load_npz, read_values

PUBLIC = [
    "hub_v2_mini",
    "ranking_bert_lite",
    "serving_export_2016",
    "serving_half_plus_two_tf2",
    "serving_text_regression",
    "tensor2tensor_transformer",
    "tfx_estimator_taxi",
    "tfx_two_shards",
]


def tables_of(prefix, job):
    embedding = job.embedding()
    tf.train.Checkpoint(embedding=embedding).read(str(prefix)).expect_partial()
    return values_of(build(embedding))


@pytest.mark.parametrize("version", ["2.18", "2.20", "2.21"])
def test_each_version_converts_exactly(tmp_path, version):
    source = sample(f"tf_sparsecore/tf{version}")
    expected = load_npz(sample("tf_sparsecore/expected.npz"))
    assert_same(read_values(source), expected)
    flags = {"batch_size": 16, "first_table": "user", "verify": True}
    assert reshard.convert(source, tmp_path / "b", to="v6e-5", **flags).verification.ok
    assert_same(tables_of(tmp_path / "b", Job(5, 2)), expected)
    reshard.convert(source, tmp_path / "c", to="unsharded")
    assert_same(tables_of(tmp_path / "c", Job(None)), expected)


def test_2_16_needs_its_layouts(tmp_path, cli):
    source = sample("tf_sparsecore/tf2.16")
    status, _, message = cli("convert", source, tmp_path / "b", "--to", "unsharded")
    assert status == 2
    assert "--source-layouts" in message
    layouts = tmp_path / "job.pbtxt"
    layouts.write_text(cli("inspect", sample("tf_sparsecore/tf2.18"), "--layouts")[1])
    reshard.convert(source, tmp_path / "b", to="unsharded", source_layouts=layouts)
    assert_same(tables_of(tmp_path / "b", Job(None)), load_npz(source.parent / "expected.npz"))


@pytest.mark.parametrize("name", PUBLIC)
def test_public_checkpoints_inspect_and_verify(cli, name):
    status, output, _ = cli("inspect", sample(f"tf_public/{name}"), "--json")
    report = json.loads(output)
    shapes = {tensor["key"]: tensor["shape"] for tensor in report["tensors"]}
    expected = dict(tf.train.list_variables(report["path"]))
    expected.pop("_CHECKPOINTABLE_OBJECT_GRAPH", None)
    assert (status, shapes) == (0, expected)
    assert cli("inspect", report["path"])[0] == cli("verify", report["path"])[0] == 0


@pytest.mark.parametrize("name", ["ranking_bert_lite", "tensor2tensor_transformer"])
def test_a_public_embedding_warm_starts_a_sparsecore_job(tmp_path, name):
    prefix = reshard.open(sample(f"tf_public/{name}")).path
    matrices = {key: shape for key, shape in tf.train.list_variables(prefix) if len(shape) == 2}
    key = max(sorted(matrices, key=len), key=lambda key: matrices[key][0])
    flags = {"table": {"words": key}, "optimizer": "adagrad", "batch_size": 16, "verify": True}
    assert reshard.convert(prefix, tmp_path / "b", to="v5p-6", **flags).verification.ok
    table = tf.train.load_variable(prefix, key)
    expected = {"words": {"parameters": table, "accumulators": np.full_like(table, 0.1)}}
    assert_same(tables_of(tmp_path / "b", Job(3, tables={"words": table.shape})), expected)


@pytest.mark.parametrize("name", ["sparsecore_keras_optimizer", "cpu_keras_optimizer", "dlrm_4x4"])
def test_tensorflow_recommenders_jobs(tmp_path, name):
    source = sample(f"tfrs/{name}")
    assert reshard.convert(source, tmp_path / "b", to="v6e-3", verify=True).verification.ok
    assert_same(read_values(tmp_path / "b"), load_npz(source / "expected.npz"))
