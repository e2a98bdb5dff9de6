import numpy as np

import reshard
from tests.peers.cloud.test_dask import start_dask  # noqa: F401


def test_statistics_and_differences_on_dask(start_dask, source, tmp_path):  # noqa: F811
    rows = np.arange(9_000)
    rows[[3, 8_000]] = 8_000, 3
    moved = reshard.convert(source[0], tmp_path / "ckpt", to="v6e-4", row_map={"item": rows})
    remote = {"dask": start_dask().address, "memory": "1MiB"}
    changes = reshard.diff(source[0], moved.destination, **remote).tables
    assert {table.name: table.rows_changed for table in changes} == {"item": 2, "user": 0, "zip": 0}
    for table in reshard.inspect(source[0], stats=True, **remote).tables:
        cells = source[1][table.name]["parameters"].astype(np.float64)
        np.testing.assert_allclose(table.stats.rms, np.sqrt(np.mean(cells**2)), rtol=1e-6)
