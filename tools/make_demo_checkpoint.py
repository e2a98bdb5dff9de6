"""Has the real TPUEmbeddingV2 write the demo's checkpoint again.

Usage: tools/setup dev && .venv-dev/bin/python -m tools.make_demo_checkpoint
"""

from pathlib import Path

import tensorflow as tf

from tests.support.tf_job import Job

FOLDER = Path(__file__).resolve().parents[1] / "reshard/cli/demo_checkpoint"
TABLES = {"user": (300, 8), "item": (200, 8), "country": (40, 5), "query": (100, 16)}

if __name__ == "__main__":
    dense = tf.Variable(tf.reshape(tf.range(12.0), (3, 4)))
    job = Job(devices=4, cores=4, tables=TABLES, batch=64)
    job.save(FOLDER / "ckpt-1000", dense=dense, step=tf.Variable(1000))
