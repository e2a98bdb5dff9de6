"""The cases that a short run of real Keras does not reach. tests/formats/keras has the others."""

import numpy as np
import pytest

from reshard.conventions.keras.optimizers import Optimizer, claims, name_state
from reshard.model.followers import Role
from reshard.model.tensor import Tensor

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(200, 4))
NOISE = RANDOM.normal(size=WEIGHTS.shape)
RARE = np.arange(200)[:, None] >= 190


@pytest.mark.parametrize(
    ("cells", "role"),
    [
        (WEIGHTS + NOISE / 10, Role.AVERAGE),
        # It lags far behind, but for the rows that no batch has touched.
        (np.where(RARE, WEIGHTS, NOISE / 10), Role.AVERAGE),
        (NOISE / 1000, Role.STATE),
        (NOISE * 1000, Role.STATE),
        (WEIGHTS * 1e-3, Role.STATE),  # The gradient of a regularizer.
        (np.zeros_like(WEIGHTS), Role.STATE),
    ],
)
def test_the_values_tell_an_average_from_gradients(cells, role):
    weights, state = Tensor.in_memory("weights", WEIGHTS), Tensor.in_memory("state", cells)
    optimizer = Optimizer("SGD", [state])
    named = name_state(weights, optimizer, {weights: WEIGHTS, state: cells}.get)
    assert [claim.part.role for claim in claims(weights, optimizer, named)] == [role]


@pytest.mark.parametrize(
    ("name", "slots"),
    [("adamw_2", ["momenta", "velocities"]), ("RMSprop", ["momentum", "velocity"])],
)
def test_only_adams_state_takes_adams_slots(name, slots):
    state = {Tensor.in_memory(ending, NOISE): ending for ending in ("momentum", "velocity")}
    found = claims(Tensor.in_memory("weights", WEIGHTS), Optimizer(name), state, other_slots=True)
    assert [claim.part.name for claim in found] == slots
