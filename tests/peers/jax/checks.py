import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx
from jax_tpu_embedding.sparsecore.lib.proto import embedding_spec_pb2

from tests.peers.jax.job import stacks_of
from tests.support.values import assert_same


def stored_spec(step):
    wanted = ocp.args.ProtoRestore(embedding_spec_pb2.EmbeddingSpecProto)
    return ocp.ProtoCheckpointHandler().restore(epath.Path(step) / "embedding_spec", args=wanted)


def assert_trees_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def assert_restores(job, folder, values, dense_from):
    """The library loads `folder` into the job's own model, with the rest as in `dense_from`."""
    model, optimizer = job.restore(folder)
    assert_same(job.values_of(stacks_of(model)), values)
    assert_trees_equal(nnx.state(model.dense), nnx.state(dense_from[0].dense))
    assert_trees_equal(nnx.state(optimizer), nnx.state(dense_from[1]))
    return model


def restore(path, tree):
    """Orbax loads the step into arrays like those of `tree`."""
    args = ocp.args.PyTreeRestore(tree, ocp.checkpoint_utils.construct_restore_args(tree))
    return ocp.PyTreeCheckpointer().restore(path, args=args)
