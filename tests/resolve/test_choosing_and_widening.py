"""`--only` and `--widen`, with TensorFlow restoring the results."""

import numpy as np
import pytest

import reshard
from tests.support.tf_job import TABLES, Job
from tests.support.values import assert_same


@pytest.mark.parametrize("width", [7, 12, 40])
def test_a_widened_table_keeps_its_columns_and_restacks(saved, tmp_path, width):
    edits = {"widen": {"user": width}, "resize": {"user": 170}}
    report = reshard.convert(saved[0], tmp_path / "b", to="v6e-4", verify=True, **edits)
    restored = Job(4, 2, TABLES | {"user": (170, width)}).restore(tmp_path / "b")
    user = restored["user"]
    trained = {slot: cells[:150, :5] for slot, cells in user.items()}
    assert_same(restored | {"user": trained}, saved[1])
    assert (user["accumulators"][:, 5:] == np.float32(0.1)).all()
    assert len(np.unique(user["parameters"][:, 5:])) > 0.99 * 170 * (width - 5)
    assert report.verification.ok
    assert not reshard.verify(saved[0], tmp_path / "b", seed=1, **edits)


def test_widening_never_narrows(saved, tmp_path):
    with pytest.raises(reshard.RefusedError, match="would lose columns"):
        reshard.convert(saved[0], tmp_path / "b", widen="user=4")


def test_only_takes_the_tables_that_match(saved, tmp_path):
    only = ["u*,zip"]
    assert reshard.convert(
        saved[0], tmp_path / "b", to="v6e-4", only=only, verify=True
    ).verification
    job = Job(4, 2, {name: TABLES[name] for name in ("user", "zip")})
    assert_same(job.restore(tmp_path / "b"), {name: saved[1][name] for name in job.tables})
    assert reshard.verify(saved[0], tmp_path / "b", only=only).tables_compared == 2
    assert reshard.verify(saved[0], tmp_path / "b", only="zip")
    assert not reshard.verify(saved[0], tmp_path / "b", only="*i*")
    assert [table.name for table in reshard.inspect(saved[0], only="?i*").tables] == ["wide", "zip"]


def test_only_takes_one_runs_table_into_another(saved, tmp_path):
    job = Job(3, 2)
    theirs = job.save(tmp_path / "job", seed=5)
    flags = {"into": tmp_path / "job", "only": "item"}
    reshard.convert(saved[0], tmp_path / "b", **flags)
    assert_same(job.restore(tmp_path / "b"), theirs | {"item": saved[1]["item"]})
    assert reshard.verify(saved[0], tmp_path / "b", **flags)


def test_an_exact_name_is_never_a_pattern(saved, tmp_path):
    rename = {"user": "*", "item": "a,b", "zip": "[z]"}
    reshard.convert(saved[0], tmp_path / "b", to="unsharded", rename=rename)
    for name in rename.values():
        assert [table.name for table in reshard.inspect(tmp_path / "b", only=name).tables] == [name]
    with pytest.raises(reshard.RefusedError, match=r"no table matches 'x\*'"):
        reshard.inspect(tmp_path / "b", only="wide,x*")
