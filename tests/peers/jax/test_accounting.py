"""Every array of a real job's checkpoint follows its rows, or is refused with advice that works."""

import shutil

import flax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from google.protobuf import json_format, text_format
from orbax.checkpoint import msgpack_utils

import reshard
from reshard.errors import RefusedError
from tests.peers.jax.checks import assert_restores, assert_trees_equal, restore
from tests.peers.jax.job import Job, distinct, stacks_of
from tests.support.values import assert_same, read_values


def averaged(job):
    """Weights, and Optax's moving average of all of them."""
    params = {"layer": {"sc_embedding_variables": job.fill(stacks_of(job.build()[0]))}}
    average = optax.ema(0.5, debias=False)
    return {"params": params, "opt_state": average.update(params, average.init(params))[1]}


def test_a_mirror_of_the_stacks_moves_with_them(cli, source, tmp_path):
    ocp.PyTreeCheckpointer().save(tmp_path / "in", averaged(Job()))
    command = ["convert", tmp_path / "in", tmp_path / "out", "--to", "v6e-8", "--source-layouts"]
    command += [source.folder / "7/embedding_spec/proto.pbtxt"]
    for one_sided in (["--embedding", "params/layer"], ["--resize", "params/layer:zip=75"]):
        status, _, errors = cli(*command, *one_sided)
        assert status == 2
        assert "the same edits" in errors
    wider = ["--widen", "params/layer:user=8", "--widen", "opt_state/ema/layer:user=8"]
    assert "--init zeros" in cli(*command, *wider)[2]
    command += ["--resize", "params/layer:zip=75", "--resize", "opt_state/ema/layer:zip=75"]
    assert "--init zeros" in cli(*command)[2]
    assert cli(*command, "--init", "zeros")[0] == 0
    target = Job(8, 2, Job().tables | {"zip": (75, 8)})
    state = restore(tmp_path / "out/0", averaged(target))["opt_state"]
    found = target.values_of(state.ema["layer"]["sc_embedding_variables"])["zip"]["parameters"]
    expected = np.pad(source.values["zip"]["parameters"] / 2, [(0, 5), (0, 0)])
    np.testing.assert_array_equal(found, expected)


def test_a_stack_with_no_spec_is_not_a_plain_table(source, tmp_path):
    stacks = stacks_of(source.state[0])
    ocp.PyTreeCheckpointer().save(tmp_path / "in", stacks)
    with pytest.raises(RefusedError, match="not in id order"):
        reshard.open(tmp_path / "in", table={name: f"{name}.table" for name in stacks})
    bare = {"sc_embedding_variables": {name: stack.table for name, stack in stacks.items()}}
    ocp.PyTreeCheckpointer().save(tmp_path / "bare", bare)
    with pytest.raises(RefusedError, match="not in id order"):
        reshard.open(tmp_path / "bare", table={"wide": "sc_embedding_variables.wide"})


@pytest.mark.parametrize(
    "keys",
    [
        ["embedding/var:wide:table"],
        ["layer/embedding_table/value/wide/table"],
        ["layer.wide.table", "layer.wide.slot.accumulator"],
    ],
)
def test_nor_is_a_stack_in_a_flattened_tree(source, tmp_path, keys):
    stack = stacks_of(source.state[0])["wide"].table
    ocp.PyTreeCheckpointer().save(tmp_path / "in", dict.fromkeys(keys, stack))
    with pytest.raises(RefusedError, match="not in id order"):
        reshard.open(tmp_path / "in", table={"wide": keys[0]})


def test_an_array_beside_the_stacks_is_kept_on_request(source, tmp_path):
    def state(job):
        stacks = job.fill(stacks_of(job.build()[0]))
        return {"sc_embedding_variables": {**stacks, "counts": jnp.arange(3)}}

    ocp.PyTreeCheckpointer().save(tmp_path / "in", state(Job()))
    options = {"source_layouts": Job().spec(), "to": "v6e-8"}
    with pytest.raises(RefusedError, match="--keep"):
        reshard.convert(tmp_path / "in", tmp_path / "out", **options)
    keep = "sc_embedding_variables.counts"
    reshard.convert(tmp_path / "in", tmp_path / "out", keep=keep, **options)
    restored = restore(tmp_path / "out/0", state(Job(8, 2)))["sc_embedding_variables"]
    assert_same(Job(8, 2).values_of(restored), source.values)
    np.testing.assert_array_equal(restored["counts"], [0, 1, 2])


def test_a_named_slot_of_a_stack_stays_at_its_key(source, tmp_path):
    def state(job):
        stacks = job.fill(stacks_of(job.build()[0]))
        return {"stacks": stacks, "average": -stacks["user_item_zip"].table}

    ocp.PyTreeCheckpointer().save(tmp_path / "in", state(Job()))
    options = {"source_layouts": Job().spec(), "to": "v6e-8"}
    with pytest.raises(RefusedError, match="--slot"):
        reshard.convert(tmp_path / "in", tmp_path / "out", **options)
    options |= {"slot": {"user:average": "average"}, "verify": True}
    with pytest.raises(RefusedError, match="--stack"):
        reshard.convert(tmp_path / "in", tmp_path / "out", no_stacking=True, **options)
    report = reshard.convert(tmp_path / "in", tmp_path / "out", stack=["user,item,zip"], **options)
    assert report.verification.ok
    restored = restore(tmp_path / "out/0", state(Job(8, 2)))
    assert_same(Job(8, 2).values_of(restored["stacks"]), source.values)
    moved, weights = np.asarray(restored["average"]), restored["stacks"]["user_item_zip"].table
    np.testing.assert_array_equal(moved, -weights)


