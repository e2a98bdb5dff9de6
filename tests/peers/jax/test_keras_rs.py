"""keras-rs writes each kind of Orbax checkpoint, and loads what we make of it."""

import re
import shlex

import numpy as np
import pytest

import reshard
from reshard.errors import RefusedError
from tests.peers.jax.checks import assert_restores
from tests.peers.jax.job import TABLES, Job
from tests.peers.jax.keras_job import KerasJob, keras, load, save, values_of
from tests.support.values import assert_same, read_values

KINDS = ["manager", "callback"]
STACK = "default/trainable_variables.embedding.var:item_user_zip:table"
TARGET = KerasJob(8, 2)


@pytest.fixture(scope="module")
def model():
    return KerasJob().filled()


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    for kind in KINDS:
        save(model, folder / kind, kind)
    return folder


@pytest.fixture(scope="module")
def layouts(saved):
    """The file that the refusal prints, filled in as it says."""
    with pytest.raises(RefusedError) as refusal:
        reshard.convert(saved / "manager", saved / "out", to="v6e-8")
    assert "--table" not in str(refusal.value)
    lines = []
    for line in str(refusal.value).partition("--source-layouts:\n")[2].splitlines():
        stack = re.search(r'stacked_table_name: "(\w+)"', line)
        for name in stack[1].split("_") if stack else ():
            lines.append(line.replace("NAME", name).replace("[ROWS, WIDTH]", str([*TABLES[name]])))
        lines += [] if stack else [line.replace("CORES", "4")]
    # With no embedding named, it serves both kinds.
    (saved / "job.pbtxt").write_text(re.sub(r'embedding: "\S+"', "", "\n".join(lines)))
    return {"source_layouts": saved / "job.pbtxt"}


def weights_only(values):
    return {table: {"parameters": slots["parameters"]} for table, slots in values.items()}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("target", [TARGET, KerasJob(3, 2, stacking=None)])
def test_another_topology(model, saved, layouts, tmp_path, kind, target):
    size = {"devices": target.devices, "cores_per_device": target.cores}
    options = {"no_stacking": not target.stacking, "verify": True, **size, **layouts}
    assert reshard.convert(saved / kind, tmp_path, **options).verification.ok
    loaded = load(target.build(), tmp_path, kind)
    assert_same(values_of(loaded), values_of(model))
    np.testing.assert_array_equal(loaded.head.kernel, model.head.kernel)
    for variable in loaded.embedding.weights:
        assert len(variable.value.sharding.device_set) == target.devices
    assert_same(read_values(tmp_path), values_of(model))
    assert reshard.convert(saved / kind, tmp_path, resume=True, **options).bytes_reused


def test_a_stack_is_never_a_plain_table(cli, saved, layouts, tmp_path):
    assert "--table" not in "".join(cli("inspect", saved / "manager")[1:])
    for options in ({}, layouts, {"embedding": "embedding"}):
        with pytest.raises(RefusedError, match="not in id order"):
            reshard.convert(
                saved / "manager", tmp_path, to="unsharded", table={"t": STACK}, **options
            )


def test_the_recorded_devices_refute_a_wrong_topology(saved, layouts, tmp_path):
    typed = layouts["source_layouts"].read_text()
    wrong = typed.replace("devices: 4", "devices: 8").replace("device: 4", "device: 2")
    (tmp_path / "wrong.pbtxt").write_text(wrong)
    with pytest.raises(RefusedError, match="from 4 devices"):
        reshard.open(saved / "callback", source_layouts=tmp_path / "wrong.pbtxt")


