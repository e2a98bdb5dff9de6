"""Each framework writes, we convert to another topology, and each framework loads."""

import functools
from typing import NamedTuple

import pytest

import reshard
from tests.peers.crossing.frameworks import FRAMEWORKS
from tests.peers.crossing.tables import TF_BATCH
from tests.support.values import assert_same


class Side(NamedTuple):
    """Devices and cores per device, the checkpoint's name, and the flags that the side needs."""

    topology: tuple[int, int]
    name: str
    flags: dict


# 4 x 4 and 8 x 2 give stacks of equal shapes, so a wrong rotation would load with no error.
WRITERS = {
    "tensorflow": Side((4, 4), "ckpt", {}),
    "jax-tpu-embedding": Side((3, 4), "manager", {}),
    "keras-rs": Side((4, 4), "model.keras", {"source_layouts": "topology.pbtxt"}),
    "torchrec": Side((3, 2), "dcp", {}),
}
LOADERS = {
    "tensorflow": Side((8, 2), "ckpt", {"format": "tf", "batch_size": TF_BATCH}),
    "jax-tpu-embedding": Side((8, 2), "manager", {"format": "orbax"}),
    "keras-rs": Side((8, 2), "model.weights.h5", {"format": "keras"}),
    "torchrec": Side((4, 2), "dcp", {"format": "dcp"}),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """By framework: its checkpoint, the flags that read it, and its values."""
    folder, found = tmp_path_factory.mktemp("saved"), {}
    (folder / "topology.pbtxt").write_text('topology: "v5p-8"')
    for framework, side in WRITERS.items():
        path = folder / framework / side.name
        flags = {flag: folder / file for flag, file in side.flags.items()}
        found[framework] = path, flags, FRAMEWORKS[framework].save(side.topology, path)
    return found


@pytest.fixture(scope="module")
def loaded_by(saved, tmp_path_factory):
    @functools.cache
    def load(framework):
        side, folder = LOADERS[framework], tmp_path_factory.mktemp(framework)
        target = dict(zip(("devices", "cores_per_device"), side.topology, strict=True)) | side.flags
        paths = [folder / writer / side.name for writer in saved]
        for (source, flags, _), path in zip(saved.values(), paths, strict=True):
            report = reshard.convert(source, path, verify=True, **flags, **target)
            assert report.verification.ok
            assert max(len(stack.tables) for stack in report.stacks_after) == 3
        return dict(zip(saved, FRAMEWORKS[framework].load(side.topology, paths), strict=True))

    return load


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("loader", LOADERS)
def test_every_row_and_slot_arrives(saved, loaded_by, writer, loader):
    assert_same(loaded_by(loader)[writer], saved[writer][2])
