"""What a source shows of its job decides the stacks in every target format."""

import itertools

import numpy as np
import pytest

import reshard

ENDINGS = {"tf": "/ckpt-1", "orbax": "", "keras": ".weights.h5", "dcp": ""}
ROWS = {"ads": 70, "item": 130, "user": 45}


def write(source, folder, name, format, **flags):
    path = f"{folder}/{name}{ENDINGS[format]}"
    return reshard.convert(source, path, format=format, **flags).destination


def stacks(path):
    found = {}
    for table in reshard.inspect(path).tables:
        found.setdefault(table.stack, []).append(table.name)
    return sorted(map(sorted, found.values()))


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    (folder / "plain").mkdir()
    for name, rows in ROWS.items():
        np.save(
            folder / "plain" / f"{name}.npy", np.random.default_rng(rows).random((rows, 8), "f")
        )
    flags = {"to": "v6e-4", "optimizer": "adagrad"}
    return {
        (format, off): write(
            folder / "plain", folder, f"{format}-{off}", format, no_stacking=off, **flags
        )
        for format in ENDINGS
        for off in (False, True)
    }


@pytest.mark.parametrize(("first", "second"), list(itertools.product(ENDINGS, repeat=2)))
def test_stacking_stays_off_or_on(sources, tmp_path, first, second):
    off = write(sources[first, True], tmp_path, "off", second, to="v5p-16")
    assert stacks(off) == [["ads"], ["item"], ["user"]]
    on = write(sources[first, False], tmp_path, "on", second, to="v5p-16")
    assert stacks(on) == [["ads", "item", "user"]]


@pytest.mark.parametrize("format", ENDINGS)
def test_a_chosen_stack_overrides_stacking_off(sources, tmp_path, format):
    flags = {"to": "v5p-16", "stack": [["ads", "user"]], "add": {"zip": (9, 8)}}
    result = write(sources["tf", True], tmp_path, "result", format, **flags)
    assert stacks(result) == [["ads", "user"], ["item"], ["zip"]]


@pytest.mark.parametrize("first", ["tf", "orbax", "dcp"])
def test_keras_features_keep_their_order_through_a_rename(sources, tmp_path, first):
    edits = {"rename": "ads=zz", "add": "banner=9x8"}
    tables = reshard.inspect(write(sources[first, False], tmp_path, "m", "keras", **edits)).tables
    in_order = [table.name for table in sorted(tables, key=lambda table: table.row_offset)]
    assert in_order == ["zz", "item", "user", "banner"]
