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


def random_ids(rng, shape, rows):
    """Ids of any skew, from even to one hot id, where each sample is padded with -1 at its end."""
    ids = rng.zipf(rng.choice([1.05, 1.3, 3]), shape) + rng.integers(rows)
    if rng.random() < 0.4:
        ids = rng.integers(rows, size=shape)
    lengths = rng.integers(rng.choice([0, shape[-1]]), shape[-1] + 1, (*shape[:-1], 1))
    return np.where(np.arange(shape[-1]) < lengths, ids % rows, -1)


def random_slice(rng):
    """The devices, the cores of each, and the samples of each in a batch."""
    cores = int(rng.choice([2, 4]))
    return int(rng.choice([1, 2, 4, 8, 16])), cores, cores * int(rng.choice([1, 2, 3, 8, 16]))
