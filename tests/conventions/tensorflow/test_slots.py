"""State that optimizers keep outside a table's object follows its rows, and is found again."""

import shlex

import numpy as np
import pytest
import tensorflow as tf

import reshard
from reshard.errors import RefusedError
from tests.support.tf_job import Job, build, distinct, stored, values_of
from tests.support.values import assert_same, read_values

v1 = tf.compat.v1
CELLS = distinct((40, 4), "plain")
IDS = np.arange(32).reshape(8, 4)


def shown_tables(prefix):
    """The key in each `--table` flag that `inspect` offers, by name."""
    return dict(shlex.split(flag)[1].split("=") for flag in reshard.inspect(prefix).table_flags)


def keras_model(rows, optimizer):
    """Two tables of one shape at first, so that only names tell whose state is whose."""
    ids = tf.keras.Input((4,), dtype="int32")
    tables = [tf.keras.layers.Embedding(n, 4, name=t) for t, n in (("id", rows), ("id_b", 40))]
    model = tf.keras.Model(ids, tables[0](ids) * tables[1](ids))
    model.compile(optimizer(0.1), "mse", run_eagerly=True)
    model.optimizer.build(model.trainable_variables)
    return model


@pytest.mark.parametrize("optimizer", [tf.keras.optimizers.Adam, tf.keras.optimizers.Adagrad])
def test_keras_trains_on_as_if_the_table_had_not_grown(tmp_path, optimizer):
    unmoved, moved = keras_model(40, optimizer), keras_model(55, optimizer)
    unmoved.train_on_batch(IDS, np.ones((8, 4, 4)))
    prefix = tf.train.Checkpoint(model=unmoved).write(str(tmp_path / "a"))
    hints = shown_tables(prefix)
    assert sorted(hints) == ["id", "id_b"]
    edit = {"table": {"id": hints["id"]}, "resize": "id=55"}
    assert reshard.convert(prefix, tmp_path / "b", verify=True, **edit).verification.ok
    tf.train.Checkpoint(model=moved).read(str(tmp_path / "b")).assert_existing_objects_matched()
    for model in (unmoved, moved):
        model.train_on_batch(IDS[::-1] + 5, np.zeros((8, 4, 4)))
    state = [[*m.weights, *m.optimizer.variables[2:]] for m in (moved, unmoved)]
    for ours, theirs in zip(*state, strict=True):
        np.testing.assert_array_equal(ours.numpy()[:40], theirs.numpy(), ours.path)
        assert np.isfinite(ours.numpy()).all()


def test_a_list_is_not_matched_where_two_variables_have_one_name(tmp_path):
    ours, twin = (tf.keras.Variable(CELLS, name="w") for _ in range(2))
    (optimizer := tf.keras.optimizers.Adagrad()).build([ours, twin])
    prefix = tf.train.Checkpoint(ours=ours, optimizer=optimizer).write(str(tmp_path / "a"))
    assert list(read_values(prefix, table="t=ours")["t"]) == ["parameters"]
    report = reshard.convert(prefix, tmp_path / "b", table="t=ours", resize="t=50")
    assert any("optimizer/_variables/2" in warning for warning in report.warnings)


def test_rmsprop_is_not_taken_for_adam(tmp_path):
    table, optimizer = tf.keras.Variable(CELLS), tf.keras.optimizers.RMSprop(momentum=0.9)
    optimizer.build([table])
    prefix = tf.train.Checkpoint(table=table, optimizer=optimizer).write(f"{tmp_path}/a")
    slots = read_values(prefix, table="t=table")["t"]
    assert sorted(slots) == ["momentum", "parameters", "velocity"]


