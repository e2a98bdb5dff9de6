"""The library's part in the JAX benchmark, run by the Python of .venv-jax."""

import sys

import numpy as np


def write(folder: str, size: int) -> None:
    """Four stacked Adagrad tables on 8 devices. Every row looks trained."""
    from tests.peers.jax.job import Job

    def cells(shape: tuple[int, int], label: str) -> np.ndarray:
        drawn = generator.standard_normal(shape, np.float32)
        return drawn / 8 if label.endswith("parameters") else 0.1 + drawn**2

    generator = np.random.default_rng(0)
    tables = {f"t{index}": (size // (2 * 4 * 64 * 4), 64) for index in range(4)}
    Job(8, 4, tables, batch=1024).save(folder, cells=cells)


def convert(source: str, target: str) -> None:
    """On one CPU device, as the library's own offline converter runs."""
    from jax_tpu_embedding.sparsecore.lib.flax.nnx import checkpoint_utils

    checkpoint_utils.convert_cross_topology_checkpoint(
        input_checkpoint_path=source,
        output_checkpoint_path=target,
        target_topology=checkpoint_utils.TargetTopology(16, 4),
    )


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write(sys.argv[2], int(sys.argv[3]))
    else:
        convert(*sys.argv[2:])
