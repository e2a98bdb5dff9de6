"""--layouts, --like and --into give exactly the layouts of the job that will restore."""

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import json_format, text_format
from tensorflow.core.tpu.kernels.sparse_core_layout_pb2 import SparseCoreTableLayouts

import reshard
from reshard.errors import RefusedError
from tests.support.tf_job import TABLES, Job, values_of
from tests.support.values import assert_same


def pinned_job():
    """Another order, another stack name and rotations that TensorFlow would never choose."""
    message, offset = SparseCoreTableLayouts(), 0
    for name, rotation in {"zip": 5, "user": 1, "item": 3, "wide": 2}.items():
        rows, width = TABLES[name]
        depth = -(-rows // 48) * 8
        message.tables.add(
            table_name=name,
            stacked_table_name="wide" if name == "wide" else "by_hand",
            num_sparse_cores=6,
            num_partitions=3,
            total_rows_per_sparse_core_shard=depth if name == "wide" else 72,
            unsharded_shape=[rows, width],
            unsharded_padded_shape=[depth * 6, -(-width // 8) * 8],
            sparse_core_shard_row_offset=0 if name == "wide" else offset,
            sparse_core_shard_rotation=rotation,
            fdo_key=f"key of {name}",
        )
        offset += depth
    return Job(3, 2, layouts={layout.table_name: layout for layout in message.tables}), message


@pytest.mark.parametrize(
    "encode",
    [
        lambda message: text_format.MessageToString(message).encode(),
        lambda message: json_format.MessageToJson(message).encode(),
        lambda message: message.SerializeToString(),
    ],
    ids=["text", "json", "binary"],
)
def test_a_layouts_file_that_tensorflow_wrote(saved, tmp_path, encode):
    job, message = pinned_job()
    (tmp_path / "job").write_bytes(encode(message))
    report = reshard.convert(saved[0], tmp_path / "b", layouts=tmp_path / "job")
    [warning] = report.warnings
    assert "id limits" in warning
    assert not report.assumptions
    assert_same(job.restore(tmp_path / "b"), saved[1])


def test_like_and_what_inspect_prints(saved, tmp_path, cli):
    job = pinned_job()[0]
    job.save(tmp_path / "job", seed=9, step=tf.Variable(3))
    (tmp_path / "job.pbtxt").write_text(cli("inspect", tmp_path / "job", "--layouts")[1])
    (tmp_path / "job.json").write_text(cli("inspect", tmp_path / "job", "--layouts", "--json")[1])
    for flag, name in ("--like", "job"), ("--layouts", "job.pbtxt"), ("--layouts", "job.json"):
        assert (
            cli("convert", saved[0], tmp_path / "b", flag, tmp_path / name, "--overwrite")[0] == 0
        )
        assert_same(job.restore(tmp_path / "b", built=True), saved[1])


def test_a_custom_rotation_is_not_reset_without_a_word(tmp_path):
    values = pinned_job()[0].save(tmp_path / "a")
    report = reshard.convert(tmp_path / "a", tmp_path / "b", to="unsharded")
    assert_same(Job(None).restore(report.destination), values)
    report = reshard.convert(tmp_path / "a", tmp_path / "c", to="v5p-8", dry_run=True)
    assert any("custom name, order or rotation" in warning for warning in report.warnings)


def test_differences_are_listed_with_the_flags_that_settle_them(saved, tmp_path):
    job = Job(5, 2, {"users": (150, 5), "item": (120, 8), "wide": (33, 16), "ad": (9, 3)})
    job.save(tmp_path / "job")
    with pytest.raises(RefusedError) as refusal:
        reshard.convert(saved[0], tmp_path / "b", like=tmp_path / "job")
    for advice in ("--rename user=users", "--resize item=120", "--drop zip", "--add ad=9x3"):
        assert advice in str(refusal.value)
    assert "--widen wide=16" in str(refusal.value)
    edits = {"rename": "user=users", "resize": "item=120", "add": ["ad=9x3", "wide=33x16"]}
    reshard.convert(saved[0], tmp_path / "b", like=tmp_path / "job", drop=["zip", "wide"], **edits)
    assert_same({"": job.restore(tmp_path / "b")["users"]}, {"": saved[1]["user"]})


@pytest.mark.parametrize("devices", [5, None])
def test_into_replaces_only_our_tables(saved, tmp_path, devices):
    job = Job(devices, 2, {"theirs": (81, 8), **TABLES}, "ftrl", batch=64)
    theirs = job.save(tmp_path / "job", seed=9, dense=tf.Variable([1.5, 2.5]))
    with pytest.raises(RefusedError, match="would change"):
        reshard.convert(saved[0], tmp_path / "job", into=tmp_path / "job", overwrite=True)
    report = reshard.convert(saved[0], tmp_path / "b", into=tmp_path / "job", verify=True)
    assert report.verification.ok
    assert reshard.verify(saved[0], tmp_path / "b", into=tmp_path / "job").ok
    dense = tf.Variable([0.0, 0.0])
    ours = {t: s | {"linears": np.zeros_like(s["parameters"])} for t, s in saved[1].items()}
    assert_same(job.restore(tmp_path / "b", dense=dense), ours | {"theirs": theirs["theirs"]})
    assert dense.numpy().tolist() == [1.5, 2.5]


def test_into_never_drops_or_misreads_a_slot(saved, tmp_path):
    Job(optimizer="adam").save(tmp_path / "job")
    with pytest.raises(RefusedError, match="--optimizer adam"):
        reshard.convert(saved[0], tmp_path / "b", into=tmp_path / "job")


def test_into_a_plain_variable_of_a_cpu_model(saved, tmp_path):
    model = tf.train.Checkpoint(user=tf.Variable(tf.zeros([150, 5])), bias=tf.Variable(4.0))
    model.write(str(tmp_path / "job"))
    edits = {"drop": ["item", "zip", "wide"], "drop_slots": True, "key": "{table}"}
    report = reshard.convert(saved[0], tmp_path / "b", into=tmp_path / "job", verify=True, **edits)
    assert report.verification.ok
    model.bias.assign(0)
    model.read(str(tmp_path / "b")).assert_consumed()
    assert np.array_equal(model.user, saved[1]["user"]["parameters"])
    assert model.bias.numpy() == 4


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ({}, "Say where"),
        ({"devices": 4}, "go together"),
        ({"to": "v5p-8", "like": "x"}, "Use one of them"),
        ({"to": "unsharded", "batch_size": 4}, "needs none"),
        ({"layouts": "absent.pbtxt"}, "no layouts file"),
        ({"to": "v5p-8", "format": "safetensors"}, "plain tables"),
        ({"format": "orbx"}, "Did you mean 'orbax'"),
        ({"to": "v5p-8", "tf_version": "2.16"}, "from 2.17"),
    ],
)
def test_a_target_that_makes_no_sense(saved, tmp_path, target, message):
    with pytest.raises(RefusedError, match=message):
        reshard.convert(saved[0], tmp_path / "b", **target)


def test_key_picks_one_of_the_hosts_embeddings(saved, tmp_path):
    (left, values), (right, _) = Job(3).filled(seed=1), Job(3).filled(seed=2)
    model = tf.train.Checkpoint(left=left, right=right)
    model.write(str(tmp_path / "job"))
    with pytest.raises(RefusedError, match="any of 'left', 'right': --key PATH"):
        reshard.convert(saved[0], tmp_path / "b", into=tmp_path / "job")
    flags = {"into": tmp_path / "job", "key": "right"}
    reshard.convert(saved[0], tmp_path / "b", **flags)
    assert reshard.verify(saved[0], tmp_path / "b", **flags).ok
    model.read(str(tmp_path / "b")).assert_consumed()
    assert_same(values_of(left), values)
    assert_same(values_of(right), saved[1])
