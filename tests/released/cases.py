"""How make.py and the tests put a request and read its result.

Only the public API is used, so this runs on any version.
"""

import hashlib
import os
import shutil

import pytest

import reshard
from tests.released.releases import RELEASES, SOURCE, STORED, destination
from tests.support.values import read_values

# A journal holds digests of absolute paths and of modification times, and git keeps neither. On
# Linux this absolute path leads to the working directory, wherever that is.
HERE = "/proc/self/cwd"
_MODIFIED = 1_700_000_000


def for_each(names_of):
    """Parametrizes a test by each `release`, and each `name` that `names_of(release)` gives."""
    cases = [
        pytest.param(release, name, id=f"{release.commit}-{name}")
        for release in RELEASES
        for name in names_of(release)
    ]
    return pytest.mark.parametrize(("release", "name"), cases)


def keywords(request):
    return {name: value for name, value in request.items() if name not in ("src", "dst")}


def convert(request, folder):
    source = request.get("src", SOURCE)
    return reshard.convert(source, destination(request, folder), **keywords(request))


def copy_inputs(folder):
    """Puts the inputs of the interrupted runs in `folder`, with the times that they had."""
    shutil.copytree(STORED / "source", folder / "source")
    shutil.copy(STORED / "row_map.npy", folder)
    for file in (*(folder / "source").iterdir(), folder / "row_map.npy"):
        os.utime(file, (_MODIFIED, _MODIFIED))


def convert_here(options, **more):
    """Converts within the working directory, by paths that are the same on every machine."""
    paths = {"src": f"{HERE}/{SOURCE}", "row_map": [f"item={HERE}/row_map.npy"]}
    return convert(options | paths | more, f"{HERE}/out")


def digests(path):
    """The dtype, the shape and a digest of the cells of each table and slot."""
    return {
        f"{table}/{slot}": f"{cells.dtype}{list(cells.shape)} "
        + hashlib.sha256(cells.tobytes()).hexdigest()[:16]
        for table, slots in read_values(path).items()
        for slot, cells in slots.items()
    }


def new_rows(path):
    """The cells that a request for new rows made: `user` was stored with the shape 37 x 5."""
    first_new = {"user": 37, "query": 0}
    values = read_values(path)
    rows = {
        f"{table}/{slot}": cells[first_new[table] :].tolist()
        for table, slots in values.items()
        if table in first_new
        for slot, cells in slots.items()
    }
    columns = {
        f"user/{slot}/columns": cells[[0, 1, 36], 5:].tolist()
        for slot, cells in values["user"].items()
        if cells.shape[1] > 5
    }
    return rows | columns
