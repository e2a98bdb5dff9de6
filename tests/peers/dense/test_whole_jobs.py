"""A job goes from PyTorch to JAX, to keras-rs and back, with the losses of one that never moved."""

import functools
import json
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import reshard
from tests.peers.dense import dlrm
from tests.peers.dense.jax_side import KerasRs, Linen, Nnx
from tests.peers.jax import keras_job
from tests.support import cpu_sparsecore
from tests.support.recipes import run_recipe
from tests.support.samples import ROOT

TO_KERAS = {"hidden.*": "hidden_*"}
FROM_KERAS = {"hidden_*": "hidden.*"}
RENAMED = {name: f"t_{name}" for name in dlrm.TABLES}


def same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


def cross(source, destination, into, allow=(), **flags):
    """Converts with no other warning, and checks the result by value."""
    flags |= {"into": into, "with_dense": True, "verify": True, "strict": True, "workers": 1}
    report = reshard.convert(source, destination, allow=["no-checksum", *allow], **flags)
    assert report.verification.ok
    return report


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with cpu_sparsecore.kernels():
        yield tmp_path_factory.mktemp("dense")


def run(folder, environment, side, *words):
    command = [ROOT / f".venv-{environment}/bin/python", "-m", f"tests.peers.dense.{side}"]
    variables = os.environ | {"KERAS_BACKEND": "tensorflow"}
    subprocess.run([*command, *words, folder / "out.json"], cwd=ROOT, check=True, env=variables)
    return json.loads((folder / "out.json").read_text())


@pytest.fixture(scope="module")
def unmoved(folder):
    return run(folder, "torch", "torch_side", "start", folder)


@pytest.fixture(scope="module")
def in_jax(folder, unmoved):
    """Returns the losses in JAX, and saves the job again."""

    @functools.cache
    def train(optimizer):
        job = Nnx(optimizer)
        fresh = job.save(folder / f"fresh_jax_{optimizer}")
        # Only the distributed checkpoint names the parameters of its optimizer.
        source = folder / (optimizer if optimizer == "adagrad" else f"{optimizer}.pt")
        moved = folder / f"to_jax_{optimizer}"
        cross(source, moved, fresh, rename="t_*=*", dense="head=out")
        losses = job.load(moved).train(dlrm.steps(1))
        job.save(folder / f"jax_{optimizer}")
        return losses

    return train


@pytest.fixture(scope="module")
def in_keras(folder, in_jax):
    """Returns the job in keras-rs and its losses, and saves it again."""

    @functools.cache
    def train(optimizer):
        in_jax(optimizer)
        job, layouts = KerasRs(optimizer), folder / "layouts.pbtxt"
        job.model.save_weights(fresh := folder / f"fresh_{optimizer}.weights.h5")
        layouts.unlink(missing_ok=True)
        reshard.export_layouts(job.model.embedding, layouts)
        moved, dense = folder / f"to_{optimizer}.weights.h5", TO_KERAS | {"out": "head"}
        cross(folder / f"jax_{optimizer}", moved, fresh, layouts=layouts, dense=dense)
        losses = job.load(moved).train(dlrm.steps(2))
        job.model.save_weights(folder / f"{optimizer}.weights.h5")
        return job, losses

    return train


@pytest.fixture(scope="module")
def in_tensorflow(folder):
    """Returns the predictions of a job that has trained in TensorFlow, and its tables' keys."""
    predictions = run(folder, "dev", "keras_side", "start", folder / "tf")
    stored = reshard.open(folder / "tf/ckpt").tensors
    keys = {
        name: next(key for key in stored if "_trainable" in key and stored[key].shape == shape)
        for name, shape in dlrm.TABLES.items()
    }
    return predictions, keys


