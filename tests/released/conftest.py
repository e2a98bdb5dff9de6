import pytest

from tests.released.releases import STORED


@pytest.fixture(autouse=True)
def _in_stored(monkeypatch):
    monkeypatch.chdir(STORED)
