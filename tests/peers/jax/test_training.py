"""A job that trains, moves and trains on has the losses of one that never moved."""

import dataclasses

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from jax_tpu_embedding.sparsecore.lib.flax.nnx import checkpoint_utils, embed
from jax_tpu_embedding.sparsecore.lib.nn import embedding

import reshard
from reshard.adapter.jax import restore_checkpoint
from tests.peers.jax.job import TABLES, Job
from tests.support import cpu_sparsecore
from tests.support.training import (
    STEPS_AFTER,
    STEPS_BEFORE,
    Refresh,
    assert_other_losses,
    assert_same_losses,
    batches,
)

REFRESH = Refresh("item", TABLES["item"][0])


@pytest.fixture(scope="module", autouse=True)
def kernels():
    with cpu_sparsecore.kernels(), cpu_sparsecore.tpu_formats():
        yield


class Ranker(nnx.Module):
    def __init__(self, job, seed):
        rngs = nnx.Rngs(seed)
        features = tuple(job.features())
        self.embedding_layer = embed.SparseCoreEmbed(features, "device", job.mesh(), rngs)
        self.head = nnx.Linear(sum(width for _, width in job.tables.values()), 1, rngs=rngs)

    def __call__(self, inputs, step):
        activations = jnp.concatenate(self.embedding_layer(inputs, step), axis=1)
        return self.head(jnp.tanh(activations))[:, 0]


@nnx.jit
def train_step(model, optimizer, inputs, labels):
    def loss_of(model):
        return jnp.sum((model(inputs, optimizer.step[...]) - labels) ** 2)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


class Run:
    def __init__(self, job, seed=99):
        self.job, self.model = job, Ranker(job, seed)
        self.optimizer = embed.PartitionedOptimizer(self.model, optax.adam(0.01))

    def train(self, count, translate=lambda ids: ids):
        """Goes on from the optimizer's own step, and returns the losses."""
        job, losses = self.job, []
        features, step = self.model.embedding_layer.feature_specs, int(self.optimizer.step[...])
        for ids, labels in batches(TABLES, job.batch, step, count):
            by_feature = tuple(map(translate(ids).get, job.tables))
            inputs, _ = embedding.preprocess_sparse_dense_matmul_input(
                by_feature, None, features, job.devices, job.devices, num_sc_per_device=job.cores
            )
            losses.append(float(train_step(self.model, self.optimizer, inputs, labels)))
        return losses

    def save(self, folder):
        step, features = int(self.optimizer.step[...]), self.model.embedding_layer.feature_specs
        self.job.write(folder, step, self.model, self.optimizer, features)

    def load(self, folder):
        """Uses the library's own restore, which needs the dense state to be placed on the mesh."""
        everywhere = jax.sharding.NamedSharding(self.job.mesh(), jax.P())
        for node in (self.model.head, self.optimizer):
            nnx.update(node, jax.device_put(nnx.state(node), everywhere))
        checkpoint_utils.restore_checkpoint(
            input_checkpoint_path=folder, model=self.model, optimizer=self.optimizer
        )
        return self


@dataclasses.dataclass
class Unmoved:
    job: Job
    folder: object
    later_losses: list


@pytest.fixture(scope="module", params=["adagrad", "adam"])
def unmoved(request, tmp_path_factory):
    run = Run(Job(optimizer=request.param, batch=96, deviation=0.3), seed=0)
    run.train(STEPS_BEFORE)
    run.save(folder := tmp_path_factory.mktemp("run"))
    return Unmoved(run.job, folder, run.train(STEPS_AFTER))


def refreshed(job):
    return job.but(devices=8, cores=2, tables=TABLES | {"item": (REFRESH.new_rows, 8)})


def test_after_a_conversion(unmoved, tmp_path):
    reshard.convert(unmoved.folder, tmp_path / "out", to="tpu7x-8")
    run = Run(unmoved.job.but(devices=8, cores=2)).load(tmp_path / "out")
    assert_same_losses(run.train(STEPS_AFTER), unmoved.later_losses)
    # The shapes are equal, so the library also loads the checkpoint as it was.
    assert_other_losses(run.load(unmoved.folder).train(STEPS_AFTER), unmoved.later_losses)


def test_after_a_restore(unmoved):
    run = Run(unmoved.job.but(devices=2, cores=4, stacks={"pair": ["zip", "user"]}))
    restore_checkpoint(unmoved.folder, run.model, run.optimizer)
    assert_same_losses(run.train(STEPS_AFTER), unmoved.later_losses)


def test_after_a_conversion_that_refreshes_a_vocabulary(unmoved, tmp_path):
    reshard.convert(unmoved.folder, tmp_path / "out", to="tpu7x-8", vocab=REFRESH.files(tmp_path))
    run = Run(refreshed(unmoved.job)).load(tmp_path / "out")
    assert_same_losses(run.train(STEPS_AFTER, REFRESH.translate), unmoved.later_losses)


def test_one_restore_line_refreshes_a_vocabulary_and_survives_a_restart(unmoved, tmp_path):
    def start(folder):
        run = Run(refreshed(unmoved.job))
        edits = {"vocab": REFRESH.files(tmp_path), "edits_until": STEPS_BEFORE, "strict": True}
        restore_checkpoint(folder, run.model, run.optimizer, **edits)
        return run

    first = start(unmoved.folder)
    losses = first.train(1, REFRESH.translate)
    first.save(tmp_path / "later")
    losses += start(tmp_path / "later").train(STEPS_AFTER - 1, REFRESH.translate)
    assert_same_losses(losses, unmoved.later_losses)