def test_an_unknown_field_of_a_table_is_refused(source, tmp_path):
    step = shutil.copytree(source.folder / "7", tmp_path / "7")
    spec, known = (
        step / "embedding_spec/proto.pbtxt",
        source.folder / "7/embedding_spec/proto.pbtxt",
    )
    spec.write_text(known.read_text().replace("optimizer {", "optimizer { novelty: 1", 1))
    assert_same(read_values(step), source.values)
    spec.write_text(known.read_text().replace("combiner:", 'strategy: "DIV" combiner:', 1))
    with pytest.raises(RefusedError, match=r"'strategy'.*--source-layouts"):
        reshard.open(step)
    reshard.convert(step, tmp_path / "out", to="v6e-8", source_layouts=known)
    assert_restores(Job(8, 2), tmp_path / "out", source.values, source.state)


@pytest.mark.parametrize("form", ["message", "binary", "text", "json"])
def test_a_spec_as_layouts(source, tmp_path, form):
    target = Job(3, 2, stacks={"pair": ["zip", "user"]}, rotation=1 if form == "text" else None)
    given = spec = target.spec()
    if form != "message":
        text = (text_format.MessageToString if form == "text" else json_format.MessageToJson)(spec)
        given = tmp_path / "spec"
        given.write_bytes(spec.SerializeToString() if form == "binary" else text.encode("utf-16"))
    size = {"devices": 3, "cores_per_device": 2} if form == "text" else {}
    report = reshard.convert(source.folder, tmp_path / "out", layouts=given, **size)
    assert any("3 devices x 2 cores" in line for line in report.assumptions) == (not size)
    assert_restores(target, tmp_path / "out", source.values, source.state)


def test_an_item_that_was_deleted(source, tmp_path):
    shutil.copytree(source.folder, tmp_path / "in")
    shutil.rmtree(tmp_path / "in/7/optimizer")
    report = reshard.convert(tmp_path / "in", tmp_path / "out", to="v6e-8", verify=True)
    assert any("'optimizer', which is missing" in warning for warning in report.warnings)
    blank = ocp.args.StandardRestore(nnx.state(Job(8, 2).build()[0]))
    state = ocp.CheckpointManager(tmp_path / "out").restore(7, args=ocp.args.Composite(model=blank))
    stacks = state["model"]["embedding_layer"]["embedding_table"].get_value()
    assert_same(Job(8, 2).values_of(stacks), source.values)


def test_a_step_that_is_being_written_in_place_is_not_the_latest(tmp_path):
    atomicity = ocp.options.AtomicityOptions(ocp.options.AtomicityMode.COMMIT_FILE)
    seen = []

    class Watcher(ocp.StandardCheckpointHandler):
        def finalize(self, directory):
            super().finalize(directory)
            if directory.parent.name == "2":
                seen.append(read_values(tmp_path, table={"t": "default/t"})["t"]["parameters"])

    registry = ocp.DefaultCheckpointHandlerRegistry()
    registry.add("default", ocp.args.StandardSave, Watcher())
    options = ocp.CheckpointManagerOptions(
        atomicity_options=atomicity, enable_async_checkpointing=False
    )
    with ocp.CheckpointManager(tmp_path, options=options, handler_registry=registry) as manager:
        for step in (1, 2):
            state = ocp.args.StandardSave({"t": np.full((2, 2), step, "f4")})
            manager.save(step, args=ocp.args.Composite(default=state))
    seen.append(read_values(tmp_path, table={"t": "default/t"})["t"]["parameters"])
    assert [cells[0, 0] for cells in seen] == [1, 2]


@pytest.mark.parametrize("piece_bytes", [1 << 30, 100])
def test_aggregated_arrays_are_read_and_replaced(tmp_path, monkeypatch, piece_bytes):
    """Orbax's own encoder writes the file, which is all that a step of Orbax 0.4 may have."""
    monkeypatch.setattr(msgpack_utils, "MAX_CHUNK_SIZE", piece_bytes)
    table, rows = distinct((40, 7), "old"), np.arange(40)[::-1]
    rest = {"a": [np.arange(3), 2.5], "name": "text", "none": None, "step": 300}
    (tmp_path / "run/5/default").mkdir(parents=True)
    stored = msgpack_utils.msgpack_serialize({"params": {"table": table}, **rest})
    (tmp_path / "run/5/default/checkpoint").write_bytes(stored)
    options = {"table": {"t": "default/params.table"}}
    assert_same(read_values(tmp_path / "run", **options), {"t": {"parameters": table}})
    options |= {"row_map": {"t": rows}, "to": "unsharded", "verify": True}
    assert reshard.convert(tmp_path / "run", tmp_path / "out", **options).verification.ok
    restored = ocp.PyTreeCheckpointer().restore(tmp_path / "out/5/default")
    assert_trees_equal(restored, {"params": {"table": table[rows]}, **rest})


def test_flax_msgpack_is_named_with_a_way_out(tmp_path):
    table = distinct((64, 8), "flax")
    (tmp_path / "m.msgpack").write_bytes(flax.serialization.to_bytes({"embedding": table}))
    with pytest.raises(RefusedError, match="Flax msgpack") as refusal:
        reshard.open(tmp_path / "m.msgpack")
    exec("\n".join(line.strip() for line in str(refusal.value).splitlines()[1:]), {})
    values = read_values(tmp_path / "m.msgpack.orbax", table={"t": "embedding"})
    assert_same(values, {"t": {"parameters": table}})
