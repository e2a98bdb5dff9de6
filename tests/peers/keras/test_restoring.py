"""A running keras-rs job restores from any topology, with no converted file."""

import json
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras_rs.src.layers.embedding.jax.checkpoint_utils import JaxKeras3CheckpointManager

import reshard
from reshard.adapter.keras_rs import restore_model
from reshard.errors import DamagedError, RefusedError, StrictError
from tests.peers.keras.checks import assert_equal_models, topology_file
from tests.peers.keras.job import TABLES, Job, dense_of, stack_variables, values_of
from tests.support import cpu_sparsecore
from tests.support.files import contents
from tests.support.samples import ROOT
from tests.support.values import assert_same


@pytest.fixture(autouse=True)
def tpu_formats():
    with cpu_sparsecore.tpu_formats():
        yield


@pytest.fixture(scope="module", autouse=True)
def orbax_steps(source):
    with JaxKeras3CheckpointManager(source.model, source.folder / "manager", 1) as manager:
        manager.save_state(5)
    save_with_callback(source.model, source.folder / "callback")


def save_with_callback(model, folder):
    callback = keras.callbacks.OrbaxCheckpoint(str(folder), save_on_background=False)
    callback.set_model(model)
    callback.on_epoch_end(5)
    callback.on_train_end()


@pytest.mark.parametrize("name", ["m.keras", "set.weights.json", "manager", "callback"])
def test_one_line_restores_the_whole_model(source, tmp_path, name):
    described = source.topology
    if name in ("set.weights.json", "manager"):
        reshard.export_layouts(source.model.embedding, described := tmp_path / "layouts.pbtxt")
    model = Job(3, 2, stacking=[["zip", "user"]]).model()
    model.compile(keras.optimizers.Adam(name="adam"), "mse")
    shardings = [variable.value.sharding for variable in model.embedding.variables]
    report = restore_model(model, source.folder / name, source_layouts=described)
    assert_equal_models(model, source.model)
    assert (report.tables, report.checked) == (sorted(TABLES), True)
    # The source's padding was filled too, which a real job's never is.
    codes = {remark.code for remark in report.remarks if remark.level == "warning"}
    assert codes <= {"latest-chosen", "trained-padding"}
    for variable, sharding in zip(model.embedding.variables, shardings, strict=True):
        assert variable.value.sharding.is_equivalent_to(sharding, variable.ndim)


@pytest.mark.parametrize("name", ["m.keras", "callback"])
def test_a_sparsecore_model_serves_on_a_cpu(source, name):
    model = Job(None).model()
    report = restore_model(model, source.folder / name, source_layouts=source.topology)
    weights = {name: {"parameters": t["parameters"]} for name, t in source.values.items()}
    assert_same(values_of(model), weights)
    np.testing.assert_equal(model.head.get_weights(), source.model.head.get_weights())
    assert any("optimizer_variables" in at or "Skipping" in at for at in report.warnings)


def test_tables_on_and_off_sparsecore_with_exported_layouts(tmp_path):
    job = Job(3, 2, optimizer="ftrl", optimizers={"wide": "adam"}, off_sparsecore=("zip",))
    (saved := job.filled()).save_weights(path := tmp_path / "m.weights.h5")
    reshard.export_layouts(saved.embedding, layouts := tmp_path / "layouts.pbtxt")
    model = job.but(devices=8, cores=4).model()
    restore_model(model, path, source_layouts=layouts)
    assert_equal_models(model, saved)


@pytest.mark.parametrize("kind", ["h5", "orbax"])
def test_the_state_of_a_table_off_sparsecore_follows_its_rows(tmp_path, kind):
    def by_id(model):
        variables = (*model.variables, *model.optimizer.variables)
        return [
            np.asarray(v.value) for v in variables if "zip_embeddings" in v.path.replace("/", "_")
        ]

    job = Job(3, 2, off_sparsecore=("zip",))
    saved, path = job.filled(), tmp_path / "m.weights.h5"
    if kind == "h5":
        saved.save_weights(path)
    else:
        save_with_callback(saved, path := tmp_path / "run")
    reshard.export_layouts(saved.embedding, layouts := tmp_path / "layouts.pbtxt")
    model = job.but(devices=4, tables=TABLES | {"zip": (4, 8)}).filled(seed=1)
    edits = {"source_layouts": layouts, "row_map": {"zip": [69, -1, 0, 3]}, "init": "zeros"}
    before = dense_of(model)
    with pytest.raises(StrictError, match="edit-may-repeat"):
        restore_model(model, path, strict=True, **edits)
    np.testing.assert_equal(dense_of(model), before)
    restore_model(model, path, **edits)
    assert len(by_id(saved)) == 3
    for new, old in zip(by_id(model), by_id(saved), strict=True):
        np.testing.assert_array_equal(new, [old[69], np.zeros(8), old[0], old[3]])
    restore_model(model, path, drop_slots=True, **edits)
    np.testing.assert_array_equal(by_id(model)[0][0], by_id(saved)[0][69])


def test_two_layers_with_the_same_table_names(tmp_path):
    def two_towers(job):
        model = job.filled()
        model.second = job.but(name="second").filled(seed=5).embedding
        return model

    job = Job(3, 2, {"a": (20, 8), "b": (9, 8)}, listed=False)
    (saved := two_towers(job)).save_weights(path := tmp_path / "m.weights.h5")
    layers = {"embedding": saved.embedding, "second": saved.second}
    reshard.export_layouts(layers, layouts := tmp_path / "layouts.pbtxt")
    model = two_towers(job.but(devices=4))
    restore_model(model, path, source_layouts=layouts)
    assert_equal_models(model, saved)
    assert_same(*(values_of(each, each.second) for each in (model, saved)))


