"""What a person sees: short at any size, wrapped at words, and with the right exit status."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import reshard
from tests.support.samples import ROOT

DEMO = ROOT / "reshard/cli/demo_checkpoint"


def with_tables(folder, number, name="table", rows=40):
    sizes = {f"{name}_{n:03}": (rows + n, 8 * (1 + n % 9)) for n in range(number)}
    drop = ["user", "item", "country", "query"]
    return reshard.convert(DEMO, folder / "many", to="v5p-8", drop=drop, add=sizes).destination


def screen(cli, monkeypatch, *words, expected=0):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, err = cli(*words)
    assert status == expected, err
    lines = (out + err).splitlines()
    assert all(len(line) <= 80 or " " not in line.strip() for line in lines), out + err
    return lines


@pytest.mark.parametrize("number", [26, 500])
def test_inspect_fits_a_screen_or_two(cli, monkeypatch, tmp_path, number):
    lines = screen(cli, monkeypatch, "inspect", with_tables(tmp_path, number))
    assert len(lines) <= 60
    assert sum(" accumulators" in line for line in lines) == min(number, 30)


@pytest.mark.parametrize(
    "flags",
    [
        ["--to", "v6e-16", "--optimizer", "adam"],
        ["--to", "v6e-16", "--no-stacking", "--resize", "table_007=1k"],
        ["--format", "safetensors", "--drop-slots", "--dtype", "bf16"],
    ],
)
def test_a_dry_run_of_500_tables_fits_60_lines(cli, monkeypatch, tmp_path, flags):
    words = ["convert", with_tables(tmp_path, 500), tmp_path / "out", "--dry-run", *flags]
    lines = screen(cli, monkeypatch, *words)
    assert len(lines) <= 60, "\n".join(lines)
    assert any("--json" in line for line in lines)
    if "--resize" not in flags:
        assert (
            sum("Dropped slot" in c for c in json.loads(cli(*words, "--json")[1])["changes"]) == 500
        )
        assert "(499 more like it)" in " ".join(" ".join(lines).split())


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """More tables than any list shows, with long names. Each has one more row in the second."""
    folders = {rows: tmp_path_factory.mktemp("pair") for rows in (40, 41)}
    return [with_tables(at, 45, "category_feature", rows) for rows, at in folders.items()]


def test_the_analyses_fit_60_lines_and_cut_no_name(cli, monkeypatch, tmp_path, pair):
    ids = {f"category_feature_{n:03}": np.arange(64) % 40 for n in range(45)}
    np.savez(tmp_path / "ids.npz", **ids)
    sample = "--ids", tmp_path / "ids.npz", "--batch-size", "8"
    stats = screen(cli, monkeypatch, "inspect", pair[0], "--stats")
    diff = screen(cli, monkeypatch, "diff", *pair, expected=1)
    fit = screen(cli, monkeypatch, "fit", pair[0], "v6e-8", "v5p-16", *sample)
    assert max(map(len, (stats, diff, fit))) <= 60
    for lines in stats, diff:
        assert any(line.startswith("... and 33 more tables;") for line in lines)
    assert sum(line.split(" ")[0] in ids for line in diff) == 12
    stacks = [line.split()[0] for line in stats if " 4 x 4 " in line]
    assert len(set(stacks)) == len(stacks) == 5


def test_a_long_refusal_shows_both_ends_and_json_shows_all(cli, monkeypatch, tmp_path, pair):
    edits = "--drop", "category_feature_044"
    words = "convert", pair[0], tmp_path / "out", "--like", pair[1], *edits
    lines = screen(cli, monkeypatch, *words, expected=2)
    assert "    --resize category_feature_000=41" in lines
    assert any("--add category_feature_044=85x72" in line for line in lines)
    assert "  ... and 33 more; --json lists them all." in lines
    assert cli(*words, "--json")[2].count("--resize") == 44


def test_warnings_come_last(tmp_path):
    done = command(f"convert {DEMO} {tmp_path}/out --to v6e-4 --dry-run 2>&1")
    assert done.stdout.index("warning:") > done.stdout.index("Nothing was written")


@pytest.mark.parametrize(
    ("words", "meant"),
    [
        (["covert", "a", "b"], "'convert'"),
        (["convert", "a", "b", "--overwite"], "'--overwrite'"),
        (["convert", "a", "b", "--row_map=x"], "'--row-map'"),
        (["verify", "a", "--jsn"], "'--json'"),
    ],
)
def test_a_mistyped_word_gets_a_suggestion(cli, words, meant):
    status, _, err = cli(*words)
    assert status == 2
    assert f"Did you mean {meant}?" in err


def test_no_checksums_is_said_plainly(cli, tmp_path):
    reshard.convert(DEMO, tmp_path / "t.safetensors")
    assert "No checksums are stored" in cli("verify", tmp_path / "t.safetensors")[1]


def command(line):
    return subprocess.run(
        ["bash", "-o", "pipefail", "-c", f"{sys.executable} -m reshard {line}"],
        capture_output=True,
        text=True,
        errors="replace",
        cwd=ROOT,
    )


@pytest.mark.parametrize(
    ("closing", "edit", "status"),
    [
        ("2>&-", "", 0),
        (">&-", "--drop item", 1),
        ("<&- >&- 2>&-", "--drop nil", 2),
        ("| true", "", 0),
    ],
)
def test_a_closed_stream_does_not_change_the_exit_status(closing, edit, status):
    done = command(f"verify {DEMO} {DEMO} {edit} {closing}")
    assert (done.returncode, "Traceback" in done.stderr) == (status, False)


def test_a_path_that_is_not_utf8(cli, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    assert cli("convert", DEMO, f"{folder}/", "--to", "v6e-4", "--verify")[0] == 0
    assert cli("inspect", folder)[0] == cli("inspect", folder, "--json")[0] == 0


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("--to=v6e-4\n--rename=user=café\n", "utf-8"),
        ('--to v6e-4 \\\n  --rename user="café" \\\n', "utf-8"),
        ("--to v6e-4\r\n\r\n  --rename 'user=café'  # the new name\r\n", "utf-8-sig"),
        ('# Weekly.\r\n--to\r\nv6e-4\r\n--rename="user=café"', "utf-16"),
    ],
)
def test_flag_files_as_people_save_them(cli, tmp_path, text, encoding):
    (tmp_path / "flags").write_bytes(text.encode(encoding))
    _, out, _ = cli("convert", DEMO, tmp_path / "b", "--json", "--flagfile", tmp_path / "flags")
    stack = json.loads(out)["stacks_after"][0]
    assert (stack["devices"], stack["tables"][0]) == (4, "café")


@pytest.mark.parametrize("value", ["user=a --verify", "user=a #new", "user=a // new"])
def test_the_rest_of_a_line_never_joins_a_name_unless_quoted(cli, tmp_path, value):
    words = "convert", DEMO, tmp_path / "b", "--dry-run", "--json", "--flagfile", tmp_path / "flags"
    (tmp_path / "flags").write_text(f"--to v6e-4\n--rename {value}\n")
    status, _, err = cli(*words)
    assert status == 2 and "line 2 of" in err
    (tmp_path / "flags").write_text(f"--to v6e-4\n--rename '{value}'  # Meant.\n")
    stacks = json.loads(cli(*words)[1])["stacks_after"]
    assert any(value.removeprefix("user=") in stack["tables"] for stack in stacks)
