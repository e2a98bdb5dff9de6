"""The names, flags, keywords, exit statuses and JSON fields of each release. More may come."""

import inspect
import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import reshard
from tests.released import cases, signatures
from tests.released.releases import FIRST, INPUTS, RELEASES, SECOND, SOURCE, STORED
from tests.support.values import assert_same, load_npz

SWITCHES = {
    *("drop_slots", "dry_run", "expand_rowwise", "no_stacking", "overwrite", "resume"),
    *("set_latest", "stats", "verify", "with_dense"),
}
# Sentences may be reworded, and these figures depend on the machine or on the writer.
ONLY_THE_TYPE_IS_KEPT = {
    *("assumptions", "changes", "message", "warnings"),
    *("bytes_checked", "bytes_to_move", "scratch_bytes", "seconds", "workers"),
}
# Results that were wrong in a release, with their right values.
CORRECTED = {
    # JAX aborts a job whose buffer is larger than its partitions together, here 8 of 8 ids.
    "report.targets[0].stacks[1].suggested.buffer_size_per_core": 64,
}
for_each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.commit)


def assert_contains(found, released, where="report"):
    assert type(found) is type(released), where
    if isinstance(released, dict):
        assert found.keys() >= released.keys(), where
        for field, value in released.items():
            if field in ONLY_THE_TYPE_IS_KEPT:
                assert type(found[field]) is type(value), f"{where}.{field}"
            else:
                assert_contains(found[field], value, f"{where}.{field}")
    elif isinstance(released, list):
        assert len(found) == len(released), where
        for index, value in enumerate(released):
            assert_contains(found[index], value, f"{where}[{index}]")
    elif ".config." in where:
        assert found, where  # Lines to paste, which may be reworded. `suggested` has their figures.
    elif ".files[" in where:
        # The files of limits are named after the time at which they were written.
        assert re.sub(r"\d{10,}", "TIME", found) == re.sub(r"\d{10,}", "TIME", released), where
    elif isinstance(released, float):
        assert found == pytest.approx(released, rel=1e-6, abs=0), where
    else:
        assert found in (released, CORRECTED.get(where, released)), where


def with_stored_paths(text, dst):
    return json.loads(text.replace(str(dst), "DST").replace(f"{STORED}/", ""))


@for_each_release
def test_public_names(release):
    names = release.answers("interface")["names"]
    assert set(reshard.__all__) >= set(names)
    assert all(callable(getattr(reshard, name)) for name in names)
    assert "TpuEmbeddingV3CheckpointAdapter" in reshard.adapter.__all__
    for error in (reshard.RefusedError, reshard.DamagedError, reshard.StorageError):
        assert issubclass(error, reshard.ReshardError)


@pytest.mark.parametrize(
    ("function", "positional", "keywords"),
    [
        ("convert", ["src", "dst"], []),
        ("verify", ["a", "b"], []),
        ("open", ["src"], []),
        ("export_layouts", ["embedding", "path"], []),
        ("load_layouts", ["path", "embedding"], []),
        ("register", ["embedding"], ["rename", "allow_shrink", "memory"]),
    ],
)
def test_arguments_keep_their_names_and_places(function, positional, keywords):
    signature = inspect.signature(getattr(reshard, function))
    by_name = {name: name for name in (*positional, *keywords)}
    by_place = signature.bind(*positional, **{name: name for name in keywords})
    assert by_place.arguments == signature.bind(**by_name).arguments == by_name


@pytest.mark.parametrize("name", signatures.FUNCTIONS["dev"])
def test_signatures(name):
    signatures.assert_kept(name)


@for_each_release
def test_every_keyword_may_be_given_as_unset(release, tmp_path):
    keywords = release.answers("interface")["keywords"]

    def unset(function):
        return {n: False if n in SWITCHES else None for n in keywords[function]}

    reshard.convert(SOURCE, tmp_path / "ckpt", **unset("convert") | {"to": "unsharded"})
    assert reshard.verify(SOURCE, tmp_path / "ckpt", **unset("verify")).ok
    assert len(reshard.open(SOURCE, **unset("open")).tables) == 4
    if release is not FIRST:
        assert len(reshard.inspect(SOURCE, **unset("inspect")).tables) == 4
        assert reshard.fit(SOURCE, **unset("fit")).targets
        assert reshard.diff(SOURCE, tmp_path / "ckpt", **unset("diff")).equal
    with pytest.raises(TypeError):
        reshard.convert(SOURCE, tmp_path / "other", too="v5p-8")


