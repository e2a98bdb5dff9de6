"""keras-rs saves on one topology, and loads on another with none of our code."""

import re

import keras
import numpy as np
import pytest

import reshard
from reshard.errors import RefusedError
from tests.peers.keras.checks import assert_equal_models, topology_file
from tests.peers.keras.job import TABLES, Job, dense_of, values_of
from tests.support.values import assert_same, read_values


def test_keras_alone_scrambles_the_tables(source):
    scrambled = values_of(Job(8, 2).loaded(source.archive))
    assert not np.array_equal(scrambled["user"]["parameters"], source.values["user"]["parameters"])


@pytest.mark.parametrize(
    ("before", "after", "job"),
    [
        ("m.keras", "out.keras", Job(8, 2)),
        ("m.keras", "out.weights.json", Job(3, 4)),
        ("unzipped", "out.keras", Job(3, 4)),
        ("m.weights.h5", "out.weights.h5", Job(8, 2)),
        ("set.weights.json", "out.weights.json", Job(8, 2)),
        ("set_00001.weights.h5", "out.weights.h5", Job(3, 4)),
    ],
)
def test_each_kind_of_file(source, tmp_path, before, after, job):
    described = source.layouts if "weights" in before else source.topology
    flags = {"source_layouts": described, "verify": True, **job.target}
    assert reshard.convert(source.folder / before, tmp_path / after, **flags).verification.ok
    assert_equal_models(job.loaded(tmp_path / after), source.model)
    assert_same(read_values(tmp_path / after), source.values)
    assert (tmp_path / "out_00001.weights.h5").exists() == (before == "set.weights.json")


def test_an_unzipped_model_stays_one(source, tmp_path):
    flags = {"source_layouts": source.topology, "to": "v6e-8"}
    reshard.convert(source.folder / "unzipped", tmp_path / "out", **flags)
    assert_equal_models(Job(8, 2).load_model(tmp_path / "out"), source.model)


def test_a_functional_model(tmp_path):
    job = Job(3, 2, optimizer="adam")
    with job.machine():
        layer = job.layer()
        layer.build(dict.fromkeys(TABLES, (job.batch, 2)))
        ids = {name: keras.Input((2,), job.batch, "int32") for name in TABLES}
        inputs = layer.preprocess(ids)
        model = keras.Model(inputs, layer(inputs))
    for variable, filled in zip(layer.variables, job.filled().embedding.variables, strict=True):
        variable.assign(filled.value)
    model.save(tmp_path / "in.keras")
    model.embedding = layer
    flags = {"source_layouts": topology_file(tmp_path, job), "to": "v5p-8"}
    report = reshard.convert(tmp_path / "in.keras", tmp_path / "out.keras", **flags)
    assert not any("predicted" in at or "out of date" in at for at in report.warnings)
    loaded = Job().load_model(tmp_path / "out.keras")
    loaded.embedding = loaded.get_layer("embedding")
    assert_same(values_of(loaded), values_of(model))


def test_the_printed_file_once_filled_in_reads_the_stacks(tmp_path):
    job = Job(3, 2, optimizer="ftrl", optimizers={"wide": "adam"}, listed=False)
    (model := job.filled()).save(path := tmp_path / "m.keras")
    with pytest.raises(RefusedError) as refusal:
        reshard.convert(path, tmp_path / "out.keras", to="v5p-8")
    assert "--table" not in str(refusal.value)
    lines = [line.strip() for line in str(refusal.value).splitlines() if line.startswith("  ")]
    narrow, wide = (line for line in lines if line.startswith("tables"))
    entries = [(narrow, "item"), (narrow, "user"), (narrow, "zip"), (wide, "wide")]
    text = lines[0].replace("SLICE", "v6e-3") + "\n"
    for line, name in entries:
        text += line.replace("NAME", name).replace("[ROWS, WIDTH]", str(list(TABLES[name]))) + "\n"
    (file := tmp_path / "filled.pbtxt").write_text(text)
    with pytest.raises(RefusedError, match='optimizer: "NAME"'):
        reshard.convert(path, tmp_path / "out.keras", to="v5p-8", source_layouts=file)
    text = text.replace('table_name: "wide"', 'table_name: "wide" optimizer: "adam"')
    file.write_text(text + lines[-1].replace("NAME", "ftrl"))
    reshard.convert(path, tmp_path / "out.keras", to="v5p-8", source_layouts=file)
    assert_equal_models(job.but(devices=4, cores=4).loaded(tmp_path / "out.keras"), model)


