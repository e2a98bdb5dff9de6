"""Lets a jax-tpu-embedding or keras-rs job train on CPU devices. Imports nothing of ours.

Only SparseCore's kernels for the lookup, Adagrad and Adam are replaced, with plain JAX. The
preprocessing, the stacking and the checkpoints stay the library's own, so a row in the wrong place
gives a wrong loss. The kernels work on any mesh, and take the cores of a device from the library's
`NUM_SC_PER_DEVICE_MAP["cpu"]`.
"""

import contextlib
from unittest import mock

import jax
import jax.numpy as jnp
from jax.experimental.layout import Format, Layout
from jax_tpu_embedding.sparsecore.lib.core.primitives import sparse_dense_matmul_csr as lookup
from jax_tpu_embedding.sparsecore.lib.core.primitives import (
    sparse_dense_matmul_grad_with_adagrad as adagrad,
)
from jax_tpu_embedding.sparsecore.lib.core.primitives import (
    sparse_dense_matmul_grad_with_adam as adam,
)
from jax_tpu_embedding.sparsecore.utils import utils

TABLE_LAYOUT = Layout(major_to_minor=(0, 1), tiling=((8,),))
_PADDING_ID = 2**31 - 1


@contextlib.contextmanager
def kernels():
    with (
        mock.patch.object(lookup.tpu_sparse_dense_matmul_csr_primitive, "bind", _lookup),
        mock.patch.object(
            adagrad.tpu_sparse_dense_matmul_grad_with_adagrad_primitive, "bind", _adagrad
        ),
        mock.patch.object(adam.tpu_sparse_dense_matmul_grad_with_adam_primitive, "bind", _adam),
    ):
        yield


def tpu_formats():
    """Makes the library ask for its tiled layout, as it does on any device but a CPU."""
    return mock.patch.object(
        utils, "embedding_table_format_with_sharding", lambda to: Format(TABLE_LAYOUT, to)
    )


def _axis():
    return jax.sharding.get_abstract_mesh().manual_axes[0]


def _entries(inputs, rows_per_device, samples_per_device):
    """Decodes one device's input. Returns, for each entry, its row in the whole stack, its sample,
    its gain, and whether it is real."""
    cores_per_device = utils.NUM_SC_PER_DEVICE_MAP["cpu"]
    cores = jax.lax.axis_size(_axis()) * cores_per_device
    pointers, ids, samples, gains = (part.reshape(cores_per_device, -1) for part in inputs)
    core = (jnp.arange(ids.shape[1])[None, :, None] >= pointers[:, None, :cores]).sum(-1)
    real = (core < cores) & (ids != _PADDING_ID) & (ids >= 0)
    rows = core * (rows_per_device // cores_per_device) + ids
    samples += jnp.arange(cores_per_device)[:, None] * (samples_per_device // cores_per_device)
    return *(jnp.where(real, part, 0).ravel() for part in (rows, samples, gains)), real.ravel()


def _lookup(*operands, device_batch_size, **_):
    *inputs, _, table = operands
    rows, samples, gains, real = _entries(inputs, len(table), device_batch_size)
    whole = jax.lax.all_gather(table, _axis(), tiled=True)
    found = jnp.where(real[:, None], whole[rows] * gains[:, None], 0)
    return jnp.zeros((device_batch_size, table.shape[1])).at[samples].add(found)


def _gradient(inputs, table, of_activations):
    """Returns the gradient of this device's rows, and which of them were looked up."""
    rows, samples, gains, real = _entries(inputs, len(table), len(of_activations))
    sent = jnp.where(real[:, None], of_activations[samples] * gains[:, None], 0)
    height = len(table) * jax.lax.axis_size(_axis())
    total = jnp.zeros((height, table.shape[1])).at[rows].add(sent)
    hits = jnp.zeros((height, 1)).at[rows].add(real[:, None] * 1.0)
    gradient, hits = (jax.lax.psum_scatter(each, _axis(), tiled=True) for each in (total, hits))
    return gradient, hits > 0


def _adagrad(*operands, **_):
    *inputs, _, table, accumulator, of_activations, rate = operands
    gradient, hit = _gradient(inputs, table, of_activations)
    accumulator += gradient**2
    return jnp.where(hit, table - rate * gradient / jnp.sqrt(accumulator), table), accumulator


def _adam(*operands, **_):
    *inputs, _, table, momentum, velocity, of_activations, rate, beta1, beta2, epsilon = operands
    gradient, hit = _gradient(inputs, table, of_activations)
    new_momentum = momentum + (1 - beta1) * (gradient - momentum)
    new_velocity = velocity + (1 - beta2) * (gradient**2 - velocity)
    new_table = table - rate * new_momentum / (jnp.sqrt(new_velocity) + epsilon)
    pairs = (new_table, table), (new_momentum, momentum), (new_velocity, velocity)
    return tuple(jnp.where(hit, new, old) for new, old in pairs)
