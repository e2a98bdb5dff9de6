import pickle
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torchsnapshot import Snapshot, StateDict

import reshard
from reshard.containers.torch import shards
from tests.peers.torch.torchrec_job import KEY, Job, on_ranks, weights
from tests.support.values import assert_same, load_npz, read_values


def flatten(state):
    return flatten_state_dict(state)[0]


def _dcp_load(state, path):
    dcp.load(state, checkpoint_id=path, no_dist=True)
    return state


def _snapshot_load(state, path):
    parts = {name: StateDict(part) for name, part in state.items()}
    Snapshot(str(path)).restore(parts)
    return {name: dict(part) for name, part in parts.items()}


STORES = {
    "dcp": (lambda state, path: dcp.save(state, checkpoint_id=path, no_dist=True), _dcp_load),
    "torch": (torch.save, lambda state, path: torch.load(path)),
    "torchsnapshot": (
        lambda state, path: Snapshot.take(str(path), {k: StateDict(v) for k, v in state.items()}),
        _snapshot_load,
    ),
    "safetensors": (
        lambda state, path: save_file(flatten(state), path),
        lambda state, path: {key: load_file(path)[key] for key in flatten(state)},
    ),
}


def save(path, ranks=3, seed=0, **job):
    def work():
        model = Job(**job)
        values = model.fill(seed)
        dcp.save({**model.state(), "step": 7}, checkpoint_id=path)
        return values

    return on_ranks(ranks, work)[0]


def load(path, ranks, extra=(), **job):
    """The values, the pooled lookups, and those of the `extra` entries."""

    def work():
        model = Job(**job)
        state = {**model.state(), **dict(extra)}
        if not extra:
            del state["model"]["dense.weight"], state["model"]["dense.bias"]
        dcp.load(state, checkpoint_id=path)
        return model.values(), model.pooled(), {key: state[key] for key in dict(extra)}

    return on_ranks(ranks, work)[-1]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("dcp") / "saved"
    return path, save(path)


@pytest.mark.parametrize(("ranks", "optimizer"), [(2, "adagrad"), (3, "adagrad"), (2, "adam")])
def test_torchrec_loads_sparsecore_tables(sparsecore, tmp_path, monkeypatch, ranks, optimizer):
    monkeypatch.setattr(shards, "SHARD_BYTES", 2000)
    source = getattr(sparsecore, optimizer)
    reshard.convert(source.path, tmp_path / "out", format="dcp", key=KEY)
    assert reshard.verify(source.path, tmp_path / "out").ok
    values, pooled, _ = load(tmp_path / "out", ranks, optimizer=optimizer)
    assert_same(values, source.values)
    for table, mean in sparsecore.pooled.items():
        np.testing.assert_array_equal(pooled[table] / 2, mean)


def test_torchrec_loads_half_tables_with_full_state(sparsecore, tmp_path):
    source = sparsecore.adagrad
    reshard.convert(source.path, tmp_path / "out", format="dcp", key=KEY, dtype="float16")
    expected = {
        table: slots | {"parameters": slots["parameters"].astype(np.float16)}
        for table, slots in source.values.items()
    }
    assert_same(load(tmp_path / "out", 2, half=tuple(expected))[0], expected)


def test_tensorflow_restores_torchrec_tables(tensorflow, tmp_path):
    saved = {}
    for optimizer in ("adagrad", "adam"):
        source, result = tmp_path / f"{optimizer}-dcp", tmp_path / optimizer
        saved[optimizer] = save(source, optimizer=optimizer, half=("item", "user"))
        assert_same(read_values(source), saved[optimizer])
        job = {"devices": 3, "cores_per_device": 4, "batch_size": 16, "first_table": "user"}
        report = reshard.convert(source, result, format="tf", **job)
        assert any("floor" in change for change in report.changes) == (optimizer == "adagrad")
        assert reshard.verify(source, result).ok
    tensorflow("restore", "adagrad", tmp_path / "adagrad", "adam", tmp_path / "adam")
    for optimizer, values in saved.items():
        for slots in values.values():
            slots["parameters"] = slots["parameters"].astype(np.float32)
            if optimizer == "adagrad":
                slots["accumulators"][3, 2] = 1e-12
        assert_same(load_npz(tmp_path / f"{optimizer}.npz"), values)


