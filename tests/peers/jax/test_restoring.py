"""A live job restores a checkpoint of another topology, with no file in between."""

import inspect
import json
import socket
import subprocess
import sys
import tracemalloc
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax_tpu_embedding.sparsecore.lib.flax.linen import embed as linen_embed
from jax_tpu_embedding.sparsecore.lib.flax.linen import embed_optimizer
from jax_tpu_embedding.sparsecore.lib.flax.nnx import embed

import reshard
from reshard.adapter.jax import layouts_of, load_tables, restore_checkpoint, restore_state
from reshard.adapter.keywords import restore_request
from reshard.errors import RefusedError, StrictError
from reshard.model.job import JobTable
from reshard.resolve.sources import read_checkpoint
from reshard.restore.restoration import Restoration
from tests.peers.jax.checks import assert_restores, assert_trees_equal
from tests.peers.jax.job import OPTIMIZERS, TABLES, Job, stacks_of
from tests.support import cpu_sparsecore
from tests.support.files import contents
from tests.support.values import assert_same, read_values

DEMO = Path(reshard.__file__).parent / "cli/demo_checkpoint"


@pytest.fixture(autouse=True)
def tpu_formats():
    with cpu_sparsecore.tpu_formats():
        yield


def restored(job, path, **edits):
    model, _ = job.build(seed=99)
    report = reshard.restore_tables(model.embedding_layer, path, **edits)
    return job.values_of(stacks_of(model)), report


@pytest.mark.parametrize(
    "target", [Job(8, 2), Job(3, 2, stacks={"pair": ["zip", "user"]}, rotation=1), Job(16, 4)]
)
def test_the_whole_job_on_another_topology(source, target):
    model, optimizer = target.build(seed=99)
    structure = jax.tree.structure(nnx.state(model))
    report = restore_checkpoint(source.folder, model, optimizer)
    assert_same(target.values_of(stacks_of(model)), source.values)
    assert_trees_equal(nnx.state(model.dense), nnx.state(source.state[0].dense))
    assert_trees_equal(nnx.state(optimizer), nnx.state(source.state[1]))
    assert jax.tree.structure(nnx.state(model)) == structure
    assert (report.tables, report.warnings) == (sorted(TABLES), [])
    for array in jax.tree.leaves(stacks_of(model)):
        assert [shard.device for shard in array.addressable_shards] == [*target.mesh().devices]


@pytest.mark.parametrize("seed", range(4))
def test_compressed_chunks_give_the_stacks_that_a_conversion_writes(save, tmp_path, seed):
    """Padding and new rows included, in a budget that holds only one shard at a time."""
    rng = np.random.default_rng(seed)
    tables = {f"t{n}": (int(rng.integers(1, 900)), int(rng.integers(1, 9))) for n in range(4)}
    job = Job(int(rng.choice([3, 4, 6])), 2, tables, str(rng.choice(list(OPTIMIZERS))))
    grown = {"t1": (tables["t1"][0] + 77, tables["t1"][1]), "t2": (1, tables["t2"][1])}
    target = job.but(devices=int(rng.choice([2, 3, 8])), cores=4, tables=tables | grown)
    source, edits = save(job), {"seed": seed, "resize": {n: at[0] for n, at in grown.items()}}
    reshard.convert(source.folder, tmp_path, layouts=target.spec(), **edits)
    stacks = load_tables(target.features(), source.folder, target.mesh(), memory="1MiB", **edits)
    assert_trees_equal(stacks, stacks_of(target.restore(tmp_path)[0]))


def test_a_changed_model(source):
    tables = {"user": (200, 5), "article": (3, 8), "zip": (70, 8), "new": (10, 8)}
    rows = np.array([99, 0, 7])
    edits = {"rename": {"item": "article"}, "row_map": {"item": rows}}
    values, report = restored(Job(8, 2, tables, "ftrl"), source.folder, **edits)
    old = source.values
    for slot, start in (("parameters", 0), ("accumulators", 0.1)):
        grown = np.pad(old["user"][slot], [(0, 50), (0, 0)], constant_values=start)
        np.testing.assert_array_equal(values["user"][slot], grown)
        np.testing.assert_array_equal(values["article"][slot], old["item"][slot][rows])
    assert not values["zip"]["linears"].any()
    assert all(name in " ".join(report.warnings) for name in ("'new'", "'wide'", "'linears'"))


