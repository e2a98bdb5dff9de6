"""Our TpuEmbeddingV3CheckpointAdapter in the place of TensorFlow's."""

import random

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.core.tpu.kernels.sparse_core_layout_pb2 import SparseCoreTableLayouts
from tensorflow.python.checkpoint.checkpoint_adapter import AbstractCheckpointAdapter
from tensorflow.python.tpu import tpu_embedding_v3_checkpoint_adapter as stock

import reshard
from reshard.adapter import TpuEmbeddingV3CheckpointAdapter as Adapter
from tests.adapter.restoring import SERVING, flip_bit, hooked, restore
from tests.support.tf_job import Job, _places, distinct, stored, values_of
from tests.support.values import assert_same

SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"
ODD_NAMES = {"embedding": (40, 8), "e": (50, 8), "a/x": (30, 8), "a.x": (20, 12), "a": (9, 20)}


def layouts_of(job):
    if job.devices is None:
        return None
    return SparseCoreTableLayouts(tables=job.embedding().embedding_layouts.values())


@pytest.mark.parametrize("made_from", ["checkpoint", "layouts"])
@pytest.mark.parametrize(
    "source", [Job(), Job(stacking=False), SERVING, SERVING.but(tables=ODD_NAMES)]
)
def test_through_the_hook(checkpoint_of, source, made_from):
    prefix, values = checkpoint_of(source)
    layouts = layouts_of(source)
    make = (
        Adapter.create_from_checkpoint if made_from == "checkpoint" else lambda _: Adapter(layouts)
    )
    embedding = Job(3, tables=source.tables).embedding(hooked(make))
    restore(embedding, prefix).assert_nontrivial_match()
    assert_same(values_of(embedding), values)


def test_in_the_place_of_tensorflows_class(checkpoint_of, monkeypatch):
    assert issubclass(Adapter, AbstractCheckpointAdapter)
    monkeypatch.setattr(stock, "TpuEmbeddingV3CheckpointAdapter", Adapter)
    prefix, values = checkpoint_of(Job())
    assert_same(Job(8, 2).restore(prefix), values)
    assert_same(Job(batch=64).restore(prefix, built=True), values)


@pytest.mark.parametrize(
    ("job", "built", "cause"),
    [(Job(8, 2), True, "already built"), (Job(stacking=False), False, "more stacks")],
)
def test_what_the_hook_cannot_do_is_refused(checkpoint_of, job, built, cause):
    embedding = job.embedding(hooked(Adapter.create_from_checkpoint))
    with pytest.raises(reshard.RefusedError, match=rf"{cause}.*reshard\.register"):
        restore(embedding, checkpoint_of(Job())[0], built)


def test_one_of_several_embeddings_is_found_by_its_tables(tmp_path):
    other, _ = Job(2, tables={"city": (9, 8)}).filled()
    values = Job().save(tmp_path / "ckpt", aaa=other)
    embedding = Job(3).embedding(hooked(Adapter.create_from_checkpoint))
    restore(embedding, tmp_path / "ckpt")
    assert_same(values_of(embedding), values)

    Job().save(tmp_path / "twins", aaa=Job().filled(1)[0])
    with pytest.raises(reshard.RefusedError, match="no one embedding"):
        Adapter.create_from_checkpoint(tmp_path / "twins").is_applicable(Job(3).embedding())


def test_comparing_layouts(checkpoint_of):
    for adapter in (
        Adapter(layouts_of(Job())),
        Adapter.create_from_checkpoint(checkpoint_of(Job())[0]),
    ):
        jobs = Job(batch=64), Job(8, 2), Job(tables={"user": (150, 5)})
        same = [adapter.is_layouts_same(job.embedding().embedding_layouts) for job in jobs]
        assert same == [True, False, False]
        assert not adapter.is_applicable(tf.Module())


def test_the_keys_that_callbacks_ask_for():
    adapter = Adapter(None)
    adapter.initialize_reshard_callbacks(Job().embedding().embedding_layouts)
    assert adapter.get_reshard_callback("user") is None
    slot = adapter.get_reshard_callback("item/momenta")
    assert slot.object_name() == "item_user_zip/momenta"
    assert slot.update_restore_inputs(f"item/item.Smomenta{SUFFIX}", "512 8 0,128:0,8") == (
        [f"item/{table}.Smomenta{SUFFIX}" for table in ("item", "user", "zip")],
        ["100 8 0,100:0,8", "150 5 0,150:0,5", "70 8 0,70:0,8"],
    )
    with pytest.raises(reshard.RefusedError, match="not a slice"):
        slot.reshard([], "512 8 500,128:0,8")
    with pytest.raises(reshard.RefusedError, match="tensors of shapes"):
        slot.reshard([tf.zeros((100, 8))] * 3, "")


