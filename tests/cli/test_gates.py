"""What a pipeline relies on: codes, --strict, and errors as JSON."""

import json
import runpy

import numpy as np
import pytest

import reshard
from reshard.cli import commands
from tests.support.samples import ROOT

DEMO = ROOT / "reshard/cli/demo_checkpoint/ckpt-1000"


@pytest.fixture
def nan(tmp_path):
    np.save(tmp_path / "user.npy", np.array([[1, 2], [np.nan, 3]], np.float32))
    return tmp_path / "user.npy"


@pytest.fixture
def warning_cases(nan, tmp_path):
    """For each command that only reads: words that give a warning, its code and the report."""
    weights = reshard.convert(DEMO, tmp_path / "t.safetensors", drop_slots=True).destination
    return {
        "fit": (["fit", DEMO, "v6e-1", "--resize", "user=1000M"], "does-not-fit", "Share of HBM"),
        "inspect": (["inspect", nan, "--stats"], "not-finite", "Values of"),
        "diff": (["diff", DEMO, weights], "not-compared", "Equal: "),
        "verify": (["verify", DEMO.parent], "latest-chosen", "OK: "),
    }


@pytest.mark.parametrize("command", ["fit", "inspect", "diff", "verify"])
def test_strict_shows_the_report_and_exits_with_1(cli, warning_cases, command):
    words, code, shown = warning_cases[command]
    status, output, errors = cli(*words)
    assert status == 0 and shown in output and f" [{code}]\n" in errors
    strict = cli(*words, "--strict")
    assert strict[:2] == (1, output) and f"--allow {code}" in strict[2]
    report = json.loads(cli(*words, "--strict", "--json")[1])
    assert (report["error"]["code"], report["error"]["exit_status"]) == ("strict", 1)
    assert {r["code"] for r in report["remarks"] if r["level"] == "warning"} == {code}
    assert cli(*words, "--strict", "--allow", code) == (status, output, errors)


def test_strict_stops_a_conversion_before_it_writes_and_its_advice_works(cli, tmp_path):
    words = "convert", DEMO, f"{tmp_path}/out/", "--to", "v6e-4", "--strict"
    status, output, errors = cli(*words)
    assert (status, output, list(tmp_path.iterdir())) == (2, "", [])
    advice = errors.splitlines()[0].partition("accept them with ")[2].split()
    assert "retune-limits" in advice
    assert cli(*words, *advice)[0] == 0


def test_the_manual_lists_the_codes_of_the_catalogue():
    tool = runpy.run_path(str(ROOT / "tools/list_codes.py"))
    page = tool["PAGE"].read_text(encoding="utf-8")
    assert "`does-not-fit`" in page
    assert page == tool["with_current_codes"](page), "Run tools/list_codes.py."


def test_a_mistyped_code_is_refused(cli, nan):
    status, _, errors = cli("inspect", nan, "--strict", "--allow", "not-finit")
    assert status == 2 and "Did you mean 'not-finite'?" in errors


@pytest.mark.parametrize(
    ("words", "code"),
    [
        (["inspect", "absent"], "refused"),
        (["inspect", DEMO, "--no-such-flag"], "usage"),
        (["convert", DEMO], "usage"),
        (["inspect", DEMO, "--flagfile", "absent"], "refused"),
    ],
)
def test_a_refusal_is_json_too(cli, words, code):
    status, output, errors = cli(*words, "--json")
    (error,) = json.loads(output).values()
    assert (status, error["exit_status"], error["code"]) == (2, 2, code)
    assert errors == f"error: {error['message']}\n"


@pytest.mark.parametrize(
    ("raised", "code", "status"),
    [
        (reshard.DamagedError("Cut short."), "damaged", 3),
        (OSError("No space left"), "storage", 3),
        (MemoryError(), "out-of-memory", 3),
        (KeyboardInterrupt(), "interrupted", 130),
    ],
)
def test_any_other_failure_is_json_too(cli, monkeypatch, tmp_path, raised, code, status):
    def fail(**_):
        raise raised

    monkeypatch.setattr(commands, "verify", fail)
    (tmp_path / "flags").write_text("--json\n")
    found, output, _ = cli("verify", DEMO, "--flagfile", tmp_path / "flags")
    error = json.loads(output)["error"]
    assert (found, error["exit_status"], error["code"]) == (status, status, code)
