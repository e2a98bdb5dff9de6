"""Writes or loads checkpoints with a real SparseCore collection, for suites in other environments.

    python -m tests.peers.torchrec.side save VALUES.npz DEVICES CORES CHECKPOINT
    python -m tests.peers.torchrec.side load VALUES.npz DEVICES CORES CHECKPOINT...

VALUES.npz has the keys TABLE/parameters and TABLE/accumulators. The job lists its tables by name,
stacks them automatically, and saves collection.state_dict(). `load` takes only the shapes
from VALUES.npz, and writes what it finds in each checkpoint to CHECKPOINT.npz.
"""

import os
import sys

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import numpy as np
import torch.distributed.checkpoint as dcp

from tests.peers.torch.torchrec_job import on_ranks
from tests.peers.torchrec.tpu_job import TpuJob
from tests.support.values import load_npz


def main(action, file, devices, cores, *paths):
    values = load_npz(file)
    shapes = {name: values[name]["parameters"].shape for name in sorted(values)}

    def save(path):
        job = TpuJob(shapes, int(cores)).fill(values)
        job.save(path, state=job.collection.state_dict())

    def load(path):
        job = TpuJob(shapes, int(cores))
        dcp.load(job.collection.state_dict(), checkpoint_id=path)
        return job.values()

    work = {"save": save, "load": load}[action]
    found = on_ranks(int(devices), lambda: [work(path) for path in paths])[0]
    for path, tables in zip(paths, found, strict=True):
        if tables:
            flat = {f"{t}/{s}": cells for t, slots in tables.items() for s, cells in slots.items()}
            np.savez(f"{path}.npz", **flat)


if __name__ == "__main__":
    main(*sys.argv[1:])
