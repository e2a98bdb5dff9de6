"""What release 4acf160 wrote still opens, and the same request still gives the same rows."""

import json
import shutil

import pytest

import reshard
from tests.released import cases
from tests.released.cases import SOURCE
from tests.support.values import assert_same, load_npz, read_values

RESULTS = cases.answers("results")


def assert_as_released(cli, path, name):
    assert cases.digests(path) == RESULTS[name]["digests"]
    found, released = json.loads(cli("inspect", path, "--json")[1]), RESULTS[name]["inspection"]
    assert found["format"] == released["format"]
    for kind in ("tables", "stacks"):
        by_name = {entry["name"]: entry for entry in found[kind]}
        assert by_name.keys() == {entry["name"] for entry in released[kind]}
        for entry in released[kind]:
            assert {field: by_name[entry["name"]][field] for field in entry} == entry


@pytest.mark.parametrize("name", cases.OUTPUTS)
def test_a_stored_output_opens_and_converts(name, cli, tmp_path):
    stored = f"outputs/{name}/result"
    assert_as_released(cli, stored, name)
    assert reshard.verify(stored).ok
    result = reshard.convert(stored, tmp_path / "plain", format="safetensors").destination
    assert cases.digests(result) == RESULTS[name]["digests"]


@pytest.mark.parametrize("name", ["tf", "orbax", "safetensors", "dcp", "torchsnapshot", "torch"])
def test_a_stored_output_verifies_with_its_edits(name):
    stored = f"outputs/{name}/result"
    assert reshard.verify(SOURCE, stored, **cases.EDITS).ok
    assert not reshard.verify(SOURCE, stored, **cases.EDITS | {"seed": 12}).ok


@pytest.mark.parametrize("name", ["tf-unsharded", "orbax-unsharded", "orbax-own-layouts"])
def test_an_unedited_output_has_the_rows_that_tensorflow_saved(name):
    assert_same(read_values(f"outputs/{name}/result"), load_npz("source.npz"))


def test_the_checksums_noted_in_an_orbax_item_are_checked(tmp_path):
    copy = shutil.copytree(cases.STORED / "outputs/orbax/result", tmp_path / "result")
    (rows,) = copy.glob("*/model/d/" + "0" * 32)
    data = bytearray(rows.read_bytes())
    data[0] ^= 1
    rows.write_bytes(data)
    with pytest.raises(reshard.DamagedError):
        reshard.verify(copy)


@pytest.mark.parametrize("name", cases.REQUESTS)
def test_keywords_give_the_released_result(name, cli, tmp_path):
    report = cases.convert(cases.REQUESTS[name], tmp_path / "result")
    assert_as_released(cli, report.destination, name)


@pytest.mark.parametrize("name", cases.REQUESTS)
def test_flags_give_the_released_result(name, cli, tmp_path):
    options = dict(cases.REQUESTS[name])
    source = options.pop("src", SOURCE)
    status, _, errors = cli("convert", source, tmp_path / "result", *cases.as_flags(options))
    assert status == 0, errors
    assert_as_released(cli, tmp_path / "result", name)


@pytest.mark.parametrize("name", cases.NEW_ROWS)
@pytest.mark.parametrize("target", [{}, {"to": "v5p-16"}, {"to": "unsharded"}], ids=str)
def test_new_rows_have_the_released_values(name, target, tmp_path):
    report = cases.convert(cases.NEW_ROWS[name] | target, tmp_path / "result")
    assert cases.new_rows(report.destination) == cases.answers("new_rows")[name]