def test_a_warm_start_from_another_framework_writes_no_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    demo = ROOT / "reshard/cli/demo_checkpoint"
    stored = reshard.open(demo).tables
    tables = {name: view.shape for name, view in stored.items() if name != "user"}
    rows, width = stored["user"].shape
    model = Job(3, 2, tables | {"account": (rows + 50, width)}).filled()
    before = dense_of(model)
    reshard.restore_tables(model.embedding, demo, rename={"user": "account"})
    values = values_of(model)
    for name, view in stored.items():
        ours = values["account" if name == "user" else name]
        np.testing.assert_array_equal(ours["parameters"][: len(view)], view[:])
        np.testing.assert_array_equal(ours["accumulators"][: len(view)], view.slots["accumulators"])
    assert (values["account"]["parameters"][rows:] == 0).all()
    assert (values["account"]["accumulators"][rows:] == np.float32(0.1)).all()
    np.testing.assert_equal(dense_of(model), before)
    assert not contents(tmp_path)
    with pytest.raises(RefusedError, match="restore_tables"):
        restore_model(model, demo)


@pytest.mark.parametrize("off_sparsecore", [(), ("zip",)])
@pytest.mark.parametrize("fillers", [{}, {"init": "zeros"}])
def test_one_table_is_rolled_back_and_the_others_stay(source, off_sparsecore, fillers):
    model = Job(3, 2, off_sparsecore=off_sparsecore).filled(seed=5)
    trained, keywords = values_of(model), {"source_layouts": source.topology, **fillers}
    reshard.restore_tables(model.embedding, source.archive, only="item", **keywords)
    assert_same(values_of(model), trained | {"item": source.values["item"]})


@pytest.mark.parametrize("name", ["m.keras", "callback"])
def test_a_whole_restore_of_one_table_leaves_the_others(source, name):
    trained = values_of(model := Job(3, 2).filled(seed=5))
    restore_model(model, source.folder / name, only="item", source_layouts=source.topology)
    assert_same(values_of(model), trained | {"item": source.values["item"]})


def test_a_frozen_layer_that_is_not_built_yet(source):
    job = Job(3, 2, trainable=False)
    with job.machine():
        reshard.restore_tables(layer := job.layer(), source.archive, source_layouts=source.topology)
    for name, table in layer.get_embedding_tables().items():
        np.testing.assert_array_equal(table, source.values[name]["parameters"])


def test_what_would_leave_wrong_values_is_refused(source, tmp_path):
    flags = {"source_layouts": source.topology}
    with pytest.raises(RefusedError, match="gradient_accumulator"):
        restore_model(Job(8, 2).model(gradient_accumulation_steps=2), source.archive, **flags)
    model = Job(8, 2).model()
    kernel, data = np.asarray(source.model.head.kernel).tobytes(), source.archive.read_bytes()
    (tmp_path / "bad.keras").write_bytes(data.replace(kernel, kernel[::-1]))
    with pytest.raises(DamagedError, match="checksum"):
        restore_model(model, tmp_path / "bad.keras", **flags)
    model.extra = keras.layers.Dense(2, name="extra")
    model.extra.build((None, 3))
    for name in ("m.keras", "callback"):
        with pytest.raises(RefusedError, match="extra"):
            restore_model(model, source.folder / name, **flags)


def test_each_process_reads_only_the_rows_of_its_own_devices(tmp_path):
    job = Job(8, 2, {"a": (60_000, 16), "b": (50_000, 16), "c": (40_000, 16)})
    (saved := job.filled()).save(path := tmp_path / "m.keras")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    task = {"port": port, "tables": job.tables, "out": str(tmp_path), "source": str(path)}
    task["layouts"] = str(topology_file(tmp_path, job))
    command = [sys.executable, "-m", "tests.peers.keras.process", json.dumps(task)]
    processes = [subprocess.Popen([*command, str(index)], cwd=ROOT) for index in range(2)]
    try:
        assert [process.wait(300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    parts = [np.load(tmp_path / f"{index}.npz") for index in range(2)]
    model = job.but(devices=4).model()
    for part in parts:
        for slot, variable in stack_variables(model.embedding)["a_b_c"].items():
            variable.assign(part[slot])
        assert_same(values_of(model), values_of(saved))
        np.testing.assert_array_equal(part["kernel"], saved.head.kernel)
        assert part["bytes_read"] < 0.55 * path.stat().st_size
        assert not part["checked"]


def test_new_rows_of_a_moving_average_start_as_the_tables(tmp_path):
    job = Job(None, tables={"zip": (70, 8), "user": (9, 4)})
    (saved := job.filled(use_ema=True)).save(path := tmp_path / "m.keras")
    model = job.but(tables=job.tables | {"zip": (75, 8)}).filled(seed=1, use_ema=True)
    restore_model(model, path)

    def table_and_average(model):
        (index,) = (n for n, v in enumerate(model.trainable_variables) if "zip" in v.path)
        variables = model.trainable_variables, model.optimizer._model_variables_moving_average
        return [each[index].numpy() for each in variables]

    table, average = table_and_average(model)
    np.testing.assert_array_equal([table[:70], average[:70]], table_and_average(saved))
    np.testing.assert_array_equal(average[70:], table[70:])
    assert table[70:].all()
