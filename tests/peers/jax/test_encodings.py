"""Checkpoints that plain Orbax wrote, in each of its encodings and with no spec."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax_tpu_embedding.sparsecore.lib.flax.linen import embed, embed_optimizer
from orbax.checkpoint import v1
from orbax.checkpoint._src.handlers.base_pytree_checkpoint_handler import (
    BasePyTreeCheckpointHandler,
)
from orbax.checkpoint._src.serialization import types

import reshard
from tests.peers.jax.checks import assert_trees_equal
from tests.peers.jax.job import TABLES, Job, distinct, stacks_of
from tests.support.values import assert_same, read_values

EXTRAS = {
    "bf16": jnp.arange(6, dtype=jnp.bfloat16).reshape(3, 2),
    "count": 3,
    "flags": [np.array([True, False]), np.array([-4], np.int8), ()],
    "large": distinct((300, 40), "large"),
    "name": "text",
    "zeros": np.zeros(5),
}


@pytest.fixture
def layouts(tmp_path):
    lines = ['topology: "v5p-8"']
    for name, shape in TABLES.items():
        stack = "wide" if name == "wide" else "user_item_zip"
        lines.append(
            f'tables {{ table_name: "{name}" stacked_table_name: "{stack}" '
            f"unsharded_shape: {list(shape)} }}"
        )
    (tmp_path / "job.pbtxt").write_text("\n".join(lines))
    return tmp_path / "job.pbtxt"


def restore(path, tree):
    args = ocp.args.PyTreeRestore(tree, ocp.checkpoint_utils.construct_restore_args(tree))
    return ocp.PyTreeCheckpointer().restore(path, args=args)


@pytest.mark.parametrize("compression", ["Zstd", "No", "Blosc"])
@pytest.mark.parametrize("ocdbt", [True, False])
@pytest.mark.parametrize("zarr3", [True, False])
def test_the_encoding_is_kept(source, layouts, tmp_path, zarr3, ocdbt, compression):
    encoding = {"use_zarr3": zarr3, "use_ocdbt": ocdbt}
    codec = getattr(types, f"{compression}Compression")()
    saver = BasePyTreeCheckpointHandler(compression_spec=codec, **encoding)
    handler = ocp.PyTreeCheckpointHandler(handler_impl=saver, **encoding)
    tree = {"stacks": stacks_of(source.state[0]), "extras": EXTRAS}
    # Chunks this small also cut the columns.
    small = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=4096 if zarr3 else 256), tree)
    ocp.Checkpointer(handler).save(tmp_path / "in", args=ocp.args.PyTreeSave(tree, small))
    report = reshard.convert(
        tmp_path / "in", tmp_path / "out", to="v6e-8", source_layouts=layouts, verify=True
    )
    assert report.verification.ok
    settings = json.loads((tmp_path / "out/0/_METADATA").read_text())
    assert encoding.items() <= settings.items()
    written = (tmp_path / "in/array_metadatas/process_0").read_text()
    assert f'"compression_algorithm": "{codec.algorithm}"' in written
    target = Job(8, 2)
    blank = {"stacks": stacks_of(target.build()[0]), "extras": EXTRAS}
    restored = restore(tmp_path / "out/0", blank)
    assert_same(target.values_of(restored["stacks"]), source.values)
    assert_trees_equal(restored["extras"], restore(tmp_path / "in", tree)["extras"])


def test_other_items_and_the_step_format_come_through(source, layouts, tmp_path):
    options = ocp.CheckpointManagerOptions(step_prefix="ckpt", step_format_fixed_length=5)
    state = {"model": nnx.state(source.state[0]), "key": jax.random.key(5)}
    with ocp.CheckpointManager(tmp_path / "in", options=options) as manager:
        items = {"state": ocp.args.StandardSave(state), "data": ocp.args.JsonSave({"seen": 12})}
        manager.save(30, args=ocp.args.Composite(**items), custom_metadata={"run": "a"})
    reshard.convert(tmp_path / "in", tmp_path / "out", to="v6e-8", source_layouts=layouts, step=41)
    assert reshard.verify(tmp_path / "in", tmp_path / "out", source_layouts=layouts).ok
    target = Job(8, 2)
    blank = {"model": nnx.state(target.build()[0]), "key": jax.random.key(0)}
    with ocp.CheckpointManager(tmp_path / "out", options=options) as manager:
        assert manager.all_steps() == [41]
        assert manager.metadata(41).custom_metadata == {"run": "a"}
        items = {"state": ocp.args.StandardRestore(blank), "data": ocp.args.JsonRestore()}
        restored = manager.restore(41, args=ocp.args.Composite(**items))
    assert restored["data"] == {"seen": 12}
    assert restored["state"]["key"] == state["key"]
    stacks = restored["state"]["model"]["embedding_layer"]["embedding_table"].get_value()
    assert_same(target.values_of(stacks), source.values)


def linen_state(job):
    """As RecML keeps it: Linen parameters, and an Optax state that masks the tables out."""
    stacks = job.fill(stacks_of(job.build()[0]))
    boxed = embed.WithSparseCoreLayout(stacks, ("device", None), job.mesh())
    params = {"Embed_0": {embed.EMBEDDING_PARAM_NAME: boxed}, "Dense_0": {"bias": jnp.ones(3)}}
    optimizer = embed_optimizer.create_optimizer_for_sc_model(params, optax.adam(0.1))
    return {"params": params, "opt_state": optimizer.init(params)}


def test_linen_with_a_masked_optimizer(source, layouts, tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "in", linen_state(Job()))
    with pytest.raises(reshard.ReshardError, match=r"(?s)--source-layouts.*devices: 4"):
        reshard.convert(tmp_path / "in", tmp_path / "out", to="v6e-8")
    reshard.convert(
        tmp_path / "in", tmp_path / "out", to="v6e-8", source_layouts=layouts, no_stacking=True
    )
    target = Job(8, 2, stacks={})
    blank = jax.tree.map(lambda array: array * 0, linen_state(target))
    restored = restore(tmp_path / "out/0", blank)
    stacks = restored["params"]["Embed_0"][embed.EMBEDDING_PARAM_NAME].value
    assert_same(target.values_of(stacks), source.values)


def test_a_restore_with_no_target_shards_over_the_new_devices(source, tmp_path):
    reshard.convert(source.folder, tmp_path, to="v6e-16")
    tree = ocp.StandardCheckpointer().restore(tmp_path / "7/model")
    table = tree["embedding_layer"]["embedding_table"]["value"]["wide"]["table"]
    assert [shard.data.shape for shard in table.addressable_shards] == [(16, 16)] * 16


def test_a_dense_embedding_is_a_table_by_request(tmp_path):
    table = distinct((50, 8), "dense")
    ocp.PyTreeCheckpointer().save(tmp_path / "in", {"embed": jnp.array(table), "bias": np.ones(2)})
    options = {"table": {"words": "embed"}}
    reshard.convert(
        tmp_path / "in", tmp_path / "cut", to="unsharded", resize={"words": 20}, **options
    )
    restored = ocp.PyTreeCheckpointer().restore(tmp_path / "cut/0")
    assert_trees_equal(restored, {"embed": table[:20], "bias": np.ones(2)})
    reshard.convert(tmp_path / "in", tmp_path / "sharded", to="v6e-16", **options)
    assert_same(read_values(tmp_path / "sharded"), {"words": {"parameters": table}})
    assert set(ocp.PyTreeCheckpointer().restore(tmp_path / "sharded/0")) == {
        "bias",
        "embedding_layer",
    }


def test_two_embeddings_with_the_same_tables(source, layouts, tmp_path):
    stacks = stacks_of(source.state[0])
    tree = {"left": stacks, "right": jax.tree.map(lambda array: -array, stacks)}
    ocp.PyTreeCheckpointer().save(tmp_path / "in", tree)
    options = {"source_layouts": layouts, "embedding": "right", "verify": True}
    reshard.convert(tmp_path / "in", tmp_path / "out", to="v6e-8", **options)
    target = Job(8, 2)
    restored = restore(tmp_path / "out/0", tree | {"right": stacks_of(target.build()[0])})
    assert_trees_equal(restored["left"], stacks)
    assert_same(target.values_of(restored["right"]), jax.tree.map(np.negative, source.values))


def test_into_a_checkpoint_with_no_spec(source, layouts, tmp_path):
    blank = jax.tree.map(lambda array: array * 0, linen_state(Job(8, 2)))
    ocp.PyTreeCheckpointer().save(tmp_path / "host", blank)
    layouts.write_text(layouts.read_text().replace("v5p-8", "v6e-8"))
    reshard.convert(source.folder, tmp_path / "out", into=tmp_path / "host", layouts=layouts)
    restored = restore(tmp_path / "out/7", blank)
    stacks = restored["params"]["Embed_0"][embed.EMBEDDING_PARAM_NAME].value
    assert_same(Job(8, 2).values_of(stacks), source.values)


def test_stacks_in_a_list_keep_their_place(source, layouts, tmp_path):
    def tree(job):
        return {"layers": [np.ones(2), job.fill(stacks_of(job.build()[0])), np.zeros(3)]}

    ocp.PyTreeCheckpointer().save(tmp_path / "in", tree(Job()))
    options = {"source_layouts": layouts, "no_stacking": True}
    reshard.convert(tmp_path / "in", tmp_path / "out", to="v6e-8", **options)
    layers = ocp.PyTreeCheckpointer().restore(tmp_path / "out/0")["layers"]
    assert [len(layer) for layer in layers] == [2, len(TABLES), 3]


def test_the_newer_api_of_orbax(source, layouts, tmp_path):
    v1.save_pytree(tmp_path / "in", {"stacks": stacks_of(source.state[0])})
    reshard.convert(tmp_path / "in", tmp_path / "out", to="v6e-8", source_layouts=layouts)
    restored = v1.load_pytree(tmp_path / "out/0", {"stacks": stacks_of(Job(8, 2).build()[0])})
    assert_same(Job(8, 2).values_of(restored["stacks"]), source.values)
