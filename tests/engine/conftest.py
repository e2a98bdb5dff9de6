import pytest

import reshard
from tests.support.fuzzing import DEMO


@pytest.fixture(scope="session")
def make_checkpoint(tmp_path_factory):
    """Makes a checkpoint of random Adagrad tables in a folder of its own, and gives its prefix."""

    def make(shapes, to="v5p-8", seed=0):
        prefix = tmp_path_factory.mktemp("made") / "ckpt"
        drop = ["country", "item", "query", "user"]
        reshard.convert(DEMO, prefix, to=to, drop=drop, add=shapes, seed=seed)
        return prefix

    return make
