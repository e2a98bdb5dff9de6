"""Which step a path stands for, and what a new step may replace."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import reshard
from reshard.errors import RefusedError
from tests.formats.orbax.fixtures import FIXTURE, STEP, VALUES, layouts_file
from tests.support.files import contents
from tests.support.values import assert_same, read_values


def test_a_managers_folder_means_its_latest_finished_step(tmp_path):
    shutil.copytree(FIXTURE / "manager", tmp_path, dirs_exist_ok=True)
    unfinished = shutil.copytree(STEP, tmp_path / "9.orbax-checkpoint-tmp-0")
    np.testing.assert_array_equal(
        read_values(tmp_path)["zip"]["parameters"], -VALUES["zip"]["parameters"]
    )
    assert_same(read_values(tmp_path / "7"), VALUES)
    with pytest.raises(RefusedError, match="never saved to the end"):
        reshard.open(unfinished)


def test_a_step_is_replaced_only_on_request(tmp_path):
    reshard.convert(STEP, tmp_path, to="v6e-8", step=9)
    assert any("later step 9" in w for w in reshard.convert(STEP, tmp_path, to="v6e-8").warnings)
    with pytest.raises(RefusedError, match="already exists"):
        reshard.convert(STEP, tmp_path, to="v5p-8")
    with pytest.raises(RefusedError, match="manager's folder"):
        reshard.convert(STEP, tmp_path / "7", to="v5p-8")
    reshard.convert(STEP, tmp_path, to="v5p-8", overwrite=True)
    assert reshard.convert(STEP, tmp_path, to="v5p-8", resume=True).bytes_reused
    assert_same(read_values(tmp_path / "7"), VALUES)


@pytest.mark.parametrize("source", ["manager/7", "zarr3"])
def test_overwriting_deletes_no_file_of_the_user(tmp_path, source):
    options = {"source_layouts": layouts_file(tmp_path), "overwrite": True}
    step = Path(
        reshard.convert(FIXTURE / source, tmp_path / "out", to="v6e-4", **options).destination
    )
    reshard.convert(FIXTURE / source, tmp_path / "out", to="v6e-8", no_stacking=True, **options)
    for own in ("notes.txt", "plots/loss.png", "model/notes.txt"):
        (step / own).parent.mkdir(exist_ok=True)
        (step / own).write_text("mine")
        before = contents(step)
        with pytest.raises(RefusedError, match=own.partition("/")[0]):
            reshard.convert(FIXTURE / source, tmp_path / "out", to="v5p-8", **options)
        assert contents(step) == before
        (step / own).unlink()


def test_a_step_that_was_only_begun_is_passed_over(tmp_path):
    shutil.copytree(STEP, tmp_path / "7")
    shutil.copytree(STEP / "model", tmp_path / "8/model")
    assert_same(read_values(tmp_path), VALUES)
    assert any("8 is passed over" in warning for warning in reshard.verify(tmp_path).warnings)
