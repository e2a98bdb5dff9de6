import importlib
import importlib.util
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import reshard
from reshard.formats.keyed import row_order
from tests.peers.torch.tables import SHAPES

ROWS, WIDTH = SHAPES["user"]
ONLY_USER = {"drop": [name for name in SHAPES if name != "user"], "drop_slots": True}


@pytest.fixture
def make_bag(monkeypatch):
    """The installed class, on the CPU. Its parent packages, which need CUDA, are not imported."""
    root = Path(importlib.util.find_spec("colossalai").origin).parent
    package = types.ModuleType("cache_embedding")
    package.__path__ = [str(root / "legacy/nn/parallel/layers/cache_embedding")]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    for method in ("cuda", "pin_memory"):
        monkeypatch.setattr(torch.Tensor, method, lambda tensor: tensor)
    module = importlib.import_module("cache_embedding.cached_embedding")

    def make(by_frequency, weight=None):
        counts = np.random.default_rng(0).integers(1, 20, ROWS) if by_frequency else None
        bag = module.CachedEmbeddingBag(
            ROWS,
            WIDTH,
            _weight=weight,
            cache_ratio=0.2,
            ids_freq_mapping=counts,
            evict_strategy=module.EvictionStrategy.DATASET,
        )
        assert torch.equal(bag.cache_weight_mgr.idx_map, torch.arange(ROWS)) != by_frequency
        return bag

    return make


def lookups(bag):
    with torch.no_grad():
        return torch.cat([bag(ids, torch.arange(10)) for ids in torch.arange(ROWS).split(10)])


def save(bag, path):
    bag.cache_weight_mgr.flush()
    torch.save({"user": {"weight": bag.weight, "idx_map": bag.cache_weight_mgr.idx_map}}, path)


@pytest.mark.parametrize("by_frequency", [False, True])
def test_rows_come_back_in_id_order(make_bag, tmp_path, by_frequency):
    bag = make_bag(by_frequency)
    bag(torch.arange(20, 40), torch.arange(20)).sum().backward()
    torch.optim.SGD(bag.parameters(), lr=1).step()
    save(bag, tmp_path / "in.pt")
    reshard.convert(tmp_path / "in.pt", tmp_path / "out", format="tf", to="v5p-8")
    assert reshard.verify(tmp_path / "in.pt", tmp_path / "out").ok
    np.testing.assert_array_equal(reshard.open(tmp_path / "out").tables["user"][:], lookups(bag))


def test_a_bag_takes_our_weight(make_bag, sparsecore, tmp_path):
    source = sparsecore.adagrad
    reshard.convert(source.path, tmp_path / "out.pt", format="torch", key="weight", **ONLY_USER)
    bag = make_bag(False, torch.load(tmp_path / "out.pt")["weight"])
    np.testing.assert_array_equal(lookups(bag), source.values["user"]["parameters"])


def test_into_keeps_the_frequency_order(make_bag, sparsecore, tmp_path, monkeypatch):
    monkeypatch.setattr(row_order, "_WINDOW_ROWS", 40)
    monkeypatch.setattr(row_order, "_SCAN_IDS", 64)
    save(make_bag(True), tmp_path / "job.pt")
    source, flags = sparsecore.adagrad, {"into": tmp_path / "job.pt", **ONLY_USER}
    reshard.convert(source.path, tmp_path / "out.pt", **flags)
    assert reshard.verify(source.path, tmp_path / "out.pt", **flags).ok
    bag = make_bag(True, torch.load(tmp_path / "out.pt")["user"]["weight"])
    np.testing.assert_array_equal(lookups(bag), source.values["user"]["parameters"])


@pytest.mark.parametrize("flags", [[], ["--table", "t=cache_weight_mgr.cuda_cached_weight"]])
def test_the_cache_alone_is_refused(make_bag, cli, tmp_path, flags):
    torch.save(make_bag(True).state_dict(), tmp_path / "in.pt")
    status, _, error = cli("convert", tmp_path / "in.pt", tmp_path / "out.pt", *flags)
    assert (status, "flush()" in error, "idx_map" in error) == (2, True, True)


def test_state_in_the_stored_order_does_not_stay_under_rows_in_id_order(make_bag, tmp_path):
    bag = make_bag(by_frequency=True)
    table = {"weight": bag.weight, "idx_map": bag.cache_weight_mgr.idx_map}
    torch.save({"user": table, "state": {0: {"sum": torch.rand(ROWS, 1)}}}, tmp_path / "in.pt")
    with pytest.raises(reshard.RefusedError, match="--drop-slots"):
        reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt")
    reshard.convert(tmp_path / "in.pt", tmp_path / "out.pt", drop_slots=True)
    assert torch.equal(torch.load(tmp_path / "out.pt")["user"]["weight"], lookups(bag))
