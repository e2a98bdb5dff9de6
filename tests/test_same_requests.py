"""The same requests go to `convert`, `verify`, `restore_tables` and `register`, from a source in
every format. Each gives the same rows, or the same code.

`register` serves only TensorFlow's restores, so the other formats go to the other three.
"""

import dataclasses
import functools
import shutil

import numpy as np
import pytest
import tensorflow as tf

import reshard
from tests.support.formats import WRITERS, sweep_over
from tests.support.tf_job import Job, build, values_of
from tests.support.values import assert_same, read_values

TABLES = {"user": (50, 5), "item": (30, 8), "zip": (20, 8)}
ORDER = [29, -1, 0, 7, 7]
TOKENS = [f"token{number}" for number in range(30)]
NEW_TOKENS = ["token29", "fresh", "token0", "token7"]


@dataclasses.dataclass
class Case:
    edits: dict
    tables: dict = dataclasses.field(default_factory=TABLES.copy)
    """Those of the job, which are also those of the result."""
    item_rows: list | None = None
    """The stored row that each row of `item` must have, or -1."""
    code: str | None = None
    optimizer: str = "adagrad"


def with_item(rows, width=8):
    return TABLES | {"item": (rows, width)}


GOOD = {
    "unedited": Case({}, item_rows=list(range(30))),
    "row_map": Case({"row_map": {"item": ORDER}}, with_item(5), ORDER),
    "vocab": Case({"vocab": {"item": ("old.txt", "new.txt")}}, with_item(4), [29, -1, 0, 7]),
    "grow": Case({"resize": {"item": 33}, "init": "mean"}, with_item(33), [*range(30), -1, -1, -1]),
    "shrink_and_widen": Case({"resize": {"item": 9}, "widen": {"item": 12}}, with_item(9, 12)),
    "rename_drop_and_add": Case(
        {"rename": {"us*": "own*"}, "drop": "zip", "add": {"ad": (9, 8)}},
        {"owner": (50, 5), "item": (30, 8), "ad": (9, 8)},
    ),
    "optimizer": Case({"optimizer": "ftrl", "slot_init": {"linears": 0}}, optimizer="ftrl"),
    "slot_init": Case({"resize": {"item": 40}, "slot_init": {"accumulators": 5}}, with_item(40)),
}
BAD = {
    **{
        f"unknown_table_in_{keyword}": Case({keyword: value}, code="unknown-table")
        for keyword, value in {
            "drop": "items",
            "row_map": {"items": ORDER},
            "vocab": {"items": ("old.txt", "new.txt")},
            "resize": {"items": 40},
            "widen": {"items": 12},
            "rename": {"items": "things"},
        }.items()
    },
    "unknown_slot": Case({"slot_init": {"accumulator": 5}}, code="unknown-slot"),
    "unknown_tensor_to_keep": Case({"keep": "bias"}, code="unknown-tensor"),
    "unknown_tensor_to_follow": Case({"follow": {"item": "bias"}}, code="unknown-tensor"),
    "unknown_code": Case({"allow": "few-row-kept"}, code="unknown-code"),
    "row_out_of_range": Case({"row_map": {"item": [0, 30]}}, with_item(2), code="refused"),
    "narrower": Case({"widen": {"item": 4}}, with_item(30, 4), code="refused"),
    "edit_of_a_dropped_table": Case({"drop": "item", "resize": {"item": 9}}, code="refused"),
    "few_rows_kept": Case({"row_map": {"item": [-1] * 30}, "strict": True}, code="strict"),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Gives the path of a format's checkpoint of step 7, and the values that all of them hold."""
    folder = tmp_path_factory.mktemp("sources")
    values = Job(3, 2, TABLES).save(folder / "ckpt-7")

    @functools.cache
    def path_in(writer):
        name, flags = WRITERS[writer]
        stem, dot, suffix = name.partition(".")
        path = folder / writer / f"{stem}-7{dot}{suffix}"
        return reshard.convert(folder / "ckpt-7", path, **flags).destination

    return path_in, values


@pytest.fixture(autouse=True)
def vocabularies(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.txt").write_text("\n".join(TOKENS))
    (tmp_path / "new.txt").write_text("\n".join(NEW_TOKENS))


def convert(source, case):
    reshard.convert(source, "out/ckpt", format="tf", to="unsharded", **case.edits)
    return read_values("out/ckpt")


def verify(source, case):
    """Holds the source against the result of `convert`, or against itself if there is none."""
    return reshard.verify(source, source if case.code else "out/ckpt", **case.edits).ok


def job_of(case):
    return Job(2, 2, case.tables, case.optimizer).embedding()


def restore_tables(source, case):
    reshard.restore_tables(embedding := job_of(case), source, edits_until=7, **case.edits)
    return values_of(embedding)


def register(source, case):
    embedding = job_of(case)
    with reshard.register(edits_until=7, **case.edits):
        tf.train.Checkpoint(embedding=embedding).read(source).expect_partial()
    return values_of(build(embedding))


def restores_for(writer):
    return [restore_tables, register] if writer == "tf" else [restore_tables]


@sweep_over(WRITERS)
def test_good_requests_give_the_same_rows(stored, writer, subtests):
    source, values = stored[0](writer), stored[1]
    for name, case in GOOD.items():
        with subtests.test(name):
            # Without a seed, a job makes new rows with its own initializer.
            edits = {"seed": 3} | case.edits
            if WRITERS[writer][1].get("drop_slots"):
                edits.setdefault("optimizer", "adagrad")
            case = dataclasses.replace(case, edits=edits)
            converted = convert(source, case)
            assert verify(source, case)
            for restore in restores_for(writer):
                assert_same(restore(source, case), converted)
            rows = np.array(case.item_rows or [], int)
            found = converted["item"]["parameters"][: len(rows)][rows >= 0]
            np.testing.assert_array_equal(
                found[:, :8], values["item"]["parameters"][rows[rows >= 0]]
            )
        shutil.rmtree("out")


@sweep_over(WRITERS)
def test_bad_requests_give_the_same_code(stored, writer, subtests, caplog):
    source = stored[0](writer)
    for name, case in BAD.items():
        for way in (convert, verify, *restores_for(writer)):
            if way is verify and case.code == "strict":
                # The warnings of `verify` are about its comparison, and not about the edits.
                continue
            with subtests.test(f"{name} to {way.__name__}"):
                if way is register and case.code == "unknown-table":
                    # A registration also serves the process's other checkpoints.
                    caplog.clear()
                    register(source, case)
                    (remark,) = (r.remark for r in caplog.records if r.name == "reshard")
                    assert remark.code == case.code and "Did you mean 'item'" in remark.message
                    continue
                with pytest.raises(reshard.RefusedError) as refusal:
                    way(source, case)
                assert refusal.value.code == case.code
