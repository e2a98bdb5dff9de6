import argparse
import zipfile

import numpy as np
import pytest
import torch
import torchrec

import reshard
from reshard.containers import zip as zips
from tests.peers.torch.tables import SHAPES
from tests.support.values import assert_same, read_values


def load(path):
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    return torch.load(path, weights_only=True, mmap=True)


def views():
    whole = torch.arange(40 * 12.0).reshape(40, 12)
    return {
        "whole": whole,
        "tied": whole,
        "rows": whole[7:30],
        "columns": whole[:, 4:8],
        "stepped": whole[1::3, ::2],
        "transposed": whole.t(),
        "expanded": whole[3].expand(6, 12),
        "parameter": torch.nn.Parameter(whole[2:] + 0.5),
        "half": whole.half()[1:, 1:],
        "brain": whole.bfloat16()[:9],
    }


@pytest.mark.parametrize("checksums", [True, False])
def test_reads_views_of_shared_storage(tmp_path, checksums):
    torch.serialization.set_crc32_options(checksums)
    try:
        torch.save({"model": views()}, tmp_path / "in.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    table = {name: f"model.{name}" for name in views()}
    reshard.convert(tmp_path / "in.pt", tmp_path / "out", table=table, format="tf", to="v6e-4")
    expected = {name: {"parameters": t.detach().float().numpy()} for name, t in views().items()}
    assert_same(read_values(tmp_path / "out"), expected)
    assert bool(reshard.verify(tmp_path / "in.pt").warnings) != checksums


@pytest.mark.parametrize("zip64_from", [zips.ZIP64_FROM, 5000])
def test_a_collection_loads_our_state_dict(sparsecore, tmp_path, monkeypatch, zip64_from):
    monkeypatch.setattr(zips, "ZIP64_FROM", zip64_from)
    source = sparsecore.adagrad
    reshard.convert(source.path, tmp_path / "out.pt", format="torch", drop_slots=True)
    assert reshard.verify(source.path, tmp_path / "out.pt", drop_slots=True).ok
    configs = [
        torchrec.EmbeddingBagConfig(name=name, num_embeddings=rows, embedding_dim=width)
        for name, (rows, width) in SHAPES.items()
    ]
    collection, state = torchrec.EmbeddingBagCollection(configs), load(tmp_path / "out.pt")
    assert not any(tensor.data_ptr() % 64 for tensor in state.values())
    collection.load_state_dict(state)
    for name, bag in collection.embedding_bags.items():
        np.testing.assert_array_equal(bag.weight.detach(), source.values[name]["parameters"])


def test_bfloat16_rounds_as_torch_does(sparsecore, tmp_path):
    source = sparsecore.adam
    reshard.convert(source.path, tmp_path / "out.pt", format="torch", key="{table}", dtype="bf16")
    state, user = load(tmp_path / "out.pt"), source.values["user"]
    assert torch.equal(state["user"], torch.from_numpy(user["parameters"]).bfloat16())
    np.testing.assert_array_equal(state["user.velocities"], user["velocities"])


def test_into_keeps_all_else(sparsecore, tmp_path):
    model = torch.nn.ModuleDict({name: torch.nn.Embedding(*at) for name, at in SHAPES.items()})
    model["norm"] = torch.nn.BatchNorm1d(3)
    tensors = views() | {
        "head": model["user"].weight,
        "empty": torch.zeros(0, 3),
        "unsigned": torch.tensor([7], dtype=torch.uint16),
    }
    plain = {"epoch": 3, "big": -(1 << 70), "rate": 0.5, "tags": ("é", [None, True], b"\xff", {2})}
    job = {"model": model.state_dict(keep_vars=True), "plain": plain, "tensors": tensors}
    torch.save(job | {"sparse": torch.eye(3).to_sparse()}, tmp_path / "job.pt")
    flags = {"into": tmp_path / "job.pt", "key": "model.{table}.weight", "drop_slots": True}
    report = reshard.convert(sparsecore.adagrad.path, tmp_path / "out.pt", **flags)
    assert any("'tensors.head' too, which is tied" in change for change in report.changes)
    assert reshard.verify(sparsecore.adagrad.path, tmp_path / "out.pt", **flags).ok
    result = load(tmp_path / "out.pt")
    assert result["plain"] == plain
    assert result["model"]._metadata == job["model"]._metadata
    assert list(result["model"]) == list(job["model"])
    assert torch.equal(result["sparse"].to_dense(), torch.eye(3))
    assert result["tensors"]["head"] is result["model"]["user.weight"]
    del tensors["head"]
    for name, tensor in tensors.items():
        assert torch.equal(result["tensors"][name], tensor)
    assert result["tensors"]["whole"].data_ptr() == result["tensors"]["transposed"].data_ptr()
    for name, slots in sparsecore.adagrad.values.items():
        weight = result["model"][f"{name}.weight"]
        assert isinstance(weight, torch.nn.Parameter)
        np.testing.assert_array_equal(weight.detach(), slots["parameters"])


def test_edits_stay_inside_a_nested_state_dict(tmp_path):
    user = torch.rand(5, 4)
    settings = {"args": argparse.Namespace(rate=0.1), "best": np.float64(0.25)}
    job = {"model": {"ebc.embedding_bags.user.weight": user}, **settings}
    torch.save(job, tmp_path / "in.pt", pickle_protocol=4)
    reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", rename="user=buyer", add="ad=3x4")
    result = torch.load(tmp_path / "out.pt", weights_only=False)
    assert sorted(result["model"]) == [f"ebc.embedding_bags.{t}.weight" for t in ("ad", "buyer")]
    assert torch.equal(result.pop("model")["ebc.embedding_bags.buyer.weight"], user)
    assert result == settings
