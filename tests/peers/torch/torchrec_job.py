"""A real sharded EmbeddingBagCollection on several Gloo ranks. Imports nothing of ours."""

import pickle
import tempfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

from tests.peers.torch.tables import SHAPES, bags

KEY = "model.ebc.embedding_bags.{table}.weight"
_OPTIMIZERS = {
    "sgd": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    # FBGEMM has no Adam for CPUs, so two Adagrad states stand in for its two moments.
    "adam": EmbOptimType.EXACT_ADAGRAD,
    "rowwise": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}
_SLOTS = {
    "adagrad": {"momentum1": "accumulators"},
    "adam": {"momentum1": "momenta", "exp_avg_sq": "velocities"},
}


def on_ranks(count, work):
    """Calls `work()` on each rank, and gives their results."""
    with tempfile.TemporaryDirectory() as folder:

        def main(rank):
            store = f"file://{folder}/store"
            dist.init_process_group("gloo", init_method=store, rank=rank, world_size=count)
            Path(folder, str(rank)).write_bytes(pickle.dumps(work()))
            dist.barrier()
            dist.destroy_process_group()

        torch.multiprocessing.start_processes(main, nprocs=count, start_method="fork")
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(count)]


@dataclass
class Job:
    """Built on each rank. `sharding` gives table, row or column for the tables, in order."""

    optimizer: str = "adagrad"
    sharding: tuple = ("row", "column", "table", "column")
    half: tuple = ()
    model: DistributedModelParallel = field(init=False)

    def __post_init__(self):
        configs = [
            torchrec.EmbeddingBagConfig(
                name=name,
                num_embeddings=rows,
                embedding_dim=width,
                feature_names=[name],
                pooling=torchrec.PoolingType.SUM,
                data_type=torchrec.DataType.FP16 if name in self.half else torchrec.DataType.FP32,
            )
            for name, (rows, width) in SHAPES.items()
        ]
        module, size = torch.nn.Module(), dist.get_world_size()
        module.ebc = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
        module.dense = torch.nn.Linear(3, 2)
        sharder = EmbeddingBagCollectionSharder({"optimizer": _OPTIMIZERS[self.optimizer]})
        ways = {
            "row": sharding_plan.row_wise(compute_kernel="fused"),
            "column": sharding_plan.column_wise(ranks=[size - 1, 0], compute_kernel="fused"),
            "table": sharding_plan.table_wise(rank=size - 1, compute_kernel="fused"),
        }
        plan = sharding_plan.construct_module_sharding_plan(
            module.ebc,
            {name: ways[way] for name, way in zip(SHAPES, self.sharding, strict=True)},
            sharder=sharder,
            local_size=size,
            world_size=size,
            device_type="cpu",
        )
        self.model = DistributedModelParallel(
            module,
            device=torch.device("cpu"),
            plan=ShardingPlan({"ebc": plan}),
            sharders=[sharder],
            init_data_parallel=False,
        )
        self._twin = Job("adagrad", self.sharding) if self.optimizer == "adam" else None

    def state(self):
        optim = self.model.fused_optimizer.state_dict()
        if self._twin:
            second = self._twin.state()["optim"]["state"]
            optim["state"] = {
                key: state
                | {n.replace("momentum1", "exp_avg_sq"): t for n, t in second[key].items()}
                for key, state in optim["state"].items()
            }
        return {"model": self.model.state_dict(), "optim": optim}

    def _tensors(self):
        state = self.state()
        for table in SHAPES:
            key = f"ebc.embedding_bags.{table}.weight"
            yield table, "parameters", state["model"][key]
            for name, tensor in state["optim"]["state"].get(key, {}).items():
                if slot := _SLOTS.get(self.optimizer, {}).get(name.rpartition(".")[2]):
                    yield table, slot, tensor

    def fill(self, seed=0):
        """Makes all cells differ, but for one zero in each slot. Gives the values."""
        for table, slot, tensor in self._tensors():
            shape, start = SHAPES[table], zlib.crc32(f"{seed}{table}{slot}".encode())
            bits = np.arange(shape[0] * shape[1]).reshape(shape)
            if tensor.dtype == torch.float16:
                cells = (0x2000 + start % 0x1000 + bits).astype(np.uint16).view(np.float16)
            else:
                cells = (0x30000000 + start % 0x10000000 + bits).astype(np.uint32).view(np.float32)
            cells[3, 2] *= slot == "parameters"
            for box, shard in _local_shards(tensor):
                shard.detach().copy_(torch.from_numpy(cells[box]))
        return self.values()

    def values(self):
        ours = [
            (table, slot, box, shard.detach().numpy())
            for table, slot, tensor in self._tensors()
            for box, shard in _local_shards(tensor)
        ]
        gathered, values = [None] * dist.get_world_size(), {}
        dist.all_gather_object(gathered, ours)
        for table, slot, box, shard in (found for rank in gathered for found in rank):
            empty = np.full(SHAPES[table], np.nan, shard.dtype)
            values.setdefault(table, {}).setdefault(slot, empty)[box] = shard
        return values

    def pooled(self):
        ids = torch.tensor([bags(table) for table in SHAPES]).flatten()
        lengths = torch.full((len(ids) // 2,), 2)
        features = torchrec.KeyedJaggedTensor.from_lengths_sync(list(SHAPES), ids, lengths)
        with torch.no_grad():
            pooled = self.model.module.ebc(features).wait()
        return {table: pooled[table].numpy() for table in SHAPES}


def _local_shards(tensor):
    assert isinstance(tensor, ShardedTensor)
    for shard in tensor.local_shards():
        box = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        yield tuple(slice(start, start + size) for start, size in box), shard.tensor


def weights(values):
    return {table: {"parameters": slots["parameters"]} for table, slots in values.items()}