def test_a_keras_models_state_becomes_a_sparsecore_tables_own(tmp_path):
    model = keras_model(40, tf.keras.optimizers.Adam)
    model.train_on_batch(IDS, np.ones((8, 4, 4)))
    prefix = tf.train.Checkpoint(model=model).write(str(tmp_path / "a"))
    table = {"t": shown_tables(prefix)["id"]}
    report = reshard.convert(prefix, tmp_path / "b", table=table, to="v6e-3", batch_size=16)
    assert any("now belongs to embedding" in change for change in report.changes)
    embedding = Job(3, 2, {"t": (40, 4)}, "adam").embedding()
    tf.train.Checkpoint(embedding=embedding).read(str(tmp_path / "b")).expect_partial()
    state = [variable.numpy() for variable in (model.weights[0], *model.optimizer.variables[2:4])]
    expected = dict(zip(("parameters", "momenta", "velocities"), state, strict=True))
    assert_same(values_of(build(embedding)), {"t": expected})


def test_a_list_is_refused_a_rename_that_would_reorder_it(tmp_path):
    job = Job(None, tables={"b": (20, 4), "c": (20, 4)}, optimizer=None)
    embedding, values = job.filled()
    optimizer = tf.keras.optimizers.Adagrad()
    optimizer.build(list(embedding.embedding_tables.values()))
    prefix = tf.train.Checkpoint(embedding=embedding, optimizer=optimizer).write(f"{tmp_path}/a")
    with pytest.raises(RefusedError, match=r"by position.*--drop-slots"):
        reshard.convert(prefix, tmp_path / "b", rename="c=a")
    report = reshard.convert(prefix, tmp_path / "b", rename="c=a", drop_slots=True)
    assert any("Restore without that optimizer" in warning for warning in report.warnings)
    renamed = job.but(tables={"b": (20, 4), "a": (20, 4)}).embedding()
    tf.train.Checkpoint(embedding=renamed).read(str(tmp_path / "b")).expect_partial()
    assert_same(values_of(build(renamed)), {"b": values["b"], "a": values["c"]})


def with_optimizer(cells, optimizer=v1.train.AdamOptimizer):
    table, optimizer = tf.Variable(cells), optimizer(0.1)
    optimizer.apply_gradients([(tf.constant(cells) * 1e6, table)])
    return tf.train.Checkpoint(table=table, optimizer=optimizer)


def slot(checkpoint, name):
    return checkpoint.optimizer.get_slot(checkpoint.table, name).numpy()


def test_slots_in_the_graph_follow_a_plain_tables_rows(tmp_path):
    old, order = with_optimizer(CELLS), np.array([7, -1, 3, 39, 0])
    edit = {"table": "t=table", "row_map": {"t": order}, "verify": True}
    assert reshard.convert(old.write(f"{tmp_path}/a"), tmp_path / "b", **edit).verification.ok
    new = with_optimizer(np.ones((5, 4), np.float32))
    new.read(str(tmp_path / "b")).assert_consumed()
    for name in "mv":
        np.testing.assert_array_equal(
            slot(new, name), slot(old, name)[order] * (order >= 0)[:, None]
        )


def test_state_with_a_number_per_row_is_refused_until_dropped(tmp_path):
    old = with_optimizer(CELLS, v1.train.GradientDescentOptimizer)
    old.optimizer._get_or_make_slot(old.table, tf.ones(40), "rowwise", "sgd")
    edit = {"table": "t=table", "resize": "t=30"}
    with pytest.raises(RefusedError, match=r"rowwise.*--drop-slots"):
        reshard.convert(old.write(f"{tmp_path}/a"), tmp_path / "b", **edit)
    reshard.convert(tmp_path / "a", tmp_path / "b", drop_slots=True, **edit)
    new = with_optimizer(CELLS[10:], v1.train.GradientDescentOptimizer)
    new.read(str(tmp_path / "b")).assert_consumed()
    np.testing.assert_array_equal(new.table, old.table[:30])


