"""The same resharding as a plain script: TensorStore reads and writes, and NumPy moves the rows."""

import sys
from pathlib import Path

import numpy as np
import tensorstore as ts

TABLES, CORES_PER_DEVICE, OLD_CORES, NEW_CORES = 4, 4, 32, 64


def stacks(checkpoint: str) -> dict[str, ts.TensorStore]:
    """Opens the stacked table and its slot, by name."""
    found = {}
    for manifest in Path(checkpoint).glob("*/*/manifest.ocdbt"):
        store = {"driver": "ocdbt", "base": f"file://{manifest.parent}/"}
        for key in map(bytes.decode, ts.KvStore.open(store).result().list().result()):
            if key.endswith("/.zarray") and "t0_t1_t2_t3" in key:
                name = key.removesuffix("/.zarray")
                found[name] = ts.open({"driver": "zarr", "kvstore": store, "path": name}).result()
    assert len(found) == 2
    return found


def reshard(source: str, target: str) -> None:
    """Writes chunks that are not compressed, as `convert` does."""
    store = {"driver": "ocdbt", "base": f"file://{target}/step/model/"}
    writes = []
    for name, stored in stacks(source).items():
        rows, width = stored.shape
        old = stored.read().result().reshape(OLD_CORES, TABLES, -1, width)
        new = np.empty((NEW_CORES, TABLES, rows // NEW_CORES // TABLES, width), old.dtype)
        for table in range(TABLES):
            rotation = table * CORES_PER_DEVICE
            for lane in range(NEW_CORES):
                rows_of_lane = old[(lane + rotation) % OLD_CORES, table, lane // OLD_CORES :: 2]
                new[(lane + rotation) % NEW_CORES, table] = rows_of_lane
        metadata = {"chunks": [rows // NEW_CORES, width], "compressor": None}
        spec = {"driver": "zarr", "kvstore": store, "path": name, "metadata": metadata}
        result = ts.open(spec, create=True, dtype=stored.dtype, shape=stored.shape).result()
        cells = new.reshape(rows, width)
        writes.append(result.write(cells, can_reference_source_data_indefinitely=True))
    for write in writes:
        write.result()


def compare(ours: str, theirs: str) -> None:
    others = stacks(theirs)
    for name, stored in stacks(ours).items():
        if not np.array_equal(stored.read().result(), others[name].read().result()):
            raise SystemExit(f"TensorStore's {name} differs from ours.")


if __name__ == "__main__":
    {"reshard": reshard, "compare": compare}[sys.argv[1]](*sys.argv[2:])