def test_edits_reach_the_config_so_that_load_model_builds_the_new_tables(source, tmp_path):
    edits = {"resize": {"user": 400}, "rename": {"item": "a_product"}, "stack": ["zip,user"]}
    flags = {"source_layouts": source.topology, "to": "v6e-3", "init": "zeros", **edits}
    reshard.convert(source.archive, tmp_path / "out.keras", **flags)
    model = Job(3, 2).load_model(tmp_path / "out.keras")
    expected = {"a_product" if name == "item" else name: t for name, t in source.values.items()}
    expected["user"] = {
        slot: np.concatenate([cells, np.full((250, 5), 0.1 * (slot != "parameters"), "f4")])
        for slot, cells in expected["user"].items()
    }
    assert_same(values_of(model), expected)
    np.testing.assert_equal(dense_of(model), dense_of(source.model))


def test_edits_that_a_config_cannot_follow_load_as_weights(source, tmp_path):
    edits = {"drop": ["wide"], "add": {"zz": (20, 8)}, "optimizer": "ftrl"}
    flags = {"source_layouts": source.topology, "to": "v6e-3", "verify": True, **edits}
    report = reshard.convert(source.archive, tmp_path / "out.keras", **flags)
    assert report.verification.ok
    assert any("call load_weights" in warning for warning in report.warnings)
    tables = {name: shape for name, shape in TABLES.items() if name != "wide"} | {"zz": (20, 8)}
    model = Job(3, 2, tables, "ftrl").loaded(tmp_path / "out.keras")
    assert_same(values_of(model), read_values(tmp_path / "out.keras"))
    for slot, cells in source.values["user"].items():
        np.testing.assert_array_equal(values_of(model)["user"][slot], cells)
    np.testing.assert_equal(dense_of(model), dense_of(source.model))


def test_into_and_like_take_the_stacks_of_the_new_job(source, tmp_path):
    job = Job(6, 2, stacking=[["zip", "wide", "user"]])
    (host := job.filled(seed=1)).save(tmp_path / "host.keras")
    flags = {"source_layouts": source.topology, "verify": True}
    into = {"into": tmp_path / "host.keras", "layouts": topology_file(tmp_path, job)}
    assert reshard.convert(source.archive, tmp_path / "a.keras", **into, **flags).verification.ok
    model = job.load_model(tmp_path / "a.keras")
    assert_same(values_of(model), source.values)
    np.testing.assert_equal(dense_of(model), dense_of(host))
    reshard.convert(source.archive, tmp_path / "b.keras", like=tmp_path / "a.keras", **flags)
    assert_equal_models(job.load_model(tmp_path / "b.keras"), source.model)


def test_a_frozen_layer_beside_a_table_off_sparsecore(tmp_path):
    job = Job(3, 2, optimizer="adam", trainable=False, off_sparsecore=("user",))
    (model := job.filled()).save(tmp_path / "in.keras")
    flags = {"source_layouts": topology_file(tmp_path, job), "to": "v5p-8"}
    reshard.convert(tmp_path / "in.keras", tmp_path / "out.keras", **flags)
    assert_equal_models(Job().load_model(tmp_path / "out.keras"), model)


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
def test_off_sparsecore_and_back(tmp_path):
    job = Job(3, 2, features=["zip", "zip", {"b": "item", "a": "wide"}, "user"])
    (model := job.filled()).save(tmp_path / "in.keras")
    flags = {"source_layouts": topology_file(tmp_path, job), "to": "unsharded", "verify": True}
    assert reshard.convert(tmp_path / "in.keras", tmp_path / "cpu.keras", **flags).verification.ok
    served = job.but(devices=None).load_model(tmp_path / "cpu.keras")
    weights = {name: {"parameters": t["parameters"]} for name, t in values_of(model).items()}
    assert_same(values_of(served), weights)
    flags = {"to": "v5p-8", "stack": ["zip,item,user"], "verify": True}
    assert reshard.convert(tmp_path / "cpu.keras", tmp_path / "tpu.keras", **flags).verification.ok
    assert_equal_models(job.but(devices=4, cores=4).loaded(tmp_path / "tpu.keras"), model)


def test_accumulated_gradients_of_a_stack_move_once_they_are_named(tmp_path):
    job, steps = Job(3, 2, {"a": (40, 8), "b": (9, 8)}, "sgd"), {"gradient_accumulation_steps": 2}
    (model := job.filled(**steps)).save(tmp_path / "in.keras")
    paths = tmp_path / "in.keras", tmp_path / "out.keras"
    flags = {"source_layouts": topology_file(tmp_path, job), "to": "v5p-8"}
    with pytest.raises(RefusedError, match="--slot") as refusal:
        reshard.convert(*paths, **flags)
    (key,) = set(re.findall(r"optimizer/vars/\d+", str(refusal.value)))
    reshard.convert(*paths, slot=[f"a:gradients={key}"], **flags)
    loaded = Job().load_model(paths[1])
    assert_same(values_of(loaded), values_of(model))
    for each in (model, loaded):
        each.embedding.variables[0].assign(each.optimizer._accumulated_gradients[0].value)
    assert_same(values_of(loaded), values_of(model))
