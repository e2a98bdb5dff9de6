"""Samples of ids as jobs see them: skewed, repeated within a sample, and of uneven lengths."""

import numpy as np


def skewed_ids(rng, samples, rows, most=4):
    """`[samples, most]`, with -1 for none."""
    ids = (rng.zipf(1.2, (samples, most)) + rng.integers(rows)) % rows
    ids[:, -1] = np.where(rng.random(samples) < 0.3, ids[:, 0], ids[:, -1])
    ids[rng.random(ids.shape) < 0.2] = -1
    return ids


def as_lists(ids):
    return [[id for id in sample if id >= 0] for sample in ids.tolist()]


def observed(target):
    """The two limits of each stack in one target of a report."""
    return {
        s.name: (s.max_ids_per_partition, s.max_unique_ids_per_partition) for s in target.stacks
    }
