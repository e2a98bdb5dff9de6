import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import reshard
from tests.support.values import assert_same, read_values


def test_tables_read_as_tensorflow_wrote_them(saved):
    assert_same(read_values(saved[0]), saved[1])


@pytest.mark.parametrize(
    "index",
    [
        *(5, -1, [3, 17, 3], [], slice(10, 100, 7), slice(None, None, -1), np.eye(2, dtype=int)),
        *((7, 2), ([3, 17], [0, 1]), ([3, 17], slice(2)), (slice(9), [0, 1]), (..., 1)),
    ],
    ids=str,
)
def test_rows_are_indexed_as_in_numpy(saved, index):
    with reshard.open(saved[0]) as checkpoint:
        user = checkpoint.tables["user"]
        assert (user.shape, user.dtype, len(user)) == ((150, 5), np.float32, 150)
        for view, slot in (user, "parameters"), (user.slots["accumulators"], "accumulators"):
            np.testing.assert_array_equal(view[index], saved[1]["user"][slot][index], strict=True)


def test_padding_and_unknown_names_are_out_of_reach(saved):
    tables = reshard.open(saved[0]).tables
    with pytest.raises(IndexError, match="no row 150"):
        tables["user"][150]
    with pytest.raises(KeyError, match="Did you mean 'user'"):
        tables["usr"]
    assert "usr" not in tables


def test_an_unknown_keyword_is_an_error(saved, tmp_path):
    with pytest.raises(TypeError, match="Did you mean 'dry_run'"):
        reshard.convert(saved[0], tmp_path / "b", to="v5p-8", dryrun=True)


def test_converting_imports_no_framework(saved, tmp_path):
    script = (
        "import sys, reshard\n"
        "assert reshard.convert(*sys.argv[1:], to='v6e-3', verify=True).verification.ok\n"
        "print(*{'tensorflow', 'jax', 'torch', 'tensorstore', 'fsspec'} & sys.modules.keys())"
    )
    command = [sys.executable, "-c", script, saved[0], tmp_path / "b"]
    assert subprocess.run(command, check=True, capture_output=True).stdout.strip() == b""


def test_every_other_tensor_reads_as_numpy_would_index_it(tmp_path):
    kernel = np.arange(60, dtype=np.float32).reshape(5, 4, 3)
    values = {"kernel": kernel, "step": np.int64(7), "name": "text", "none": np.zeros((0, 2))}
    variables = {key: tf.Variable(value) for key, value in values.items()}
    tensors = reshard.open(tf.train.Checkpoint(**variables).write(str(tmp_path / "c"))).tensors
    assert len(tensors) == 4 and np.asarray(tensors["step"]) == 7 and tensors["step"][()] == 7
    assert np.asarray(tensors["none"]).shape == (0, 2)
    for index in (np.s_[:], -1, np.s_[::-2, 1], np.s_[..., 0], [3, 0], np.s_[2, :, 1], np.s_[4:1]):
        np.testing.assert_array_equal(tensors["kernel"][index], kernel[index], strict=True)
    with pytest.raises(reshard.RefusedError, match="holds string"):
        np.asarray(tensors["name"])
    with pytest.raises(KeyError, match="no tensor 'kernal'"):
        tensors["kernal"]
