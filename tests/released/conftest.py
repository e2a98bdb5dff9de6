import pytest

from tests.released.cases import STORED


@pytest.fixture(autouse=True)
def _in_stored(monkeypatch):
    monkeypatch.chdir(STORED)
