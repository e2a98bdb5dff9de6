"""Stock TensorFlow's part, run by the Python that has it: tf_side.py FOLDER.

Saves `from_tf/ckpt` and `saved.npz`. Restores `from_jax/ckpt` into `restored.npz`.
"""

import sys
from pathlib import Path

import numpy as np

from tests.support.tf_job import Job


def dump(path, values):
    np.savez(path, **{f"{t}/{slot}": cells for t in values for slot, cells in values[t].items()})


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    dump(folder / "saved.npz", Job(optimizer="adam").save(folder / "from_tf/ckpt", seed=3))
    dump(folder / "restored.npz", Job(8, 2, batch=96).restore(folder / "from_jax/ckpt"))
