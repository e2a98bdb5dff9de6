"""Whole models: other tensors, several embeddings, and the layouts that are stored."""

import random

import numpy as np
import pytest
import tensorflow as tf

import reshard
from reshard.errors import RefusedError
from tests.support.tf_job import Job, build, stored, values_of
from tests.support.values import assert_same, read_values

JOB = Job()
LAYOUTS_KEY = "embedding/_sparse_core_table_layouts/.ATTRIBUTES/VARIABLE_VALUE"


def load_all(prefix):
    reader = tf.train.load_checkpoint(str(prefix))
    return {key: reader.get_tensor(key) for key in reader.get_variable_to_shape_map()}


def test_every_other_tensor_comes_through_bit_for_bit(tmp_path):
    noise = np.random.default_rng(0).bytes(96)
    numeric = "float16 bfloat16 float32 float64 complex64 complex128 int8 int16 int32 int64 uint8"
    dtypes = [tf.as_dtype(name).as_numpy_dtype for name in f"{numeric} uint32 uint64".split()]
    arrays = [np.frombuffer(noise, dtype).reshape(2, 3, -1) for dtype in dtypes]
    arrays += [np.array([True, False]), np.zeros((0, 3), np.float32), np.int64(7)]
    arrays += [np.array([[b"", b"\xff\x00"], [b"x" * 300, b"y"]], object), b"text"]
    values = JOB.save(tmp_path / "a", dense=[tf.Variable(array) for array in arrays])
    reshard.convert(tmp_path / "a", tmp_path / "b", to="v6e-3", verify=True)
    dense = [tf.Variable(tf.zeros_like(array)) for array in arrays]
    assert_same(JOB.but(devices=3, cores=2).restore(tmp_path / "b", dense=dense), values)
    for variable, array in zip(dense, arrays, strict=True):
        if variable.dtype == tf.string:
            assert np.array_equal(variable.numpy(), array)
        else:
            assert variable.numpy().tobytes() == array.tobytes()


def test_an_input_iterator_is_copied_with_a_warning(tmp_path):
    dataset = tf.data.Dataset.range(100).shuffle(10, seed=1)
    iterator, resumed = iter(dataset), iter(dataset)
    next(iterator)
    JOB.save(tmp_path / "a", iterator=iterator)
    report = reshard.convert(tmp_path / "a", tmp_path / "b", to="v6e-3", verify=True)
    assert report.verification.ok
    assert any("input iterators" in warning for warning in report.warnings)
    JOB.but(devices=3, cores=2).restore(tmp_path / "b", iterator=resumed)
    assert list(map(int, resumed)) == list(map(int, iterator))


def test_a_dense_optimizer_keeps_its_slots(tmp_path):
    def model(value):
        weight, optimizer = tf.Variable([value, 2.0]), tf.compat.v1.train.AdamOptimizer()
        optimizer.apply_gradients([(tf.constant([value, 1.0]), weight)])
        return {"weight": weight, "optimizer": optimizer}

    before, after = model(5.0), model(0.0)
    JOB.save(tmp_path / "a", **before)
    reshard.convert(tmp_path / "a", tmp_path / "b", to="v5p-8", no_stacking=True)
    JOB.but(stacking=False).restore(tmp_path / "b", **after)
    moments = [m["optimizer"].get_slot(m["weight"], "m").numpy() for m in (before, after)]
    assert moments[0].tolist() == moments[1].tolist()


class Towers:
    """Two embeddings that share table names, one of them nested."""

    def __init__(self, first, second):
        layer = tf.Module()
        layer._tpu_embedding, self.embeddings = second, (first, second)
        self.checkpoint = tf.train.Checkpoint(query=first, model=tf.train.Checkpoint(layer=layer))


SECOND = Job(optimizer="adam", tables={"b": (90, 8), "user": (41, 8), "a": (77, 2)}, batch=32)


@pytest.fixture
def towers(tmp_path):
    (first, ones), (second, twos) = JOB.filled(1), SECOND.filled(2)
    Towers(first, second).checkpoint.write(str(tmp_path / "a"))
    return ones, twos


@pytest.mark.parametrize(
    ("flags", "devices"),
    [({}, (5, 5)), ({"embedding": "model/layer/_tpu_embedding"}, (4, 5))],
)
def test_several_embeddings(tmp_path, towers, flags, devices):
    report = reshard.convert(tmp_path / "a", tmp_path / "b", to="v5p-10", verify=True, **flags)
    assert report.verification.ok
    jobs = JOB.but(devices=devices[0]), SECOND.but(devices=devices[1])
    assert any("several SparseCore embeddings" in warning for warning in report.warnings)
    # The stock adapter fails on two embeddings even if TensorFlow wrote them. It skips a subclass.
    plain = type("Plain", (tf.tpu.experimental.embedding.TPUEmbeddingV2,), {})
    model = Towers(*(build(job.embedding(plain)) for job in jobs))
    model.checkpoint.read(str(tmp_path / "b")).assert_consumed()
    for embedding, values in zip(model.embeddings, towers, strict=True):
        assert_same(values_of(embedding), values)


def test_a_name_that_two_embeddings_share_needs_its_path(tmp_path, towers):
    with pytest.raises(RefusedError, match="'query:user'"):
        reshard.convert(tmp_path / "a", tmp_path / "b", to="v5p-10", drop="user")
    reshard.convert(tmp_path / "a", tmp_path / "b", to="v5p-10", drop="query:user")
    assert_same({"user": read_values(tmp_path / "b")["user"]}, {"user": towers[1]["user"]})


