"""Writes a skewed sample of ids, or times jax-tpu-embedding's preprocessing of it."""

import json
import sys
import time

import numpy as np

from tools.benchmarks.analysis import CORES, DEVICES, IDS_PER_SAMPLE, PER_DEVICE, ROWS, TABLES

BATCH = DEVICES * PER_DEVICE
NAMES = [f"t{index}" for index in range(TABLES)]


def write(path: str, batches: int) -> None:
    rng, shape = np.random.default_rng(0), (batches * BATCH, IDS_PER_SAMPLE)
    np.savez(path, **{name: (ROWS ** rng.random(shape) - 1).astype(np.int32) for name in NAMES})


def preprocess(path: str, batches: int) -> None:
    from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

    def feature(name: str) -> embedding_spec.FeatureSpec:
        table = embedding_spec.TableSpec(
            name=name,
            vocabulary_size=ROWS,
            embedding_dim=8,
            initializer=np.zeros,
            optimizer=embedding_spec.SGDOptimizerSpec(),
            combiner="sum",
        )
        shapes = {"input_shape": (BATCH, IDS_PER_SAMPLE), "output_shape": (BATCH, 8)}
        return embedding_spec.FeatureSpec(name=name, table_spec=table, **shapes)

    features = [*map(feature, NAMES)]
    embedding.auto_stack_tables(features, DEVICES, CORES, lambda *_: 256, lambda *_: 256)
    with np.load(path) as arrays:
        ids = [np.split(arrays[name], batches) for name in NAMES]
    most, started = 0, time.perf_counter()
    for batch in zip(*ids, strict=True):
        _, stats = embedding.preprocess_sparse_dense_matmul_input(
            list(batch),
            None,
            features,
            DEVICES,
            DEVICES,
            num_sc_per_device=CORES,
            allow_id_dropping=True,
        )
        most = max(most, *(int(counts.max()) for counts in stats.max_ids_per_partition.values()))
    print(json.dumps([time.perf_counter() - started, most]))


if __name__ == "__main__":
    {"write": write, "preprocess": preprocess}[sys.argv[1]](sys.argv[2], int(sys.argv[3]))