def test_tables_of_two_optimizers_do_not_share_a_stack(tmp_path):
    job = Job(None, tables={"a": (20, 8), "b": (30, 8)}, optimizer=None)
    (embedding, values), optimizers = job.filled(), []
    for name, slots in embedding._variables.items():
        values[name]["accumulators"] = sums = distinct(job.tables[name], name)
        optimizers.append(v1.train.AdagradOptimizer(0.1))
        optimizers[-1]._get_or_make_slot(slots["parameters"], tf.constant(sums), "accumulator", "")
    prefix = tf.train.Checkpoint(embedding=embedding, optimizers=optimizers).write(f"{tmp_path}/a")
    assert len(reshard.convert(prefix, tmp_path / "b", to="v6e-3", dry_run=True).stacks_after) == 2
    with pytest.raises(RefusedError, match=r"different objects keep.*--no-stacking"):
        reshard.convert(prefix, tmp_path / "b", to="v6e-3", stack="a,b")
    reshard.convert(prefix, tmp_path / "b", to="v6e-3", no_stacking=True)
    assert_same(read_values(tmp_path / "b"), values)
    keys = [key for key, _ in tf.train.list_variables(str(tmp_path / "b"))]
    assert "embedding/b/.OPTIMIZER_SLOT/optimizers/1/accumulator/.ATTRIBUTES/VARIABLE_VALUE" in keys


def tf1_job(rows, strategy="div", save=None, restore=None, scope=""):
    """Every id's row and accumulator, as the job looks them up after a step or a restore."""
    with tf.Graph().as_default(), v1.Session() as session, v1.variable_scope(scope):
        table = v1.get_variable("w", (rows, 4), partitioner=v1.fixed_size_partitioner(4))
        looked_up = v1.nn.embedding_lookup(table, tf.range(rows), strategy)
        optimizer = v1.train.AdagradOptimizer(0.1)
        step = optimizer.minimize(tf.reduce_sum(looked_up**2))
        parts = [optimizer.get_slot(part, "accumulator") for part in table]
        if restore:
            v1.train.Saver().restore(session, str(restore))
        else:
            session.run(v1.global_variables_initializer())
            session.run(step)
            v1.train.Saver().save(session, str(save), write_meta_graph=False)
        sums = v1.nn.embedding_lookup(parts, tf.range(rows), strategy)
        return session.run({"parameters": looked_up, "accumulators": sums})


def test_a_name_based_optimizers_state_grows_with_its_table(tmp_path):
    old = tf1_job(42, save=tmp_path / "a")
    reshard.convert(tmp_path / "a", tmp_path / "b", table="t=w", resize="t=50", verify=True)
    new = tf1_job(50, restore=tmp_path / "b")
    assert_same({"t": {name: cells[:42] for name, cells in new.items()}}, {"t": old})
    assert (new["accumulators"][42:] == np.float32(0.1)).all()


@pytest.mark.parametrize("scope", ["m", "model", "a_scope_with_a_long_name"])
def test_slots_with_a_name_for_each_partition_are_no_damage(tmp_path, scope):
    old = tf1_job(42, save=tmp_path / "a", scope=scope)
    flags = {"table": f"t={scope}/w", "verify": True}
    with pytest.raises(RefusedError, match=r"0/Adagrad.*--drop-slots"):
        reshard.convert(tmp_path / "a", tmp_path / "b", resize="t=50", **flags)
    reshard.convert(tmp_path / "a", tmp_path / "t.npy", drop_slots=True, **flags)
    np.testing.assert_array_equal(np.load(tmp_path / "t.npy"), old["parameters"])
    flags = {"add": "u=8x4", "to": "unsharded", "verify": True}
    assert reshard.convert(tmp_path / "a", tmp_path / "b", **flags).verification.ok
    assert_same({"t": tf1_job(42, restore=tmp_path / "b", scope=scope)}, {"t": old})


def test_state_for_each_shard_of_a_variable_is_named(tmp_path):
    from tensorflow.python.distribute.sharded_variable import ShardedVariable

    table = ShardedVariable([tf.Variable(part) for part in np.split(CELLS, 2)])
    (optimizer := tf.keras.optimizers.Adagrad()).build(table.variables)
    prefix = tf.train.Checkpoint(table=table, optimizer=optimizer).write(f"{tmp_path}/a")
    flags = {"table": "t=table", "row_map": {"t": np.arange(40)[::-1]}}
    (warning,) = reshard.convert(prefix, tmp_path / "b", **flags).warnings
    assert "optimizer/_variables/3" in warning and "without that optimizer" in warning
    tf.train.Checkpoint(table=table).read(f"{tmp_path}/b").expect_partial()
    np.testing.assert_array_equal(np.concatenate(table.variables), CELLS[::-1])