def test_an_embedding_at_the_root(tmp_path):
    embedding, values = JOB.filled()
    tf.train.Checkpoint(root=embedding).write(str(tmp_path / "a"))
    reshard.convert(tmp_path / "a", tmp_path / "b", to="v6e-5")
    target = build(JOB.but(devices=5, cores=2).embedding())
    tf.train.Checkpoint(root=target).read(str(tmp_path / "b")).assert_consumed()
    assert_same(values_of(target), values)


def test_the_stored_layouts_are_the_jobs_own_byte_for_byte(tmp_path):
    JOB.save(tmp_path / "a")
    JOB.but(devices=5, cores=2).save(tmp_path / "job")
    reshard.convert(tmp_path / "a", tmp_path / "b", to="v6e-5")
    ours, theirs = (load_all(tmp_path / name) for name in ("b", "job"))
    assert ours.keys() == theirs.keys()
    assert ours[LAYOUTS_KEY] == theirs[LAYOUTS_KEY]


def test_padding_holds_each_slots_initial_value(tmp_path):
    job = JOB.but(optimizer="ftrl")
    job.save(tmp_path / "a")
    reshard.convert(tmp_path / "a", tmp_path / "b", to="v6e-5")
    embedding = build(job.but(devices=5, cores=2).embedding())
    tf.train.Checkpoint(embedding=embedding).read(str(tmp_path / "b"))
    padding = 3 * 160 * 8 - 80 * 8 - (150 * 5 + 100 * 8 + 70 * 8)
    for slot, value in {"parameters": 0, "accumulators": 0.1, "linears": 0}.items():
        cells = stored(embedding._variables["item_user_zip"][slot])
        assert (cells == np.float32(value)).sum() == padding


@pytest.mark.parametrize("seed", range(12))
def test_there_and_back_changes_nothing(tmp_path, seed):
    rng = random.Random(seed)
    tables = {name: (rng.randint(1, 400), rng.choice([3, 8, 8, 16])) for name in "qdxak"}
    job = Job(rng.randint(3, 7), rng.choice([2, 4]), tables, rng.choice(["adam", "ftrl"]))
    job.save(tmp_path / "tf")
    home = {"devices": job.devices, "cores_per_device": job.cores}
    # TensorFlow leaves random numbers in its padding, which no conversion keeps.
    reshard.convert(tmp_path / "tf", tmp_path / "a", **home)
    away = {"devices": rng.randint(1, 70), "cores_per_device": rng.choice([1, 2, 4])}
    reshard.convert(tmp_path / "a", tmp_path / "b", memory="256k", **away)
    reshard.convert(tmp_path / "b", tmp_path / "c", **home)
    original, first, last = (load_all(tmp_path / name) for name in ("tf", "a", "c"))
    np.testing.assert_equal(last, first)
    assert last[LAYOUTS_KEY] == original[LAYOUTS_KEY]
    assert_same(job.restore(tmp_path / "c"), job.restore(tmp_path / "tf"))


def test_each_assumption_names_its_flag(tmp_path):
    JOB.but(devices=None).save(tmp_path / "a")
    report = reshard.convert(tmp_path / "a", tmp_path / "b", to="v5p-8", dry_run=True)
    for flag in ("--first-table", "--batch-size", "--tf-version", "--stack"):
        assert any(flag in assumption for assumption in report.assumptions), flag
    assert any("--layouts" in warning and "register()" in warning for warning in report.warnings)


@pytest.mark.parametrize(("version", "batch"), [("2.20", "0"), ("2.21.0", "8")])
def test_only_newer_versions_store_the_batch(tmp_path, cli, version, batch):
    JOB.save(tmp_path / "a")
    reshard.convert(tmp_path / "a", tmp_path / "b", to="v6e-3", tf_version=version)
    text = cli("inspect", tmp_path / "b", "--layouts")[1]
    assert (text.partition("per_sparse_core_batch_size: ")[2][:1] or "0") == batch


def with_vocabulary(tokens):
    lookup, table = tf.keras.layers.StringLookup, tf.keras.layers.Embedding(4, 2, name="w")
    return tf.keras.Sequential(
        [tf.keras.Input((), dtype="string"), lookup(vocabulary=tokens), table]
    )


def test_a_keras_models_own_vocabulary_is_said_to_stay_old(tmp_path):
    (old := with_vocabulary(list("abc"))).save(source := tmp_path / "a.keras")
    flags = {"table": "w=w", "row_map": {"w": [0, 3, 2, 1]}}
    (warning,) = reshard.convert(source, tmp_path / "b.keras", **flags).warnings
    assert "old vocabularies" in warning and "load_weights" in warning
    (new := with_vocabulary(list("cba"))).load_weights(tmp_path / "b.keras")
    np.testing.assert_array_equal(new(tokens := tf.constant(list("abc"))), old(tokens))


def test_a_stored_or_exported_vocabulary_is_said_to_stay_old(tmp_path):
    model = tf.Module()
    model.ids = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0)
    model.ids.insert(["a", "b"], tf.constant([0, 1], tf.int64))
    model.w = tf.Variable(tf.eye(2, 3))
    prefix = tf.train.Checkpoint(model=model).write(f"{tmp_path}/a")
    tf.saved_model.save(model, tmp_path / "old")

    def warnings(**flags):
        flags |= {"table": "w=model/w", "row_map": {"w": [1, 0]}, "dry_run": True}
        return "".join(reshard.convert(prefix, tmp_path / "b", **flags).warnings)

    assert "hash table 'model/ids/" in warnings()
    assert "hash table" not in warnings(keep="model/ids/.ATTRIBUTES/table-values")
    assert "not the vocabularies" in warnings(format="savedmodel", into=tmp_path / "old")
