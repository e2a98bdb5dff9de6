import os
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

from tests.support.samples import ROOT
from tests.support.values import load_npz

os.environ.update(GLOO_SOCKET_IFNAME="lo", DS_ACCELERATOR="cpu", HF_HUB_OFFLINE="1")
# Ranks are forked, and a thread pool does not survive that.
os.environ.update(OMP_NUM_THREADS="1")


@pytest.fixture(scope="session")
def tensorflow():
    """Runs an action of tf_side.py in the environment that has TensorFlow."""

    def run(*words):
        command = [ROOT / ".venv-dev/bin/python", "-m", "tests.peers.torch.tf_side", *words]
        subprocess.run(command, cwd=ROOT, check=True, timeout=200)

    return run


@pytest.fixture(scope="session")
def sparsecore(tensorflow, tmp_path_factory):
    """Checkpoints of a real TPUEmbeddingV2, their values, and TensorFlow's pooled lookups."""
    folder = tmp_path_factory.mktemp("sparsecore")
    tensorflow("save", folder)
    saved = {
        name: SimpleNamespace(path=folder / name, values=load_npz(folder / f"{name}.npz"))
        for name in ("adagrad", "adam")
    }
    return SimpleNamespace(**saved, pooled=dict(np.load(folder / "pooled.npz")))
