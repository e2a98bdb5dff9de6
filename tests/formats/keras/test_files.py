"""Keras files without Keras. tests/peers/keras has the real library load what we write."""

import json

import h5py
import numpy as np
import pytest

import reshard
from reshard.errors import RefusedError
from reshard.model.history import History
from reshard.resolve.sources import read_checkpoint
from tests.formats.keras.fixtures import (
    ARCHIVE,
    EXPECTED,
    WEIGHTS,
    topology_file,
    weights_file,
    write_archive,
)
from tests.support.samples import sample
from tests.support.values import assert_same, load_npz, read_values

VALUES = load_npz(EXPECTED)


@pytest.fixture
def convert(tmp_path):
    def run(name, source=ARCHIVE, **flags):
        flags = {"to": "v5p-8", "source_layouts": topology_file(tmp_path)} | flags
        return reshard.convert(source, tmp_path / name, **flags)

    return run


def test_the_topology_is_asked_for_and_is_enough(tmp_path):
    with pytest.raises(RefusedError, match='topology: "SLICE"') as refusal:
        read_values(ARCHIVE)
    assert "tables {" not in str(refusal.value)
    assert_same(read_values(ARCHIVE, source_layouts=topology_file(tmp_path)), VALUES)
    with pytest.raises(RefusedError, match="does not fit"):
        read_values(ARCHIVE, source_layouts=topology_file(tmp_path, "v5p-8"))


def test_a_topology_without_a_config_is_said_to_lack_the_tables(tmp_path):
    with pytest.raises(RefusedError, match="lists none of its tables") as refusal:
        read_values(weights_file(tmp_path), source_layouts=topology_file(tmp_path))
    assert "tables {" in str(refusal.value) and "SLICE" not in str(refusal.value)


def test_typed_layouts_may_not_contradict_the_config(tmp_path):
    text = topology_file(tmp_path).read_text()
    for name in ("zip", "user", "item", "wide"):
        stack, shape = "wide" if name == "wide" else "s", list(VALUES[name]["parameters"].shape)
        text += f'tables {{ table_name: "{name}" stacked_table_name: "{stack}" '
        text += f"unsharded_shape: {shape} }}\n"
    (tmp_path / "typed").write_text(text)
    with pytest.raises(RefusedError, match="contradicts the config"):
        read_values(ARCHIVE, source_layouts=tmp_path / "typed")


@pytest.mark.parametrize("key", ["embedding/vars/0", "embedding/vars/3", "embedding"])
@pytest.mark.parametrize("keep", [[], ["embedding/vars/0"]])
def test_a_stack_is_never_a_plain_table(tmp_path, key, keep):
    with pytest.raises(RefusedError, match="is a SparseCore stack"):
        reshard.convert(weights_file(tmp_path), tmp_path / "t.pt", table={"user": key}, keep=keep)


def test_a_layer_that_only_looks_like_one_is_kept(tmp_path):
    flags = {"table": {"head": "head"}, "drop_slots": True, "format": "safetensors"}
    with pytest.raises(RefusedError, match="--keep embedding/vars/0"):
        reshard.convert(weights_file(tmp_path), tmp_path / "out", **flags)
    reshard.convert(weights_file(tmp_path), tmp_path / "out", keep=["embedding/vars/0"], **flags)
    assert list(read_values(tmp_path / "out")) == ["head"]


def test_into_never_takes_the_sources_topology_for_the_hosts(convert):
    with pytest.raises(RefusedError, match="pass it with --layouts"):
        convert("out.keras", to=None, into=ARCHIVE)


def test_a_file_without_its_tables_says_so(tmp_path):
    with h5py.File(weights := weights_file(tmp_path), "a") as file:
        for name in list(file["embedding/vars"]):
            del file["embedding/vars"][name]
        # This is all that the layer saves on the TensorFlow backend.
        file["embedding/vars/0"] = np.zeros(1, np.float32)
    archive = write_archive(tmp_path / "m.keras", {WEIGHTS: weights.read_bytes()})
    with h5py.File(weights, "a") as file:
        file["embedding/vars"].attrs["name"] = "distributed_embedding_1"
    for path in (archive, weights):
        with pytest.raises(RefusedError, match="holds no SparseCore tables for 'embedding'"):
            reshard.convert(path, tmp_path / "out.weights.h5", to="v5p-8")


