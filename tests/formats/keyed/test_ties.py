"""A format that cannot share storage holds a tied table twice."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import reshard
from reshard.engine.reader import Reader
from tests.support.tf_job import distinct

TABLE = distinct((100_000, 8), "words")
FLAGS = {"table": "t=wte.weight", "row_map": {"t": np.arange(100_000)[::-1]}}


def test_opening_reads_only_a_sample_of_a_tied_copy(tmp_path, monkeypatch):
    save_file({"wte.weight": TABLE, "lm_head.weight": TABLE}, path := tmp_path / "in.safetensors")
    read, rows = [], Reader.rows
    with monkeypatch.context() as patch:
        patch.setattr(Reader, "rows", lambda *a: read.append(a[3] - a[2]) or rows(*a))
        reshard.open(path, table=FLAGS["table"])
    assert 0 < sum(read) < len(TABLE) / 10
    reshard.convert(path, tmp_path / "out.safetensors", **FLAGS)
    for cells in load_file(tmp_path / "out.safetensors").values():
        np.testing.assert_array_equal(cells, TABLE[::-1])


@pytest.mark.parametrize("advice", ["keep", "follow"])
def test_a_copy_that_differs_outside_the_sample_is_not_overwritten(tmp_path, advice):
    head = TABLE.copy()
    head[7000] = 1
    save_file({"wte.weight": TABLE, "lm_head.weight": head}, path := tmp_path / "in.safetensors")
    with pytest.raises(reshard.RefusedError, match=f"some of its rows differ.*--{advice}"):
        reshard.convert(path, tmp_path / "out.safetensors", **FLAGS)
    flag = {advice: "lm_head.weight" if advice == "keep" else "t=lm_head.weight"}
    assert reshard.convert(
        path, tmp_path / "out.safetensors", verify=True, **FLAGS, **flag
    ).verification.ok
    found = load_file(tmp_path / "out.safetensors")["lm_head.weight"]
    np.testing.assert_array_equal(found, head if advice == "keep" else head[::-1])