def test_a_callback_gives_any_slice(checkpoint_of):
    target, _ = Job(3).filled()
    whole = stored(target._variables["wide"]["accumulators"])[:, :12]
    assert np.count_nonzero(whole != np.float32(0.1)) == 33 * 12
    adapter = Adapter.create_from_checkpoint(checkpoint_of(Job())[0])
    adapter.initialize_reshard_callbacks(target.embedding_layouts)
    callback = adapter.get_reshard_callback("wide/accumulators")
    for top, rows in (40, 50), (3, 5), (8, 40), (0, 96):
        found = callback.reshard([], f"96 16 {top},{rows}:2,10")
        np.testing.assert_array_equal(found, whole[top : top + rows, 2:])


def test_one_callback_alone_notices_damage(tmp_path):
    Job(optimizer="sgd", tables={"a": (900, 8), "b": (900, 8)}).save(tmp_path / "ckpt")
    flip_bit(tmp_path / "ckpt", 20_000)
    adapter = Adapter.create_from_checkpoint(tmp_path / "ckpt")
    adapter.initialize_reshard_callbacks(Job(tables={"a": (900, 8)}).embedding().embedding_layouts)
    with pytest.raises(reshard.DamagedError, match="checksum"):
        adapter.get_reshard_callback("a_b").reshard([], "")


def random_layouts(dice, shapes):
    """One stack, with any order, any rotations and any amount of padding."""
    devices = dice.randint(1, 6)
    cores, layouts, offset = devices * dice.choice([1, 2, 4]), SparseCoreTableLayouts(), 0
    for name in dice.sample(sorted(shapes), len(shapes)):
        depth = -(-shapes[name][0] // cores) + dice.randint(0, 3)
        layouts.tables.add(
            table_name=name,
            stacked_table_name="stack",
            num_sparse_cores=cores,
            num_partitions=devices,
            unsharded_shape=shapes[name],
            unsharded_padded_shape=(depth * cores, 8),
            sparse_core_shard_row_offset=offset,
            sparse_core_shard_rotation=dice.randrange(cores),
        )
        offset += depth
    for layout in layouts.tables:
        layout.total_rows_per_sparse_core_shard = offset
    return layouts


def stacked(layouts, tables):
    first = layouts.tables[0]
    cells = np.zeros((first.num_sparse_cores * first.total_rows_per_sparse_core_shard, 8), "f4")
    for layout in layouts.tables:
        cells[_places(layout), : layout.unsharded_shape[1]] = tables[layout.table_name]
    return cells


@pytest.mark.parametrize("seed", range(24))
def test_random_layouts_give_what_tensorflow_gives(seed):
    dice = random.Random(seed)
    shapes = {name: (dice.randint(1, 90), dice.randint(1, 8)) for name in "abcd"[: 3 + seed % 2]}
    tables = {name: distinct(shape, name) for name, shape in shapes.items()}
    source, target = (
        random_layouts(dice, shapes) if seed % 3 else None,
        random_layouts(dice, shapes),
    )
    if source:
        child, values = "stack", [stacked(source, tables)]
    else:
        child, values = target.tables[0].table_name, [tables[t.table_name] for t in target.tables]
    expected = np.split(stacked(target, tables), target.tables[0].num_partitions)
    depth = len(expected[0])
    # Older versions of the stock adapter rotate the wrong way.
    sound = tuple(map(int, tf.__version__.split(".")[:2])) >= (2, 21)
    for cls in [Adapter, stock.TpuEmbeddingV3CheckpointAdapter][: 1 + sound]:
        adapter = cls(source)
        adapter.initialize_reshard_callbacks({t.table_name: t for t in target.tables})
        callback = adapter.get_reshard_callback(child)
        assert callback.object_name() == "stack"
        for device, shard in enumerate(expected):
            spec = f"{depth * len(expected)} 8 {depth * device},{depth}:0,8"
            found = callback.reshard([tf.constant(value) for value in values], spec)
            np.testing.assert_array_equal(found, shard, cls.__module__)