def test_keywords_take_python_values(tmp_path):
    progress = []
    with ThreadPoolExecutor(1) as executor:
        report = reshard.convert(
            STORED / SOURCE,
            tmp_path / "ckpt",
            to="v6e-1",
            drop="country",
            row_map={"item": np.load("row_map.npy")},
            resize={"user": np.int64(45)},
            rename={"user": "member"},
            add={"query": (6, 8)},
            seed="11",
            slot_init={"accumulators": 0.1},
            stack=[["item", "member", "query"]],
            dtype=np.float32,
            memory=1 << 24,
            executor=executor,
            progress=lambda done, total: progress.append((done, total)),
        )
    assert cases.digests(report.destination) == FIRST.answers("results")["tf"]["digests"]
    assert progress[-1][0] == progress[-1][1] > 0


def test_open():
    saved = load_npz("source.npz")["user"]
    with reshard.open(SOURCE) as checkpoint:
        assert (checkpoint.path, checkpoint.format) == (str(STORED / SOURCE), "tf")
        user = checkpoint.tables["user"]
        assert (user.shape, user.dtype, len(user)) == ((37, 5), np.float32, 37)
        for index in (5, -1, [3, 17], slice(2, 30, 7), (slice(4), 1), ...):
            assert np.array_equal(user[index], saved["parameters"][index])
        assert np.array_equal(np.asarray(user.slots["accumulators"]), saved["accumulators"])
        with pytest.raises(IndexError):
            user[37]
        with pytest.raises(KeyError):
            checkpoint.tables["absent"]


@cases.for_each(lambda release: release.answers("interface")["flags"])
def test_every_flag_is_offered(release, name, cli):
    status, text, _ = cli(name, "--help")
    assert status == 0
    released = release.answers("interface")["flags"][name]
    assert set(re.findall(r"--[a-z-]+", text)) >= set(released) - {"--helpfull"}
    assert cli(name, "--helpfull")[0] == 0


def test_the_flags_before_the_command(cli, tmp_path):
    assert re.fullmatch(r"reshard-checkpoint \d\S*\n", cli("--version")[1])
    (tmp_path / "flags").write_text("--json\n--rows=user:0\n")
    status, text, _ = cli("--verbosity", "-1", "inspect", SOURCE, "--flagfile", tmp_path / "flags")
    assert (status, json.loads(text)["rows"][0]["table"]) == (0, "user")


def test_the_flags_about_the_destination(cli, tmp_path):
    convert = ("convert", SOURCE, f"{tmp_path}/run/", "--to", "v6e-4")
    assert cli(*convert, "--dry-run")[0] == 0
    assert not (tmp_path / "run").exists()
    assert cli(*convert)[0] == 0
    assert cli(*convert)[0] == 2
    assert cli(*convert, "--resume")[0] == 0
    assert cli(*convert, "--overwrite")[0] == 0
    assert cli(*convert, "--step", "9")[0] == 0
    assert reshard.open(tmp_path / "run").path == f"{tmp_path}/run/ckpt-7"
    assert cli(*convert, "--step", "8", "--set-latest")[0] == 0
    assert reshard.open(tmp_path / "run").path == f"{tmp_path}/run/ckpt-8"


def test_the_demo(cli, tmp_path):
    assert cli("demo", tmp_path / "demo")[0] == 0
    assert list((tmp_path / "demo").rglob("*.index"))


@cases.for_each(lambda release: release.reports)
def test_json_fields(release, name, cli, tmp_path):
    released = release.answers("reports")[name]
    dst = tmp_path / "ckpt"
    words = [dst if word == "DST" else word for word in released["command"]]
    status, text, _ = cli(*words, "--json")
    assert status == (1 if name.endswith("different") else 0)
    assert_contains(with_stored_paths(text, dst), released["report"])


@for_each_release
def test_python_reports_have_the_same_fields(release, tmp_path):
    reports = release.answers("reports")
    released = reports["convert"]["report"]
    report = reshard.convert(SOURCE, tmp_path / "ckpt", to="v6e-4", verify=True)
    assert_contains(with_stored_paths(json.dumps(report.to_dict()), tmp_path / "ckpt"), released)
    different = reshard.verify(SOURCE, "outputs/tf/result")
    assert report.verification and not different
    for record, fields in (
        (report, released),
        (report.stacks_after[0], released["stacks_after"][0]),
        (report.verification, released["verification"]),
        (different.differences[0], reports["different"]["report"]["differences"][0]),
    ):
        assert [field for field in fields if not hasattr(record, field)] == []


