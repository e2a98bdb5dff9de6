import itertools

import pytest

import reshard


@pytest.fixture
def registered():
    with reshard.register():
        yield


@pytest.fixture(scope="session")
def checkpoint_of(tmp_path_factory):
    """Saves a Job once. Gives the prefix, which no test may change, and the values."""
    folder, numbers, saved = tmp_path_factory.mktemp("jobs"), itertools.count(), {}

    def save(job):
        if repr(job) not in saved:
            prefix = str(folder / f"ckpt-{next(numbers)}")
            saved[repr(job)] = prefix, job.save(prefix)
        return saved[repr(job)]

    return save


@pytest.fixture
def warnings(caplog):
    """Gives our warnings so far, as one text."""
    return lambda: "\n".join(r.getMessage() for r in caplog.records if r.name == "reshard")


@pytest.fixture(params=[False, True], ids=["unbuilt", "built"])
def built(request):
    return request.param
