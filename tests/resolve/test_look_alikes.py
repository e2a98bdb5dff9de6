"""No tensor that is a table's may keep its rows while the table's move."""

import shlex

import numpy as np
import pytest
import safetensors.numpy

import reshard
from tests.support.tf_job import distinct

ROW_MAP = {"w": [7, -1, 2, 0, 9]}


def save(folder, *keys):
    tensors = {key: distinct((10, 4), key) for key in ("model.emb.weight", *keys)}
    safetensors.numpy.save_file(tensors, folder / "a.safetensors")
    return tensors


def convert(folder, **flags):
    flags = {"table": "w=model.emb.weight", "row_map": ROW_MAP, "verify": True} | flags
    report = reshard.convert(folder / "a.safetensors", folder / "b.safetensors", **flags)
    assert report.verification.ok
    return report, safetensors.numpy.load_file(folder / "b.safetensors")


@pytest.mark.parametrize("flag", ["--slot", "--keep"])
def test_a_tensor_named_after_the_table_needs_a_word_from_the_user(tmp_path, flag):
    tensors = save(tmp_path, key := "trace.emb.weight.decayed")
    with pytest.raises(reshard.RefusedError) as refusal:
        convert(tmp_path)
    advice = shlex.split(str(refusal.value).splitlines()[-1].replace("SLOT", "momenta"))
    report, stored = convert(tmp_path, **{flag[2:]: advice[advice.index(flag) + 1]})
    moved = np.where(np.array(ROW_MAP["w"])[:, None] < 0, 0, tensors[key][ROW_MAP["w"]])
    np.testing.assert_array_equal(stored[key], moved if flag == "--slot" else tensors[key])
    assert not report.warnings


def test_verify_does_not_call_unmoved_state_equal(tmp_path):
    save(tmp_path, key := "trace.emb.weight")
    convert(tmp_path, keep=key)
    paths = tmp_path / "a.safetensors", tmp_path / "b.safetensors"
    with pytest.raises(reshard.RefusedError, match="--keep"):
        reshard.verify(*paths, table="w=model.emb.weight", row_map=ROW_MAP)


def test_a_mere_likeness_of_shape_warns(tmp_path):
    save(tmp_path, "model.head.weight")
    (warning,) = convert(tmp_path)[0].warnings
    assert "'model.head.weight'" in warning and "--slot w:" in warning


def test_state_that_is_named_as_a_table_warns(tmp_path):
    save(tmp_path, key := "optimizer.state.0.exp_avg_sq")
    tables = {"w": "model.emb.weight", "v": key}
    report, _ = convert(tmp_path, table=tables, row_map=None, resize={"w": 12, "v": 12})
    assert any(key in warning and "--slot" in warning for warning in report.warnings)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"slot": "w:momenta=absent"}, "no free tensor"),
        ({"slot": "w:momenta=model.emb.weight"}, "already has"),
        ({"slot": "momenta=x"}, "name a table and a slot"),
        ({"keep": "absent"}, "no tensor 'absent'"),
    ],
)
def test_a_wrong_key_is_refused(tmp_path, flags, cause):
    save(tmp_path)
    with pytest.raises(reshard.RefusedError, match=cause):
        convert(tmp_path, **flags)


def test_keep_may_name_a_tensor_that_only_the_host_has(tmp_path):
    tensors = save(tmp_path)
    host = {key: distinct((10, 4), key) for key in ("emb.weight", "shadow.emb.weight")}
    safetensors.numpy.save_file(host, tmp_path / "host.safetensors")
    flags = {"into": tmp_path / "host.safetensors", "key": "emb.weight", "row_map": None}
    _, stored = convert(tmp_path, keep="shadow.emb.weight", **flags)
    np.testing.assert_array_equal(stored["emb.weight"], tensors["model.emb.weight"])
    np.testing.assert_array_equal(stored["shadow.emb.weight"], host["shadow.emb.weight"])


STATE = "optimizer.state.0.sum", "optimizer.state.1.sum"


@pytest.mark.parametrize("flags", [{"drop_slots": True}, {"drop": "w", "add": "v=10x4"}])
def test_state_that_outlives_its_table_or_slots_is_named(tmp_path, flags):
    tensors = save(tmp_path, *STATE)
    report, stored = convert(tmp_path, row_map=None, **flags)
    (warning,) = report.warnings
    assert STATE[0] in warning and "copied as it is" in warning
    np.testing.assert_array_equal(stored[STATE[0]], tensors[STATE[0]])
    assert not convert(tmp_path, row_map=None, keep=STATE, overwrite=True, **flags)[0].warnings


def test_state_that_does_not_cross_is_named(tmp_path):
    tensors = save(tmp_path, *STATE)
    paths = tmp_path / "a.safetensors", tmp_path / "b"
    flags = {"table": "w=model.emb.weight", "format": "npy"}
    (warning,) = reshard.convert(*paths, dry_run=True, **flags).warnings
    assert STATE[1] in warning and "--slot w:" in warning
    assert not reshard.convert(*paths, dry_run=True, drop_slots=True, **flags).warnings
    assert not reshard.convert(*paths, slot=f"w:accumulators={STATE[1]}", **flags).warnings
    stored = np.load(tmp_path / "b/slots/w.accumulators.npy")
    np.testing.assert_array_equal(stored, tensors[STATE[1]])
