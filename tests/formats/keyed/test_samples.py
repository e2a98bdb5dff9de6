"""Files that TorchRec, torchsnapshot and torch.save wrote, restored by stock TensorFlow."""

import re

import numpy as np
import pytest

import reshard
from tests.support.samples import sample
from tests.support.tf_job import Job
from tests.support.values import assert_same, read_values

SLICE = {"format": "tf", "devices": 3, "cores_per_device": 4, "batch_size": 16}


def restored(prefix, expected, optimizer):
    shapes = {name: expected[name]["parameters"].shape for name in sorted(expected)}
    return Job(3, 4, shapes, optimizer).restore(prefix)


@pytest.mark.parametrize(
    "name", ["dcp_rowwise_2ranks", "dcp_mixed_colwise_fp16", "torchsnapshot_twhin_like"]
)
def test_sharded_tables_and_their_state(name, tmp_path):
    source, expected = sample(f"torch/{name}"), {}
    for key, cells in np.load(source / "expected.npz").items():
        if (match := re.search(r"embedding_bags\.(\w+)\.weight(.*)", key)) and cells.ndim == 2:
            slots = expected.setdefault(match[1], {"accumulators": np.full(cells.shape, 0.1, "f4")})
            if match[2]:
                slots["accumulators"] = np.where(cells == 0, np.float32(1e-12), cells)
            else:
                slots["parameters"] = cells.astype(np.float32)
    reshard.convert(source, tmp_path / "out", optimizer="adagrad", **SLICE)
    assert_same(restored(tmp_path / "out", expected, "adagrad"), expected)
    assert reshard.verify(source, tmp_path / "out", optimizer="adagrad").ok


def test_views_in_a_state_dict(tmp_path):
    source, arrays = sample("torch/state_dict"), np.load(sample("torch/state_dict/expected.npz"))
    keys = {key.split(".")[-2]: key for key in arrays}
    expected = {name: {"parameters": arrays[key].astype("f4")} for name, key in keys.items()}
    plain = {name: key for name, key in keys.items() if "embedding_bags" not in key}
    reshard.convert(source, tmp_path / "out", table=plain, **SLICE)
    assert_same(restored(tmp_path / "out", expected, "sgd"), expected)


@pytest.mark.parametrize(
    ("path", "key"),
    [
        ("dcp-hf-shards/ckpt", "r.weight"),
        ("dcp-hf-shards/ckpt/shard-00002-model-00001-of-00001.safetensors", "r.weight"),
        ("hf-bin-shards/model", "model.embed_tokens.weight"),
        ("numbered-optimizer-state/train.pt", "model.emb.weight"),
        ("pickle-extras/*.pt", "model.emb.weight"),
        ("torchrec-per-rank-torch-save/ckpt", None),
        ("whole-module/model.pt", "0.weight"),
    ],
)
def test_ordinary_files(tmp_path, path, key):
    case, _, pattern = path.partition("/")
    folder, flags = sample(f"ordinary/{case}"), {"table": {"t": key} if key else None}
    expected = sorted(cells.tobytes() for cells in np.load(folder / "expected.npz").values())
    sources = list(folder.glob(pattern))
    assert sources
    for number, source in enumerate(sources):
        for name, target in ("tf", SLICE), ("same", {}):
            out = tmp_path / f"{name}{number}"
            assert reshard.convert(source, out, verify=True, **flags, **target).verification.ok
            tables = read_values(out).values()
            assert sorted(cells.tobytes() for t in tables for cells in t.values()) == expected
