import functools
import json

import pytest
import torch
from torchsnapshot import Snapshot, StateDict, knobs

import reshard
from reshard.containers.torch import shards
from tests.peers.torch.tables import SHAPES
from tests.peers.torch.torchrec_job import Job, on_ranks, weights
from tests.support.values import assert_same, read_values

KEY = "ebc.embedding_bags.{table}.weight"


def take(path, batched=True, **job):
    def work():
        model = Job(**job)
        values = model.fill()
        extra = StateDict(step=7, seen={1, 2}, shared=torch.arange(5), big=torch.arange(3000.0))
        state = {"model": model.model, "optimizer": model.model.fused_optimizer, "extra": extra}
        batching = knobs.override_is_batching_disabled(not batched)
        with batching, knobs.override_max_chunk_size_bytes(5000):
            Snapshot.take(str(path), state, replicated=["extra/shared"])
        return values, model.model.module.dense.weight.detach()

    return on_ranks(3, work)


def restore(path, ranks):
    def work():
        model = Job()
        tables = {key: value for key, value in model.state()["model"].items() if "ebc" in key}
        Snapshot(str(path)).restore({"model": StateDict(tables)})
        return weights(model.values())

    return on_ranks(ranks, work)[-1]


@pytest.mark.parametrize("batched", [True, False])
def test_reads_the_shards_of_all_ranks(tmp_path, batched):
    values = take(tmp_path / "in", batched, half=("item",))[0][0]
    assert (tmp_path / "in/batched").exists() == batched
    assert_same(read_values(tmp_path / "in"), values)
    reshard.convert(tmp_path / "in", tmp_path / "out", format="tf", to="v5p-16")
    assert reshard.verify(tmp_path / "in", tmp_path / "out").ok


@pytest.mark.parametrize(("ranks", "drop_slots"), [(2, True), (3, False)])
def test_restores_at_any_size(sparsecore, tmp_path, monkeypatch, ranks, drop_slots):
    monkeypatch.setattr(shards, "SHARD_BYTES", 2000)
    source, out = sparsecore.adagrad, tmp_path / "out"
    reshard.convert(source.path, out, format="torchsnapshot", key=KEY, drop_slots=drop_slots)
    assert reshard.verify(source.path, out, drop_slots=drop_slots).ok
    assert_same(restore(out, ranks), weights(source.values))


@pytest.mark.parametrize("batched", [True, False])
def test_into_keeps_what_each_rank_saved(sparsecore, tmp_path, batched):
    source, taken = sparsecore.adagrad, take(tmp_path / "job", batched, optimizer="sgd")
    flags = {"into": tmp_path / "job", "drop_slots": True}
    reshard.convert(source.path, tmp_path / "out", **flags)
    assert reshard.verify(source.path, tmp_path / "out", **flags).ok

    def work():
        model, extra = Job(), StateDict()
        Snapshot(str(tmp_path / "out")).restore({"model": model.model, "extra": extra})
        return model.values(), model.model.module.dense.weight.detach(), dict(extra)

    for (values, dense, extra), (_, old_dense) in zip(on_ranks(3, work), taken, strict=True):
        assert_same(weights(values), weights(source.values))
        assert torch.equal(dense, old_dense)
        assert (extra["step"], extra["seen"]) == (7, {1, 2})
        assert extra["shared"].tolist() == list(range(5))
        assert extra["big"].tolist() == list(range(3000))


@pytest.mark.parametrize("batched", [True, False])
def test_a_missing_last_shard_is_noticed(cli, tmp_path, batched):
    take(tmp_path / "in", batched, optimizer="sgd")
    marker = tmp_path / "in/.snapshot_metadata"
    metadata = json.loads(marker.read_text())
    metadata["manifest"][f"2/model/{KEY.format(table='user')}"]["shards"].pop()
    marker.write_text(json.dumps(metadata))
    status, _, error = cli("inspect", tmp_path / "in")
    assert (status, "gap" in error) == (3, True)


def test_a_missing_rank_is_noticed(cli, tmp_path):
    take(tmp_path / "in", optimizer="sgd")
    marker = tmp_path / "in/.snapshot_metadata"
    metadata = json.loads(marker.read_text())
    metadata["manifest"] = {k: v for k, v in metadata["manifest"].items() if k[0] != "2"}
    marker.write_text(json.dumps(metadata))
    status, _, error = cli("inspect", tmp_path / "in")
    assert (status, "rank 2" in error) == (3, True)


def collection(seed=0):
    random = torch.Generator().manual_seed(seed)
    bags = {
        name: torch.nn.EmbeddingBag.from_pretrained(torch.rand(shape, generator=random))
        for name, shape in SHAPES.items()
    }
    return torch.nn.ModuleDict({"embedding_bags": torch.nn.ModuleDict(bags)})


def test_tables_that_differ_by_rank_are_no_copies(tmp_path):
    def work():
        Snapshot.take(str(tmp_path), {"model": collection(torch.distributed.get_rank())})

    on_ranks(2, work)
    with pytest.raises(reshard.RefusedError, match="Each rank has a different"):
        reshard.open(tmp_path)


def test_overwrite_replaces_the_folders_of_the_ranks(sparsecore, tmp_path):
    take(tmp_path / "out", batched=False)
    assert (tmp_path / "out/2").is_dir()
    source = sparsecore.adagrad
    reshard.convert(source.path, tmp_path / "out", format="torchsnapshot", overwrite=True)
    assert_same(read_values(tmp_path / "out"), source.values)


@pytest.mark.parametrize("replicated", [[], ["**"]])
def test_data_parallel_tables(sparsecore, tmp_path, replicated):
    def restored(path):
        Snapshot(str(path)).restore({"model": (model := collection(seed=1))})
        return {
            t: {"parameters": b.weight.detach().numpy()} for t, b in model.embedding_bags.items()
        }

    job, source = tmp_path / "job", sparsecore.adagrad
    on_ranks(2, lambda: Snapshot.take(str(job), {"model": collection()}, None, replicated).path)
    assert_same(read_values(job), restored(job))
    for name, flags in {"into": {"into": job}, "new": {"format": "torchsnapshot"}}.items():
        reshard.convert(source.path, tmp_path / name, drop_slots=True, **flags)
        for values in on_ranks(2, functools.partial(restored, tmp_path / name)):
            assert_same(values, weights(source.values))
