"""Writes the seeds of the fuzz tests with PyTorch: python -m tests.formats.keyed.make_fixture"""

import argparse
import collections
import json
import shutil
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed._shard import sharded_tensor, sharding_spec
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

from tests.peers.torch.torchrec_job import on_ranks

FOLDER, KEY = Path(__file__).parent / "fixture", "embeddings.t.weight"


def save_rank():
    rank, table = torch.distributed.get_rank(), torch.arange(10.0).reshape(5, 2)
    spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
    torch.save({KEY: sharded_tensor.ones(spec, 5, 2)}, FOLDER / f"ranks/rank{rank}.pt")
    state = {"t.weight": distribute_tensor(table, init_device_mesh("cpu", (2,)), [Shard(0)])}
    writer = dcp.HuggingFaceStorageWriter(str(FOLDER / "hf"), save_distributed=True)
    dcp.save(state, storage_writer=writer)


def save_job():
    model = torch.nn.ModuleDict(
        {"embeddings": torch.nn.ModuleDict({"t": torch.nn.Embedding(5, 2)})}
    )
    optimizer = torch.optim.Adagrad(model.named_parameters())
    extras = argparse.Namespace(seen={1}, last=collections.deque([torch.eye(2).to_sparse()]))
    job = {"model": model, "head": model.embeddings.t.weight, "optim": optimizer.state_dict()}
    torch.save(job | {"extras": extras}, FOLDER / "job.pt", pickle_protocol=4)


def save_set():
    homes = {key: f"pytorch_model-0000{n}-of-00002.bin" for n, key in enumerate([KEY, "bias"], 1)}
    for key, name in homes.items():
        torch.save({key: torch.ones(5, 2)}, FOLDER / "bins" / name)
    index = json.dumps({"metadata": {"total_size": 80}, "weight_map": homes})
    (FOLDER / "bins/pytorch_model.bin.index.json").write_text(index)


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    for name in ("ranks", "bins"):
        (FOLDER / name).mkdir(parents=True)
    on_ranks(2, save_rank)
    save_job()
    save_set()
