"""What a person sees: short at any size, wrapped at words, and with the right exit status."""

import json
import os
import subprocess
import sys

import pytest

import reshard
from tests.support.samples import ROOT

DEMO = ROOT / "reshard/cli/demo_checkpoint"


def with_tables(folder, number):
    sizes = {f"table_{n:03}": (40 + n, 8 * (1 + n % 9)) for n in range(number)}
    drop = ["user", "item", "country", "query"]
    return reshard.convert(DEMO, folder / "many", to="v5p-8", drop=drop, add=sizes).destination


def screen(cli, monkeypatch, *words):
    monkeypatch.setenv("COLUMNS", "80")
    status, out, err = cli(*words)
    assert status == 0, err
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
        ("--to v6e-4\r\n\r\n  --rename 'user=café'  # the new name\r\n", "utf-8-sig"),
        ('# Weekly.\r\n--to\r\nv6e-4\r\n--rename="user=café"', "utf-16"),
    ],
)
def test_flag_files_as_people_save_them(cli, tmp_path, text, encoding):
    (tmp_path / "flags").write_bytes(text.encode(encoding))
    _, out, _ = cli("convert", DEMO, tmp_path / "b", "--json", "--flagfile", tmp_path / "flags")
    stack = json.loads(out)["stacks_after"][0]
    assert (stack["devices"], stack["tables"][0]) == (4, "café")
