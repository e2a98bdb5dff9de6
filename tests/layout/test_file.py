"""Layouts files, as the tool writes them and as people type them."""

import json

import pytest

from reshard.errors import RefusedError
from reshard.layout.file import format_layouts, parse_layouts
from reshard.layout.table import build_stack
from reshard.layout.topology import Topology

V5P_8 = Topology(4, 4)
STACK = build_stack("a_b_é", {"a": (2_000_000, 8), "b": (1000, 5), "é": (7, 8)}, V5P_8)
LAYOUTS = {*STACK, *build_stack("w#", {"w#": (33, 12)}, V5P_8)}
SHORT = """\
topology: "v5p-8"
tables { table_name: "b" stacked_table_name: "a_b_é" unsharded_shape: [1000, 5] }
tables { table_name: "a" stacked_table_name: "a_b_é" unsharded_shape: [2000000, 8] }
tables { table_name: "é" stacked_table_name: "a_b_é" unsharded_shape: [7, 8] }
tables { table_name: "w#" unsharded_shape: [33, 12] }
"""
SHORT_JSON = json.dumps(
    {
        "devices": 4,
        "cores_per_device": 4,
        "tables": [
            {"table_name": at.name, "stackedTableName": at.stack, "unsharded_shape": at.shape}
            for at in LAYOUTS
        ],
    }
)


def parse(data):
    return set(parse_layouts(data, "job.pbtxt")[""])


@pytest.mark.parametrize("kind", ["text", "json", "binary"])
def test_what_is_written_is_read(kind):
    assert parse(format_layouts({"embedding": LAYOUTS}, kind)) == LAYOUTS
    several = {"one": STACK, "two/emb": STACK}
    assert parse_layouts(format_layouts(several, kind), "job") == several


@pytest.mark.parametrize(
    "data",
    [
        SHORT.encode(),
        SHORT.encode("utf-8-sig"),
        SHORT.encode("utf-16"),
        SHORT.replace("\n", "\r\n").encode(),
        SHORT.replace("\n", " # it's a comment\n").encode(),
        f"// notes\n/* more\nnotes */\n{SHORT}".encode(),
        SHORT.replace("2000000", "2M").replace("1000", "1_000").encode(),
        SHORT.replace("v5p-8", "V5P_8").encode(),
        SHORT_JSON.encode(),
        f"// notes\r\n{SHORT_JSON.replace(']', ',]')}".encode("utf-8-sig"),
    ],
    ids=range(10),
)
def test_the_short_form_as_people_type_it(data):
    assert parse(data) == LAYOUTS


def test_version_one_as_it_was_released():
    text = b"""# sparsecore-reshard layouts, version 1
tables { table_name: "t" stacked_table_name: "s" num_sparse_cores: 6 num_partitions: 3
  total_rows_per_sparse_core_shard: 8 unsharded_shape: [40, 5] unsharded_padded_shape: [48, 8]
  sparse_core_shard_rotation: 5 per_sparse_core_batch_size: 7 num_features: 1 }"""
    (at,) = parse(text)
    assert (at.topology, at.stack_shape, at.rotation) == (Topology(3, 2), (48, 8), 5)
    assert (at.shape, at.batch_per_core, at.features) == ((40, 5), 7, 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "describes no table"),
        (SHORT.replace('topology: "v5p-8"', ""), "needs a topology"),
        (SHORT.replace("v5p-8", "v5e-8"), "no SparseCore support"),
        (SHORT.replace("table_name", "tabel_name", 1), "tabel_name"),
        (SHORT.replace("[1000, 5]", "[1,000, 5]"), "starts with a zero"),
        (SHORT.replace("[1000, 5]", "[1000]"), "unsharded_shape"),
        (SHORT.replace("[1000, 5]", "[1000, 50]"), "disagree"),
        (SHORT.replace('"b"', '"a"'), "twice"),
        (SHORT + "version: 2", "upgrade"),
        ("# sparsecore-reshard layouts, version 2\nnew_field: 1", "upgrade"),
        ('{"tables": ' + "[" * 100_000, "job.pbtxt"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(RefusedError, match=message):
        parse(text.encode())