def assert_has_attributes(found, released):
    """Every field of the JSON is an attribute, or a key, of the Python report."""
    if isinstance(released, dict):
        for field, value in released.items():
            part = found[field] if isinstance(found, dict) else getattr(found, field)
            assert_has_attributes(part, value)
    elif isinstance(released, list):
        for part, value in zip(found, released, strict=False):
            assert_has_attributes(part, value)


def test_python_reports_of_inspect_fit_and_diff(tmp_path):
    sample = {"ids": f"{INPUTS}/ids.npz", "batch_size": 8, "headroom": 1.5}
    vocabulary = {"country": (f"{INPUTS}/old.txt", f"{INPUTS}/new.txt")}
    dst = tmp_path / "limits"
    reports = {
        "stats": reshard.inspect(SOURCE, stats=True, only="user"),
        "fit-ids": reshard.fit(SOURCE, to="v6e-4", write_limits=dst, **sample),
        "diff-different": reshard.diff(SOURCE, "outputs/tf/result", rename={"user": "member"}),
        "row-counts": reshard.convert(
            SOURCE, dst / "ckpt", vocab=vocabulary, reserved={"country": 1}
        ),
    }
    for name, report in reports.items():
        released = SECOND.answers("reports")[name]["report"]
        written = dst / "ckpt" if name == "row-counts" else dst
        assert_contains(with_stored_paths(json.dumps(report.to_dict()), written), released)
        assert_has_attributes(report, released)


def test_the_report_of_restore_tables():
    from tests.support.tf_job import Job, values_of

    saved = load_npz("source.npz")
    shapes = {name: slots["parameters"].shape for name, slots in saved.items()}
    layer = Job(3, 2, shapes).embedding()
    with reshard.register() as registration:
        registration.undo()
    report = reshard.restore_tables(layer, SOURCE)
    assert_same(values_of(layer), saved)
    released = {"source": str(STORED / SOURCE), "format": "tf", "checked": True}
    released |= {"seconds": 0.0, "warnings": []}
    assert_contains(report.to_dict(), released)
    assert_has_attributes(report, released)
    assert sorted(report.tables) == sorted(report.to_dict()["tables"]) == sorted(saved)


def test_exit_statuses(cli, tmp_path):
    damaged = shutil.copytree("source", tmp_path / "damaged")
    (data,) = damaged.glob("*.data-*")
    data.write_bytes(bytes(byte ^ 1 for byte in data.read_bytes()))
    (tmp_path / "file").touch()
    for status, words in (
        (0, ["verify", SOURCE, "outputs/tf-unsharded/result"]),
        (1, ["verify", SOURCE, "outputs/tf/result"]),
        (0, ["inspect", f"{INPUTS}/nan.npy", "--stats"]),
        (0, ["fit", SOURCE, "--to", "v6e-1", "--resize", "user=20000000000"]),
        (2, ["fit", SOURCE, "--to", "no-such-slice"]),
        (2, ["diff", SOURCE, tmp_path / "absent"]),
        (3, ["diff", SOURCE, damaged / "ckpt-7"]),
        (2, []),
        (2, ["convert", SOURCE, tmp_path / "ckpt", "--no-such-flag"]),
        (2, ["inspect", tmp_path / "absent"]),
        (2, ["convert", SOURCE, tmp_path / "ckpt", "--drop", "absent"]),
        (3, ["verify", damaged / "ckpt-7"]),
        (3, ["convert", SOURCE, tmp_path / "file/ckpt", "--to", "v6e-4"]),
    ):
        assert cli(*words)[0] == status, words


@pytest.mark.parametrize("signal", ["SIGINT", "SIGTERM"])
def test_a_signal_gives_status_130(signal, tmp_path):
    # The command signals itself as it opens the source, so that no timing is involved.
    script = f"""
import runpy, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
def interrupt(event, arguments):
    if event == "open" and str(arguments[0]).endswith("ckpt-7.index"):
        signal.raise_signal(signal.{signal})
sys.addaudithook(interrupt)
runpy.run_module("reshard", run_name="__main__")
"""
    words = ["convert", SOURCE, tmp_path / "ckpt", "--to", "v6e-4"]
    done = subprocess.run([sys.executable, "-c", script, *words], capture_output=True, text=True)
    assert done.returncode == 130, done.stderr
