"""Compressed sources are decoded straight into the move, or else unpacked once."""

import random
import tempfile

import numpy as np
import pytest

from reshard.errors import DamagedError
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout, build_stack
from reshard.layout.topology import Topology
from reshard.plan import budget, decoding, shuffle_steps
from reshard.units import MIB
from tests.engine import stacks

SHAPES = {"a": (9000, 8), "b": (5000, 8), "c": (70, 8)}
VALUES = stacks.distinct_values(SHAPES)


@pytest.fixture(autouse=True)
def nothing_is_negligible(monkeypatch):
    monkeypatch.setattr(decoding, "_NEGLIGIBLE_BYTES", 0)
    monkeypatch.setattr(budget, "_SHORT_RANGE_BYTES", 0)


def saved(path, devices, cores=4):
    """As Orbax saves it, with a chunk for each device."""
    layouts = build_stack("s", SHAPES, Topology(devices, cores))
    source = stacks.checkpoint(path, layouts, VALUES, compressed_chunks=devices)
    return source, list(map(stacks.edited, source.tables))


@pytest.mark.parametrize(
    ("before", "after", "cores"), [(4, 8, 4), (8, 4, 4), (3, 5, 4), (6, 1, 4), (4, 6, 2)]
)
def test_each_chunk_is_decoded_once_with_no_scratch(tmp_path, monkeypatch, before, after, cores):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    source, tables = saved(tmp_path / "a", before)
    layouts = build_stack("s", SHAPES, Topology(after, cores))
    plan = stacks.plan_into([tmp_path / "b"], tables, layouts, workers=2)
    stacks.execute(plan, 128 * MIB)
    assert (tmp_path / "b").read_bytes() == stacks.stacked(layouts, VALUES).tobytes()
    assert (len(plan.phases), plan.scratch_reasons, stacks.times_decoded(source)) == (1, [], 1)

    assert stacks.verify(source, tables, stacks.checkpoint(tmp_path / "c", layouts, VALUES)).ok
    assert stacks.times_decoded(source) == 1


def test_two_compressed_checkpoints_are_compared_in_step(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    (first, tables), (second, _) = saved(tmp_path / "a", 4), saved(tmp_path / "b", 8)
    assert stacks.verify(first, tables, second).ok
    assert stacks.times_decoded(first) == stacks.times_decoded(second) == 1


@pytest.mark.parametrize(
    ("before", "after", "memory"),
    [(4, Topology(5, 1), 128), (16, Topology(1, 4), 16)],
    ids=["cores of one chunk side by side", "too many decoders"],
)
def test_other_shapes_are_unpacked_once(tmp_path, before, after, memory):
    source, tables = saved(tmp_path / "a", before)
    layouts = build_stack("s", SHAPES, after)
    plan = stacks.plan_into([tmp_path / "b"], tables, layouts, memory * MIB)
    stacks.execute(plan, memory * MIB)
    assert (tmp_path / "b").read_bytes() == stacks.stacked(layouts, VALUES).tobytes()
    assert "cannot be decoded in step" in plan.scratch_reasons[0]
    assert stacks.times_decoded(source) == 1

    result = stacks.checkpoint(tmp_path / "c", layouts, VALUES)
    assert stacks.verify(source, tables, result, memory * MIB).ok
    assert stacks.times_decoded(source) == 1


@pytest.mark.parametrize(("mapped", "passes"), [("abc", 1), ("a", 2)])
def test_a_row_map_decodes_once_and_so_do_the_other_tables(tmp_path, monkeypatch, mapped, passes):
    monkeypatch.setattr(shuffle_steps, "_NEGLIGIBLE_BYTES", 0)
    source, _ = saved(tmp_path / "a", 4)
    orders = {name: np.random.default_rng(0).permutation(SHAPES[name][0]) for name in mapped}
    tables = [stacks.edited(table, row_map=orders.get(table.name)) for table in source.tables]
    expected = VALUES | {name: VALUES[name][order] for name, order in orders.items()}
    layouts = build_stack("s", SHAPES, Topology(8, 4))
    stacks.move(tmp_path / "b", tables, layouts, MIB // 8)
    assert (tmp_path / "b").read_bytes() == stacks.stacked(layouts, expected).tobytes()
    assert 1 <= stacks.times_decoded(source) <= passes


def test_a_plain_table_is_cut_where_its_chunks_start(tmp_path):
    values = stacks.distinct_values({"a": (150_001, 8)})
    source = stacks.checkpoint(
        tmp_path / "a", [TableLayout.unsharded("a", (150_001, 8))], values, 7
    )
    layouts = build_stack("s", {"a": (150_001, 8)}, Topology(1, 3))
    plan = stacks.plan_into([tmp_path / "b"], map(stacks.edited, source.tables), layouts)
    stacks.execute(plan, 128 * MIB)
    assert (tmp_path / "b").read_bytes() == stacks.stacked(layouts, values).tobytes()
    assert len(plan.phases[0].tasks) == 7
    assert stacks.times_decoded(source) < 1.01


def test_uploads_take_their_turns_in_the_order_of_the_chunk(gcs_bucket, tmp_path):
    source, tables = saved(tmp_path / "a", 2)
    layouts, keys = build_stack("s", SHAPES, Topology(4, 4)), [f"out/{n}" for n in range(16)]
    plan = stacks.plan_into([f"{gcs_bucket.url}/{key}" for key in keys], tables, layouts)
    stacks.execute(plan, 128 * MIB)
    assert b"".join(map(gcs_bucket.get, keys)) == stacks.stacked(layouts, VALUES).tobytes()
    assert (len(plan.phases), stacks.times_decoded(source)) == (1, 1)


@pytest.mark.parametrize("tables_taken", [3, 1])
@pytest.mark.parametrize("change", [-8, 8])
def test_a_chunk_of_the_wrong_size_is_damage(tmp_path, tables_taken, change):
    source, tables = saved(tmp_path / "a", 4)
    chunk = source.tables[0].tensors[PARAMETERS].chunks[2].extent.file
    chunk.data = (chunk.data + bytes(8))[: len(chunk.data) + change]
    layouts = build_stack("s", dict(list(SHAPES.items())[:tables_taken]), Topology(8, 4))
    with pytest.raises(DamagedError, match="does not decode to"):
        stacks.move(tmp_path / "b", tables, layouts)


@pytest.mark.parametrize("seed", range(20))
def test_any_layouts_and_chunks(tmp_path, seed):
    rng = random.Random(seed)
    layouts = stacks.random_layouts(rng, SHAPES, rng.choice([1, 2, 4, 6, 12]))
    source = stacks.checkpoint(tmp_path / "a", layouts, VALUES, rng.choice([1, 2, 3, 6, 50]))
    order = np.random.default_rng(seed).permutation(5000) if seed % 2 else None
    tables = [stacks.edited(t, row_map=order if t.name == "b" else None) for t in source.tables]
    expected = VALUES if order is None else VALUES | {"b": VALUES["b"][order]}
    layouts = stacks.random_layouts(rng, SHAPES, rng.choice([1, 4, 12, 24]))
    stacks.move(tmp_path / "b", tables, layouts, workers=2)
    assert (tmp_path / "b").read_bytes() == stacks.stacked(layouts, expected).tobytes()
    assert stacks.verify(source, tables, stacks.checkpoint(tmp_path / "c", layouts, expected)).ok
