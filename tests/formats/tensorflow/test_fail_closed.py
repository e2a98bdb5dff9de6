"""What could change which row is whose is understood, or else refused by name."""

import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.saved_model import registration

import reshard
from reshard.adapter.tensorflow.job import from_messages
from reshard.containers.bundle import sstable
from reshard.conventions.tensorflow.stacking import job_facts, predict
from reshard.errors import RefusedError
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.job_facts import NextJob
from reshard.model.target import EditedTable, StackingHints
from reshard.model.tensor import Tensor
from reshard.remarks import Remarks
from tests.support.tf_job import Job, assign, build, distinct, embedding_api, values_of
from tests.support.values import assert_same, read_values

UNKNOWN_FIELD = b"\xf8\x01\x01"
SERVING = Job(None, optimizer=None)


@pytest.mark.parametrize(
    ("key", "cause"),
    [(b"", "newer format"), (b"embedding/wide/.ATTRIBUTES/VARIABLE_VALUE", "'embedding/wide/")],
)
def test_unknown_fields_in_the_index(saved, tmp_path, key, cause):
    index = shutil.copytree(saved[0].parent, tmp_path / "run") / "ckpt-7.index"
    items = sstable.parse(index.read_bytes(), "")
    index.write_bytes(sstable.serialize(items | {key: items[key] + UNKNOWN_FIELD}))
    with pytest.raises(RefusedError, match=cause):
        reshard.convert(index, tmp_path / "b", to="v6e-3")


def test_unknown_fields_in_a_layout_are_kept_and_named(tmp_path):
    embedding = Job().embedding()
    embedding.embedding_layouts["zip"].MergeFromString(UNKNOWN_FIELD)
    prefix = tf.train.Checkpoint(embedding=build(embedding)).write(f"{tmp_path}/a")
    report = reshard.convert(prefix, tmp_path / "b", to="v6e-3")
    assert any("taken not to move any row" in warning for warning in report.warnings)
    assert reshard.load_layouts(tmp_path / "b")["zip"].SerializeToString().endswith(UNKNOWN_FIELD)


class Cached(embedding_api.TPUEmbeddingForServing):
    pass


registration.register_checkpoint_saver(
    name="Cache",
    predicate=lambda found: isinstance(found, Cached),
    save_fn=lambda trackables, file_prefix: [],
    restore_fn=lambda trackables, merged_prefix: None,
)


def test_an_embedding_with_a_saver_of_its_own(tmp_path):
    values = SERVING.filled()[1]
    assign(cached := build(SERVING.embedding(Cached)), values)
    prefix = tf.train.Checkpoint(embedding=cached).write(f"{tmp_path}/a")
    with pytest.raises(RefusedError, match=r"'Custom\.Cache'.*copy its tables to a stock"):
        reshard.convert(prefix, tmp_path / "b", to="v6e-3")
    assign(stock := build(SERVING.embedding()), values_of(cached))
    assert_same(read_values(tf.train.Checkpoint(embedding=stock).write(f"{tmp_path}/c")), values)


def test_a_variable_that_two_embeddings_share(tmp_path):
    first, second = (SERVING.filled(seed)[0] for seed in (1, 2))
    second._variables["zip"]["parameters"] = first._variables["zip"]["parameters"]
    prefix = tf.train.Checkpoint(a=first, b=second).write(f"{tmp_path}/a")
    with pytest.raises(RefusedError, match="'a' and 'b' share the variable"):
        reshard.convert(prefix, tmp_path / "b", to="v6e-3", embedding="a")


def hash_table():
    table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, tf.zeros(4))
    table.insert(tf.range(30, dtype=tf.int64), distinct((30, 4), "hashed"))
    return table


def test_a_table_that_is_no_variable(tmp_path):
    embedding = SERVING.filled()[0]
    embedding._variables["zip"]["parameters"] = hash_table()
    with pytest.raises(RefusedError, match="'zip/parameters' stored as 'table'"):
        reshard.convert(tf.train.Checkpoint(e=embedding).write(f"{tmp_path}/a"), "b", to="v6e-3")


