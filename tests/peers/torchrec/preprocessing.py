"""Applies our limits to TorchRec's real input preprocessor, for seeded random slices and ids.

    python -m tests.peers.torchrec.preprocessing FOLDER CASES

TorchRec ships the preprocessor's Python half, which stacks tables and packs sequences, but not its
compiled half. So what it would hand to that half goes to FOLDER/cases.pickle, for another to run.
"""

import os
import pickle
import sys
from pathlib import Path

os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")

import numpy as np
import torch
import torchrec

import reshard
from tests.peers.torch.torchrec_job import on_ranks
from tests.peers.torchrec.tpu_job import TpuJob
from tests.support.ids import random_ids, random_slice

# isort: split
from torchrec.experimental.torch_tpu import SparseCoreEmbeddingConfig
from torchrec.experimental.torch_tpu.datasets import input_preprocessing

TABLES = {"item": (1300, 8), "user": (5000, 8), "wide": (333, 12), "zip": (70, 8)}
LENGTH = 12
BATCHES = 2


class Backend:
    """Keeps what the compiled half is given."""

    def __init__(self, stacks, *_):
        self.stacks, self.inputs = stacks, []
        Backend.latest = self

    def preprocess(self, ids, offsets):
        self.inputs.append(
            {
                name: [
                    (a.tolist(), b.tolist()) for a, b in zip(ids[name], offsets[name], strict=True)
                ]
                for name in ids
            }
        )
        return {}


def configs(is_sequence):
    kind = torchrec.EmbeddingConfig if is_sequence else torchrec.EmbeddingBagConfig
    return [
        SparseCoreEmbeddingConfig(
            kind(rows, width, name=name, feature_names=[name]),
            max_seq_len=LENGTH if is_sequence else None,
        )
        for name, (rows, width) in TABLES.items()
    ]


def run_case(seed, folder):
    """A sequence is told by the shape of its ids, or by the checkpoint alone."""
    rng, way = np.random.default_rng(seed), ("pooled", "shape", "stored")[seed % 3]
    devices, cores, batch = random_slice(rng)
    ids = {
        name: random_ids(rng, (BATCHES * devices * batch, rng.choice([5, LENGTH])), rows)
        for name, (rows, _) in TABLES.items()
    }
    arrays = ids
    if way == "shape":
        arrays = {
            name: np.pad(each, [(0, 0), (0, LENGTH - each.shape[1])], constant_values=-1)[..., None]
            for name, each in ids.items()
        }
    np.savez(folder / "ids.npz", **arrays)
    size = {"devices": devices, "cores_per_device": cores, "batch_size": batch}
    source = folder / ("sequences" if way == "stored" else "pooled")
    (target,) = reshard.fit(source, ids=folder / "ids.npz", **size).targets
    tables = configs(is_sequence=way != "pooled")
    exec(target.config["torchrec"], {"tables": tables})
    preprocess = input_preprocessing.SparseCoreInputPreprocessor(
        tables, batch, devices, cores, auto_stack=True
    )
    for start in range(0, BATCHES * devices * batch, batch):
        own = [each[start : start + batch] for each in ids.values()]
        values = torch.tensor(np.concatenate([each[each >= 0] for each in own]))
        lengths = torch.tensor(np.concatenate([(each >= 0).sum(axis=1) for each in own]))
        preprocess(torchrec.KeyedJaggedTensor(list(ids), values, lengths=lengths))
    return {
        "devices": devices,
        "cores": cores,
        "stacks": Backend.latest.stacks,
        "inputs": Backend.latest.inputs,
        "observed": {stack.name: stack.max_ids_per_partition for stack in target.stacks},
    }


def main(folder, count):
    def save():
        TpuJob(TABLES).save(folder / "pooled")
        TpuJob(TABLES, sequence=LENGTH).save(folder / "sequences")

    on_ranks(1, save)
    input_preprocessing.pybind_input_preprocessing.SparseCorePreprocessorBackend = Backend
    cases = [run_case(seed, folder) for seed in range(count)]
    (folder / "cases.pickle").write_bytes(pickle.dumps((TABLES, cases)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
