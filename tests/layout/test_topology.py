import pytest

from reshard.errors import RefusedError
from reshard.layout.topology import Topology, parse_slice


@pytest.mark.parametrize(
    ("name", "devices", "cores"),
    [
        ("v5p-128", 64, 4),
        ("V5P-128", 64, 4),
        ("v5p_128", 64, 4),
        (" v5p 8 ", 4, 4),
        ("tpu-v5p-8", 4, 4),
        ("v6e-16", 16, 2),
        ("v6e-1", 1, 2),
        ("tpu7x-8", 8, 2),
        ("TPU7x_8", 8, 2),
    ],
)
def test_slice_names(name, devices, cores):
    assert parse_slice(name) == Topology(devices, cores)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("v5e-16", "no SparseCore support"),
        ("v5litepod-8", "no SparseCore support"),
        ("v4-8", "no SparseCore support"),
        ("v5q-128", "Did you mean 'v5p-128'"),
        ("unshraded", "Did you mean 'unsharded'"),
        ("v5p-7", "2 per chip"),
        ("v6e-0", "no slice"),
        ("v5p-999999998", "over the limit"),
        ("", "not a slice name"),
    ],
)
def test_bad_slice_names(name, message):
    with pytest.raises(RefusedError, match=message):
        parse_slice(name)
