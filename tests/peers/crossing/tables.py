"""The model that every framework builds: three tables that share a stack, and one that cannot."""

import numpy as np

TABLES = {"item": (100, 8), "user": (150, 5), "wide": (33, 12), "zip": (70, 8)}
TF_BATCH = 16


def save_npz(path, values):
    np.savez(path, **{f"{t}/{slot}": cells for t in values for slot, cells in values[t].items()})
