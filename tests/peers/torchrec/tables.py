"""Logical tables in which all cells differ, and checkpoints that real jobs make of them."""

import zlib

import numpy as np
import torch.distributed.checkpoint as dcp

from tests.peers.torch.torchrec_job import on_ranks
from tests.peers.torchrec.tpu_job import TpuJob

# Not in name order, since TorchRec names a stack by one order and lays it out by the other.
SHAPES = {"zip": (70, 8), "user": (150, 5), "wide": (33, 12), "item": (100, 8)}
KEY = "model.ebc.embedding_bags.{table}.weight"
SLOTS = {"sgd": (), "adagrad": ("accumulators",), "adam": ("momenta", "velocities")}


def make_values(shapes=SHAPES, optimizer="adagrad", seed=0):
    def cells(table, slot):
        start = 0x30000000 + zlib.crc32(f"{seed}{table}{slot}".encode()) % 0x10000000
        bits = start + np.arange(np.prod(shapes[table]), dtype=np.uint32)
        return bits.view(np.float32).reshape(shapes[table])

    slots = ("parameters", *SLOTS[optimizer])
    return {table: {slot: cells(table, slot) for slot in slots} for table in shapes}


def save(path, ranks, shapes=SHAPES, marker="full", seed=0, **job):
    values = make_values(shapes, job.get("optimizer", "adagrad"), seed)
    on_ranks(ranks, lambda: TpuJob(shapes, **job).fill(values).save(path, marker))
    return values


def load(path, ranks, shapes=SHAPES, dense=True, planner=None, **job):
    """What a job holds after a plain `dcp.load`: its tables, and the rest that `summary` gives."""

    def work():
        model = TpuJob(shapes, **job, rate=0.5)
        state = model.state()
        if not dense:
            del state["dense_optim"], state["model"]["dense.weight"], state["model"]["dense.bias"]
        dcp.load(state, checkpoint_id=path, planner=planner and planner(model))
        return model.values(), summary(model)

    return on_ranks(ranks, work)[-1]


def summary(job):
    dense = job.model.dense.weight
    moments = job.dense_optimizer.state.get(dense, {}).get("exp_avg")
    return {
        "rates": {rate.item() for rate in job.collection.learning_rates.values()},
        "dense": dense.tolist(),
        "moments": None if moments is None else moments.tolist(),
    }


def trained_summary():
    """That of any job that `save` saved."""
    return summary(TpuJob(SHAPES).fill(make_values()))
