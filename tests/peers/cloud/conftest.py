import pytest

from tests.support.tf_job import Job


@pytest.fixture(scope="session")
def job():
    return Job(tables={"user": (40_000, 32), "item": (9_000, 32), "zip": (700, 32)})


@pytest.fixture(scope="session")
def source(job, tmp_path_factory):
    """A folder with a checkpoint of 12 MiB, and its values."""
    folder = tmp_path_factory.mktemp("source")
    return folder, job.save(folder / "ckpt")
