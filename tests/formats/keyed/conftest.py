import pytest

from tests.support.tf_job import Job


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A real SparseCore checkpoint with Adagrad's slots, and its values."""
    prefix = tmp_path_factory.mktemp("sparsecore") / "ckpt"
    return prefix, Job(devices=3).save(prefix)