def test_new_rows_come_from_the_jobs_initializer(source):
    values, _ = restored(Job(3, 2, TABLES | {"zip": (570, 8)}, deviation=3), source.folder)
    kept, new = np.split(values["zip"]["parameters"], [70])
    np.testing.assert_array_equal(kept, source.values["zip"]["parameters"])
    assert 2.8 < new.std() < 3.2
    assert len(np.unique(new, axis=0)) == 500


def test_a_warm_start_from_tensorflow_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", None)
    expected, before = read_values(DEMO), contents(DEMO)
    job = Job(3, 2, {name: slots["parameters"].shape for name, slots in expected.items()})
    values, report = restored(job, DEMO)
    assert_same(values, expected)
    assert report.checked
    assert (contents(DEMO), contents(tmp_path)) == (before, {})
    with pytest.raises(RefusedError, match="restore_tables"):
        restore_checkpoint(DEMO, *job.build())


def test_a_job_with_other_dense_weights_is_left_as_it_was(source):
    model, optimizer = Job(8, 2).build()
    model.extra = nnx.Param(jnp.ones(3))
    before = stacks_of(model)
    with pytest.raises(RefusedError, match=r"lacks the job's 'extra\.value'.*restore_tables"):
        restore_checkpoint(source.folder, model, optimizer)
    assert_trees_equal(stacks_of(model), before)
    reshard.restore_tables(model.embedding_layer, source.folder)
    assert_same(Job(8, 2).values_of(stacks_of(model)), source.values)


def test_a_dense_weight_of_another_shape_is_not_cut_to_fit(source):
    model, _ = Job(8, 2).build()
    model.dense = nnx.Linear(8, 3, rngs=nnx.Rngs(0))
    with pytest.raises(RefusedError, match=r"dense\.bias\.value.*\(4,\).*\(3,\)"):
        restore_checkpoint(source.folder, model)


def test_a_tree_is_chosen_by_its_item(source):
    job = Job(8, 2)
    blank = nnx.state(job.build()[0])
    with pytest.raises(RefusedError, match="item=: 'model'"):
        restore_state(source.folder, blank, job.features())
    state = restore_state(source.folder, blank, job.features(), item="model")
    stacks = state["embedding_layer"]["embedding_table"].get_value()
    assert_same(job.values_of(stacks), source.values)


def linen_state(job, scale):
    """Two layers with the same tables, a masked optimizer, and a key."""
    stacks = job.fill(stacks_of(job.build()[0]))
    params = {"Dense_0": {"bias": jnp.full(3, scale, jnp.bfloat16)}}
    for name, factor in (("left", scale), ("right", -scale)):
        scaled = jax.tree.map(lambda array, factor=factor: array * factor, stacks)
        boxed = linen_embed.WithSparseCoreLayout(scaled, ("device", None), job.mesh())
        params[name] = {linen_embed.EMBEDDING_PARAM_NAME: boxed}
    optimizer = embed_optimizer.create_optimizer_for_sc_model(params, optax.adagrad(0.1, scale))
    rest = {"key": jax.random.key(int(scale)), "step": int(scale), "none": None}
    return {"params": params, "opt_state": optimizer.init(params), "rest": rest}


def test_a_linen_state(source, tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "in", linen_state(Job(), 2.0))
    target = Job(8, 2, stacks={})
    blank, expected = linen_state(target, 0.0), linen_state(target, 2.0)
    spec = Job().spec()
    state = restore_state(tmp_path / "in", blank, target.features(), source_layouts=spec)
    assert state["rest"] == expected["rest"]
    assert jax.tree.structure(state) == jax.tree.structure(expected)
    assert_trees_equal(state["opt_state"], expected["opt_state"])
    assert_trees_equal(state["params"]["Dense_0"], expected["params"]["Dense_0"])
    for name in ("left", "right"):
        found, wanted = (
            target.values_of(at["params"][name][linen_embed.EMBEDDING_PARAM_NAME].value)
            for at in (state, expected)
        )
        assert_same(found, wanted)


