"""What a request may say, and that the report claims only what was done."""

import inspect

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

import reshard
from reshard.engine.reader import Reader
from tests.support.tf_job import TABLES, Job, values_of


@pytest.mark.parametrize("function", ["convert", "verify", "inspect", "open", "restore_tables"])
def test_keywords_are_explicit(function):
    parameters = inspect.signature(getattr(reshard, function)).parameters.values()
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in parameters)


def test_every_keyword_of_convert_is_documented():
    names = inspect.signature(reshard.convert).parameters
    assert [name for name in names if name not in reshard.convert.__doc__] == []


def test_numpy_integers_are_counts(saved, tmp_path):
    one = np.int32(1)
    report = reshard.convert(
        saved[0],
        f"{tmp_path}/",
        devices=one * 3,
        cores_per_device=one * 2,
        add={"ad": np.array([9, 3])},
        seed=one * 0,
        step=one * 12,
        memory=one << 20,
        workers=one,
    )
    assert report.destination.endswith("ckpt-12")
    assert report.to_dict()["stacks_after"][0]["devices"] == 3


@pytest.mark.parametrize(
    "idle",
    [
        {"step": 5},
        {"set_latest": True},
        {"seed": 3},
        {"init": "zeros"},
        {"expand_rowwise": True},
        {},
    ],
)
def test_a_flag_that_does_nothing_warns(saved, tmp_path, idle):
    (tmp_path / "layouts").write_text('topology: "v5p-8"')
    idle = idle or {"source_layouts": tmp_path / "layouts"}
    (warning,) = reshard.convert(saved[0], tmp_path / "b.safetensors", **idle).warnings
    assert warning.startswith(f"--{next(iter(idle)).replace('_', '-')} has no effect")


def test_the_step_crosses_formats(saved, tmp_path):
    step = reshard.convert(saved[0], tmp_path / "jax", format="orbax", to="v6e-4").destination
    back = reshard.convert(step, f"{tmp_path}/tf/", format="tf", to="v6e-4").destination
    assert (step[-6:], back[-7:]) == ("/jax/7", "/ckpt-7")


@pytest.mark.parametrize("mistake", [{"key": "a//b"}, {"stack": "user,nil"}, {"workers": 0}, {}])
def test_refusals_come_before_any_row_is_read(saved, tmp_path, monkeypatch, mistake):
    reshard.convert(saved[0], tmp_path / "b", to="v6e-4")
    monkeypatch.delattr(Reader, "read")
    with pytest.raises(reshard.RefusedError):
        reshard.convert(
            saved[0], tmp_path / "b", to="v6e-4", resize="user=1k", init="mean", **mistake
        )


@pytest.mark.parametrize("format", ["tf", "orbax", "dcp", "torchsnapshot", "safetensors", "torch"])
def test_an_impossible_size_is_refused_before_it_is_described(saved, tmp_path, monkeypatch, format):
    monkeypatch.delattr("reshard.api.conversion.describe_output")
    with pytest.raises(reshard.StorageError, match="holds only"):
        reshard.convert(saved[0], tmp_path / "b", format=format, resize={"user": 10**13})


def test_a_dot_that_may_group_thousands_is_refused(saved, tmp_path):
    with pytest.raises(reshard.RefusedError, match=r"ambiguous.*100_000"):
        reshard.convert(saved[0], tmp_path / "b", resize="user=100.000")
    report = reshard.convert(saved[0], tmp_path / "b", resize="user=100_000", dry_run=True)
    assert "150 to 100,000" in report.changes[0]


def test_an_extension_chooses_the_format(saved, tmp_path):
    reshard.convert(saved[0], tmp_path / "out.safetensors")
    stored = safetensors.numpy.load_file(tmp_path / "out.safetensors")
    np.testing.assert_array_equal(
        stored["embedding_bags.zip.weight"], saved[1]["zip"]["parameters"]
    )
    assert reshard.convert(saved[0], tmp_path / "out.pt").format == "torch"
    assert reshard.convert(saved[0], tmp_path / "v1.5", to="v6e-4").format == "tf"


def test_no_cast_is_claimed_where_the_host_keeps_its_dtype(saved, tmp_path):
    Job(None).save(tmp_path / "job", seed=3)
    report = reshard.convert(saved[0], tmp_path / "b", into=tmp_path / "job", dtype="bfloat16")
    assert not [change for change in report.changes if "Cast" in change]
    assert any("--dtype has no effect" in w and "float32" in w for w in report.warnings)
    restored = Job(None).restore(tmp_path / "b")
    np.testing.assert_array_equal(restored["zip"]["parameters"], saved[1]["zip"]["parameters"])


@pytest.mark.parametrize("label", ["user", "embedding:user"])
def test_a_rename_by_path_finds_its_key_in_the_host(saved, tmp_path, label):
    host = {"account.w": np.zeros(TABLES["user"], "f4")}
    safetensors.numpy.save_file(host, tmp_path / "host.safetensors")
    flags = {"into": tmp_path / "host.safetensors", "key": "{table}.w", "drop_slots": True}
    reshard.convert(
        saved[0], tmp_path / "b.safetensors", only="user", rename={label: "account"}, **flags
    )
    stored = safetensors.numpy.load_file(tmp_path / "b.safetensors")
    np.testing.assert_array_equal(stored["account.w"], saved[1]["user"]["parameters"])


def restored_by_adapter(job, prefix, **edits):
    embedding = job.embedding()
    with reshard.register(**edits):
        tf.train.Checkpoint(embedding=embedding).read(str(prefix)).expect_partial()
    embedding.build()
    return values_of(embedding)


def test_the_adapter_floors_zero_accumulators_as_convert_does(saved, tmp_path):
    edits = {"optimizer": "adagrad_momentum", "add": "ad=9x8", "slot_init": {"accumulators": 0}}
    reshard.convert(saved[0], tmp_path / "a", **edits)
    restored = restored_by_adapter(Job(3, tables=TABLES | {"ad": (9, 8)}), tmp_path / "a")
    assert (restored["ad"]["accumulators"] == np.float32(1e-12)).all()


def test_the_adapter_makes_converts_edits(saved, tmp_path):
    edits = {"row_map": {"item": np.arange(99, -2, -1)}, "widen": {"user": 7}, "seed": 4}
    job = Job(3, 2, TABLES | {"item": (101, 8), "user": (150, 7)})
    reshard.convert(saved[0], tmp_path / "b", devices=3, cores_per_device=2, **edits)
    np.testing.assert_equal(
        restored_by_adapter(job, saved[0], **edits), job.restore(tmp_path / "b")
    )
