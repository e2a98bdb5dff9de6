"""The safetensors library writes the inputs and loads the outputs."""

import json

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import reshard
from reshard.containers import safetensors
from tests.support.stores import gcs_bucket  # noqa: F401
from tests.support.tf_job import Job, distinct
from tests.support.values import assert_same, read_values

INDEX, KEY = "model.safetensors.index.json", "model.embed_tokens.weight"
TENSORS = {
    KEY: distinct((50, 8), "words"),
    "flags": np.array([True, False, True]),
    "step": np.array(7),
    "empty": np.zeros((0, 4), np.float16),
    "lm_head.weight": distinct((50, 8), "head"),
}


def make_folder(folder, sharded):
    (folder / "pooling").mkdir(parents=True)
    for name in ("config.json", "tokenizer.json", "pooling/config.json", "pytorch_model.bin"):
        (folder / name).write_text(name)
    (folder / "empty.txt").touch()
    (folder / "optimizer.pt").write_text("no copy of the model")
    names = [
        f"model-0000{n}-of-00002.safetensors" if sharded else "model.safetensors" for n in "12"
    ]
    homes = {key: names[number % 2] for number, key in enumerate(TENSORS)}
    for name in names:
        held = {key: cells for key, cells in TENSORS.items() if homes[key] == name}
        save_file(held, folder / name, {"format": "pt"})
    if sharded:
        total = {"total_size": sum(cells.nbytes for cells in TENSORS.values())}
        (folder / INDEX).write_text(json.dumps({"metadata": total, "weight_map": homes}))
    return folder


def load_folder(folder):
    files = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    homes = [(key, name) for name, held in files.items() for key in held]
    tensors = {key: files[name][key] for key, name in homes}
    assert len(tensors) == len(homes)
    if len(files) > 1:
        index = json.loads((folder / INDEX).read_text())
        assert index["weight_map"] == dict(homes)
        assert index["metadata"]["total_size"] == sum(t.nbytes for t in tensors.values())
    return tensors


def assert_holds(tensors, expected):
    assert_same({"": tensors}, {"": expected})


@pytest.mark.parametrize(("shard_bytes", "files"), [(1 << 30, 1), (5000, 9)])
def test_the_library_loads_sparsecore_tables(tmp_path, monkeypatch, shard_bytes, files):
    monkeypatch.setattr(safetensors, "SHARD_BYTES", shard_bytes)
    values = Job(devices=3, optimizer="adam").save(tmp_path / "in")
    reshard.convert(tmp_path / "in", tmp_path / "out", format="safetensors")
    expected = {
        f"embedding_bags.{table}.weight.{slot}".removesuffix(".parameters"): cells
        for table, slots in values.items()
        for slot, cells in slots.items()
    }
    assert_holds(load_folder(tmp_path / "out"), expected)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == files
    assert_same(read_values(tmp_path / "out"), values)


@pytest.mark.parametrize("sharded", [False, True])
def test_tensorflow_restores_a_folders_table(tmp_path, sharded):
    source = make_folder(tmp_path / "in", sharded)
    job = {"devices": 3, "cores_per_device": 4, "batch_size": 16}
    reshard.convert(source, tmp_path / "out", table={"words": KEY}, format="tf", **job)
    restored = Job(3, 4, {"words": (50, 8)}, "sgd").restore(tmp_path / "out")
    assert_same(restored, {"words": {"parameters": TENSORS[KEY]}})


def convert_into(host, out, tmp_path, **flags):
    """Gives the report, and the tensors that `out` must hold."""
    table = distinct((50, 8), "new")
    save_file({"embeddings.words.weight": table}, tmp_path / "new.safetensors")
    report = reshard.convert(tmp_path / "new.safetensors", out, into=host, key=KEY, **flags)
    assert reshard.verify(tmp_path / "new.safetensors", out, into=host, key=KEY).ok
    return report, TENSORS | {KEY: table}


@pytest.mark.parametrize("sharded", [False, True])
def test_into_copies_the_folder_but_no_stale_weights(tmp_path, sharded):
    host, out = make_folder(tmp_path / "host", sharded), tmp_path / "out"
    convert_into(host, out, tmp_path)
    report, expected = convert_into(host, out, tmp_path, overwrite=True)
    assert_holds(load_folder(out), expected)
    names = [{str(path.relative_to(top)) for path in top.rglob("*")} for top in (host, out)]
    assert names[0] ^ names[1] == {"pytorch_model.bin"}
    assert any("pytorch_model.bin" in change for change in report.changes)
    assert (out / "pooling/config.json").read_text() == "pooling/config.json"
    for path in out.glob("*.safetensors"):
        metadata = safe_open(path, "numpy").metadata()
        metadata.pop("reshard_history", None)
        assert metadata == {"format": "pt"}


