"""A real TorchRec job with managed collisions, on Gloo ranks. Imports nothing of ours."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embedding import ManagedCollisionEmbeddingCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder
from torchrec.distributed.mc_modules import ManagedCollisionCollectionSharder
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_embedding_modules, mc_modules

from tests.peers.torch.torchrec_job import on_ranks

WIDTH, DEFAULT = 8, 2**63 - 1
# A batch divides among 1, 2, 3 and 4 ranks.
BATCH = 24
HASH_SIZES = {"user": DEFAULT, "item": 0, "ad": 4000}
_POLICIES = {
    "user": mc_modules.DistanceLFU_EvictionPolicy,
    "item": mc_modules.LFU_EvictionPolicy,
    "ad": mc_modules.LRU_EvictionPolicy,
}
_RANDOM = np.random.default_rng(0)
IDS = {
    "user": _RANDOM.integers(DEFAULT, size=40),
    "item": _RANDOM.choice(10**6, 40, replace=False) - 10**5,
    # Some lie beyond the hash size.
    "ad": _RANDOM.choice(4400, 40, replace=False),
}
# FBGEMM has no CPU kernel that zeroes the row-wise state of an evicted row. No test here fills a
# table, so each id gets a row whose state is still zero.
torch.library.impl("fbgemm::reset_weight_momentum", "CPU", lambda *_: None)


def draw(seed, steps=3):
    """Returns batches of ids. Each has an id once, so that updates add up in only one order."""
    random = np.random.default_rng(seed)
    return [{t: random.choice(ids, BATCH, False) for t, ids in IDS.items()} for _ in range(steps)]


def covering():
    """Returns batches that have every id between them."""
    return [
        {t: ids[part] for t, ids in IDS.items()} for part in (slice(BATCH), slice(-BATCH, None))
    ]


def collection(rows, device, pooled=True, names=None):
    names = names or {}
    config = torchrec.EmbeddingBagConfig if pooled else torchrec.EmbeddingConfig
    configs = [config(rows, WIDTH, names.get(t, t), feature_names=[t]) for t in IDS]
    modules = {
        names.get(t, t): mc_modules.MCHManagedCollisionModule(
            rows, torch.device(device), _POLICIES[t](), 1, input_hash_size=HASH_SIZES[t]
        )
        for t in IDS
    }
    collisions = mc_modules.ManagedCollisionCollection(modules, configs)
    if pooled:
        tables = torchrec.EmbeddingBagCollection(configs, device=torch.device(device))
        return mc_embedding_modules.ManagedCollisionEmbeddingBagCollection(tables, collisions)
    tables = torchrec.EmbeddingCollection(configs, device=torch.device(device))
    return mc_embedding_modules.ManagedCollisionEmbeddingCollection(tables, collisions)


def features(batch, part=slice(None)):
    ids = torch.tensor(np.concatenate([ids[part] for ids in batch.values()]))
    lengths = torch.ones(len(ids), dtype=torch.int32)
    return torchrec.KeyedJaggedTensor.from_lengths_sync(list(batch), ids, lengths)


@dataclass(frozen=True)
class Job:
    ranks: int
    rows: int = 101
    optimizer: EmbOptimType = EmbOptimType.EXACT_ROWWISE_ADAGRAD
    pooled: bool = True
    names: dict | None = None

    def but(self, **changes):
        return replace(self, **changes)

    def run(self, work):
        """Returns what `work` gives on the first rank, when called with that rank's `Running`."""
        return on_ranks(self.ranks, lambda: work(Running(self)))[0]


