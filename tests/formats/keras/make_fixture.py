"""Writes the fixture again with the real keras-rs.

.venv-jax/bin/python -m tests.formats.keras.make_fixture
"""

import numpy as np

from tests.formats.keras.fixtures import ARCHIVE, EXPECTED
from tests.peers.keras.job import Job, values_of

if __name__ == "__main__":
    tables = {"user": (30, 5), "item": (20, 8), "zip": (9, 8), "wide": (7, 12)}
    model = Job(3, 2, tables).filled()
    model.save(ARCHIVE)
    values = values_of(model)
    np.savez(
        EXPECTED, **{f"{t}/{slot}": cells for t in values for slot, cells in values[t].items()}
    )
