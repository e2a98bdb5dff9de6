"""A table behind managed collisions as a safetensors file, for the tests that have no PyTorch.

tests/peers/torch/test_collisions.py holds the same code to real jobs.
"""

import json
import struct

import numpy as np

EMPTY = 2**63 - 1
WEIGHTS = "m._embedding_module.embedding_bags.t.weight"
PREFIX = "m._managed_collision_collection._managed_collision_modules.t."


def tensors_of(ids_by_rank, rows_per_rank=8, seed=0):
    """Returns the state of a job whose ranks have admitted these ids, each to a random row."""
    random, rows = np.random.default_rng(seed), rows_per_rank * len(ids_by_rank)
    raw_ids, mapping, edges = np.full(rows, EMPTY), np.arange(rows), np.full(1025, -1)
    for rank, ids in enumerate(ids_by_rank):
        first = rank * rows_per_rank
        raw_ids[first : first + len(ids)] = sorted(ids)
        random.shuffle(mapping[first : first + rows_per_rank - 1])
    edges[: len(ids_by_rank) + 1] = range(0, rows + 1, rows_per_rank)
    return {
        WEIGHTS: random.random((rows, 4), np.float32),
        f"{PREFIX}_mch_sorted_raw_ids": raw_ids,
        f"{PREFIX}_mch_remapped_ids_mapping": mapping,
        f"{PREFIX}_mch_counts": random.permutation(rows) + 1,
        f"{PREFIX}_current_iter_tensor": np.array([9]),
        f"{PREFIX}_output_segments_tensor": edges,
    }


def save(tensors, path):
    header, end = {}, 0
    for key, array in tensors.items():
        start, end, dtype = (
            end,
            end + array.nbytes,
            f"{array.dtype.kind.upper()}{8 * array.itemsize}",
        )
        header[key] = {"dtype": dtype, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    path.write_bytes(b"".join([struct.pack("<Q", len(text)), text, *map(bytes, tensors.values())]))
    return path


def by_id(tensors):
    """Returns each id's rank, vector and count."""
    names = ("_mch_sorted_raw_ids", "_mch_remapped_ids_mapping", "_mch_counts")
    edges = tensors[f"{PREFIX}_output_segments_tensor"]
    return {
        int(raw): (int(((edges > 0) & (edges <= row)).sum()), tensors[WEIGHTS][row].tolist(), count)
        for raw, row, count in zip(*(tensors[PREFIX + name] for name in names), strict=True)
        if raw != EMPTY
    }
