"""A model that keras-rs saved on 3 devices x 2 cores, with its tables in its config."""

import zipfile
from pathlib import Path

ARCHIVE = Path(__file__).parent / "fixture/model.keras"
EXPECTED = ARCHIVE.with_name("expected.npz")
WEIGHTS = "model.weights.h5"


def topology_file(folder, name="v6e-3"):
    (path := folder / f"{name}.pbtxt").write_text(f'topology: "{name}"\n')
    return path


def members(archive=ARCHIVE):
    with zipfile.ZipFile(archive) as opened:
        return {name: opened.read(name) for name in opened.namelist()}


def write_archive(path, changed, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, data in (members() | changed).items():
            archive.writestr(name, data)
    return path


def weights_file(folder, name="m.weights.h5"):
    (path := folder / name).write_bytes(members()[WEIGHTS])
    return path