@pytest.mark.parametrize("sharded", [False, True])
def test_a_folder_on_an_object_store(tmp_path, sharded, gcs_bucket):  # noqa: F811
    bucket = gcs_bucket
    host = bucket.upload(make_folder(tmp_path / "host", sharded), "host")
    _, expected = convert_into(host, f"{bucket.url}/out", tmp_path)
    out = bucket.download("out", tmp_path / "out")
    assert_holds(load_folder(out), expected)
    assert (out / "tokenizer.json").read_text() == "tokenizer.json"


@pytest.mark.parametrize(("sharded", "status"), [(False, 0), (True, 2)])
def test_overwrite_never_costs_a_tokenizer(cli, tmp_path, sharded, status):
    out = make_folder(tmp_path / "out", sharded)
    save_file({"embeddings.t.weight": TENSORS[KEY]}, tmp_path / "in.safetensors")
    assert cli("convert", tmp_path / "in.safetensors", out)[0] == 2
    assert cli("convert", tmp_path / "in.safetensors", out, "--overwrite")[0] == status
    assert (out / "tokenizer.json").read_text() == "tokenizer.json"
    assert (KEY in load_folder(out)) == sharded


@pytest.mark.parametrize("name", [INDEX, "model-00002-of-00002.safetensors"])
def test_a_set_with_a_file_missing_is_damaged(cli, tmp_path, name):
    (make_folder(tmp_path, sharded=True) / name).unlink()
    status, _, error = cli("inspect", tmp_path)
    assert (status, f"{name} is missing" in error) == (3, True)


@pytest.mark.parametrize(
    ("homes", "fault"),
    [
        ({"step": "model-00002-of-00002.safetensors"}, "does not belong"),
        ({"lost": "model-00002-of-00002.safetensors"}, "is not in"),
        ({"step": "../model.safetensors"}, "outside"),
    ],
)
def test_an_index_must_fit_its_files(cli, tmp_path, homes, fault):
    path = make_folder(tmp_path, sharded=True) / INDEX
    path.write_text(json.dumps({"weight_map": json.loads(path.read_text())["weight_map"] | homes}))
    status, _, error = cli("inspect", tmp_path)
    assert (status, fault in error) == (3, True)


def test_berts_embeddings_are_no_collection(tmp_path):
    tensors = {f"embeddings.{name}.weight": distinct((4, 8), name) for name in ("word", "position")}
    save_file(tensors | {"embeddings.LayerNorm.weight": np.ones(8)}, tmp_path / "in.safetensors")
    assert list(read_values(tmp_path, table="words=embeddings.word.weight")) == ["words"]


@pytest.mark.parametrize("entry", [-1, 50])
def test_an_idx_map_that_leaves_its_table_is_damage(tmp_path, entry):
    tensors = {"weight": TENSORS[KEY], "idx_map": np.array([entry, *range(1, 50)])}
    save_file(tensors, tmp_path / "in.safetensors")
    with pytest.raises(reshard.DamagedError, match="idx_map"):
        reshard.convert(tmp_path / "in.safetensors", tmp_path / "out", format="tf", to="v6e-4")


def test_a_shard_without_its_index_is_not_the_checkpoint(cli, tmp_path):
    (make_folder(tmp_path, sharded=True) / INDEX).unlink()
    shard = tmp_path / "model-00001-of-00002.safetensors"
    status, _, error = cli("inspect", shard)
    assert (status, "no shard numbers" in " ".join(error.split())) == (2, True)
    alone = shard.rename(tmp_path / "words.safetensors")
    assert_same(read_values(alone, table={"t": KEY}), {"t": {"parameters": TENSORS[KEY]}})


def test_a_folder_with_weights_of_two_saves_gets_a_warning(tmp_path):
    save_file({KEY: TENSORS[KEY] + 1}, make_folder(tmp_path, sharded=True) / "model.safetensors")
    assert "name the file that you mean" in reshard.verify(tmp_path).warnings[0]
    single = read_values(tmp_path / "model.safetensors", table={"t": KEY})
    assert_same(single, {"t": {"parameters": TENSORS[KEY] + 1}})
