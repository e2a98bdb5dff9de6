import contextlib
import inspect
import io
import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

import reshard
from reshard.cli.flags import GROUPS
from reshard.cli.main import main
from reshard.cli.parser import flags_of
from tests.support.samples import ROOT
from tests.support.tf_job import Job
from tests.support.values import assert_same

DEMO = ROOT / "reshard/cli/demo_checkpoint"
COMMAND = [sys.executable, "-m", "reshard"]


def test_inspect_shows_tables_stacks_and_a_picture(saved, cli):
    status, output, errors = cli("inspect", saved[0])
    lines = [" ".join(line.split()) for line in output.splitlines()]
    assert (status, errors) == (0, "")
    assert "user 150 x 5 float32 accumulators" in lines and "Embedding: embedding" in lines
    assert "item_user_zip 3 512 x 8 4 x 4 8.0 KiB 48.5%" in lines
    assert "user @8 | 12 13 14 15 | 0 1 2 3 | 4 5 6 7 | 8 9 10 11 |" in lines


def test_inspect_shows_the_history_and_what_goes_by_the_ids(cli, tmp_path):
    embedding, bias = Job(tables={"user": (3, 8)}).filled()[0], tf.Variable([1, 2, np.nan])
    tf.train.Checkpoint(embedding=embedding, bias=bias).write(str(tmp_path / "a"))
    (tmp_path / "old.txt").write_text("x\ny\nz\n")
    (tmp_path / "new.txt").write_text("z\nx\ny\n")
    vocab = f"--vocab=user={tmp_path}/old.txt,{tmp_path}/new.txt"
    assert reshard.inspect(tmp_path / "a").history == []
    flags = vocab, "--follow", "user=bias", "--verify"
    output = cli("convert", tmp_path / "a", tmp_path / "b", *flags)[1]
    assert "Equal: 1 table with its slots and 1 follower, row by row." in output
    assert cli("convert", tmp_path / "b", tmp_path / "c", "--rename", "user=member")[0] == 0
    words = "inspect", tmp_path / "c", "--follow", "member=bias"
    lines = [" ".join(line.split()) for line in cli(*words)[1].splitlines()]
    assert lines[2:6:2] == [f"Converted from {tmp_path}/{name}" for name in "ab"]
    assert "3 kept" in lines[3] and "'member'" in lines[5]
    assert f"member {tmp_path}/new.txt" in lines
    assert any(line.startswith("bias/") and line.endswith(" 3 member weights") for line in lines)
    (table,) = json.loads(cli(*words, "--stats", "--only", "member", "--json")[1])["tables"]
    assert table["followers"][0]["stats"]["nan"] == 1


def test_equal_says_just_what_was_compared(cli, tmp_path):
    def verdict(name, *flags):
        output = cli("convert", DEMO, tmp_path / name, "--verify", *flags)[1]
        return output.splitlines()[-1]

    assert "4 tables with their slots, row by row, and " in verdict("a", "--to", "v6e-4")
    assert "Equal: 4 tables, row by row, and " in verdict("b", "--drop-slots")
    assert f", unchanged from {tmp_path}/a. " in verdict("c", "--into", tmp_path / "a")


def test_layouts_can_be_printed_to_any_text_stream(saved, cli):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["inspect", str(saved[0]), "--layouts"]) == 0
    assert output.getvalue() == cli("inspect", saved[0], "--layouts")[1]


def test_rows_by_id(saved, cli):
    user = saved[1]["user"]
    rows = json.loads(cli("inspect", saved[0], "--rows", "user:149,3", "--json")[1])["rows"]
    assert [row["values"] for row in rows] == user["parameters"][[149, 3]].tolist()
    assert rows[1]["slots"] == {"accumulators": user["accumulators"][3].tolist()}
    first = cli("inspect", saved[0], "--rows", "user:3")[1].splitlines()[0]
    assert first == f"user[3]: {' '.join(map(str, user['parameters'][3]))}"


def test_a_dry_run_shows_the_plan(saved, cli, tmp_path):
    words = "convert", saved[0], tmp_path / "b", "--to", "V6E_3", "--dry-run", "--memory", "64mb"
    report = json.loads(cli(*words, "--json")[1])
    stack = report["stacks_after"][0]
    assert (stack["tables"], stack["shape"]) == (["item", "user", "zip"], [432, 8])
    assert (stack["bytes_per_device"], stack["padding_bytes"]) == (9216, 10768)
    assert (report["stacks_before"][0]["devices"], report["memory"]) == (4, 64 << 20)
    status, output, errors = cli(*words)
    assert status == 0
    assert all(word in output for word in ("Before", "After", "Padding", "Assumed", "Would move"))
    assert "warning: These layouts are predicted" in errors


