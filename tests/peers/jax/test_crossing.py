"""Between JAX and stock TensorFlow, which runs in a process and an environment of its own."""

import subprocess

import orbax.checkpoint as ocp
import pytest
from flax import nnx

import reshard
from tests.peers.jax.checks import assert_restores, stored_spec
from tests.peers.jax.job import TABLES, Job, stacks_of
from tests.support.samples import ROOT
from tests.support.values import assert_same, load_npz


@pytest.fixture(scope="module")
def crossed(source, tmp_path_factory):
    folder = tmp_path_factory.mktemp("crossed")
    report = reshard.convert(source.folder, folder / "from_jax/ckpt", format="tf", to="v6e-8")
    command = [ROOT / ".venv-dev/bin/python", "-m", "tests.peers.jax.tf_side", folder]
    subprocess.run(command, cwd=ROOT, check=True)
    return folder, report


def test_stock_tensorflow_restores_what_came_from_jax(source, crossed):
    folder, report = crossed
    assert_same(load_npz(folder / "restored.npz"), source.values)
    assert any("Left behind" in change and "dense.kernel" in change for change in report.changes)


def test_into_a_checkpoint_of_the_jax_job(save, crossed, tmp_path):
    folder, _ = crossed
    tables = TABLES | {"extra": (20, 8)}
    host = save(Job(6, 2, tables, "adam", rotation=1), step=2, seed=5)
    report = reshard.convert(folder / "from_tf", tmp_path, into=host.folder, verify=True)
    assert report.verification.ok
    values = load_npz(folder / "saved.npz") | {"extra": host.values["extra"]}
    assert_restores(host.job, tmp_path, values, host.state)
    assert stored_spec(tmp_path / "2") == host.job.spec()


def test_the_tables_alone_load_into_the_layer(crossed, tmp_path):
    folder, _ = crossed
    reshard.convert(folder / "from_tf", tmp_path, format="orbax", to="v6e-16", step=5)
    job = Job(16, 2, dict(sorted(TABLES.items())), "adam")
    model, _ = job.build()
    del model.dense
    with ocp.CheckpointManager(tmp_path) as manager:
        wanted = ocp.args.Composite(model=ocp.args.StandardRestore(nnx.state(model)))
        nnx.update(model, manager.restore(manager.latest_step(), args=wanted)["model"])
    assert_same(job.values_of(stacks_of(model)), load_npz(folder / "saved.npz"))

    def places(spec):
        return [
            (
                s.stack_name,
                s.stack_vocab_size,
                t.table_name,
                t.row_offset_in_shard,
                t.shard_rotation,
            )
            for s in spec.stacked_table_specs
            for t in s.table_specs
        ]

    assert sorted(places(stored_spec(tmp_path / "5"))) == sorted(places(job.spec()))
