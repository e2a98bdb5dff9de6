"""Stock TensorFlow's part, run by the Python that has it.

    python -m tests.peers.crossing.tf_side save VALUES.npz DEVICES CORES CHECKPOINT
    python -m tests.peers.crossing.tf_side load VALUES.npz DEVICES CORES CHECKPOINT...

`load` takes only the shapes from VALUES.npz, and writes what it finds to CHECKPOINT.npz.
"""

import sys

import tensorflow as tf

from tests.peers.crossing.tables import TF_BATCH, save_npz
from tests.support.tf_job import Job, assign, build
from tests.support.values import load_npz


def main(action, file, devices, cores, *paths):
    values = load_npz(file)
    shapes = {name: values[name]["parameters"].shape for name in sorted(values)}
    job = Job(int(devices), int(cores), shapes, batch=TF_BATCH)
    for path in paths:
        if action == "save":
            assign(embedding := build(job.embedding()), values)
            tf.train.Checkpoint(embedding=embedding).write(path)
        else:
            save_npz(f"{path}.npz", job.restore(path))


if __name__ == "__main__":
    main(*sys.argv[1:])
