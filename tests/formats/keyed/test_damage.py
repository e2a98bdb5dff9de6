import random

import pytest

import reshard

FORMATS = ["dcp", "torchsnapshot", "torch", "safetensors"]


def small(saved, folder, format):
    """Writes a checkpoint into the folder, and gives its files."""
    reshard.convert(saved[0], f"{folder}/", format=format, drop=["user", "item", "zip"])
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_or_missing_file_is_damage(saved, cli, tmp_path, format):
    files = small(saved, tmp_path / "in", format)
    for file in files:
        data = file.read_bytes()
        for size in (0, 3, len(data) // 2, len(data) - 1):
            file.write_bytes(data[:size])
            status, _, error = cli("verify", tmp_path / "in")
            assert (status, file.name in error) == (3, True), error
        if len(files) > 1:
            file.unlink()
            status, _, error = cli("verify", tmp_path / "in")
            assert (status, file.name in error) == (3, True), error
        file.write_bytes(data)


@pytest.mark.parametrize("format", ["dcp", "torch"])
def test_a_flipped_cell_fails_its_checksum(saved, cli, tmp_path, format):
    file = small(saved, tmp_path / "in", format)[-1]
    data = bytearray(file.read_bytes())
    data[data.index(saved[1]["wide"]["accumulators"][5].tobytes())] ^= 1
    file.write_bytes(data)
    for flags in (["--format=safetensors"], []):
        status, _, error = cli("convert", tmp_path / "in", tmp_path / "out", *flags)
        assert (status, "checksum" in error) == (3, True)


@pytest.mark.parametrize("format", FORMATS)
def test_any_flipped_bit_of_metadata_gives_a_message(saved, tmp_path, format):
    file, choose = small(saved, tmp_path / "in", format)[0], random.Random(0)
    data, refused = file.read_bytes(), 0
    for _ in range(300):
        changed = bytearray(data)
        changed[choose.randrange(-400, 400) % len(data)] ^= 1 << choose.randrange(8)
        file.write_bytes(changed)
        try:
            reshard.convert(tmp_path / "in", tmp_path / "out", dry_run=True)
        except reshard.ReshardError:
            refused += 1
    assert refused > 50


def test_a_snapshot_cannot_lead_outside(saved, cli, tmp_path):
    marker, data = small(saved, tmp_path / "in", "torchsnapshot")
    data.rename(tmp_path / data.name)
    marker.write_text(marker.read_text().replace("batched/", "../"))
    status, _, error = cli("inspect", tmp_path / "in")
    assert (status, "outside" in error) == (3, True)


def test_overwriting_a_snapshot_spares_a_numbered_folder(saved, tmp_path):
    reshard.convert(saved[0], tmp_path / "out", format="torchsnapshot")
    (tmp_path / "out/1000").mkdir()
    (tmp_path / "out/1000/weights").write_text("another step")
    with pytest.raises(reshard.RefusedError, match="would delete '1000/weights'"):
        reshard.convert(saved[0], tmp_path / "out", format="torchsnapshot", overwrite=True)
