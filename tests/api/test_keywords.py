"""Keywords as people type them, and the gate that `strict` puts before a result."""

import numpy as np
import pytest
import safetensors.numpy

import reshard


@pytest.fixture
def paths(tmp_path):
    rng = np.random.default_rng(0)
    keys = [f"embedding_bags.t_{name}.weight" for name in ("user", "item")]
    tensors = {key: rng.random((10, 4), np.float32) for key in keys}
    tensors[keys[0]][3, 1] = np.nan
    safetensors.numpy.save_file(tensors, tmp_path / "a.safetensors")
    return tmp_path / "a.safetensors", tmp_path / "b.safetensors"


@pytest.mark.parametrize("false", [0, np.False_, False])
@pytest.mark.parametrize("switch", ["with_dense", "expand_rowwise", "drop_slots", "set_latest"])
def test_a_false_switch_is_off(paths, switch, false):
    assert not reshard.convert(*paths, dry_run=True, **{switch: false}).remarks


@pytest.mark.parametrize("flags", [{"rename": "t_user=u,t_item=i"}, {"add": "a=2x2,b=3x3"}])
def test_two_pairs_in_one_flag_are_refused(paths, flags):
    with pytest.raises(reshard.RefusedError, match="Repeat the flag"):
        reshard.convert(*paths, **flags)


def test_rename_takes_a_star(paths):
    assert reshard.convert(*paths, rename="t_*=*", verify=True).verification.ok
    assert sorted(reshard.open(paths[1]).tables) == ["item", "user"]
    assert reshard.verify(*paths, rename="t_*=*").ok


def test_two_general_keys_are_refused(paths):
    with pytest.raises(reshard.RefusedError, match="T=TEMPLATE"):
        reshard.convert(*paths, key=["a.{table}", "b.{table}"])


def test_a_key_for_a_table_that_is_not_there_is_refused(paths):
    with pytest.raises(reshard.RefusedError, match="Did you mean 't_user'"):
        reshard.convert(*paths, key="t_usr=x.weight")


def test_the_mean_of_a_table_with_a_nan_is_refused(paths):
    with pytest.raises(reshard.RefusedError) as refusal:
        reshard.convert(*paths, resize="t_user=12", init="mean")
    assert refusal.value.code == "not-finite" and not paths[1].exists()


def test_a_late_warning_stops_a_strict_run_before_it_publishes(paths):
    for resume in (False, True):
        with pytest.raises(reshard.RefusedError, match="--allow not-finite"):
            reshard.convert(*paths, dtype="float16", strict=True, resume=resume)
        assert not paths[1].exists()
    report = reshard.convert(*paths, dtype="float16", strict=True, allow="not-finite")
    assert paths[1].exists() and len(report.warnings) == 1


def test_new_rows_are_assumed_only_where_there_are_some(paths):
    def codes(row_map):
        report = reshard.convert(*paths, row_map={"t_item": row_map}, dry_run=True)
        return {remark.code for remark in report.remarks}

    assert "default-initializer" in codes([2, 1, -1]) - codes([2, 1, 0])
