"""A sharded TorchRec job with fused row-wise Adagrad trains on beside one that was never edited."""

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    GlobalWeightDecayDefinition,
    WeightDecayMode,
)
from safetensors.numpy import load_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingPlan

import reshard
from tests.peers.torch.torchrec_job import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
RANKS, WIDTH = 3, 16
# Sharded by rows, by columns and not at all, in this order. TorchRec allows the name "weight".
ROWS = {"user": 31, "item": 26, "weight": 20}


def run(rows, batches, load=None, save=None):
    """Trains a job with these tables, and returns the loss of each batch of ids."""

    def work():
        torch.manual_seed(dist.get_rank())
        model = build(rows)
        state = {"model": model.state_dict(), "optim": model.fused_optimizer.state_dict()}
        if load:
            dcp.load(state, checkpoint_id=load)
        losses = []
        for batch in batches:
            ids = torch.tensor(np.concatenate([each[dist.get_rank()] for each in batch]))
            lengths = torch.ones(len(ids), dtype=torch.int32)
            features = torchrec.KeyedJaggedTensor.from_lengths_sync(list(rows), ids, lengths)
            pooled = model.module.ebc(features).wait()
            loss = torch.stack([(pooled[name] * 3 + 1).sin().square().sum() for name in rows])
            loss.sum().backward()
            losses.append(loss.tolist())
        if save:
            dcp.save(state, checkpoint_id=save)
            torch.save(state, f"{save}_rank{dist.get_rank()}.pt")
        return losses

    return np.array(on_ranks(RANKS, work))


def build(rows, **options):
    configs = [
        torchrec.EmbeddingBagConfig(count, WIDTH, name, feature_names=[name])
        for name, count in rows.items()
    ]
    module = torch.nn.Module()
    module.ebc = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    options |= {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD, "learning_rate": 0.1}
    sharder = EmbeddingBagCollectionSharder(options)
    ways = [
        sharding_plan.row_wise(compute_kernel="fused"),
        sharding_plan.column_wise(ranks=[2, 0], compute_kernel="fused"),
        sharding_plan.table_wise(rank=1, compute_kernel="fused"),
    ]
    sizes = {"local_size": RANKS, "world_size": RANKS, "device_type": "cpu"}
    plan = sharding_plan.construct_module_sharding_plan(
        module.ebc, dict(zip(rows, ways, strict=True)), sharder=sharder, **sizes
    )
    return DistributedModelParallel(
        module,
        device=torch.device("cpu"),
        plan=ShardingPlan({"ebc": plan}),
        sharders=[sharder],
        init_data_parallel=False,
    )


def draw(seed, steps=4):
    rng = np.random.default_rng(seed)
    return [[rng.integers(count, size=(RANKS, 6)) for count in ROWS.values()] for _ in range(steps)]


