"""Checkpoints from other people's runs, which are kept beside the repository and not in it."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
FOLDER = Path(os.environ.get("RESHARD_SAMPLES", ROOT.parent / "shared" / "data"))


def sample(name):
    if not (FOLDER / name).exists():
        pytest.skip(f"the sample checkpoint {name} is absent; RESHARD_SAMPLES names its folder")
    return FOLDER / name