def test_a_newer_note_is_refused(tmp_path, convert):
    with h5py.File(convert("out.weights.h5").destination, "a") as file:
        note = json.loads(file.attrs["_reshard_tables"])
        file.attrs["_reshard_tables"] = json.dumps(note | {"version": 2})
    with pytest.raises(RefusedError, match="Upgrade"):
        read_values(tmp_path / "out.weights.h5")


def test_what_keras_could_not_load_is_refused(tmp_path, convert):
    with pytest.raises(RefusedError, match="keras-rs has no such optimizer"):
        convert("out.keras", optimizer="adagrad_momentum")
    with pytest.raises(RefusedError, match="picks its loader"):
        convert("out.h5")
    with pytest.raises(RefusedError, match="holds a model's config"):
        convert("out.keras", convert("out.weights.h5").destination, source_layouts=None)


@pytest.mark.parametrize(
    "edits",
    [
        {"only": "wide", "resize": {"wide": 200}},
        {"only": "user"},
        {"widen": {"user": 20}, "row_map": {"zip": np.array([3, -1, 0])}},
        {"no_stacking": True, "rename": {"zip": "a"}, "optimizer": "adam"},
        {"to": "unsharded", "dtype": "float16", "drop_slots": True},
    ],
)
def test_edits_give_what_they_give_in_any_format(tmp_path, convert, edits):
    assert convert("out.keras", verify=True, **edits).verification.ok
    convert("tf/ckpt", format="tf")
    convert("edited/ckpt", tmp_path / "tf", source_layouts=None, **edits)
    assert_same(read_values(tmp_path / "out.keras"), read_values(tmp_path / "edited"))


def test_the_step_of_a_new_layer_can_be_set(tmp_path, convert):
    convert("tf/ckpt", format="tf")
    convert("out.weights.h5", tmp_path / "tf", format="keras", step=70, source_layouts=None)
    with h5py.File(tmp_path / "out.weights.h5") as file:
        assert file["embedding/vars/4"][()] == 70


@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_samples(name):
    folder = sample("keras/sparsecore_4x4")
    values = read_values(folder / name, source_layouts=folder / "layouts.pbtxt")
    assert_same(values, load_npz(folder / "expected.npz"))
    folder = sample("ordinary/keras3-files")
    values = read_values(folder / name, table={"words": "layers/embedding/vars/0"})
    (expected,) = np.load(folder / "expected.npz").values()
    np.testing.assert_array_equal(values["words"]["parameters"], expected)


def test_a_plain_file_of_ours_verifies_on_sparsecore(tmp_path, convert):
    convert("t.safetensors", to="unsharded")
    plain, stacked = tmp_path / "plain.weights.h5", tmp_path / "stacked.weights.h5"
    reshard.convert(tmp_path / "t.safetensors", plain, to="unsharded")
    assert reshard.convert(plain, stacked, to="v6e-4", verify=True).verification.ok
    assert reshard.verify(plain, stacked).ok
    assert_same(read_values(stacked), VALUES)


@pytest.mark.parametrize(("layer", "warned"), [("dense", False), ("tpu_embedding_1", True)])
def test_a_keras_2_file_is_only_said_to_lack_tables_that_its_model_had(tmp_path, layer, warned):
    with h5py.File(path := tmp_path / "m.h5", "w") as file:
        file.attrs["layer_names"] = np.array([b"words", layer.encode()])
        file["words/words/embeddings:0"] = np.ones((5, 2), np.float32)
    codes = [remark.code for remark in reshard.inspect(path).remarks]
    assert ("tables-not-saved" in codes) == warned


def test_a_single_table_goes_to_its_own_key(tmp_path, convert):
    convert("t.safetensors", to="unsharded", drop_slots=True)
    keys = ["towers/{table}", "zip=postcodes"]
    out = tmp_path / "out.weights.h5"
    reshard.convert(tmp_path / "t.safetensors", out, to="unsharded", key=keys)
    with h5py.File(out) as file:
        np.testing.assert_array_equal(file["postcodes/vars/0"], VALUES["zip"]["parameters"])
        np.testing.assert_array_equal(file["towers/user/vars/0"], VALUES["user"]["parameters"])


@pytest.mark.parametrize("name", ["out.keras", "out.weights.json"])
def test_the_history_is_stored_and_continued(tmp_path, convert, name):
    convert(f"first/{name}", resize={"user": 200})
    convert(f"second/{name}", tmp_path / "first" / name, source_layouts=None, to="v6e-8")
    origins = History.of(read_checkpoint(tmp_path / "second" / name)).origins
    assert [origin.source for origin in origins] == [str(ARCHIVE), str(tmp_path / "first" / name)]
