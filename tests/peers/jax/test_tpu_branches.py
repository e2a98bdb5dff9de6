"""The branches that only a TPU takes, forced on CPU devices, and the memory of each device."""

import contextlib

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.sharding import AxisType

import reshard
from reshard.adapter.jax import load_tables, restore_checkpoint, restore_state
from tests.peers.jax.checks import assert_trees_equal
from tests.peers.jax.job import TABLES, Job, distinct, stacks_of
from tests.support import cpu_sparsecore
from tests.support.device_memory import peak_while_placing
from tests.support.values import assert_same

TARGET = Job(8, 2, TABLES | {"zip": (90, 8)}, deviation=1)


@pytest.fixture(autouse=True)
def tpu_formats():
    with cpu_sparsecore.tpu_formats():
        yield


def whole_job(folder, model, optimizer, **keywords):
    restore_checkpoint(folder, model, optimizer, **keywords)
    return stacks_of(model)


def whole_state(folder, model, _, **keywords):
    state = restore_state(folder, nnx.state(model), TARGET.features(), item="model", **keywords)
    return state["embedding_layer"]["embedding_table"].get_value()


def one_layer(folder, model, _, **keywords):
    reshard.restore_tables(model.embedding_layer, folder, **keywords)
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


@pytest.mark.parametrize("fillers", [{}, {"init": "zeros"}])
@pytest.mark.parametrize("restore", [whole_job, whole_state, one_layer])
def test_one_table_is_rolled_back_and_the_others_stay(source, restore, fillers):
    job, after = TARGET.filled(cells=lambda shape, label: distinct(shape, f"later {label}")), []
    trained = TARGET.values_of(jax.tree.map(jnp.copy, stacks_of(job[0])))
    with jax.set_mesh(TARGET.mesh()):
        own, peak = peak_while_placing(
            lambda: after.append(restore(source.folder, *job, only="item", **fillers))
        )
    assert_same(TARGET.values_of(after[0]), trained | {"item": source.values["item"]})
    assert peak == own or restore is whole_state


def test_a_layer_takes_its_tables_from_two_checkpoints(source, tmp_path):
    model, _ = TARGET.but(tables=TABLES).build()
    for name, tables in (("first", ["user", "wide"]), ("second", ["item", "zip"])):
        reshard.convert(source.folder, tmp_path / name, to="v6e-4", only=tables)
        reshard.restore_tables(model.embedding_layer, tmp_path / name)
    assert_same(TARGET.but(tables=TABLES).values_of(stacks_of(model)), source.values)


def test_a_dropped_table_starts_afresh(source):
    model, _ = TARGET.filled()
    values = TARGET.values_of(one_layer(source.folder, model, None, drop="user"))
    assert 0.7 < values["user"]["parameters"].std() < 1.3
    assert (values["user"]["accumulators"] == jnp.float32(0.1)).all()


def test_an_array_that_the_job_still_uses_elsewhere_is_not_freed(source):
    model, optimizer = TARGET.filled()
    kept = stacks_of(model)
    expected = TARGET.values_of(kept)
    restore_checkpoint(source.folder, model, optimizer)
    assert_same(TARGET.values_of(kept), expected)
