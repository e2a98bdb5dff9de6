import numpy as np

from tests.peers.keras.job import dense_of, values_of
from tests.support.values import assert_same


def topology_file(folder, job):
    path = folder / "topology.pbtxt"
    path.write_text(f"devices: {job.devices}\ncores_per_device: {job.cores}\n")
    return path


def assert_equal_models(actual, expected):
    assert_same(values_of(actual), values_of(expected))
    np.testing.assert_equal(dense_of(actual), dense_of(expected))
