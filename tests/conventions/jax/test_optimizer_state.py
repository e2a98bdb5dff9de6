"""Paths show whose state an array is. tests/peers/jax has real optimizers train on from it."""

import numpy as np
import pytest

from reshard.conventions.jax.optimizer_state import claims, find_mirrors
from reshard.model.followers import Evidence, Slot
from reshard.model.tensor import Tensor


def claimed(*keys, stacked=False):
    """What each other array is to the first. All have one shape."""
    tensors = {("", *key.split(".")): Tensor.in_memory(key, np.ones((5, 3))) for key in keys}
    table = next(iter(tensors))
    mirrors = {mirror: tensors[mirror.path] for mirror in find_mirrors(tensors).get(table, ())}
    found = {}
    for claim in claims(tensors[table], mirrors, stacked):
        part = claim.part.name if isinstance(claim.part, Slot) else claim.part.role.name
        found[claim.part.tensor.key] = part if claim.evidence is Evidence.PROVEN else f"{part}?"
    return found


@pytest.mark.parametrize(
    ("others", "parts"),
    [
        (["opt_state.0.mu.e", "opt_state.0.nu.e"], ["momenta", "velocities"]),
        (["opt_state.0.nu.e", "opt_state.1.trace.e"], ["STATE", "STATE"]),
        (["opt.0.sum_of_squares.e", "opt.1.sum_of_squares.e"], ["STATE", "STATE"]),
        (["ema.params.e"], ["AVERAGE"]),
        (["opt_state.ema.e", "opt_state.novel.e"], ["ema?", "novel?"]),
        (["params.mu.e"], ["momenta?"]),
        (["opt_state.trace.e", "target.e"], ["trace?"]),
        (["opt_state.trace.tower.e", "params.tower.e"], []),
    ],
    ids=["adam", "rmsprop", "twice", "average", "unknown", "layer", "shared", "other table"],
)
def test_only_an_unambiguous_path_proves_a_claim(others, parts):
    assert claimed("params.e", *others) == dict(zip(others, parts, strict=False))


def test_the_state_of_a_stack_is_never_taken_to_be_in_id_order():
    assert claimed("params.e", "ema.e", stacked=True) == {"ema.e": "ema?"}
