from pathlib import Path

import pytest

import reshard
from reshard.engine.reader import Reader

DEMO = Path(reshard.__file__).with_name("cli") / "demo_checkpoint"


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    """Makes a checkpoint of random Adagrad tables in a folder of its own, and gives its prefix."""

    def make(shapes, to="v5p-8", seed=0):
        prefix = tmp_path_factory.mktemp("made") / "ckpt"
        drop = ["country", "item", "query", "user"]
        reshard.convert(DEMO, prefix, to=to, drop=drop, add=shapes, seed=seed)
        return prefix

    return make


@pytest.fixture
def reads(monkeypatch):
    """Every read, as an extent, an offset and a size."""
    log, read = [], Reader.read

    def logged(self, wanted, checks=False):
        log.extend((extent, offset, len(buffer)) for extent, offset, buffer in wanted)
        read(self, wanted, checks)

    monkeypatch.setattr(Reader, "read", logged)
    return log
