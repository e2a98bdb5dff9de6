"""The job of the JAX restore benchmark, run by the Python of .venv-jax."""

import json
import re
import sys
import time
from pathlib import Path
from typing import Any


def _job(devices: int, size: int) -> Any:
    """The tables that `jax_side` writes."""
    from tests.peers.jax.job import Job

    tables = {f"t{index}": (size // (2 * 4 * 64 * 4), 64) for index in range(4)}
    return Job(devices, 4, tables, batch=1024)


def restore(source: str, size: str, way: str, repeats: str) -> None:
    """Prints the shortest time, and how far the first restore's peak rose above the built job."""
    import jax
    from jax_tpu_embedding.sparsecore.lib.flax.nnx import checkpoint_utils

    from reshard.adapter.jax import restore_checkpoint
    from tests.peers.jax.job import stacks_of

    job = _job(8 if way == "plain" else 16, int(size))
    model, optimizer = job.build()
    parts = {"model": model, "optimizer": optimizer}
    ways = {
        "ours": lambda: restore_checkpoint(source, **parts),
        "plain": lambda: checkpoint_utils.restore_checkpoint(input_checkpoint_path=source, **parts),
        "library": lambda: checkpoint_utils.restore_cross_topology_checkpoint(
            cross_topology_checkpoint_restore_path=source,
            target_feature_specs=job.features(),
            num_global_devices=job.devices,
            num_sc_per_device=job.cores,
            **parts,
        ),
    }
    jax.block_until_ready(stacks_of(model))
    before, seconds, peaks = _memory_mib("VmRSS"), [], []
    for _ in range(int(repeats)):
        started = time.perf_counter()
        ways[way]()
        jax.block_until_ready(stacks_of(model))
        seconds.append(time.perf_counter() - started)
        peaks.append(_memory_mib("VmHWM"))
    last_row = job.values_of(stacks_of(model))["t3"]["accumulators"][-1]
    assert (last_row > 0.1).any(), "The restore left the last row as it was."
    print(json.dumps({"seconds": min(seconds), "extra_mib": peaks[0] - before}))


def _memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


if __name__ == "__main__":
    restore(*sys.argv[1:])