def test_row_wise_adagrad_needs_consent(cli, tmp_path):
    values = save(tmp_path / "in", optimizer="rowwise")
    command = ["convert", tmp_path / "in", tmp_path / "out", "--format", "tf", "--to", "v5p-8"]
    status, _, error = cli(*command)
    assert status == 2
    assert all(word in error for word in ("row-wise Adagrad", "--drop-slots", "--optimizer"))
    assert cli(*command, "--drop-slots")[0] == 0
    assert_same(read_values(tmp_path / "out"), values)


def test_into_keeps_the_rest(saved, sparsecore, tmp_path):
    source = sparsecore.adagrad
    assert reshard.convert(
        source.path, tmp_path / "out", into=saved[0], verify=True
    ).verification.ok
    values, _, extra = load(tmp_path / "out", 2, extra={"step": 0})
    assert_same(values, source.values)
    assert extra == {"step": 7}
    for name, path in {"old": saved[0], "new": tmp_path / "out"}.items():
        dcp_to_torch_save(path, tmp_path / f"{name}.pt")
    old, new = (torch.load(tmp_path / f"{name}.pt") for name in ("old", "new"))
    assert torch.equal(old["model"]["dense.weight"], new["model"]["dense.weight"])
    assert old["optim"]["state"].keys() == new["optim"]["state"].keys()
    assert_same(read_values(tmp_path / "new.pt"), source.values)


def test_into_a_row_wise_adagrad_job(sparsecore, tmp_path):
    save(tmp_path / "job", optimizer="rowwise")
    source, flags = sparsecore.adagrad, {"into": tmp_path / "job", "drop_slots": True}
    report = reshard.convert(source.path, tmp_path / "out", **flags)
    assert "row-wise Adagrad" in report.warnings[0]
    assert reshard.verify(source.path, tmp_path / "out", **flags).ok
    values = load(tmp_path / "out", 3, extra={"step": 0}, optimizer="rowwise")[0]
    assert_same(values, weights(source.values))


def test_another_optimizer_gets_its_keys(saved, tmp_path):
    reshard.convert(saved[0], tmp_path / "out", optimizer="adam")
    values = load(tmp_path / "out", 2, extra={"step": 0}, optimizer="adam")[0]
    assert_same(weights(values), weights(saved[1]))
    assert not values["user"]["momenta"].any()


def test_each_rank_may_save_its_own_metadata(cli, tmp_path):
    def work():
        model = Job()
        values = model.fill()
        rest = {"step": 7, "seed": torch.tensor(torch.distributed.get_rank())}
        state = model.state() | rest
        state["model"]["dense.weight"].fill_(0.5)
        state["model"]["dense.bias"].fill_(0.25)
        dcp.save(state, checkpoint_id=tmp_path / "run/step_7", use_collectives=False)
        local = {"embedding_bags.t.weight": torch.full((4, 2), float(rest["seed"]))}
        dcp.save(local, checkpoint_id=tmp_path / "local", use_collectives=False)
        return values

    values = on_ranks(3, work)[0]
    assert_same(read_values(tmp_path / "run"), values)
    report = reshard.convert(tmp_path / "run/step_7", tmp_path / "out", to="unsharded", verify=True)
    assert report.verification.ok
    assert any("different values for 'seed'." in warning for warning in report.warnings)
    found, _, extra = load(tmp_path / "out", 2, extra={"step": 0})
    assert_same(found, values)
    assert extra == {"step": 7}
    with pytest.raises(reshard.RefusedError, match="whose rows are which"):
        read_values(tmp_path / "local")
    for lost in ("__1.metadata", "__2.metadata", "__2*"):
        copy = shutil.copytree(tmp_path / "run/step_7", tmp_path / "copy", dirs_exist_ok=True)
        for file in copy.glob(lost):
            file.unlink()
        assert cli("inspect", copy)[0] == 3


