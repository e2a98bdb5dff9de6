import pytest

import reshard
from reshard.errors import RefusedError
from tests.support.values import read_values

# For each writer: where it writes, and the flags that it needs.
WRITERS = {
    "tf": ("ckpt", {"devices": 2, "cores_per_device": 2}),
    "orbax": ("manager", {"format": "orbax", "devices": 2, "cores_per_device": 2}),
    "orbax-keras": (
        "manager",
        {"format": "orbax", "key": "pytree/trainable_variables/layer", "to": "v6e-2"},
    ),
    "safetensors": ("tables.safetensors", {"format": "safetensors"}),
    "dcp": ("dcp", {"format": "dcp"}),
    "dcp-sparsecore": ("dcp", {"format": "dcp", "devices": 2, "cores_per_device": 2}),
    "torchsnapshot": ("snapshot", {"format": "torchsnapshot", "drop_slots": True}),
    "keras": ("m.weights.h5", {"devices": 2, "cores_per_device": 2}),
    "torch": ("tables.pt", {"format": "torch"}),
    "npy": ("arrays", {"format": "npy"}),
    "parquet": ("columns", {"format": "parquet", "drop_slots": True}),
}
# Their results can be read and compared, but not converted again.
QUANTIZERS = {"int8": ("small.pt", {"dtype": "int8"})}


def sweep_over(writers):
    """Parametrizes a long test. The main suite runs two writers, and `-m slow` the rest."""
    marks = {name: () if name in ("tf", "dcp") else pytest.mark.slow for name in writers}
    return pytest.mark.parametrize("writer", [pytest.param(n, marks=m) for n, m in marks.items()])


def published(path):
    """The tables at `path`, checked, or None if nothing there looks like a checkpoint."""
    try:
        reshard.verify(path)
    except RefusedError:
        return None
    return read_values(path)
