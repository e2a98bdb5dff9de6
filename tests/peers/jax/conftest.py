import dataclasses
from pathlib import Path

import pytest

from tests.peers.jax.job import Job, stacks_of


@dataclasses.dataclass
class Saved:
    job: Job
    folder: Path
    state: tuple

    @property
    def values(self):
        return self.job.values_of(stacks_of(self.state[0]))


@pytest.fixture(scope="session")
def save(tmp_path_factory):
    def run(job, **options):
        folder = tmp_path_factory.mktemp("saved")
        return Saved(job, folder, job.save(folder, **options))

    return run


@pytest.fixture(scope="session")
def source(save):
    return save(Job())