def test_the_report_says_where_a_plain_table_ends_up(tmp_path):
    old = keras_model(40, tf.keras.optimizers.Adagrad)
    prefix = tf.train.Checkpoint(model=old).write(f"{tmp_path}/a")
    table = {"id": shown_tables(prefix)["id"]}
    renamed = reshard.convert(prefix, tmp_path / "b", table=table, rename="id=t", dry_run=True)
    assert any("'t' stays at its key" in change for change in renamed.changes)
    flags = {"table": table, "optimizer": "adam"}
    (warning,) = reshard.convert(prefix, tmp_path / "b", dry_run=True, **flags).warnings
    assert "will not find it" in warning and "--into" in warning
    new = keras_model(40, tf.keras.optimizers.Adam)
    host = tf.train.Checkpoint(model=new).write(f"{tmp_path}/host")
    assert not reshard.convert(prefix, tmp_path / "b", into=host, **flags).warnings
    tf.train.Checkpoint(model=new).read(f"{tmp_path}/b").assert_consumed()
    np.testing.assert_array_equal(new.weights[0], old.weights[0])


def test_slots_of_no_sparsecore_optimizer_are_pointed_out(tmp_path):
    table, optimizer = tf.keras.Variable(CELLS), tf.keras.optimizers.RMSprop()
    optimizer.build([table])
    prefix = tf.train.Checkpoint(table=table, optimizer=optimizer).write(f"{tmp_path}/a")
    reshard.convert(prefix, tmp_path / "t.safetensors", table="t=table")
    paths, flags = (tmp_path / "t.safetensors", tmp_path / "b"), {"format": "tf", "to": "v6e-2"}
    assert "slots 'velocity'" in "".join(reshard.convert(*paths, dry_run=True, **flags).warnings)
    report = reshard.convert(*paths, optimizer="adagrad", batch_size=16, **flags)
    assert "velocity" not in "".join(report.warnings)
    restored = Job(2, 2, {"t": (40, 4)}).restore(tmp_path / "b")
    np.testing.assert_array_equal(restored["t"]["parameters"], CELLS)


def test_a_name_based_optimizer_under_a_scope(tmp_path):
    keys = ["w", "train/w/Adam", "train/w/Adam_1", "other/w", "other/w/Adagrad"]
    cells = [distinct((9, 4), key) for key in keys]
    tf.raw_ops.SaveV2(
        prefix=f"{tmp_path}/a", tensor_names=keys, shape_and_slices=[""] * 5, tensors=cells
    )
    expected = dict(zip(("parameters", "momenta", "velocities"), cells[:3], strict=True))
    assert_same(read_values(tmp_path / "a", table="t=w"), {"t": expected})