def test_one_line_serves_a_linen_job_before_and_after_it_saves_with_its_spec(tmp_path):
    target, rows = Job(8, 2), np.arange(100)[::-1]
    keywords = {"source_layouts": Job().spec(), "row_map": {"item": rows}, "edits_until": 7}

    def start():
        blank = {"embedding": stacks_of(target.build()[0])}
        return restore_state(tmp_path, blank, target.features(), item="state", **keywords)

    def save(step, **items):
        with ocp.CheckpointManager(tmp_path) as manager:
            manager.save(step, args=ocp.args.Composite(**items))

    stacks = stacks_of(Job().filled()[0])
    save(7, state=ocp.args.PyTreeSave({"embedding": stacks}))
    first, expected = start(), Job().values_of(stacks)
    expected["item"] = {slot: cells[rows] for slot, cells in expected["item"].items()}
    save(8, state=ocp.args.PyTreeSave(first), embedding_spec=ocp.args.ProtoSave(target.spec()))
    for state in (first, start()):
        assert_same(target.values_of(state["embedding"]), expected)


def test_a_linen_layer_is_sent_to_load_tables(source):
    job = Job(8, 2)
    layer = linen_embed.SparseCoreEmbed(job.features(), "device", job.mesh())
    with pytest.raises(RefusedError, match="load_tables"):
        reshard.restore_tables(layer, source.folder)
    stacks = load_tables(layer.feature_specs, source.folder, layer.mesh)
    assert_same(job.values_of(stacks), source.values)


def test_specs_for_another_topology_are_refused(source):
    with pytest.raises(RefusedError, match="not prepared for the job's 8 devices x 4 cores"):
        load_tables(Job().features(), source.folder, Job(8).mesh())


def test_exported_layouts_are_exact(source, tmp_path):
    target = Job(3, 2, stacks={"pair": ["zip", "user"]}, rotation=1)
    layer = embed.SparseCoreEmbed(target.features(), "device", target.mesh(), nnx.Rngs(0))
    reshard.export_layouts(layer, tmp_path / "job.pbtxt")
    reshard.convert(source.folder, tmp_path / "out", layouts=tmp_path / "job.pbtxt")
    assert_restores(target, tmp_path / "out", source.values, source.state)


def test_a_compressed_chunk_is_never_held_whole(save):
    """One device saved it, so the table is one chunk of 16 MiB."""
    rng = np.random.default_rng(0)
    job = Job(1, 4, {"user": (1 << 17, 32)}, "sgd")
    source, target = (
        save(job, cells=lambda shape, _: rng.random(shape, np.float32)),
        job.but(devices=16),
    )
    tables = list(map(JobTable, layouts_of(target.build()[0].embedding_layer)))
    request = restore_request({"memory": "4MiB"})
    restoration = Restoration(read_checkpoint(source.folder), request)
    restoration.resolve(tables)
    restoration.begin()
    tracemalloc.start()
    try:
        sums = [
            rows.sum(dtype="f8")
            for _, rows in restoration.shards(*restoration.variables, range(16))
        ]
        assert tracemalloc.get_traced_memory()[1] < 9 << 20
    finally:
        tracemalloc.stop()
    assert sum(sums) == pytest.approx(source.values["user"]["parameters"].sum(dtype="f8"), 1e-12)


