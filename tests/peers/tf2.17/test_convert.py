"""Stock TensorFlow 2.17 restores what `convert` writes beside its protobuf."""

import sys

import google.protobuf
import tensorflow as tf

import reshard
from tests.support.stock_restore import restore_all
from tests.support.tf_job import Job
from tests.support.values import assert_same, read_values

TARGETS = {
    "v5p-16": Job(8, 4),
    "v6e-4": Job(4, 2),
    "unsharded": Job(devices=None),
}


def test_these_are_the_old_versions():
    assert sys.version_info[:2] == (3, 10)
    assert tf.__version__.startswith("2.17.")
    assert google.protobuf.__version__.startswith("4.")


def test_its_checkpoint_is_read(saved):
    prefix, values = saved
    assert_same(read_values(prefix), values)


def test_it_restores_our_conversions(saved, tmp_path):
    prefix, values = saved
    cases = {}
    for to, job in TARGETS.items():
        version = {"tf_version": "2.17", "batch_size": 16} if job.devices else {}
        reshard.convert(prefix, tmp_path / to / "ckpt", to=to, **version)
        cases |= {(to, built): (job, tmp_path / to / "ckpt", built) for built in (False, True)}
    for case, restored in restore_all(cases, tmp_path).items():
        assert isinstance(restored, dict), (case, restored)
        assert_same(restored, values)


def test_predicted_layouts_are_its_own(saved, tmp_path):
    reshard.convert(saved[0], tmp_path / "ckpt", to="v5p-16", tf_version="2.17", batch_size=16)
    layouts = reshard.load_layouts(tmp_path / "ckpt")
    for name, layout in Job(8, 4).embedding().embedding_layouts.items():
        assert layouts[name].SerializeToString() == layout.SerializeToString()
