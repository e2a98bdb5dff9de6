import io

import h5py
import numpy as np

from reshard.containers.hdf5.tree import Dataset, Tree
from reshard.containers.hdf5.writer import hdf5_parts
from reshard.model.output import Copy
from reshard.model.tensor import Extent, Memory


def test_h5py_reads_a_tree_whose_metadata_outgrows_its_cache():
    """With this many layers, the library reads back what it has written."""
    cells, tree = np.arange(900 * 6, dtype=np.float32).reshape(900, 3, 2), Tree()
    memory = Memory("cells", cells)
    for number, layer in enumerate(cells):
        tree.set_attribute(f"layers/dense_{number}/vars", "name", f"layer {number}")
        data = Copy(Extent(memory, number * layer.nbytes, layer.nbytes))
        tree.datasets[f"layers/dense_{number}/vars/0"] = Dataset.of(layer.shape, "float32", data)
    stored = b"".join(
        part if isinstance(part, bytes) else memory.bytes[part.extent.offset :][: part.size]
        for part in hdf5_parts(tree)
    )
    with h5py.File(io.BytesIO(stored)) as file:
        for number, layer in enumerate(cells):
            group = file[f"layers/dense_{number}/vars"]
            assert group.attrs["name"] == f"layer {number}"
            assert np.array_equal(group["0"], layer)