def test_edits_and_a_config_that_lists_the_tables(tmp_path):
    job = KerasJob(3, 2, optimizer="adam", listed=True)
    model = job.filled()
    save(model, tmp_path / "in", "callback")
    (tmp_path / "slice.pbtxt").write_text("devices: 3 cores_per_device: 2")
    edits = {"resize": {"user": 90}, "rename": {"zip": "area"}, "verify": True}
    edits |= {"source_layouts": tmp_path / "slice.pbtxt"}
    assert reshard.convert(tmp_path / "in", tmp_path / "out", to="v5p-8", **edits).verification.ok
    expected = values_of(model)
    expected["area"] = expected.pop("zip")
    expected["user"] = {slot: cells[:90] for slot, cells in expected["user"].items()}
    with KerasJob().on_slice():
        loaded = keras.saving.load_model(str(tmp_path / "out"))
    assert_same(values_of(loaded), expected)


def test_off_sparsecore_and_back(model, saved, layouts, tmp_path):
    reshard.convert(saved / "callback", tmp_path / "plain", to="unsharded", **layouts)
    loaded = load(KerasJob(placement="default_device").build(), tmp_path / "plain", "callback")
    assert_same(values_of(loaded), weights_only(values_of(model)))
    reshard.convert(tmp_path / "plain", tmp_path / "back", to="v6e-8")
    assert_same(values_of(load(TARGET.build(), tmp_path / "back", "callback")), values_of(model))


def test_to_and_from_a_jax_job(model, saved, layouts, source, tmp_path):
    reshard.convert(saved / "manager", tmp_path / "jax", into=source.folder, **layouts)
    assert_restores(Job(), tmp_path / "jax", values_of(model), source.state)
    host = {"into": saved / "manager", "layouts": layouts["source_layouts"], "verify": True}
    assert reshard.convert(source.folder, tmp_path / "keras", **host).verification.ok
    assert_same(values_of(load(KerasJob().build(), tmp_path / "keras", "manager")), source.values)


def test_from_another_format_by_key_and_like(model, saved, layouts, tmp_path):
    reshard.convert(saved / "manager", tmp_path / "like", to="v6e-8", **layouts)
    reshard.convert(saved / "manager", tmp_path / "tf/ckpt", format="tf", to="v5p-16", **layouts)
    options = {"key": "pytree/trainable_variables/embedding", "like": tmp_path / "like"}
    reshard.convert(tmp_path / "tf/ckpt", tmp_path / "out", format="orbax", **options)
    assert_same(values_of(load(TARGET.build(), tmp_path / "out", "callback")), values_of(model))


def test_plain_tables_take_the_flags_that_are_shown(cli, tmp_path):
    job = KerasJob(placement="default_device")
    model = job.filled()
    moment = next(
        v for v in model.optimizer.variables if v.path.endswith("user_embeddings_momentum")
    )
    moment.assign(model.embedding.get_embedding_tables()["user"] * 2)
    save(model, tmp_path / "in", "manager")
    shown = reshard.inspect(tmp_path / "in").table_flags
    tables = [word for flag in shown for word in shlex.split(flag)]
    assert len(shown) == len(TABLES)
    command = ["convert", tmp_path / "in", tmp_path / "out", *tables, "--resize", "user=200"]
    assert cli(*command, "--to", "unsharded", "--verify")[0] == 0
    loaded = load(job.but(tables=TABLES | {"user": (200, 5)}).build(), tmp_path / "out", "manager")
    grown = next(v for v in loaded.optimizer.variables if v.path == moment.path)
    np.testing.assert_array_equal(grown, np.pad(moment, [(0, 50), (0, 0)]))


def test_last_months_topology_is_contradicted_by_the_padding(tmp_path):
    """A Keras file stores no devices, and a v5p-8 has the shapes of a v6e-8."""
    TARGET.but(listed=True).filled().save(path := tmp_path / "m.keras")
    for name, contradicted in (("v6e-8", False), ("v5p-8", True)):
        (typed := tmp_path / "typed.pbtxt").write_text(f'topology: "{name}"')
        options = {"source_layouts": typed, "to": "v6e-4", "dry_run": True}
        report = reshard.convert(path, tmp_path / "out.keras", **options)
        levels = {remark.code: remark.level for remark in report.remarks}
        assert levels["typed-layouts"] == "assumption"
        assert ("trained-padding" in levels) == contradicted
