"""Writes `fixture/` again, with the real libraries:

    tests/peers/jax/setup && .venv-jax/bin/python -m tests.formats.orbax.make_fixture

`manager/7` holds `expected.npz`, and `manager/8` its negation. `zarr3` is the model of step 7 with
no spec, no OCDBT and no manager. `keras` is a keras-rs model whose config lists its tables, and
`aggregated` a step as Orbax 0.4 wrote it, with a plain table.
"""

import shutil
from pathlib import Path

import numpy as np
import orbax.checkpoint as ocp
from flax import nnx
from orbax.checkpoint import msgpack_utils

from tests.peers.jax import keras_job
from tests.peers.jax.job import Job, distinct, stacks_of

FOLDER = Path(__file__).with_name("fixture")
JOB = Job(3, 2, {"user": (50, 5), "item": (40, 8), "zip": (7, 8), "wide": (9, 12)})
JOB = JOB.but(optimizers={"wide": "sgd"})


def write_keras():
    job = keras_job.KerasJob(3, 2, JOB.tables, listed=True)
    keras_job.save(job.filled(), FOLDER / "keras", "callback")


def write_aggregated():
    (FOLDER / "aggregated/5/default").mkdir(parents=True)
    tree = {"params": {"embedding": distinct((9, 12), "wide/parameters")}, "step": 5, "tags": ["a"]}
    (FOLDER / "aggregated/5/default/checkpoint").write_bytes(msgpack_utils.msgpack_serialize(tree))


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    model, _ = JOB.save(FOLDER / "manager", 7)
    JOB.save(FOLDER / "manager", 8, seed=1, cells=lambda shape, label: -distinct(shape, label))
    handler = ocp.PyTreeCheckpointHandler(use_zarr3=True, use_ocdbt=False)
    ocp.Checkpointer(handler).save(FOLDER / "zarr3", nnx.state(model))
    write_keras()
    write_aggregated()
    for marker in FOLDER.rglob("commit_success.txt"):
        marker.write_text(marker.read_text().partition(" to ")[0])  # The rest is a local path.
    values = JOB.values_of(stacks_of(model))
    arrays = {f"{table}/{slot}": cells for table in values for slot, cells in values[table].items()}
    np.savez_compressed(FOLDER / "expected.npz", **arrays)