def test_each_process_reads_only_what_its_devices_need(save, tmp_path):
    """With 4 devices of 4 cores and then 2 cores, each new device needs half of the old ones."""
    rng = np.random.default_rng(0)
    job = Job(4, 4, {"user": (40_000, 32), "item": (30_000, 32), "zip": (9_000, 32)}, stacks={})
    source = save(job, cells=lambda shape, _: rng.random(shape, np.float32))
    reshard.convert(source.folder, tmp_path / "plain", to="v5p-8", no_stacking=True)
    target = job.but(cores=2)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    task = {"port": port, "tables": job.tables, "out": str(tmp_path)}
    task["sources"] = [str(source.folder), str(tmp_path / "plain")]
    command = [sys.executable, "-m", "tests.peers.jax.process", json.dumps(task)]
    processes = [subprocess.Popen([*command, str(index)]) for index in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    expected = source.values
    stored = sum(cells.nbytes for slots in expected.values() for cells in slots.values())
    blank = stacks_of(target.build()[0])
    for number in range(2):
        results = [np.load(tmp_path / f"{number}-{index}.npz") for index in range(2)]
        leaves = [
            np.concatenate([result[f"arr_{leaf}"] for result in results])
            for leaf in range(len(jax.tree.leaves(blank)))
        ]
        stacks = jax.tree.unflatten(jax.tree.structure(blank), leaves)
        assert_same(target.values_of(stacks), expected)
        for result in results:
            assert 0.35 * stored < result["bytes_read"] < 0.6 * stored
            assert not result["checked"]
            np.testing.assert_array_equal(result["kernel"], source.state[0].dense.kernel[...])


def test_a_bias_and_an_output_layer_follow_a_table(tmp_path):
    def state(job, bias, kernel):
        stacks = job.fill(stacks_of(job.build()[0]))
        everywhere = jax.sharding.NamedSharding(job.mesh(), jax.P())
        params = jax.device_put({"bias": bias, "out": kernel}, everywhere)
        return {"embedding": stacks, "params": params}

    bias, kernel = np.arange(1, 101, dtype="f4"), np.arange(300, dtype="f4").reshape(3, 100)
    ocp.PyTreeCheckpointer().save(tmp_path / "5", state(Job(), bias, kernel))
    job, rows = Job(8, 2, TABLES | {"item": (3, 8)}), [99, -1, 4]
    blank = state(job, np.ones(3, "f4"), np.ones((3, 3), "f4"))
    edits = {"source_layouts": Job().spec(), "row_map": {"item": rows}}
    with pytest.raises(RefusedError, match=r"params\.bias.*\(100,\).*follow="):
        restore_state(tmp_path / "5", blank, job.features(), **edits)
    follow = {"item": ["params.bias", "params.out"]}
    params = restore_state(tmp_path / "5", blank, job.features(), follow=follow, **edits)["params"]
    np.testing.assert_array_equal(params["bias"], [100, 0, 5])
    np.testing.assert_array_equal(params["out"], kernel[:, rows] * [1, 0, 1])
    assert params["out"].sharding == blank["params"]["out"].sharding


def test_strict_stops_before_the_job_changes(source):
    model, optimizer = Job(8, 2, TABLES | {"new": (9, 8)}).filled(seed=3)
    before = nnx.to_pure_dict(nnx.state((model, optimizer)))
    with pytest.raises(StrictError, match="table-fresh"):
        restore_checkpoint(source.folder / "7", model, optimizer, strict=True)
    assert_trees_equal(nnx.to_pure_dict(nnx.state((model, optimizer))), before)
    edits = {"add": {"new": (9, 8)}, "dtype": "float32", "edits_until": 7}
    report = restore_checkpoint(source.folder / "7", model, optimizer, strict=True, **edits)
    assert "table-added" in [remark.code for remark in report.remarks]
    assert not any("TensorFlow" in remark.message for remark in report.remarks)


@pytest.mark.parametrize("function", [load_tables, restore_checkpoint, restore_state])
def test_the_keywords_are_named(function):
    assert {"vocab", "add", "edits_until", "strict"} <= inspect.signature(
        function
    ).parameters.keys()
    with pytest.raises(TypeError, match="Did you mean 'row_map'"):
        function(None, None, None, rowmap={})


def test_an_edit_of_a_table_that_orbax_would_load_as_stored_is_refused(source):
    edits = {"table": {"k": "model/dense.kernel.value"}, "row_map": {"k": np.arange(8)[::-1]}}
    with pytest.raises(RefusedError, match="'k' is no table of the job's embedding layers"):
        restore_checkpoint(source.folder, *Job(8, 2).build(), **edits)


def test_a_job_whose_restore_failed_part_way_restores_again(source, tmp_path):
    reshard.convert(source.folder, tmp_path / "bad", to="v6e-4")
    cell = source.values["wide"]["accumulators"][5].tobytes()
    for file in (file for file in (tmp_path / "bad").rglob("*") if file.is_file()):
        file.write_bytes(file.read_bytes().replace(cell, cell[::-1]))
    with jax.set_mesh(Job(8, 2).mesh()):
        model, optimizer = Job(8, 2).build(seed=99)
    with pytest.raises(reshard.DamagedError):
        restore_checkpoint(tmp_path / "bad", model, optimizer)
    restore_checkpoint(source.folder, model, optimizer)
    assert_same(Job(8, 2).values_of(stacks_of(model)), source.values)
    assert_trees_equal(nnx.state(model.dense), nnx.state(source.state[0].dense))


@pytest.mark.parametrize("placed", [False, True])
def test_random_keys_come_back(tmp_path, placed):
    def build(job, seed):
        with jax.set_mesh(job.mesh() if placed else None):
            model, _ = job.build()
            model.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(seed))
        return model

    saved, model = build(Job(), 1), build(Job(8, 2), 2)
    ocp.PyTreeCheckpointer().save(tmp_path / "in", nnx.state(saved))
    restore_checkpoint(tmp_path / "in", model, source_layouts=Job().spec())
    np.testing.assert_array_equal(*(each.dropout(jnp.ones(64)) for each in (model, saved)))
