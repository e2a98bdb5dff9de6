"""How each real framework saves and loads. None of this uses our code.

JAX and keras-rs run in this process. TensorFlow and TorchRec run in their own environments, once
to save and once to load everything.
"""

import subprocess

import keras
import orbax.checkpoint as ocp
from flax import nnx

from tests.peers.crossing.tables import TABLES, save_npz
from tests.peers.jax import job as jax_job
from tests.peers.keras import job as keras_job
from tests.support.samples import ROOT
from tests.support.values import load_npz


class InAnotherPython:
    def __init__(self, environment, module):
        self._command = [ROOT / f".venv-{environment}/bin/python", "-m", module]

    def _run(self, action, topology, paths):
        values = {
            name: {
                slot: keras_job.distinct(shape, f"{self._command[-1]}/{name}/{slot}")
                for slot in ("parameters", "accumulators")
            }
            for name, shape in TABLES.items()
        }
        paths[0].parent.mkdir(exist_ok=True)
        save_npz(file := paths[0].with_name("values.npz"), values)
        words = [*self._command, action, file, *map(str, topology), *paths]
        subprocess.run(words, cwd=ROOT, check=True)
        return values

    def save(self, topology, path):
        return self._run("save", topology, [path])

    def load(self, topology, paths):
        self._run("load", topology, paths)
        return [load_npz(f"{path}.npz") for path in paths]


class JaxTpuEmbedding:
    def save(self, topology, path):
        job = jax_job.Job(*topology, TABLES)
        model, _ = job.save(path)
        return job.values_of(jax_job.stacks_of(model))

    def load(self, topology, paths):
        job = jax_job.Job(*topology, TABLES)
        return [job.values_of(jax_job.stacks_of(self._restore(job, path))) for path in paths]

    def _restore(self, job, path):
        if any(path.glob("*/optimizer")):
            return job.restore(path)[0]
        # Only tables come from another framework.
        model, _ = job.build()
        del model.dense
        with ocp.CheckpointManager(path) as manager:
            wanted = ocp.args.Composite(model=ocp.args.StandardRestore(nnx.state(model)))
            nnx.update(model, manager.restore(manager.latest_step(), args=wanted)["model"])
        return model


class KerasRs:
    def save(self, topology, path):
        model = keras_job.Job(*topology, TABLES).filled()
        path.parent.mkdir(exist_ok=True)
        model.save(path)
        return keras_job.values_of(model)

    def load(self, topology, paths):
        return [self._load(keras_job.Job(*topology, TABLES), path) for path in paths]

    def _load(self, job, path):
        model = keras.Model()
        model.embedding, model.built = job.model().embedding, True
        model.load_weights(path)
        return keras_job.values_of(model)


FRAMEWORKS = {
    "tensorflow": InAnotherPython("dev", "tests.peers.crossing.tf_side"),
    "jax-tpu-embedding": JaxTpuEmbedding(),
    "keras-rs": KerasRs(),
    "torchrec": InAnotherPython("torch", "tests.peers.torchrec.side"),
}