class Running:
    def __init__(self, job):
        torch.manual_seed(dist.get_rank())
        self._job, module, cpu = job, torch.nn.Module(), torch.device("cpu")
        module.sparse = collection(job.rows, "meta", job.pooled, job.names)
        module.dense = torch.nn.Linear(3, 2)
        fused = {"optimizer": job.optimizer, "learning_rate": 0.1}
        if job.pooled:
            outer, inner = (
                ManagedCollisionEmbeddingBagCollectionSharder,
                EmbeddingBagCollectionSharder,
            )
        else:
            outer, inner = ManagedCollisionEmbeddingCollectionSharder, EmbeddingCollectionSharder
        sharder = outer(inner(fused), ManagedCollisionCollectionSharder())
        self._names = {t: (job.names or {}).get(t, t) for t in IDS}
        ways = {
            name: sharding_plan.row_wise(compute_kernel="fused") for name in self._names.values()
        }
        sizes = {"local_size": job.ranks, "world_size": job.ranks, "device_type": "cpu"}
        plan = sharding_plan.construct_module_sharding_plan(module.sparse, ways, sharder, **sizes)
        self.model = DistributedModelParallel(
            module,
            device=cpu,
            plan=ShardingPlan({"sparse": plan}),
            sharders=[sharder],
            init_data_parallel=False,
        )
        # A rank would size its history by its first batch, and not count the ids beyond that.
        collisions = self.model.module.sparse._managed_collision_collection
        for each in collisions._managed_collision_modules.values():
            each._init_history_buffers(features(covering()[0]).to_dict())
        optim = self.model.fused_optimizer.state_dict()
        self.state = {"model": self.model.state_dict(), "optim": optim}

    def load(self, path):
        dcp.load(self.state, checkpoint_id=path)
        self.model.load_state_dict(self.model.state_dict())

    def save(self, path):
        dcp.save(self.state, checkpoint_id=path)

    def _look_up(self, batch):
        ours = features(batch, slice(dist.get_rank(), None, self._job.ranks))
        found = self.model.module.sparse(ours)[0].wait()
        return {t: found[t] if self._job.pooled else found[t].values() for t in IDS}

    def train(self, batches):
        """Returns each batch's loss for each table, over all ranks."""
        losses = []
        for batch in batches:
            found = self._look_up(batch).values()
            loss = torch.stack([(vectors * 3 + 1).sin().square().sum() for vectors in found])
            # TorchRec divides the gradients by the number of ranks.
            (loss.sum() * self._job.ranks).backward()
            dist.all_reduce(total := loss.detach().clone())
            losses.append(total.tolist())
        return np.array(losses)

    def vectors(self):
        """Returns what the model itself looks up for each id, without admitting any."""
        self.model.eval()
        with torch.no_grad():
            ours = {
                (t, int(raw)): vector.tolist()
                for batch in covering()
                for t, vectors in self._look_up(batch).items()
                for raw, vector in zip(
                    batch[t][dist.get_rank() :: self._job.ranks], vectors, strict=True
                )
            }
        self.model.train()
        return {key: vector for part in _from_all_ranks(ours) for key, vector in part.items()}

    def by_id(self):
        """Returns each id's vector as it is looked up, its optimizer's state and its counts."""
        vectors, found, model = self.vectors(), {}, self.model.state_dict()
        for table, name in self._names.items():
            prefix = f"sparse._managed_collision_collection._managed_collision_modules.{name}."
            own = {k.removeprefix(prefix): _whole(t) for k, t in model.items() if prefix in k}
            (state,) = (e for k, e in self.state["optim"]["state"].items() if f".{name}." in k)
            sums = _whole(state[f"{name}.momentum1"])
            counts = [own[k] for k in ("_mch_counts", "_mch_last_access_iter") if k in own]
            for entry, raw in enumerate(own["_mch_sorted_raw_ids"].tolist()):
                if raw != DEFAULT:
                    row = own["_mch_remapped_ids_mapping"][entry]
                    stored = sums[row].tolist(), [int(each[entry]) for each in counts]
                    found[table, raw] = vectors[table, raw], *stored
            found[table, "step"] = own["_current_iter_tensor"].tolist()
        return found


def _from_all_ranks(value):
    dist.all_gather_object(gathered := [None] * dist.get_world_size(), value)
    return gathered


def _whole(tensor):
    if not isinstance(tensor, ShardedTensor):
        return tensor.numpy()
    return np.concatenate(_from_all_ranks(tensor.local_shards()[0].tensor.detach().numpy()))
