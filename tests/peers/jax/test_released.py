"""The entry points keep their released signatures. The main suite cannot import them."""

import pytest

from tests.released import signatures


@pytest.mark.parametrize("name", [n for n in signatures.FUNCTIONS["jax"] if ".jax." in n])
def test_signatures(name):
    signatures.assert_kept(name)
