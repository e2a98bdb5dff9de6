"""Any part of a table, in blocks of any size, is that part of the whole."""

import random

import numpy as np
import pytest

import reshard
from reshard.adapter.keywords import restore_request
from reshard.layout.table import TableLayout, build_stack
from reshard.layout.topology import Topology
from reshard.model.job import JobTable
from reshard.resolve.sources import read_checkpoint
from reshard.restore import blocks
from reshard.restore.restoration import Restoration
from tests.formats.orbax.fixtures import STEP
from tests.support.values import read_values


@pytest.mark.parametrize("compressed", [True, False])
def test_blocks_equal_a_conversion(compressed, tmp_path, monkeypatch):
    rng, source = random.Random(compressed), STEP
    shapes = {"user": (131, 5), "zip": (7, 8), "item": (40, 8)}
    if not compressed:
        source = reshard.convert(STEP, tmp_path / "tf", format="tf", to="v6e-4").destination
    edits = {"resize": {"user": 131}, "seed": 3, "only": list(shapes), "drop_slots": True}
    reshard.convert(source, tmp_path / "whole", format="safetensors", **edits)
    expected, stored = read_values(tmp_path / "whole"), read_checkpoint(source)
    assert stored.tables[0].tensors["parameters"].packed == compressed
    topologies = [None, None, Topology(1, 1), Topology(2, 2), Topology(3, 2), Topology(5, 1)]
    for topology in topologies * 3:
        monkeypatch.setattr(blocks, "_block_bytes", lambda *_: rng.choice([1, 400, 10**6]))
        layouts = [TableLayout.unsharded(name, shape) for name, shape in shapes.items()]
        layouts = build_stack("all", shapes, topology) if topology else layouts
        restoration = Restoration(stored, restore_request(edits))
        for variable in restoration.resolve(list(map(JobTable, layouts))):
            for table, layout in variable.stack.members:
                cores = range(rng.randrange(layout.cores), layout.cores)
                depths = range(rng.randrange(layout.rows_per_core // 2), layout.rows_per_core)
                found = np.full((len(cores), len(depths), layout.padded_shape[1]), np.nan, "f4")
                part = (table, layout, variable.matrix, cores, depths)
                for span, block in blocks.blocks(*part, 1 << 24, rng.choice([None, found])):
                    found[:, span.start - depths.start : span.stop - depths.start] = block
                ids = layout.ids_by_core()[cores.start :, depths.start :]
                cells, real = expected[table.name]["parameters"], ids < table.shape[0]
                np.testing.assert_array_equal(found[real][:, : table.shape[1]], cells[ids[real]])
