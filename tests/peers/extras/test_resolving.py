"""A job installs this package beside the TensorFlow that it already has."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tomllib

PROJECT = Path(__file__).parents[3] / "pyproject.toml"
EXTRAS = tomllib.loads(PROJECT.read_text())["project"]["optional-dependencies"]
# Each TensorFlow on our oldest Python, and the oldest and the newest on the last that they support.
PAIRS = [*((tensorflow, "3.10") for tensorflow in range(17, 22)), (17, "3.12"), (21, "3.13")]
CONFLICT = (17, "3.10", "protobuf>=6")


def resolve(tensorflow, python, *more):
    command = [sys.executable, "-m", "uv", "pip", "compile", "--no-annotate", "--no-header"]
    target = [f"--python-version={python}", "--python-platform=x86_64-manylinux_2_28"]
    return subprocess.run(
        [*command, *target, "--only-binary=:all:", "--all-extras", PROJECT, "-"],
        input="\n".join([f"tensorflow==2.{tensorflow}.*", *more]),
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def results():
    """Side by side, since most of the time goes to waiting for the package index."""
    cases = [*PAIRS, CONFLICT]
    with ThreadPoolExecutor(len(cases)) as pool:
        return dict(zip(cases, pool.map(lambda case: resolve(*case), cases), strict=True))


@pytest.mark.parametrize(("tensorflow", "python"), PAIRS)
def test_all_extras_resolve_together_and_so_each_does(results, tensorflow, python):
    result = results[tensorflow, python]
    assert result.returncode == 0, result.stderr
    pinned = dict(line.split("==") for line in result.stdout.split())
    assert pinned["tensorflow"].startswith(f"2.{tensorflow}.")
    for extra, requirements in EXTRAS.items():
        assert requirements[0].partition(">")[0] in pinned, extra


def test_a_conflict_would_be_noticed(results):
    assert "No solution found" in results[CONFLICT].stderr
