"""The branches that only a TPU takes, forced on CPU devices, and the memory of each device."""

import contextlib

import jax
import pytest
from flax import nnx
from jax.sharding import AxisType

import reshard
from reshard.adapter.jax import load_tables, restore_checkpoint, restore_state
from tests.peers.jax.checks import assert_trees_equal
from tests.peers.jax.job import TABLES, Job, stacks_of
from tests.support import cpu_sparsecore
from tests.support.device_memory import peak_while_placing
from tests.support.values import assert_same

TARGET = Job(8, 2, TABLES | {"zip": (90, 8)}, deviation=1)


@pytest.fixture(autouse=True)
def tpu_formats():
    with cpu_sparsecore.tpu_formats():
        yield


def whole_job(folder, model, optimizer):
    restore_checkpoint(folder, model, optimizer)
    return stacks_of(model)


def whole_state(folder, model, _):
    state = restore_state(folder, nnx.state(model), TARGET.features(), item="model")
    return state["embedding_layer"]["embedding_table"].get_value()


def one_layer(folder, model, _):
    reshard.restore_tables(model.embedding_layer, folder)
    return stacks_of(model)


def only_arrays(folder, *_):
    return load_tables(TARGET.features(), folder, TARGET.mesh())


@pytest.mark.parametrize("axis_type", [None, AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("restore", [whole_job, whole_state, one_layer, only_arrays])
def test_each_restore_gives_sparsecores_layout_in_any_mesh_context(source, restore, axis_type):
    job = TARGET.build()
    mesh = axis_type and TARGET.mesh().update(axis_types=(axis_type,))
    with jax.set_mesh(mesh) if mesh else contextlib.nullcontext():
        stacks = restore(source.folder, *job)
    values = TARGET.values_of(stacks)
    assert 0.7 < values["zip"]["parameters"][70:].std() < 1.3
    values["zip"] = {slot: cells[:70] for slot, cells in values["zip"].items()}
    assert_same(values, source.values)
    assert {array.format.layout for array in jax.tree.leaves(stacks)} == {
        cpu_sparsecore.TABLE_LAYOUT
    }


def test_a_job_that_was_built_inside_its_mesh(source):
    with jax.set_mesh(Job(8, 2).mesh()):
        model, optimizer = Job(8, 2).build(seed=99)
        before = model.dense.kernel.get_value().sharding
        restore_checkpoint(source.folder, model, optimizer)
        assert model.dense.kernel.get_value().sharding == before
    assert_same(Job(8, 2).values_of(stacks_of(model)), source.values)
    assert_trees_equal(nnx.state(optimizer), nnx.state(source.state[1]))


def test_new_rows_are_made_on_a_device_where_the_job_has_no_cpu_backend(source, monkeypatch):
    expected, real = only_arrays(source.folder), jax.local_devices

    def local_devices(*arguments, backend=None):
        if backend:
            raise RuntimeError(f"Unknown backend {backend}")
        return real(*arguments)

    monkeypatch.setattr(jax, "local_devices", local_devices)
    assert_trees_equal(only_arrays(source.folder), expected)


@pytest.mark.parametrize("restore", [whole_job, one_layer])
def test_no_variable_is_on_a_device_twice(source, restore):
    """So the one further shard that a TPU needs to change a shard's layout is all that is added."""
    job = TARGET.but(optimizer="adam").build()
    own, peak = peak_while_placing(lambda: restore(source.folder, *job))
    assert peak == own


def test_an_array_that_the_job_still_uses_elsewhere_is_not_freed(source):
    model, optimizer = TARGET.filled()
    kept = stacks_of(model)
    expected = TARGET.values_of(kept)
    restore_checkpoint(source.folder, model, optimizer)
    assert_same(TARGET.values_of(kept), expected)
