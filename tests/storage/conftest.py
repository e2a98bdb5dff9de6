import pytest

from tests.support.tf_job import Job


@pytest.fixture(scope="package")
def steps(tmp_path_factory):
    """Two checkpoints of one job, with other values."""
    job = Job(3, 1, {"a": (30, 8), "b": (9, 8), "c": (50, 5)})
    folder = tmp_path_factory.mktemp("steps")
    for seed, name in enumerate(("old", "new")):
        job.save(folder / name / "ckpt", seed=seed)
    return folder / "old", folder / "new"
