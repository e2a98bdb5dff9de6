"""Layouts files, as the tool writes them and as people type them."""

import json

import pytest

from reshard.errors import RefusedError
from reshard.layout.file import LayoutsFile, format_layouts, parse_description, parse_layouts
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
        f"# TensorFlow version: 2.21\n{SHORT}".encode(),
        f'/* "version": 3 */ // version: 4\n{SHORT_JSON}'.encode(),
        f"# Not a # sparsecore-reshard layouts, version 2 file\n{SHORT}".encode(),
        f"\n\n{SHORT}".encode(),
    ],
    ids=range(14),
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
        (SHORT.replace("[1000, 5]", "[1,500, 5]"), r"table 'b' .* not \[1, 500, 5\]"),
        ('topology: "v5p-8"', "describes no table"),
        (SHORT + 'optimizer: "adan"', "Did you mean 'adam'"),
        (SHORT.replace("[1000, 5]", "[1000]"), "unsharded_shape"),
        (SHORT.replace("[1000, 5]", "[1000, 50]"), "disagree"),
        (SHORT.replace('"b"', '"a"'), "twice"),
        (SHORT + "version: 2", "upgrade"),
        ("# sparsecore-reshard layouts, version 2\nnew_field: 1", "upgrade"),
        ("new_field { a: 1 }\nversion: 2", "upgrade"),
        ('{"new_field": [1], "version": "2"}', "upgrade"),
        ("new_field: 1  # version: 2", "new_field"),
        ("new_field { " * 100_000, "new_field"),
        ('{"tables": ' + "[" * 100_000, "job.pbtxt"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_are_named(text, message):
    with pytest.raises(RefusedError, match=message):
        parse(text.encode())


def test_a_name_is_not_taken_for_the_version():
    assert "version: 2" in {at.name for at in parse(SHORT.replace("w#", "version: 2").encode())}


@pytest.mark.parametrize("length", range(1, 70))
def test_a_binary_file_is_not_taken_for_text(length):
    # Its length bytes run through `#`, the quotes and the white space characters.
    layouts = build_stack("s", {"t" * length: (9, 8)}, Topology(1, 1))
    assert parse(format_layouts({"": layouts}, "binary")) == set(layouts)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (SHORT.encode("cp1252"), "Line 2 of the file is not UTF-8"),
        (SHORT.replace("é", "e").encode("utf-16-le"), "Save it as UTF-8"),
        (SHORT.encode("utf-32"), "Save it as UTF-8"),
        (format_layouts({"": STACK}, "binary")[:-3], "nor a whole binary"),
    ],
    ids=range(4),
)
def test_other_encodings_are_named(data, message):
    with pytest.raises(RefusedError, match=message):
        parse(data)


def test_a_description_needs_no_tables():
    found = parse_description(b'topology: "v5p-8" optimizer: "Adam"', "job")
    assert found == LayoutsFile({}, V5P_8, {"": "adam"})
    with pytest.raises(RefusedError, match="describes no table"):
        parse_description(b"# nothing", "job")


@pytest.mark.parametrize("kind", ["text", "json", "binary"])
def test_optimizers_stay_beside_the_layouts(kind):
    found = parse_description(format_layouts({"": STACK}, kind, {"b": "ftrl"}), "job")
    assert found == LayoutsFile({"": STACK}, None, {"b": "ftrl"})
    assert not any(layout.other_fields for layout in found.layouts[""])


def test_one_name_cannot_have_two_optimizers():
    table = 'tables { table_name: "t" unsharded_shape: [9, 8] embedding: "%s" optimizer: "%s" }'
    text = 'topology: "v5p-8"' + table % ("one", "adam") + table % ("two", "ftrl")
    with pytest.raises(RefusedError, match="different optimizers"):
        parse_description(text.encode(), "job")
