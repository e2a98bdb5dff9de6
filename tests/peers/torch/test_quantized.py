"""Quantized exports are the bytes of TorchRec's quantizer, and its inference modules load them."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import torchrec
import torchsnapshot
from safetensors.torch import load_file, save_file
from torchrec.inference.modules import quantize_embeddings
from torchrec.quant import embedding_modules
from torchrec.tensor_types import UInt4Tensor

import reshard
from reshard.cli.main import main
from reshard.errors import RefusedError
from tests.support.quantized import reference
from tests.support.recipes import RECIPES

DTYPES = {"int8": torch.qint8, "int4": torch.quint4x2}
SHAPES = {"user": (3000, 64), "item": (500, 20), "tiny": (40, 4), "wide": (90, 252)}


def awkward_rows(shape, rng):
    """Rows of every size and offset, with constant ones, ties, and zeros of both signs."""
    rows = rng.standard_normal(shape) * 10 ** rng.uniform(-9, 4, (shape[0], 1))
    rows[::3] += rng.standard_normal((len(rows[::3]), 1)) * 100
    rows[1::10] = rows[1::10, :1]
    rows[2::10] = rng.choice([0.0, -0.0, 1.0], rows[2::10].shape)
    rows[4::10] = rng.integers(0, 31, rows[4::10].shape) / 2
    rows[5], rows[6] = 0, np.linspace(-6e4, 6e4, shape[1])
    return torch.from_numpy(rows.astype(np.float32))


def model(seed, shapes=SHAPES):
    def configs(kind, names):
        return [
            kind(name=n, num_embeddings=shapes[n][0], embedding_dim=shapes[n][1], feature_names=[n])
            for n in names
        ]

    torch.manual_seed(seed)
    *pooled, sequence = shapes
    modules = {
        "ebc": torchrec.EmbeddingBagCollection(configs(torchrec.EmbeddingBagConfig, pooled)),
        "ec": torchrec.EmbeddingCollection(configs(torchrec.EmbeddingConfig, [sequence])),
        "dense": torch.nn.Linear(3, 2),
    }
    rng = np.random.default_rng(seed)
    for table in (*modules["ebc"].parameters(), *modules["ec"].parameters()):
        table.data = awkward_rows(tuple(table.shape), rng)
    return torch.nn.ModuleDict(modules)


def quantized(floats, dtype, split=False):
    if split:
        floats.apply(embedding_modules.quant_prep_enable_quant_state_dict_split_scale_bias)
    return quantize_embeddings(
        floats,
        DTYPES[dtype],
        inplace=False,
        additional_qconfig_spec_keys=[torchrec.EmbeddingCollection],
        additional_mapping={torchrec.EmbeddingCollection: embedding_modules.EmbeddingCollection},
    )


def raw(state):
    return {key: getattr(tensor, "elem", tensor).contiguous() for key, tensor in state.items()}


def assert_same_bytes(ours, theirs):
    assert ours.keys() == theirs.keys()
    for key, tensor in raw(theirs).items():
        assert torch.equal(raw(ours)[key].view(torch.uint8), tensor.view(torch.uint8)), key


def lookups(served):
    """Returns every row of every table, as the inference modules give it."""
    found = {}
    for name, (rows, _) in SHAPES.items():
        ids = torch.arange(rows, dtype=torch.int32)
        batch = torchrec.KeyedJaggedTensor.from_lengths_sync(
            list(SHAPES),
            ids,
            torch.cat([torch.full_like(ids, each == name) for each in SHAPES]),
        )
        module = served["ec" if name == "wide" else "ebc"]
        result = module(batch)[name]
        found[name] = (result.values() if name == "wide" else result).numpy()
    return found


def load(path, format, like):
    if format == "torch":
        return torch.load(path)
    if format == "safetensors":
        return load_file(path)
    state = {key: torch.zeros_like(tensor) for key, tensor in raw(like).items()}
    if format == "dcp":
        dcp.load(state, checkpoint_id=path)
    else:
        torchsnapshot.Snapshot(path).restore({"model": (state := torchsnapshot.StateDict(state))})
    return dict(state)


def save(state, path, format):
    if format == "torch":
        torch.save(state, path)
    elif format == "safetensors":
        save_file(state, path)
    elif format == "dcp":
        dcp.save(state, checkpoint_id=path)
    else:
        torchsnapshot.Snapshot.take(str(path), {"model": torchsnapshot.StateDict(state)})


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("format", "suffix"),
    [("torch", ".pt"), ("safetensors", ".safetensors"), ("dcp", ""), ("torchsnapshot", "")],
)
def test_inference_modules_load_an_export(tmp_path, format, suffix, dtype):
    trained = model(len(format))
    save(trained.state_dict(), source := tmp_path / f"trained{suffix}", format)
    report = reshard.convert(source, tmp_path / f"q{suffix}", dtype=dtype, verify=True)
    assert report.verification.ok
    theirs, served = quantized(trained, dtype), quantized(model(0), dtype)
    state = load(report.destination, format, theirs.state_dict())
    assert_same_bytes(state, theirs.state_dict())
    if dtype == "int4":
        state = {k: UInt4Tensor(t) if t.dtype == torch.uint8 else t for k, t in state.items()}
    served.load_state_dict(state)
    found = lookups(served)
    np.testing.assert_equal(found, lookups(theirs))
    tables = reshard.open(report.destination).tables
    for each in report.quantized:
        (floats,) = (t for k, t in trained.state_dict().items() if f".{each.table}." in k)
        errors = found[each.table].astype(np.float64) - floats.numpy()
        assert each.max_abs_error == pytest.approx(abs(errors).max(), rel=1e-3)
        assert each.rms_error == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-3)
        # FBGEMM multiplies and adds with one rounding.
        slack = 2e-7 * abs(floats.numpy()).max(axis=1, keepdims=True)
        assert (abs(tables[each.table][:] - found[each.table]) <= slack).all()


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_reference_of_the_main_suite_is_torchrecs(dtype):
    trained, key = model(1), "ebc.embedding_bags.item.weight"
    rows = trained.state_dict()[key].add_(0.0)  # This makes every zero positive.
    theirs = raw(quantized(trained, dtype).state_dict())[key]
    np.testing.assert_array_equal(reference(rows.numpy(), dtype)[0], theirs)


def test_the_recipe_from_sparsecore_to_an_inference_module(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = model(1)["ebc"]
    torch.save(trained.state_dict(), "trained.pt")
    reshard.convert("trained.pt", "runs/model/", format="tf", to="v5p-16", optimizer="adagrad")
    command, code = RECIPES["Quantize tables for TorchRec"].split("```")[1::2]

    assert main(command.split()[2:]) == 0
    served = quantized(model(0), "int4")["ebc"]
    exec(code.removeprefix("python"), {"collection": served})
    assert_same_bytes(served.state_dict(), quantized(model(1), "int4")["ebc"].state_dict())


@pytest.mark.parametrize("split", [False, True], ids=["fused", "split"])
@pytest.mark.parametrize("dtype", DTYPES)
def test_into_and_against_torchrecs_own_file(tmp_path, dtype, split):
    source, host, right = (tmp_path / f"{name}.pt" for name in ("source", "host", "right"))
    torch.save(model(1).state_dict(), source)
    served, theirs = (quantized(model(seed), dtype, split) for seed in (0, 1))
    served["dense"].load_state_dict(theirs["dense"].state_dict())
    for module, path in (served, host), (theirs, right):
        # torch.save refuses the split parts as they are, since they view one storage.
        torch.save({k: t.clone() if split else t for k, t in module.state_dict().items()}, path)
    assert reshard.verify(source, right, into=host, dtype=dtype).ok
    assert not reshard.verify(source, host, into=host, dtype=dtype).ok
    with pytest.raises(RefusedError, match=f"--dtype {dtype} quantizes"):
        reshard.convert(source, tmp_path / "q.pt", into=host)
    report = reshard.convert(source, tmp_path / "q.pt", into=host, dtype=dtype, verify=True)
    assert report.verification.ok
    assert report.warnings == []
    with torch.serialization.safe_globals([UInt4Tensor]):
        served.load_state_dict(torch.load(report.destination))
    assert_same_bytes(served.state_dict(), theirs.state_dict())
    np.testing.assert_equal(lookups(served), lookups(theirs))
    moved = {table.name: table.max_abs_change for table in reshard.diff(source, right).tables}
    assert moved == {each.table: each.max_abs_error for each in report.quantized}


def test_a_host_of_another_width_is_refused(tmp_path):
    torch.save(model(1).state_dict(), source := tmp_path / "source.pt")
    # Its int8 rows have just the size that ours would have in int4.
    narrow = quantized(model(0, SHAPES | {"user": (3000, 32)}), "int8")
    torch.save(narrow.state_dict(), host := tmp_path / "host.pt")
    for dtype in DTYPES:
        with pytest.raises(RefusedError, match="not TorchRec's quantized rows of 64 values"):
            reshard.convert(source, tmp_path / "q.pt", into=host, dtype=dtype)


def test_a_training_checkpoint_loses_its_tables_state(tmp_path):
    trained = model(1)
    job = {"model": trained.state_dict()}
    job["optim"] = torch.optim.Adagrad(trained.parameters()).state_dict()
    torch.save(job, tmp_path / "job.pt")
    assert reshard.convert(tmp_path / "job.pt", tmp_path / "q.pt", dtype="int8", verify=True)
    saved = torch.load(tmp_path / "q.pt")
    assert_same_bytes(saved["model"], quantized(trained, "int8").state_dict())
    assert sum("sum" in state for state in saved["optim"]["state"].values()) == 2


def test_tied_tables(tmp_path):
    rows, source = torch.randn(30, 8), tmp_path / "source.pt"
    torch.save({"a.embedding_bags.t.weight": rows, "b.embedding_bags.t.weight": rows}, source)
    report = reshard.convert(source, tmp_path / "q.pt", dtype="int8", verify=True)
    assert report.verification.ok
    assert report.quantized[0].rms_error == report.quantized[1].rms_error > 0
    for stored in torch.load(tmp_path / "q.pt").values():
        np.testing.assert_array_equal(stored, reference(rows, "int8")[0])

    torch.save({"emb.weight": rows, "head.weight": rows}, source)
    flags = {"dtype": "int8", "table": "t=emb.weight", "overwrite": True}
    with pytest.raises(RefusedError, match=r"--keep head\.weight"):
        reshard.convert(source, tmp_path / "q.pt", **flags)
    report = reshard.convert(source, tmp_path / "q.pt", keep="head.weight", **flags)
    assert "not-a-torchrec-table" in {remark.code for remark in report.remarks}
    assert torch.equal(torch.load(tmp_path / "q.pt")["head.weight"], rows)