@pytest.mark.parametrize("fault", ["gap", "overlap"])
def test_shards_must_cover_a_table_once(saved, cli, tmp_path, fault):
    marker = shutil.copytree(saved[0], tmp_path / "in") / ".metadata"
    metadata = pickle.loads(marker.read_bytes())
    chunks = metadata.state_dict_metadata[KEY.format(table="user")].chunks
    chunks[1:2] = [] if fault == "gap" else [chunks[0]]
    marker.write_bytes(pickle.dumps(metadata))
    status, _, error = cli("inspect", tmp_path / "in")
    assert (status, fault in error) == (3, True)


def test_a_manifest_cannot_lead_outside(saved, cli, tmp_path):
    marker = shutil.copytree(saved[0], tmp_path / "in") / ".metadata"
    shutil.copy(saved[0] / "__0_0.distcp", tmp_path)
    metadata = pickle.loads(marker.read_bytes())
    for place in metadata.storage_data.values():
        place.relative_path = place.relative_path.replace("__0", "../__0")
    marker.write_bytes(pickle.dumps(metadata))
    status, _, error = cli("inspect", tmp_path / "in")
    assert (status, "outside" in error) == (3, True)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torch_optim_state_moves_too(tmp_path):
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = torch.nn.ModuleDict({"words": torch.nn.Embedding(9, 4)})
    optimizer = torch.optim.Adam(model.parameters())
    model["words"](torch.arange(9)).square().sum().backward()
    optimizer.step()
    state = dict(zip(("model", "optim"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=tmp_path / "in", no_dist=True)
    weight = model["words"].weight
    moments = optimizer.state[weight]
    expected = {"momenta": moments["exp_avg"], "velocities": moments["exp_avg_sq"]}
    expected = {slot: t.detach().numpy() for slot, t in (expected | {"parameters": weight}).items()}
    assert_same(read_values(tmp_path / "in", table="t=model.words.weight"), {"t": expected})


def test_ranks_that_differ_only_far_into_a_tensor_are_not_copies(tmp_path):
    def work():
        torch.serialization.set_crc32_options(False)
        for name, last in {"same": 0, "differs": torch.distributed.get_rank()}.items():
            table = torch.ones(40_000, 8)
            table[-1, -1] = last
            state = {"embedding_bags.t.weight": table}
            dcp.save(state, checkpoint_id=tmp_path / name, use_collectives=False)

    on_ranks(2, work)
    assert read_values(tmp_path / "same")["t"]["parameters"].shape == (40_000, 8)
    with pytest.raises(reshard.RefusedError, match="whose rows are which"):
        read_values(tmp_path / "differs")


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("format", STORES)
def test_fused_state_that_is_no_slot_takes_its_tables_new_name(tmp_path, format):
    """FBGEMM has no partial row-wise Adam for CPUs, so these are only its keys and shapes."""

    def state(name, make, rows):
        key = f"ebc.embedding_bags.{name}.weight"
        moments = {f"{name}.momentum1": make(rows, 4), f"{name}.exp_avg_sq": make(rows)}
        return {"model": {key: make(rows, 4)}, "optim": {"state": {key: moments}}}

    old, new = state("user", torch.rand, 9), state("buyer", torch.ones, 12)
    source, out, (save, load) = tmp_path / "in", tmp_path / "out", STORES[format]
    save(old, source)
    flags = {"rename": "user=buyer", "resize": "user=12"}
    report = reshard.convert(source, out, verify=True, **flags)
    assert report.verification.ok
    assert reshard.verify(source, report.destination, **flags).ok
    loaded = load(new, report.destination)
    if format != "safetensors":
        (entry,) = loaded["optim"]["state"].values()
        assert list(entry) == ["buyer.momentum1", "buyer.exp_avg_sq"]
    before, after = flatten(old), flatten(loaded)
    assert list(after) == [key.replace("user", "buyer") for key in before]
    for (key, grown), cells in zip(after.items(), before.values(), strict=True):
        assert torch.equal(grown[:9], cells)
        assert key.endswith("weight") or not grown[9:].any()
