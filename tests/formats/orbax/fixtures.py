"""What make_fixture.py wrote with the real libraries."""

from pathlib import Path

import tensorstore as ts

from tests.support.values import load_npz

FIXTURE = Path(__file__).with_name("fixture")
STEP = FIXTURE / "manager/7"
VALUES = load_npz(FIXTURE / "expected.npz")
WIDE = "embedding_layer.embedding_table.value.wide.table"
AGGREGATED = {"wide": "default/params.embedding"}
"""The `table` keyword for FIXTURE / "aggregated"."""
_LAYOUTS = """
devices: {devices} cores_per_device: {cores}
tables {{ table_name: "user" stacked_table_name: "user_item_zip" unsharded_shape: [50, 5] }}
tables {{ table_name: "item" stacked_table_name: "user_item_zip" unsharded_shape: [40, 8] }}
tables {{ table_name: "zip" stacked_table_name: "user_item_zip" unsharded_shape: [7, 8] }}
tables {{ table_name: "wide" unsharded_shape: [9, 12] }}
"""


def layouts_file(folder, devices=3, cores=2):
    """By default, the `source_layouts` of FIXTURE / "zarr3"."""
    path = folder / f"{devices}x{cores}.pbtxt"
    path.write_text(_LAYOUTS.format(devices=devices, cores=cores))
    return path


def topology_file(folder):
    """The `source_layouts` of FIXTURE / "keras", whose config tells the rest."""
    (folder / "topology.pbtxt").write_text("devices: 3 cores_per_device: 2")
    return folder / "topology.pbtxt"


def open_array(folder, name, zarr3=False, ocdbt=True, config=None, **spec):
    store = {"driver": "file", "path": f"{folder}/"}
    if ocdbt:
        store = {"driver": "ocdbt", "base": store, "config": config or {}}
    driver = "zarr3" if zarr3 else "zarr"
    return ts.open({"driver": driver, "kvstore": store, "path": name, **spec}).result()
