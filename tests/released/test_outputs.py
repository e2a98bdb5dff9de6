"""What a release wrote still opens, and the same request still gives the same rows."""

import json
import shutil

import pytest

import reshard
from tests.released import cases
from tests.released.releases import EDITS, SECOND, SOURCE, as_flags, destination
from tests.support.values import assert_same, load_npz, read_values


def assert_as_released(cli, path, release, name):
    result = release.answers("results")[name]
    assert cases.digests(path) == result["digests"]
    found, released = json.loads(cli("inspect", path, "--json")[1]), result["inspection"]
    assert found["format"] == released["format"]
    for kind in ("tables", "stacks"):
        by_name = {entry["name"]: entry for entry in found[kind]}
        assert by_name.keys() == {entry["name"] for entry in released[kind]}
        for entry in released[kind]:
            assert {field: by_name[entry["name"]][field] for field in entry} == entry


@cases.for_each(lambda release: release.outputs)
def test_a_stored_output_opens_and_converts(release, name, cli, tmp_path):
    stored = release.output(name)
    assert_as_released(cli, stored, release, name)
    assert reshard.verify(stored).ok
    result = reshard.convert(stored, tmp_path / "plain", format="safetensors").destination
    assert cases.digests(result) == release.answers("results")[name]["digests"]


@cases.for_each(lambda release: [n for n, request in release.outputs.items() if "seed" in request])
def test_a_stored_output_verifies_with_its_edits(release, name):
    stored = release.output(name)
    assert reshard.verify(SOURCE, stored, **EDITS).ok
    assert not reshard.verify(SOURCE, stored, **EDITS | {"seed": 12}).ok


@cases.for_each(lambda _: ["tf-unsharded", "orbax-unsharded", "orbax-own-layouts"])
def test_an_unedited_output_has_the_rows_that_tensorflow_saved(release, name):
    assert_same(read_values(release.output(name)), load_npz("source.npz"))


@cases.for_each(lambda _: ["orbax"])
def test_the_checksums_noted_in_an_orbax_item_are_checked(release, name, tmp_path):
    copy = shutil.copytree(release.output(name), tmp_path / "result")
    (rows,) = copy.glob("*/model/d/" + "0" * 32)
    data = bytearray(rows.read_bytes())
    data[0] ^= 1
    rows.write_bytes(data)
    with pytest.raises(reshard.DamagedError):
        reshard.verify(copy)


@cases.for_each(lambda release: release.requests)
def test_keywords_give_the_released_result(release, name, cli, tmp_path):
    report = cases.convert(release.requests[name], tmp_path)
    assert_as_released(cli, report.destination, release, name)


@cases.for_each(lambda release: release.requests)
def test_flags_give_the_released_result(release, name, cli, tmp_path):
    request = release.requests[name]
    source, result = request.get("src", SOURCE), destination(request, tmp_path)
    status, _, errors = cli("convert", source, result, *as_flags(cases.keywords(request)))
    assert status == 0, errors
    assert_as_released(cli, result, release, name)


@cases.for_each(lambda release: release.new_rows)
@pytest.mark.parametrize("target", [{}, {"to": "v5p-16"}, {"to": "unsharded"}], ids=str)
def test_new_rows_have_the_released_values(release, name, target, tmp_path):
    report = cases.convert(release.new_rows[name] | target, tmp_path)
    assert cases.new_rows(report.destination) == release.answers("new_rows")[name]


def test_a_noted_copy_stays_tied(tmp_path):
    reshard.convert(SECOND.output("safetensors-tied"), tmp_path / "grown", resize={"words": 12})
    values = read_values(tmp_path / "grown", table={"words": "embed.weight"})
    copy = read_values(tmp_path / "grown", table={"head": "lm_head.weight"})["head"]
    assert len(copy["parameters"]) == 12
    assert_same({"words": copy}, {"words": values["words"]})