def test_the_fields_of_each_json_report(saved, cli, tmp_path):
    """Users' scripts rely on these."""

    def fields(*words):
        return set(json.loads(cli(*words, "--json")[1]))

    for words, expected in {
        ("inspect", saved[0]): "path format bytes tables stacks tensors table_flags",
        ("verify", saved[0]): "ok paths bytes_checked tables_compared tensors_compared differences",
        ("fit", saved[0]): "source targets smallest_slices headroom assumptions",
        ("diff", saved[0], saved[0]): "equal paths tables only_in_a only_in_b",
        ("convert", saved[0], tmp_path / "b", "--to", "v5p-8"): "source destination format dry_run "
        "stacks_before stacks_after bytes_to_move bytes_reused memory workers "
        "scratch_bytes scratch_reasons "
        "seconds changes assumptions verification row_counts",
    }.items():
        assert fields(*words) >= {"remarks", "warnings", *expected.split()}


COMMANDS = ["convert", "verify", "diff", "fit", "inspect"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_keyword_is_a_flag(command):
    keywords = inspect.signature(getattr(reshard, command)).parameters.keys()
    not_flags = {"src", "dst", "a", "b", "executor", "progress"}
    assert keywords - not_flags <= {flag.keyword for flag in flags_of(command)}


def test_every_flag_has_a_command():
    offered = {flag for command in COMMANDS for flag in flags_of(command)}
    assert offered == {flag for group in GROUPS.values() for flag in group}


@pytest.mark.parametrize("command", COMMANDS)
def test_help_is_short_and_helpfull_describes_every_flag(cli, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    short, full = cli(command, "--help")[1], cli(command, "--helpfull")[1]
    assert len(short.splitlines()) <= 48
    for flag in flags_of(command):
        assert flag.name in short
        assert "".join(flag.help.split()) in "".join(full.split())


@pytest.mark.parametrize(
    "words",
    [
        [],
        ["convert", "SRC"],
        ["inspect", "absent"],
        ["inspect", __file__],
        ["inspect", "SRC", "--rows", "user:150"],
        ["inspect", "SRC", "--rows", "nobody:1"],
        ["verify", "SRC", "--drop", "user"],
        ["verify", "SRC", "--memory", "12"],
        ["verify", "SRC", "--workers", "0"],
        ["verify", "SRC", "--flagfile", "absent"],
    ],
    ids=" ".join,
)
def test_bad_usage_exits_with_2(saved, cli, words):
    status, output, errors = cli(*(saved[0] if word == "SRC" else word for word in words))
    assert (status, output) == (2, "")
    assert errors


def test_flags_from_a_file(saved, cli, tmp_path):
    (tmp_path / "flags").write_text("# the new slice\n--devices=5\n--cores-per-device=2\n")
    assert cli("convert", saved[0], tmp_path / "b", "--flagfile", tmp_path / "flags")[0] == 0
    assert_same(Job(5, 2).restore(tmp_path / "b"), saved[1])


def test_table_names_are_data(cli, tmp_path):
    names = ["[red]a[/red]", "\x1b[2Jb", "../../up", "c:d=e"]
    Job(tables=dict.fromkeys(names, (9, 8))).save(tmp_path / "in/a")
    words = "convert", tmp_path / "in", tmp_path / "out/b", "--to", "unsharded"
    shown = cli("inspect", tmp_path / "in")[1] + cli(*words, "--resize", "c:d=e=5")[1]
    assert "[red]a[/red]" in shown
    assert "\x1b" not in shown
    assert cli("inspect", tmp_path / "out", "--rows", "c:d=e:4")[0] == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


def test_progress_shows_on_a_terminal_only(saved, tmp_path):
    def convert(name, errors):
        words = [*COMMAND, "convert", saved[0], tmp_path / name, "--like", saved[0], "--json"]
        environment = os.environ | {"TERM": "xterm"}
        return subprocess.run(words, stdout=subprocess.PIPE, stderr=errors, env=environment)

    assert convert("a", subprocess.PIPE).stderr == b""
    screen, terminal = pty.openpty()
    assert json.loads(convert("b", terminal).stdout)["format"] == "tf"
    os.close(terminal)
    shown = b""
    with contextlib.suppress(OSError), open(screen, "rb", buffering=0) as file:
        while chunk := file.read(4096):
            shown += chunk
    assert b"Converting" in shown


def test_the_demo(cli, tmp_path):
    status, output, _ = cli("demo", tmp_path)
    assert status == 0
    assert "Equal: " in output
    assert cli("verify", tmp_path / "v5p-8", tmp_path / "v6e-16")[0] == 0
    assert cli("demo", tmp_path)[0] == 2
