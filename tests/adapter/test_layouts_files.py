"""`export_layouts` and `load_layouts`, with the stock adapter as the judge."""

import pytest
from tensorflow.core.tpu.kernels.sparse_core_layout_pb2 import SparseCoreTableLayout

import reshard
from tests.adapter.restoring import SERVING
from tests.support.tf_job import Job
from tests.support.values import assert_same


@pytest.mark.parametrize("name", ["job.pbtxt", "job.json", "job.pb"])
def test_exported_layouts_load_as_they_were(tmp_path, name):
    embedding = Job(3, batch=64).embedding()
    reshard.export_layouts(embedding, tmp_path / name)
    loaded = reshard.load_layouts(tmp_path / name)
    assert loaded == embedding.embedding_layouts
    assert {type(layout) for layout in loaded.values()} == {SparseCoreTableLayout}


def test_converting_to_exported_layouts(tmp_path, checkpoint_of):
    prefix, values = checkpoint_of(Job())
    job = Job(3, batch=64, learning_rates={"zip": 0.5})
    reshard.export_layouts(job.embedding(), tmp_path / "job.pbtxt")
    reshard.convert(prefix, tmp_path / "ckpt", layouts=tmp_path / "job.pbtxt")
    assert_same(job.restore(tmp_path / "ckpt"), values)


def test_a_job_that_pins_a_checkpoints_layouts(tmp_path, checkpoint_of):
    prefix, values = checkpoint_of(Job())
    reshard.convert(prefix, tmp_path / "ckpt", to="v5p-4", stack=["zip,item"])
    job = Job(2, batch=256, layouts=reshard.load_layouts(tmp_path))
    assert_same(job.restore(tmp_path / "ckpt"), values)


def test_several_embeddings(tmp_path):
    first, second = Job().embedding(), Job(2, tables={"user": (9, 8), "city": (9, 8)}).embedding()
    file = tmp_path / "job.pbtxt"
    reshard.export_layouts({"left": first, "model/right": second}, file)
    assert reshard.load_layouts(file, "model/right") == second.embedding_layouts
    labels = {"left:user", "model/right:user", "city", "item", "zip", "wide"}
    assert reshard.load_layouts(file).keys() == labels
    with pytest.raises(reshard.RefusedError, match="Did you mean 'left'"):
        reshard.load_layouts(file, "lft")


def test_what_has_no_layouts_is_refused(tmp_path, checkpoint_of):
    with pytest.raises(reshard.RefusedError, match="TPUEmbeddingForServing"):
        reshard.export_layouts(SERVING.embedding(), tmp_path / "job.pbtxt")
    with pytest.raises(reshard.RefusedError, match="no SparseCore layouts"):
        reshard.load_layouts(checkpoint_of(SERVING)[0])
    with pytest.raises(reshard.RefusedError, match="no checkpoint"):
        reshard.load_layouts(tmp_path / "absent")
