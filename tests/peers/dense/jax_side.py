"""The model in NNX and in keras-rs, with the tables on SparseCore, and in Linen without."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import keras
import optax
import orbax.checkpoint as ocp
from flax import linen, nnx
from flax.training import train_state
from jax_tpu_embedding.sparsecore.lib.flax.nnx import checkpoint_utils, embed
from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

from tests.peers.dense import dlrm, keras_side
from tests.peers.jax import job as jax_job
from tests.peers.keras import job as keras_job

OPTIMIZERS = {
    # A schedule, although a constant one, gives the optimizer a second count.
    "adam": optax.adam(optax.constant_schedule(dlrm.RATE), eps=dlrm.EPSILON),
    "adagrad": optax.adagrad(dlrm.RATE, eps=dlrm.EPSILON),
    "momentum": optax.sgd(dlrm.RATE, momentum=0.9),
}
NORM = {"epsilon": dlrm.NORM_EPSILON, "use_fast_variance": False}


class NnxModel(nnx.Module):
    def __init__(self, job):
        rngs = nnx.Rngs(5)
        linear = functools.partial(nnx.Linear, rngs=rngs)
        spec = functools.partial(embedding_spec.AdagradOptimizerSpec, dlrm.TABLE_RATE)
        with mock.patch.dict(jax_job.OPTIMIZERS, adagrad=spec):
            features = tuple(job.features())
        self.embedding_layer = embed.SparseCoreEmbed(features, "device", job.mesh(), rngs)
        self.place, self.bottom = nnx.Embed(dlrm.PLACES, 8, rngs=rngs), linear(dlrm.FEATURES, 8)
        self.mix, self.out = linear(dlrm.MIXED, dlrm.HIDDEN), linear(dlrm.HIDDEN, 1)
        self.norm = nnx.LayerNorm(dlrm.HIDDEN, rngs=rngs, **NORM)
        self.hidden = nnx.List(linear(dlrm.HIDDEN, dlrm.HIDDEN) for _ in range(2))
        self.stats = nnx.BatchNorm(8, momentum=0.9, rngs=rngs, **NORM)

    def __call__(self, ids, places, features, step):
        others = self.place(places), self.stats(jnp.tanh(self.bottom(features)))
        inputs = [*self.embedding_layer(ids, step), *others]
        x = self.norm(self.mix(jnp.concatenate(inputs, axis=1)))
        for layer in self.hidden:
            x = jnp.tanh(layer(x))
        return self.out(x)[:, 0]


@nnx.jit
def _nnx_step(model, optimizer, inputs, labels):
    def loss_of(model):
        return jnp.mean((model(*inputs, optimizer.step[...]) - labels) ** 2)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    # The library's optimizer also wants a gradient for each moving statistic.
    zeros = jax.tree.map(jnp.zeros_like, nnx.state(model, nnx.BatchStat))
    optimizer.update(model, nnx.merge_state(gradients, zeros))
    return loss


class Nnx:
    def __init__(self, optimizer):
        self.job = jax_job.Job(4, 4, dlrm.TABLES, batch=dlrm.BATCH)
        self.model = NnxModel(self.job)
        self.optimizer = embed.PartitionedOptimizer(self.model, OPTIMIZERS[optimizer])

    def train(self, steps):
        job, specs, losses = self.job, self.model.embedding_layer.feature_specs, []
        for ids, *others, labels in map(dlrm.batch, steps):
            ids, _ = embedding.preprocess_sparse_dense_matmul_input(
                tuple(ids.values()),
                None,
                specs,
                job.devices,
                job.devices,
                num_sc_per_device=job.cores,
            )
            losses.append(float(_nnx_step(self.model, self.optimizer, (ids, *others), labels)))
        return losses

    def save(self, folder):
        step, features = int(self.optimizer.step[...]), self.model.embedding_layer.feature_specs
        self.job.write(folder, step, self.model, self.optimizer, features)
        return folder

    def load(self, folder):
        """Uses the library's own restore, which needs the dense state to be placed on the mesh."""
        everywhere = jax.sharding.NamedSharding(self.job.mesh(), jax.P())
        names = ("place", "bottom", "mix", "norm", "hidden", "stats", "out")
        for node in (*(getattr(self.model, name) for name in names), self.optimizer):
            nnx.update(node, jax.device_put(nnx.state(node), everywhere))
        checkpoint_utils.restore_checkpoint(
            input_checkpoint_path=folder, model=self.model, optimizer=self.optimizer
        )
        return self


