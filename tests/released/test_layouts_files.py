"""Every form of layouts file that a release documented gives the layouts that it gave."""

import codecs
import json

import pytest

from tests.released.releases import SECOND, SOURCE, STORED

WRITTEN = {
    suffix: (STORED / f"layouts/written.{suffix}").read_bytes()
    for suffix in ("pbtxt", "json", "binpb")
}
SHORT = """\
topology: "v5p-8"
tables { table_name: "user" stacked_table_name: "country_item_user" unsharded_shape: [37, 5] }
tables { table_name: "item" stacked_table_name: "country_item_user" unsharded_shape: [20, 8] }
tables { table_name: "country" stacked_table_name: "country_item_user" unsharded_shape: [7, 3] }
tables { table_name: "wide" unsharded_shape: [9, 12] }
"""
SHORT_JSON = """\
{"version": 1, "devices": 4, "coresPerDevice": 4, "tables": [
  {"tableName": "user", "stacked_table_name": "country_item_user", "unshardedShape": [37, 5]},
  {"tableName": "item", "stacked_table_name": "country_item_user", "unshardedShape": [20, 8]},
  {"tableName": "country", "stacked_table_name": "country_item_user", "unshardedShape": [7, 3]},
  {"tableName": "wide", "unshardedShape": ["9", "12"]}
]}
"""
TEXTS = {
    "text": WRITTEN["pbtxt"].decode(),
    "json": WRITTEN["json"].decode(),
    "short": SHORT,
    "short-json": SHORT_JSON,
}
SAVED_AS = {
    "utf-8": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16-le": lambda text: codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
    "utf-16-be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "dos-end-of-file": lambda text: text.encode() + b"\x1a",
    "hash-comments": lambda text: text.replace("\n", " # it's a café\n").encode(),
    "slash-comments": lambda text: f"// one\n/* two\nthree */ {text}".encode(),
    "trailing-commas": lambda text: text.replace("]", ",]").encode(),
}
FILES = {
    f"{form}-{way}": save(text) for form, text in TEXTS.items() for way, save in SAVED_AS.items()
} | {
    "binary": WRITTEN["binpb"],
    "counts": SHORT.replace('topology: "v5p-8"', "devices: 4  cores_per_device: 4").encode(),
    "version": f"version: 1\n{SHORT}".encode(),
    "embedding": SHORT.replace("tables {", 'tables { embedding: "embedding"').encode(),
    "optimizer": f'optimizer: "adagrad"\n{SHORT}'.encode(),
    "table-optimizer": SHORT.replace("tables {", 'tables { optimizer: "adagrad"').encode(),
    **{
        f"{SECOND.commit}-{suffix}": (
            STORED / SECOND.folder / f"layouts/written.{suffix}"
        ).read_bytes()
        for suffix in WRITTEN
    },
}


def places(layouts_json):
    """The short forms leave the batch out, and it places no row."""
    batch = ("per_sparse_core_batch_size", "num_features")
    return {
        table["table_name"]: {field: table[field] for field in table if field not in batch}
        for table in json.loads(layouts_json)["tables"]
    }


@pytest.fixture
def convert(cli, tmp_path):
    def run(layouts, *flags):
        (tmp_path / "layouts").write_bytes(layouts)
        return cli("convert", SOURCE, tmp_path / "ckpt", "--layouts", tmp_path / "layouts", *flags)

    return run


@pytest.mark.parametrize("name", FILES)
def test_it_gives_the_layouts_of_the_job(name, convert, cli, tmp_path):
    status, _, errors = convert(FILES[name])
    assert status == 0, errors
    stored = cli("inspect", tmp_path / "ckpt", "--layouts", "--json")[1]
    assert places(stored) == places(WRITTEN["json"])


def test_counts_as_people_type_them(convert):
    text = SHORT.replace("[37,", "[2M,").replace("[9,", "[500_000,")
    edits = ("--resize", "user=2000000", "--resize", "wide=500000")
    status, report, errors = convert(text.encode(), *edits, "--dry-run", "--json")
    assert status == 0, errors
    shapes = {stack["name"]: stack["shape"] for stack in json.loads(report)["stacks_after"]}
    assert shapes == {"country_item_user": [2_000_256, 8], "wide": [500_096, 16]}


@pytest.mark.parametrize("header", ["version: 99", "# sparsecore-reshard layouts, version 99"])
def test_a_newer_version_is_refused(header, convert):
    status, _, errors = convert(f"{header}\n{SHORT}".encode())
    assert status == 2
    assert "version 99" in errors