def test_a_hash_tables_values_are_no_table(tmp_path):
    table = hash_table()
    prefix = tf.train.Checkpoint(t=table).write(f"{tmp_path}/a")
    with pytest.raises(RefusedError, match=r"hash table.*Look the ids up"):
        reshard.open(prefix, table="t=t/.ATTRIBUTES/table-values")
    rows = tf.Variable(table.lookup(tf.range(30, dtype=tf.int64)))
    found = read_values(tf.train.Checkpoint(t=rows).write(f"{tmp_path}/b"), table="t=t")
    assert_same(found, {"t": {"parameters": distinct((30, 4), "hashed")}})


@pytest.mark.parametrize("devices", [1, 3])
def test_a_stack_saved_without_its_embedding_is_no_table(tmp_path, devices):
    embedding, values = Job(devices).filled()
    prefix = tf.train.Checkpoint(tables=embedding.embedding_tables).write(f"{tmp_path}/a")
    with pytest.raises(RefusedError, match=r"stack 'wide'.*Save the embedding itself"):
        reshard.open(prefix, table="wide=tables/wide")
    assert_same(read_values(tf.train.Checkpoint(e=embedding).write(f"{tmp_path}/b")), values)


@pytest.mark.parametrize("inside", ["", "/", "/variables", "/variables/variables"])
def test_a_saved_model_is_no_destination(saved, tmp_path, inside):
    tf.saved_model.save(SERVING.filled()[0], tmp_path / "export")
    with pytest.raises(RefusedError, match=f"--format savedmodel --into {tmp_path}/export"):
        reshard.convert(saved[0], f"{tmp_path}/export{inside}", to="unsharded", overwrite=True)


def test_a_job_with_stacking_off_gets_no_stacks_for_its_big_tables_either():
    """On 4 devices no two of the big ones fit in a stack, and on 16 they all would."""
    shapes = {"a": (40_000_000, 64), "b": (40_000_000, 64), "c": (500, 64), "d": (900, 64)}
    shapes |= {"x": (20_000_000, 128), "y": (20_000_000, 128)}

    def job_layouts(devices):
        job = Job(devices, 4, shapes, "sgd", stacking=False)
        return from_messages(job.embedding().embedding_layouts.values())

    tables = [
        Table("e", at, {"parameters": Tensor(at.stack, "float32", 4, at.stack_shape, ())})
        for at in job_layouts(4)
    ]
    source = Checkpoint(format="tf", path="", tables=tables, others={}, files={})
    edited = [EditedTable("e", t.name, t.shape, t, t.shape[0], {}) for t in tables]
    remarks = Remarks()
    facts = job_facts(source, tables, StackingHints())
    predicted = predict(NextJob(edited, Topology(16, 4), StackingHints(), source, facts, remarks))
    assert set(predicted) == set(job_layouts(16))
    assert any("stacking off" in remark.message for remark in remarks)


def test_too_many_tables_for_one_stack(tmp_path):
    names = [f"{number:03}{'x' * 2000}" for number in range(300)]
    job = Job(None, tables=dict.fromkeys(names, (2, 8)), optimizer="sgd")
    values = job.save(tmp_path / "a")
    with pytest.raises(RefusedError, match=r"300 tables.*--no-stacking"):
        reshard.convert(tmp_path / "a", tmp_path / "b", to="v6e-1")
    reshard.convert(tmp_path / "a", tmp_path / "b", to="v6e-1", no_stacking=True)
    key = f"embedding/{names[7]}/.ATTRIBUTES/VARIABLE_VALUE"
    stack = tf.train.load_variable(str(tmp_path / "b"), key)
    np.testing.assert_array_equal(stack[[0, 8]], values[names[7]]["parameters"])


def test_a_destination_that_is_refused_has_a_way_that_works(saved, tmp_path):
    tf.saved_model.save(SERVING.filled(9)[0], tmp_path / "export")
    reshard.convert(saved[0], tmp_path / "new", format="savedmodel", into=tmp_path / "export")
    np.testing.assert_array_equal(
        tf.saved_model.load(tmp_path / "new").user, saved[1]["user"]["parameters"]
    )
