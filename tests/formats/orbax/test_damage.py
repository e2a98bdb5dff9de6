import random
import shutil

import pytest

import reshard
from reshard.errors import DamagedError, RefusedError
from tests.formats.orbax.fixtures import (
    AGGREGATED,
    FIXTURE,
    STEP,
    VALUES,
    WIDE,
    layouts_file,
    topology_file,
)
from tests.support.values import assert_same, read_values

SPEC = "embedding_spec/proto.pbtxt"


@pytest.fixture
def step(tmp_path):
    return shutil.copytree(STEP, tmp_path / "7")


def files_of(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        (SPEC, "shard_rotation: 2", "shard_rotation: 3", "disagree on its place"),
        (SPEC, "num_sparsecores: 6", "num_sparsecores: 4", "saved from 3 devices"),
        (SPEC, 'stack_name: "wide"', 'stack_name: "side"', "none is stored"),
        (SPEC, "  vocab_size: 9", "  vocab_sise: 9", "lacks its name or its shape"),
        (SPEC, "table_specs {", "table_specs", "proto.pbtxt is damaged"),
        ("model/_METADATA", '"key": "accumulator"', '"key": "accumulatos"', "also called"),
        ("model/_METADATA", '"use_zarr3": false', '"use_zarr3": true', "zarr.json is missing"),
    ],
)
def test_metadata_that_contradicts_itself(step, file, old, new, message):
    (step / file).write_text((step / file).read_text().replace(old, new, 1))
    with pytest.raises(DamagedError, match=message):
        reshard.open(step)


def test_a_newer_spec_is_read_with_a_warning(step):
    (step / SPEC).write_text((step / SPEC).read_text() + "novelty: 1\n")
    assert_same(read_values(step), VALUES)
    assert "novelty" in reshard.verify(step).warnings[0]


@pytest.mark.parametrize("lost", ["model", SPEC, "model/_METADATA", "model/d"])
def test_something_is_missing(step, lost):
    shutil.rmtree(step / lost) if (step / lost).is_dir() else (step / lost).unlink()
    with pytest.raises(DamagedError, match="missing"):
        reshard.open(step)


def test_a_lost_chunk_is_not_taken_for_zeros(tmp_path):
    source = shutil.copytree(FIXTURE / "zarr3", tmp_path / "in")
    (source / WIDE / "c/1/0").unlink()
    with pytest.raises(DamagedError, match="c/1/0 is missing"):
        reshard.open(source, source_layouts=layouts_file(tmp_path))


def test_a_changed_digit_in_our_own_layouts(tmp_path):
    reshard.convert(FIXTURE / "zarr3", tmp_path, to="v6e-4", source_layouts=layouts_file(tmp_path))
    file = tmp_path / "0/_reshard_layouts.pbtxt"
    file.write_text(file.read_text().replace("[50, 5]", "[51, 5]"))
    with pytest.raises(DamagedError, match="checksum"):
        reshard.open(tmp_path)


def test_the_rows_that_we_write_have_checksums(tmp_path):
    reshard.convert(STEP, tmp_path / "out", to="v6e-4")
    data = max(files_of(tmp_path / "out/7/model/d"), key=lambda path: path.stat().st_size)
    stored = bytearray(data.read_bytes())
    stored[100] ^= 1
    data.write_bytes(stored)
    with pytest.raises(DamagedError, match="checksum"):
        reshard.convert(tmp_path / "out", tmp_path / "again", to="v5p-8")


def test_an_aggregate_file_cut_short_anywhere(tmp_path):
    source = shutil.copytree(FIXTURE / "aggregated", tmp_path / "in")
    file = source / "5/default/checkpoint"
    whole = file.read_bytes()
    for size in range(2, len(whole), 7):
        file.write_bytes(whole[:size])
        with pytest.raises(DamagedError, match="ends too early"):
            reshard.open(source, table=AGGREGATED)


@pytest.mark.parametrize("name", ["manager/7", "zarr3", "keras/5"])
def test_any_damage_gives_a_message_or_a_result(tmp_path, name):
    source = shutil.copytree(FIXTURE / name, tmp_path / "in")
    layouts = topology_file(tmp_path) if "keras" in name else layouts_file(tmp_path)
    intact = read_values(source, source_layouts=layouts)
    assert_same({"user": intact["user"]}, {"user": VALUES["user"]})
    generator, noticed = random.Random(0), 0
    for file in files_of(source):
        whole = file.read_bytes()
        flipped = bytearray(whole)
        flipped[generator.randrange(len(whole))] ^= 1 << generator.randrange(8)
        for damage in (whole[: len(whole) // 2], flipped, b"[]"):
            file.write_bytes(damage)
            try:
                values = read_values(source, source_layouts=layouts)
                options = {"to": "v6e-4", "source_layouts": layouts, "dry_run": True}
                reshard.convert(source, tmp_path / "out", **options)
            except (DamagedError, RefusedError):
                noticed += 1
            else:
                if damage is not flipped:
                    assert_same(values, intact)
        file.write_bytes(whole)
    assert noticed > 20
