"""Slots that an optimizer keeps for the tables, and several embeddings in one restore."""

import numpy as np
import pytest
import tensorflow as tf

import reshard
from reshard.adapter import TpuEmbeddingV3CheckpointAdapter
from tests.support.tf_job import TABLES, Job, build, distinct, values_of
from tests.support.values import assert_same

pytestmark = pytest.mark.usefixtures("registered")
BARE = Job(None, optimizer=None)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Plain tables whose accumulators are an optimizer's, and all their values."""
    (embedding, values), optimizer = BARE.filled(), tf.compat.v1.train.AdagradOptimizer(0.1)
    for name, slots in embedding._variables.items():
        values[name]["accumulators"] = cells = distinct(TABLES[name], name)
        optimizer._get_or_make_slot(slots["parameters"], tf.constant(cells), "accumulator", "")
    checkpoint = tf.train.Checkpoint(embedding=embedding, optimizer=optimizer)
    return checkpoint.write(str(tmp_path_factory.mktemp("trained") / "ckpt")), values


def restore(job, prefix, built, options=None):
    embedding, optimizer = job.embedding(), tf.compat.v1.train.AdagradOptimizer(0.1)
    checkpoint = tf.train.Checkpoint(embedding=embedding, optimizer=optimizer)
    if built:
        build(embedding)
    status = checkpoint.read(prefix, options).expect_partial()
    return build(embedding), optimizer, status


def test_they_stay_the_optimizers_when_a_table_grows_and_is_renamed(trained, built):
    prefix, values = trained
    tables = {"account": (170, 5), **{name: TABLES[name] for name in ("item", "zip", "wide")}}
    with reshard.register(rename={"user": "account"}):
        embedding, optimizer, status = restore(BARE.but(tables=tables), prefix, built)
    # Under a strategy's scope it waits for its first step to make them.
    optimizer._create_slots(list(embedding.embedding_tables.values()))
    status.assert_consumed()
    for name, slots in embedding._variables.items():
        sums = optimizer.get_slot(slots["parameters"], "accumulator").numpy()
        old = values["user" if name == "account" else name]["accumulators"]
        np.testing.assert_array_equal(sums[: len(old)], old)
        assert (sums[len(old) :] == np.float32(0.1)).all()


def test_they_become_a_sparsecore_jobs_own(trained, built):
    embedding, optimizer, status = restore(Job(3, 2), trained[0], built)
    status.assert_consumed()
    assert_same(values_of(embedding), trained[1])
    assert not optimizer.variables()


def test_a_restore_may_skip_them(trained):
    options = tf.train.CheckpointOptions(experimental_skip_slot_variables=True)
    found = values_of(restore(Job(3, 2), trained[0], False, options)[0])
    np.testing.assert_array_equal(found["zip"]["parameters"], trained[1]["zip"]["parameters"])
    assert (found["zip"]["accumulators"] == np.float32(0.1)).all()


def test_the_hook_alone_refuses_them(trained):
    embedding = Job(3, 2).embedding()
    adapter = TpuEmbeddingV3CheckpointAdapter.create_from_checkpoint(trained[0])
    with pytest.raises(reshard.RefusedError, match=r"an optimizer keeps.*register\(\)"):
        adapter.is_applicable(embedding)


@pytest.mark.parametrize("order", ["ab", "ba"])
def test_two_embeddings_whose_layouts_differ_in_length(tmp_path, order, built):
    jobs = dict(zip(order, (Job(), Job(tables={"x": (90, 8)})), strict=True))
    saved = {name: job.filled(name) for name, job in jobs.items()}
    prefix = tf.train.Checkpoint(**{n: e for n, (e, _) in saved.items()}).write(f"{tmp_path}/ckpt")
    targets = {name: job.but(devices=3, cores=2).embedding() for name, job in jobs.items()}
    for embedding in targets.values() if built else ():
        build(embedding)
    status = tf.train.Checkpoint(**targets).read(prefix)
    for name, embedding in targets.items():
        assert_same(values_of(build(embedding)), saved[name][1])
    status.assert_consumed()


def test_a_reference_that_the_model_makes_after_the_restore(tmp_path):
    embedding, values = Job(4, 4, {"user": (128, 8)}).filled()
    model = tf.train.Checkpoint(embedding=embedding, alias=embedding.embedding_tables["user"])
    prefix = model.write(f"{tmp_path}/ckpt")
    model = tf.train.Checkpoint(embedding=Job(8, 2, {"user": (128, 8)}).embedding())
    status = model.read(prefix)
    model.alias = build(model.embedding).embedding_tables["user"]
    status.assert_consumed()
    assert_same(values_of(model.embedding), values)
