"""`restore_tables` and `export_layouts` take tensorflow-recommenders' layers."""

import pytest

import reshard
from tests.support.recommender import Run, Tower
from tests.support.values import assert_same

TABLES = {"user": (150, 8), "item": (100, 8), "zip": (70, 5), "tiny": (9, 8)}


@pytest.mark.parametrize("tower", [Tower(TABLES), Tower(TABLES, "adam", partial=True)])
def test_a_layer_takes_tables_and_slots_from_another_framework(tmp_path, tower):
    old = Run({"a": tower}, (4, 4)).build().fill("old")
    old.checkpoint.write(str(tmp_path / "ckpt"))
    reshard.convert(tmp_path / "ckpt", tmp_path / "gpu", format="dcp")
    new = Run({"a": tower}, (3, 2)).build()
    reshard.restore_tables(new.model.towers["a"], tmp_path / "gpu")
    assert_same(new.tables()["a"], old.tables()["a"])

    reshard.export_layouts(new.model.towers["a"], tmp_path / "job.pbtxt")
    reshard.convert(tmp_path / "ckpt", tmp_path / "exact", layouts=tmp_path / "job.pbtxt")
    stock = Run({"a": tower}, (3, 2)).build()
    stock.checkpoint.read(str(tmp_path / "exact")).assert_consumed()
    assert_same(stock.tables()["a"], old.tables()["a"])
