"""A restore line that runs again after every restart: `edits_until`, `strict` and `allow`."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import reshard
from reshard.errors import StrictError
from tests.adapter.restoring import restore
from tests.support.recipes import RECIPES
from tests.support.tf_job import TABLES, Job, build, values_of
from tests.support.values import assert_same

ORDER = np.random.default_rng(0).permutation(100)
SAME_SHAPES = Job(3, 2, TABLES | {"zip": TABLES["item"]})


def with_register(embedding, prefix, **keywords):
    with reshard.register(**keywords):
        restore(embedding, prefix)


WAYS = pytest.mark.parametrize("way", [with_register, reshard.restore_tables])


@WAYS
@pytest.mark.parametrize(
    "edits",
    [
        {"row_map": {"item": ORDER}},
        {"rename": {"item": "zip", "zip": "item"}},
        {"drop": "zip"},
        {"drop_slots": True},
    ],
    ids=lambda edits: next(iter(edits)),
)
def test_one_line_is_right_before_and_after_the_job_has_saved(tmp_path, way, edits):
    def start(prefix):
        way(embedding := SAME_SHAPES.embedding(), prefix, edits_until=100, strict=True, **edits)
        return embedding

    old = SAME_SHAPES.save(tmp_path / "ckpt-100")
    first = values_of(start(tmp_path / "ckpt-100"))
    assert any(
        (first[table][slot] != old[table][slot]).all(1).any()
        for table in old
        for slot in old[table]
    )
    trained = SAME_SHAPES.save(tmp_path / "ckpt-101", seed=1)
    assert_same(values_of(start(tmp_path / "ckpt-101")), trained)


@WAYS
def test_the_warning_names_a_keyword_that_makes_the_line_safe(tmp_path, way, warnings):
    Job().save(tmp_path / "ckpt-40")
    way(Job().embedding(), tmp_path / "ckpt-40", row_map={"item": ORDER})
    assert "row_map= would be applied again" in warnings()
    assert "edits_until=40," in warnings()


@pytest.mark.parametrize(
    ("keyword", "tables"), [("only", TABLES), ("drop", {"user": TABLES["user"]})]
)
def test_leaving_tables_out_is_warned_of_until_it_has_an_end(tmp_path, keyword, tables):
    Job().save(path := tmp_path / "ckpt-40")
    edit = {keyword: ["item", "zip", "wide"]}
    (warning,) = reshard.restore_tables(Job(tables=tables).embedding(), path, **edit).warnings
    assert f"{keyword}= would be applied again" in warning
    reshard.restore_tables(
        Job(tables=tables).embedding(), path, edits_until=40, strict=True, **edit
    )


def test_a_row_map_that_grows_a_table_consumes_the_checkpoint(tmp_path):
    Job().save(path := tmp_path / "ckpt-40")
    embedding = build(Job(3, 2, TABLES | {"item": (120, 8)}).embedding())
    with reshard.register(row_map={"item": [*ORDER, *[-1] * 20]}):
        tf.train.Checkpoint(embedding=embedding).read(str(path)).assert_consumed()


@WAYS
def test_a_checkpoint_with_no_step_is_refused(tmp_path, way):
    Job().save(tmp_path / "best")
    with pytest.raises(reshard.RefusedError, match="name gives none") as refusal:
        way(Job().embedding(), tmp_path / "best", edits_until=40)
    assert refusal.value.code == "no-step"


def test_the_recipe_before_and_after_a_restart(tmp_path, monkeypatch):
    recipe = RECIPES["Refresh a vocabulary while the job restores"]
    (lines,) = re.findall(r"```python\n(.*?)```", recipe, re.DOTALL)
    tokens = [f"token {number}" for number in range(99)]
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.txt").write_text("\n".join(tokens))
    (tmp_path / "new.txt").write_text("\n".join(reversed(tokens)))

    def manager_of(embedding):
        return tf.train.CheckpointManager(tf.train.Checkpoint(embedding=embedding), "run", 2)

    def start():
        manager = manager_of(embedding := Job(3, 2).embedding())
        # The recipe leaves its registration in force, as a job does.
        made = []
        scope = SimpleNamespace(register=lambda **edits: made.append(reshard.register(**edits)))
        try:
            exec(lines, {"reshard": scope, "checkpoint": manager.checkpoint, "manager": manager})
        finally:
            made[0].undo()
        return build(embedding)

    embedding, old = Job().filled()
    manager_of(embedding).save(1000)
    first, rows = start(), [0, *range(99, 0, -1)]
    expected = old | {"item": {slot: cells[rows] for slot, cells in old["item"].items()}}
    assert_same(values_of(first), expected)
    manager_of(first).save(1100)
    assert_same(values_of(start()), expected)


def test_a_report_says_that_the_edits_have_passed(tmp_path):
    Job().save(tmp_path / "ckpt-41")
    edits = {"vocab": {"item": (tmp_path / "gone.txt", tmp_path / "gone.txt")}, "edits_until": 40}
    report = reshard.restore_tables(Job().embedding(), tmp_path / "ckpt-41", **edits)
    assert [(r["level"], r["code"]) for r in report.to_dict()["remarks"]] == [
        ("change", "edits-passed")
    ]


def test_strict_stops_before_any_object_has_changed(tmp_path):
    """Only the embedding that TensorFlow reaches last has a warning."""

    def model(tables, seed):
        first, second = Job(3, 2).filled(seed)[0], Job(3, 2, tables).filled(seed)[0]
        deeper = tf.train.Checkpoint(second=second)
        return tf.train.Checkpoint(bias=tf.Variable(float(seed)), first=first, deeper=deeper)

    def state(model):
        return values_of(model.first), values_of(model.deeper.second), model.bias.numpy()

    saved = model({"ad": (9, 8)}, 1)
    prefix = saved.write(str(tmp_path / "ckpt-1"))
    job = model({"ad": (12, 8)}, 2)
    before, mapped = state(job), {"row_map": {"item": ORDER}, "edits_until": 1}
    with reshard.register(strict=True, **mapped), pytest.raises(StrictError, match="table-grown"):
        job.read(prefix)
    np.testing.assert_equal(state(job), before)
    with reshard.register(strict=True, allow="table-grown", **mapped):
        job.read(prefix).assert_consumed()
    (first, second, bias), (old_first, old_second, _) = state(job), state(saved)
    np.testing.assert_array_equal(
        first["item"]["parameters"], old_first["item"]["parameters"][ORDER]
    )
    np.testing.assert_array_equal(second["ad"]["parameters"][:9], old_second["ad"]["parameters"])
    assert bias == 1


@pytest.mark.parametrize(
    ("edits", "cause"),
    [
        ({"add": {"ad": (10, 8)}}, r"\(10, 8\), but the job's has \(9, 8\)"),
        ({"optimizer": "adam"}, "has the slots 'accumulators'"),
        ({"dtype": "bfloat16"}, "holds float32"),
    ],
)
def test_an_edit_that_contradicts_the_job_is_refused(checkpoint_of, edits, cause):
    embedding = Job(3, 2, TABLES | {"ad": (9, 8)}).embedding()
    with pytest.raises(reshard.RefusedError, match=cause):
        reshard.restore_tables(embedding, checkpoint_of(Job())[0], **edits)
