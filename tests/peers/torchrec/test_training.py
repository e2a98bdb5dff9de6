"""A TorchRec job off SparseCore trains, moves and trains on as one that never moved."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

import reshard
from reshard.adapter.torchrec import load
from tests.peers.torch.torchrec_job import on_ranks
from tests.support.training import (
    STEPS_AFTER,
    STEPS_BEFORE,
    Refresh,
    assert_other_losses,
    assert_same_losses,
    batches,
)

SHAPES = {"user": (150, 16), "item": (100, 16), "zip": (70, 8)}
SAMPLES = 48
REFRESH = Refresh("item", SHAPES["item"][0])
REFRESHED = SHAPES | {"item": (REFRESH.new_rows, 16)}
FOLLOW = {"item": "model.bias"}
OPTIMIZERS = {
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    # FBGEMM has no Adam for CPUs, so that job is not sharded, and PyTorch's Adam trains it.
    "adam": None,
}


class Ranker(torch.nn.Module):
    """Its bias goes by the ids of `item`. Only the tables are trained."""

    def __init__(self, shapes, device):
        super().__init__()
        configs = [
            torchrec.EmbeddingBagConfig(
                name=name, num_embeddings=rows, embedding_dim=width, feature_names=[name]
            )
            for name, (rows, width) in shapes.items()
        ]
        self.ebc = torchrec.EmbeddingBagCollection(configs, device=torch.device(device))
        self.register_buffer("bias", torch.randn(shapes["item"][0]))
        self.register_buffer("head", torch.randn(sum(width for _, width in shapes.values())))

    def forward(self, ids):
        values = torch.cat([each.flatten() for each in ids.values()])
        lengths = torch.full((len(values) // 2,), 2)
        pooled = self.ebc(torchrec.KeyedJaggedTensor.from_lengths_sync(list(ids), values, lengths))
        activations = torch.cat([pooled[name] for name in ids], dim=1)
        return activations.tanh() @ self.head + self.bias[ids["item"]].sum(1)


class Run:
    """Built on each rank. `item` is sharded by columns, and the others by rows and as a whole."""

    def __init__(self, optimizer, shapes=SHAPES, seed=99, column_shards=2):
        torch.manual_seed(seed)
        self.ranks, self.rank = dist.get_world_size(), dist.get_rank()
        if OPTIMIZERS[optimizer] is None:
            self.model = Ranker(shapes, "cpu")
            self.optimizer = torch.optim.Adam(self.model.parameters(), 0.05)
            return
        module = Ranker(shapes, "meta")
        settings = {"optimizer": OPTIMIZERS[optimizer], "learning_rate": 0.05, "eps": 1e-3}
        sharder = EmbeddingBagCollectionSharder(settings)
        ranks = [(self.ranks - 1 - shard) % self.ranks for shard in range(column_shards)]
        ways = {
            "user": sharding_plan.row_wise(compute_kernel="fused"),
            "item": sharding_plan.column_wise(ranks=ranks, compute_kernel="fused"),
            "zip": sharding_plan.table_wise(rank=self.ranks - 1, compute_kernel="fused"),
        }
        sizes = {"local_size": self.ranks, "world_size": self.ranks, "device_type": "cpu"}
        plan = sharding_plan.construct_module_sharding_plan(module.ebc, ways, sharder, **sizes)
        self.model = DistributedModelParallel(
            module,
            device=torch.device("cpu"),
            plan=ShardingPlan({"ebc": plan}),
            sharders=[sharder],
            init_data_parallel=False,
        )
        self.optimizer = self.model.fused_optimizer

    def state(self):
        if isinstance(self.optimizer, torch.optim.Adam):
            optim = get_optimizer_state_dict(self.model, self.optimizer)
        else:
            optim = self.optimizer.state_dict()
        return {"model": self.model.state_dict(), "optim": optim}

    def train(self, first, count, translate=lambda ids: ids):
        losses, is_fused = [], isinstance(self.model, DistributedModelParallel)
        ours = slice(self.rank, None, self.ranks) if is_fused else slice(None)
        for ids, labels in batches(SHAPES, SAMPLES, first, count):
            ids = {
                name: torch.from_numpy(each[ours]).long() for name, each in translate(ids).items()
            }
            # TorchRec averages the gradients of the ranks.
            loss = ((self.model(ids) - torch.from_numpy(labels[ours])) ** 2).mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            dist.all_reduce(loss := loss.detach())
            losses.append(loss.item() / self.ranks)
        return losses

    def train_on(self, translate=lambda ids: ids):
        return self.train(STEPS_BEFORE, STEPS_AFTER, translate)


@pytest.fixture(scope="module")
def unmoved(tmp_path_factory):
    """By optimizer: a checkpoint from two ranks, and the losses of the steps after it."""
    folder = tmp_path_factory.mktemp("runs")

    def work(optimizer):
        run, path = Run(optimizer, seed=0), folder / optimizer / f"step_{STEPS_BEFORE}"
        run.train(0, STEPS_BEFORE)
        dcp.save(run.state(), checkpoint_id=path)
        return path, run.train_on()

    return on_ranks(2, lambda: {optimizer: work(optimizer) for optimizer in OPTIMIZERS})[0]


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_on_other_ranks_offline_and_while_restoring(unmoved, optimizer, tmp_path):
    path, expected = unmoved[optimizer]
    edits = {"vocab": REFRESH.files(tmp_path), "follow": FOLLOW}
    reshard.convert(path, tmp_path / "out", **edits)

    def work():
        moved, converted, restored = (Run(optimizer, s) for s in (SHAPES, REFRESHED, REFRESHED))
        load(moved.state(), path, moved.model, strict=True)
        dcp.load(converted.state(), checkpoint_id=tmp_path / "out")
        load(restored.state(), path, restored.model, strict=True, edits_until=STEPS_BEFORE, **edits)
        return moved.train_on(), *(run.train_on(REFRESH.translate) for run in (converted, restored))

    for losses in on_ranks(3, work)[0]:
        assert_same_losses(losses, expected)


@pytest.mark.parametrize("optimizer", ["rowwise", "adam"])
def test_dropped_state_is_not_loaded(unmoved, optimizer, tmp_path):
    path, expected = unmoved[optimizer]
    edits = {"vocab": REFRESH.files(tmp_path), "follow": FOLLOW, "drop_slots": True}

    def work():
        run = Run(optimizer, REFRESHED)
        load(run.state(), path, run.model, **edits)
        return run.train_on(REFRESH.translate)

    losses = on_ranks(2, work)[0]
    assert_same_losses(losses[0], expected[0])
    assert_other_losses(losses[1:], expected[1:])


def test_a_bias_that_would_stay_behind_is_named(unmoved):
    path, _ = unmoved["rowwise"]

    def work():
        run = Run("rowwise")
        edits = {"row_map": {"item": np.arange(100)[::-1]}, "edits_until": STEPS_BEFORE}
        bias = run.model.module.bias.clone()
        with pytest.raises(reshard.RefusedError, match=r"'model\.bias'.*--follow"):
            load(run.state(), path, run.model, strict=True, **edits)
        assert torch.equal(run.model.module.bias, bias)

    on_ranks(2, work)


def test_row_wise_state_grows_and_goes_to_other_column_shards(unmoved):
    path, _ = unmoved["rowwise"]

    def moments(column_shards, rows):
        run = Run("rowwise", SHAPES | {"item": (rows, 16)}, column_shards=column_shards)
        report = load(run.state(), path, run.model, follow=FOLLOW)
        state = run.state()["optim"]["state"]["ebc.embedding_bags.item.weight"]["item.momentum1"]
        shards = sorted(state.local_shards(), key=lambda shard: shard.metadata.shard_offsets)
        codes = [remark.code for remark in report.remarks if remark.level == "warning"]
        return np.stack([shard.tensor for shard in shards]), codes

    (two, no_codes), (four, codes) = on_ranks(1, lambda: [moments(2, 100), moments(4, 107)])[0]
    assert (no_codes, codes) == ([], ["table-grown", "column-shards-differ"])
    assert (two[0] != two[1]).any()
    np.testing.assert_array_equal(four, np.pad(two[[0, 0, 1, 1]], ((0, 0), (0, 7))))


def test_a_rollback_of_one_table_takes_no_state_of_another(tmp_path):
    def work():
        run = Run("adam", seed=0)
        run.train(0, 2)
        dcp.save(run.state(), checkpoint_id=tmp_path / "step_2")
        weights = {name: bag.weight for name, bag in run.model.ebc.embedding_bags.items()}
        before = weights["zip"].detach().clone()
        run.train(2, 2)
        later = weights["user"].detach().clone()
        with pytest.raises(reshard.RefusedError, match=r"exp_avg.*reshard\.restore_tables"):
            load(run.state(), tmp_path / "step_2", run.model, only="zip")
        reshard.restore_tables(run.model, tmp_path / "step_2", only="zip")
        return torch.equal(weights["zip"], before), torch.equal(weights["user"], later)

    assert on_ranks(1, work) == [(True, True)]
