"""TensorFlow's part: `save FOLDER`, or `restore OPTIMIZER PREFIX ...`. Values go to PREFIX.npz."""

import sys

import numpy as np
import tensorflow as tf

from tests.peers.torch.tables import SHAPES, bags
from tests.support import tf_job


def dump(values, prefix):
    flat = {f"{t}/{slot}": cells for t, slots in values.items() for slot, cells in slots.items()}
    np.savez(f"{prefix}.npz", **flat)


def save(folder):
    for optimizer in ("adam", "adagrad"):
        prefix = f"{folder}/{optimizer}"
        dump(tf_job.Job(3, 4, SHAPES, optimizer).save(prefix), prefix)
    serving = tf_job.Job(None, tables=SHAPES, optimizer=None, batch=3).embedding()
    tf.train.Checkpoint(embedding=serving).read(prefix).expect_partial()
    pooled = tf_job.build(serving)([tf.ragged.constant(bags(table)) for table in SHAPES])
    np.savez(f"{folder}/pooled.npz", **dict(zip(SHAPES, pooled, strict=True)))


def restore(*pairs):
    for optimizer, prefix in zip(pairs[::2], pairs[1::2], strict=True):
        dump(tf_job.Job(3, 4, SHAPES, optimizer).restore(prefix), prefix)


if __name__ == "__main__":
    {"save": save, "restore": restore}[sys.argv[1]](*sys.argv[2:])
