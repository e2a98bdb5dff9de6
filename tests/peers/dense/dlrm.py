"""The small DLRM that every framework builds, and its data.

Three tables, a small plain embedding and a linear layer with batch normalization feed `mix`. After
that come a layer normalization, two square layers and the head.
"""

import numpy as np

TABLES = {"item": (100, 8), "user": (150, 8), "zip": (70, 8)}
PLACES, FEATURES, HIDDEN, BATCH = 8, 3, 16, 96
"""The embedding of the places is square, and yet must not be transposed."""
MIXED = 8 * (len(TABLES) + 2)
OPTIMIZERS = ("adam", "adagrad", "momentum")
RATE, TABLE_RATE, EPSILON, NORM_EPSILON = 0.02, 0.5, 1e-12, 1e-5
STEPS_IN_EACH = 3


def batch(step):
    """Returns two ids of each table for each sample, the places, the features and the labels."""
    rng = np.random.default_rng(step)
    ids = {name: rng.integers(0, rows, (BATCH, 2), np.int32) for name, (rows, _) in TABLES.items()}
    features = rng.normal(size=(BATCH, FEATURES)).astype(np.float32)
    return ids, rng.integers(0, PLACES, BATCH, np.int32), features, np.sin(features.sum(axis=1))


def steps(leg):
    """Returns the steps that the job takes in the framework that it reaches after `leg` moves."""
    return range(leg * STEPS_IN_EACH, (leg + 1) * STEPS_IN_EACH)
