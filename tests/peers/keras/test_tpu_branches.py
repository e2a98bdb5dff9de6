"""The branches that only a TPU takes, forced on CPU devices, and the memory of each device."""

import contextlib

import pytest

# It chooses Keras's backend, so it comes first.
from tests.peers.keras.job import Job, values_of  # isort: skip

import jax

import reshard
from reshard.adapter.keras_rs import restore_model
from tests.peers.keras.checks import assert_equal_models
from tests.support import cpu_sparsecore
from tests.support.device_memory import peak_while_placing
from tests.support.values import assert_same


@pytest.fixture(autouse=True)
def tpu_formats():
    with cpu_sparsecore.tpu_formats():
        yield


@pytest.mark.parametrize("in_mesh", [False, True])
def test_both_restores_work_in_any_mesh_context(source, in_mesh):
    whole, tables = Job(8, 2).model(), Job(8, 2).model()
    mesh = jax.sharding.Mesh(jax.devices()[:8], ("batch",))
    with jax.set_mesh(mesh) if in_mesh else contextlib.nullcontext():
        restore_model(whole, source.archive, source_layouts=source.topology)
        reshard.restore_tables(tables.embedding, source.archive, source_layouts=source.topology)
    assert_equal_models(whole, source.model)
    assert_same(values_of(tables), source.values)


def test_a_device_holds_at_most_one_further_shard(source):
    """Keras copies each value into the variable's own layout."""
    model = Job(8, 2).model()
    own, peak = peak_while_placing(
        lambda: restore_model(model, source.archive, source_layouts=source.topology)
    )
    largest = max(variable.value.nbytes for variable in model.embedding.variables)
    assert own <= peak <= own + largest // 8