def state_of(path):
    """Returns each table's state as PyTorch reads it, with a line for each column shard."""
    dcp_to_torch_save(path, file := path.with_suffix(".pt"))
    state = torch.load(file)
    found = {}
    for key, entry in state["optim"]["state"].items():
        name = key.split(".")[2]
        found[name] = entry[f"{name}.momentum1"].reshape(-1, len(state["model"][key])).numpy()
    return found


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Two checkpoints of one job, and the losses of the steps between them."""
    folder = tmp_path_factory.mktemp("rowwise")
    run(ROWS, draw(0), save=folder / "early")
    return folder / "early", folder / "late", run(ROWS, draw(1), folder / "early", folder / "late")


@pytest.mark.parametrize("edit", ["resize", "row_map", "vocab", "rename"])
def test_the_job_trains_on_after_an_edit(job, tmp_path, edit):
    (source, _, losses), rng = job, np.random.default_rng(len(edit))
    names = {name: f"new_{name}" if edit == "rename" else name for name in ROWS}
    maps = {t: np.array([*range(n), *[-1] * 5 * (edit != "rename")]) for t, n in ROWS.items()}
    if edit in ("row_map", "vocab"):
        maps = {name: rng.permutation(row_map) for name, row_map in maps.items()}
    flags = {"resize": {t: len(maps[t]) for t in ROWS}, "row_map": maps, "rename": names}
    flags["vocab"] = {t: (tmp_path / f"{t}.old", tmp_path / f"{t}.new") for t in ROWS}
    for name, (old, new) in flags["vocab"].items():
        old.write_text("".join(f"t{row}\n" for row in range(ROWS[name])))
        new.write_text(
            "".join(f"t{r}\n" if r >= 0 else f"n{i}\n" for i, r in enumerate(maps[name]))
        )
    out, flags = tmp_path / "out", {edit: flags[edit]}
    assert reshard.convert(source, out, verify=True, **flags).verification.ok
    assert reshard.verify(source, out, **flags).ok

    before, after = state_of(source), state_of(out)
    assert [len(before[name]) for name in ROWS] == [1, 2, 1]
    for name, row_map in maps.items():
        assert before[name].any()
        np.testing.assert_array_equal(after[names[name]], before[name][:, row_map] * (row_map >= 0))
    new_ids = [np.argsort(row_map)[(row_map < 0).sum() :] for row_map in maps.values()]
    batches = [[new[ids] for new, ids in zip(new_ids, batch, strict=True)] for batch in draw(1)]
    rows = {names[name]: len(maps[name]) for name in ROWS}
    np.testing.assert_allclose(run(rows, batches, out), losses, rtol=1e-5)


def test_a_rollback_brings_the_state_of_its_tables(job, tmp_path):
    (early, late, losses), out = job, tmp_path / "out"
    flags = {"into": late, "only": ["item", "weight"]}
    report = reshard.convert(early, out, verify=True, **flags)
    assert report.verification.ok
    assert not report.warnings
    np.testing.assert_array_equal(state_of(out)["user"], state_of(late)["user"])
    replayed = run(ROWS, draw(1), out)
    np.testing.assert_allclose(replayed[..., 1:], losses[..., 1:], rtol=1e-5)
    assert not np.allclose(replayed[..., 0], losses[..., 0])
    assert not reshard.verify(early, late, **flags).ok


def test_expansion_starts_a_column_wise_table_afresh(job, tmp_path):
    flags = {"format": "tf", "to": "v5p-8", "expand_rowwise": True}
    with pytest.raises(reshard.RefusedError, match="--optimizer adagrad"):
        reshard.convert(job[0], tmp_path / "out", **flags)
    flags |= {"format": "safetensors", "to": None, "optimizer": "adagrad"}
    reshard.convert(job[0], tmp_path / "out.safetensors", **flags)
    found, before = load_file(tmp_path / "out.safetensors"), state_of(job[0])
    sums = {name: found[f"model.ebc.embedding_bags.{name}.weight.accumulators"] for name in ROWS}
    assert not sums.pop("item").any()
    for name, cells in sums.items():
        np.testing.assert_array_equal(cells, before[name].T.repeat(WIDTH, 1))


def test_the_ranks_own_files_are_joined_with_the_state_of_every_table(job, tmp_path):
    report = reshard.convert(
        f"{job[0]}_rank0.pt", tmp_path / "out.pt", resize="item=30", verify=True
    )
    assert report.verification.ok
    state = torch.load(tmp_path / "out.pt")["optim"]["state"]
    for name, before in state_of(job[0]).items():
        expected = np.pad(before, [(0, 0), (0, 4 * (name == "item"))]).ravel()
        found = state[f"ebc.embedding_bags.{name}.weight"][f"{name}.momentum1"]
        np.testing.assert_array_equal(found, expected)


def test_strict_stops_every_rank_at_a_warning_that_only_one_has(job, tmp_path):
    """Only rank 1 holds the table that is not sharded, whose state the source lacks."""
    reshard.convert(job[0], tmp_path / "fresh", drop="weight", add=f"weight=20x{WIDTH}")

    def work():
        model = build(ROWS)
        shards = [s.tensor for t in model.state_dict().values() for s in t.local_shards()]
        before = [shard.clone() for shard in shards]
        with pytest.raises(reshard.RefusedError) as refusal:
            reshard.restore_tables(model, tmp_path / "fresh", strict=True)
        assert all(map(torch.equal, shards, before))
        assert reshard.restore_tables(model, job[0], strict=True).tables == sorted(ROWS)
        return refusal.value.code

    assert on_ranks(RANKS, work) == ["strict"] * RANKS


def test_the_count_of_steps_of_a_weight_decay_follows_a_rename(tmp_path):
    def state_for(rows):
        decay = {"weight_decay": 0.1, "global_weight_decay": GlobalWeightDecayDefinition()}
        model = build(rows, weight_decay_mode=WeightDecayMode.DECOUPLE_GLOBAL, **decay)
        state = {"model": model.state_dict(), "optim": model.fused_optimizer.state_dict()}
        entries = state["optim"]["state"].values()
        counts = [t for entry in entries for key, t in entry.items() if key.endswith(".iter")]
        return state, [shard.tensor for count in counts for shard in count.local_shards()]

    def save():
        state, counts = state_for(ROWS)
        for count in counts:
            count.fill_(41)
        dcp.save(state, checkpoint_id=tmp_path / "in")

    def load():
        state, counts = state_for({f"new_{name}": rows + 2 for name, rows in ROWS.items()})
        dcp.load(state, checkpoint_id=tmp_path / "out")
        return {count.item() for count in counts}

    on_ranks(RANKS, save)
    flags = {"rename": "*=new_*", "resize": {name: rows + 2 for name, rows in ROWS.items()}}
    assert reshard.convert(tmp_path / "in", tmp_path / "out", verify=True, **flags).verification.ok
    assert reshard.verify(tmp_path / "in", tmp_path / "out", **flags).ok
    assert on_ranks(RANKS, load) == [{41}] * RANKS