@pytest.fixture(scope="module")
def back_in_pytorch(folder, in_keras, in_tensorflow):
    tasks, flags = {}, {"rename": RENAMED, "dense": FROM_KERAS}

    def bring(name, optimizer, source, ending, /, **more):
        path = folder / f"back_{name}{ending}"
        cross(folder / source, path, folder / f"fresh_{optimizer}{ending}", **flags, **more)
        tasks[name] = optimizer, str(path)

    described = {"source_layouts": folder / "layouts.pbtxt"}
    for optimizer in dlrm.OPTIMIZERS:
        in_keras(optimizer)
        bring(optimizer, optimizer, f"{optimizer}.weights.h5", ".pt", **described)
    keras_job.save(in_keras("adam")[0].model, folder / "keras_orbax", "callback")
    bring("orbax", "adam", "keras_orbax", "", **described)
    # TensorFlow's tables had Adam, so they bring no slots, and no count of steps either.
    fresh_slots = {"optimizer": "adagrad", "allow": ["counter-stayed"]}
    bring("tf", "adam", "tf/ckpt", ".pt", table=in_tensorflow[1], **fresh_slots)

    recipe = folder / "recipe"
    shutil.copytree(folder / "adam", recipe / "gpu/step_900")
    shutil.copytree(folder / "fresh_jax_adam", recipe / "fresh_job")
    shutil.copy(folder / "fresh_adam.pt", recipe / "old_server.pt")
    run_recipe("Move a whole job from GPUs to TPUs, and back to serve", recipe)
    tasks["recipe"] = "adam", str(recipe / "server.pt")
    return run(folder, "torch", "torch_side", "resume", json.dumps(tasks))


@pytest.mark.parametrize("optimizer", dlrm.OPTIMIZERS)
def test_from_pytorch_to_jax(unmoved, in_jax, optimizer):
    same(in_jax(optimizer), unmoved[optimizer]["losses"][1])


@pytest.mark.parametrize("optimizer", dlrm.OPTIMIZERS)
def test_from_jax_to_keras_rs(unmoved, in_keras, optimizer):
    _, losses = in_keras(optimizer)
    same(losses, unmoved[optimizer]["losses"][2])


@pytest.mark.parametrize("name", [*dlrm.OPTIMIZERS, "orbax"])
def test_from_keras_rs_to_pytorch(unmoved, back_in_pytorch, name):
    same(back_in_pytorch[name]["losses"], unmoved.get(name, unmoved["adam"])["losses"][3])
    assert back_in_pytorch[name]["step"] == 3 * dlrm.STEPS_IN_EACH


def test_from_tensorflow_to_pytorch(in_tensorflow, back_in_pytorch):
    same(back_in_pytorch["tf"]["predictions"], in_tensorflow[0])


def test_from_pytorch_to_tensorflow(folder, unmoved, in_tensorflow):
    flags = {"rename": "t_*=*", "key": in_tensorflow[1], "optimizer": "adam", "dense": TO_KERAS}
    cross(folder / "adam", folder / "to_tf/ckpt", folder / "tf/ckpt", **flags)
    same(
        run(folder, "dev", "keras_side", "resume", folder / "to_tf"), unmoved["adam"]["predictions"]
    )


def test_the_recipe(unmoved, back_in_pytorch):
    same(back_in_pytorch["recipe"]["predictions"], unmoved["adam"]["predictions"])


def test_into_linen_with_the_drafted_flags(folder, unmoved, tmp_path):
    job, source = Linen("adam"), folder / "adam"
    flags = {"rename": "t_*=*", "key": "default/params.{table}.embedding"}
    fresh = job.save(tmp_path / "fresh")
    first = reshard.convert(source, tmp_path / "1", into=fresh, with_dense=True, **flags)
    (warning,) = (remark for remark in first.remarks if remark.code == "dense-unfilled")
    drafted = re.findall("^--dense (.*)", warning.message, re.MULTILINE)
    assert drafted == ["hidden.0=Dense_0", "hidden.1=Dense_1"]
    cross(source, tmp_path / "2", fresh, dense=drafted, **flags)
    same(job.load(tmp_path / "2").predict(), unmoved["adam"]["predictions"])
    same(job.train(dlrm.steps(1)), unmoved["adam"]["losses"][1])
    assert job.state.step == 2 * dlrm.STEPS_IN_EACH
    flags |= {"into": fresh, "with_dense": True, "dense": drafted}
    assert reshard.verify(source, tmp_path / "2", **flags).ok
    assert not reshard.verify(source, tmp_path / "1", **flags).ok
