"""The entry points keep their released signatures. The main suite cannot import them."""

import pytest

import tests.peers.keras.job  # noqa: F401 (chooses Keras's backend)
from tests.released import signatures


@pytest.mark.parametrize("name", [n for n in signatures.FUNCTIONS["jax"] if ".keras_rs." in n])
def test_signatures(name):
    signatures.assert_kept(name)