def test_the_advice_for_mod_partitions_gives_each_id_its_row(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = tf1_job(42, "mod", save=tmp_path / "a")
    flags = {"table": "t=w", "format": "safetensors"}
    report = reshard.convert("a", "t.safetensors", dry_run=True, **flags)
    (advice,) = (text for text in report.warnings if "--row-map t=mod.npy" in text)
    exec(advice.partition("after: ")[2], {"numpy": np})
    reshard.convert("a", "t.safetensors", row_map="t=mod.npy", **flags)
    assert_same(read_values("t.safetensors"), {"t": values})


STACKED = Job(3, 4, {"user": (150, 5), "item": (100, 8), "zip": (70, 8)}, "sgd")


def with_average(job):
    """A job that keeps a second stack, sharded alike, and the logical values of that one."""
    (embedding, _), (other, values) = job.filled(1), job.filled(2)
    (average,) = other.embedding_tables.values()
    return tf.train.Checkpoint(embedding=embedding, average=average), other, values


def test_a_slot_that_a_flag_names_keeps_its_key(tmp_path):
    old, _, values = with_average(STACKED)
    flags = {"slot": "user:average=average", "to": "v6e-4", "verify": True}
    assert reshard.convert(old.write(f"{tmp_path}/a"), tmp_path / "b", **flags).verification.ok
    new, other, _ = with_average(STACKED.but(devices=4, cores=2))
    new.average.values[0].assign(tf.zeros_like(new.average.values[0]))
    new.read(str(tmp_path / "b")).assert_consumed()
    assert_same(values_of(other), values)
    assert stored(new.average).any()


def test_such_a_slot_cannot_be_split(tmp_path):
    prefix = with_average(STACKED)[0].write(f"{tmp_path}/a")
    flags = {"slot": "user:average=average", "to": "v6e-4", "no_stacking": True}
    with pytest.raises(RefusedError, match=r"would not find it.*--drop-slots"):
        reshard.convert(prefix, tmp_path / "b", **flags)
    reshard.convert(prefix, tmp_path / "b", drop_slots=True, **flags)
    restored = STACKED.but(devices=4, cores=2, stacking=False).restore(tmp_path / "b")
    assert_same(restored, STACKED.filled(1)[1])


def test_with_dense_does_not_bring_a_second_stack_in_its_old_layout(tmp_path):
    old, _, values = with_average(STACKED)
    new, other, _ = with_average(STACKED.but(devices=6, cores=2))
    paths = old.write(f"{tmp_path}/a"), tmp_path / "b"
    flags = {"into": new.write(f"{tmp_path}/host"), "with_dense": True, "verify": True}
    flags["row_map"] = {"zip": np.arange(70)[::-1]}
    with pytest.raises(RefusedError, match=r"--slot \w+:SLOT=average"):
        reshard.convert(*paths, **flags)
    assert reshard.convert(*paths, slot="zip:average=average", **flags).verification.ok
    new.read(f"{tmp_path}/b").assert_consumed()
    values["zip"]["parameters"] = values["zip"]["parameters"][::-1]
    assert_same(values_of(other), values)


@pytest.mark.parametrize("shape", [(70,), (70, 1), (8, 70)])
def test_a_tensor_that_goes_by_the_ids_of_a_stacked_table_is_pointed_out(tmp_path, shape):
    STACKED.save(tmp_path / "a", head=tf.Variable(tf.ones(shape)))

    def warned(**flags):
        report = reshard.convert(tmp_path / "a", tmp_path / "b", to="v6e-2", dry_run=True, **flags)
        return "'head/" in "".join(report.warnings)

    row_map = {"zip": np.arange(70)[::-1]}
    assert warned(row_map=row_map)
    assert not warned() and not warned(row_map=row_map, keep="head")


def test_into_keeps_the_hosts_state_that_no_slot_can_hold(tmp_path):
    def job(cells, row_state):
        table, optimizer = tf.Variable(cells), v1.train.AdagradOptimizer(0.1)
        state = optimizer._get_or_make_slot(table, row_state, "rowwise", "Adagrad")
        return tf.train.Checkpoint(table=table, optimizer=optimizer), state

    row_state = np.arange(40, dtype="float32")
    prefix = tf.train.Checkpoint(table=tf.Variable(CELLS)).write(f"{tmp_path}/a")
    host = job(-CELLS, tf.constant(row_state))[0].write(f"{tmp_path}/host")
    report = reshard.convert(prefix, tmp_path / "b", table="t=table", into=host, verify=True)
    assert "is kept as the checkpoint of --into has it" in "".join(report.warnings)
    assert report.verification.ok
    assert reshard.verify(prefix, tmp_path / "b", table="t=table", into=host).ok
    resumed, state = job(0 * CELLS, tf.zeros(40))
    resumed.read(f"{tmp_path}/b").assert_consumed()
    np.testing.assert_array_equal(resumed.table, CELLS)
    np.testing.assert_array_equal(state, row_state)