class KerasRs:
    def __init__(self, optimizer):
        sparse = keras.optimizers.Adagrad(dlrm.TABLE_RATE)
        self.job = keras_job.Job(2, 2, dlrm.TABLES, sparse, batch=dlrm.BATCH)
        with self.job.machine():
            self.model = keras_side.Model(layer := self.job.layer())
            layer.build(dict.fromkeys(dlrm.TABLES, (dlrm.BATCH, 2)))
            ids, *others, _ = dlrm.batch(0)
            self.model.prepare((layer.preprocess(ids), *others), optimizer)

    def train(self, steps):
        model, losses = self.model, []
        with self.job.machine():
            for ids, *others, labels in map(dlrm.batch, steps):
                model.reset_metrics()
                inputs = model.embedding.preprocess(ids), *others
                losses.append(float(model.train_on_batch(inputs, labels)))
        return losses

    def load(self, path):
        with self.job.machine():
            self.model.load_weights(str(path))
        return self


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self, ids, places, features, training):
        pooled = [linen.Embed(*dlrm.TABLES[t], name=t)(ids[t]).sum(axis=1) for t in dlrm.TABLES]
        pooled += [linen.Embed(dlrm.PLACES, 8, name="place")(places)]
        x = jnp.tanh(linen.Dense(8, name="bottom")(features))
        x = linen.BatchNorm(not training, momentum=0.9, name="stats", **NORM)(x)
        x = jnp.concatenate([*pooled, x], axis=1)
        x = linen.LayerNorm(name="norm", **NORM)(linen.Dense(dlrm.HIDDEN, name="mix")(x))
        for _ in range(2):
            x = jnp.tanh(linen.Dense(dlrm.HIDDEN)(x))
        return linen.Dense(1, name="head")(x)[:, 0]


class LinenState(train_state.TrainState):
    batch_stats: dict


class Linen:
    def __init__(self, optimizer):
        variables = LinenModel().init(jax.random.key(3), *dlrm.batch(0)[:3], training=False)
        both = {
            True: optax.adagrad(dlrm.TABLE_RATE, eps=dlrm.EPSILON),
            False: OPTIMIZERS[optimizer],
        }
        both = {str(is_table): each for is_table, each in both.items()}
        tx = optax.partition(both, {name: str(name in dlrm.TABLES) for name in variables["params"]})
        self.state = LinenState.create(apply_fn=LinenModel().apply, tx=tx, **variables)

    def _apply(self, params, inputs, training):
        variables = {"params": params, "batch_stats": self.state.batch_stats}
        return self.state.apply_fn(variables, *inputs, training, mutable="batch_stats")[0]

    def predict(self):
        return self._apply(self.state.params, dlrm.batch(99)[:3], training=False)

    def train(self, steps):
        @jax.jit
        def step(state, inputs, labels):
            def loss_of(params):
                return jnp.mean((self._apply(params, inputs, training=True) - labels) ** 2)

            loss, gradients = jax.value_and_grad(loss_of)(state.params)
            return state.apply_gradients(grads=gradients), loss

        losses = []
        for *inputs, labels in map(dlrm.batch, steps):
            self.state, loss = step(self.state, inputs, labels)
            losses.append(float(loss))
        return losses

    def save(self, folder):
        with ocp.CheckpointManager(folder) as manager:
            manager.save(0, args=ocp.args.StandardSave(self.state))
        return folder

    def load(self, folder):
        with ocp.CheckpointManager(folder) as manager:
            self.state = manager.restore(None, args=ocp.args.StandardRestore(self.state))
        return self
