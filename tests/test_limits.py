"""Past a limit, the answer is a refusal, in a process that could not afford to go on."""

import shutil
import subprocess
import sys

import pytest

from reshard import limits
from reshard.containers.bundle import encoding, sstable
from reshard.containers.bundle import reader as bundle
from reshard.conventions.tensorflow import graph
from reshard.protos.layouts_pb2 import Layouts
from tests.support.fuzzing import DEMO

CAPPED = (
    "import resource, runpy; resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2);"
    "runpy.run_module('reshard')"
)


def huge_index(folder):
    with open(folder / "a.index", "wb") as file:
        file.truncate(limits.METADATA_BYTES + 1)
    return ["inspect", folder / "a"]


def many_data_files(folder):
    header = bundle.BundleHeader(num_shards=2**31 - 1).SerializeToString()
    (folder / "a.index").write_bytes(sstable.serialize({b"": header}))
    return ["inspect", folder / "a"]


def deep_objects(folder):
    chain = graph.Graph()
    for node in range(100_000):
        chain.link(node, "layer", chain.add())
    chain.link(100_000, graph.EMBEDDING_SIGN, 0)
    stored, checksum = encoding.encode_string(chain.serialize())
    entry = bundle.BundleEntry(dtype=7, size=len(stored), crc32c=encoding.mask(checksum))
    items = {b"": bundle.BundleHeader(num_shards=1), graph.GRAPH_KEY.encode(): entry}
    index = sstable.serialize({key: item.SerializeToString() for key, item in items.items()})
    (folder / "a.index").write_bytes(index)
    (folder / "a.data-00000-of-00001").write_bytes(stored)
    return ["inspect", folder / "a"]


def many_tables(folder):
    tables = [{"table_name": str(n), "unsharded_shape": [8, 8]} for n in range(limits.TABLES + 1)]
    (folder / "job").write_bytes(Layouts(topology="v5p-8", tables=tables).SerializeToString())
    return ["convert", DEMO, folder / "b", "--layouts", folder / "job"]


def many_cores(folder):
    return ["convert", DEMO, folder / "b", "--devices=1b", "--cores-per-device=4"]


def many_rows(folder):
    return ["convert", DEMO, folder / "b", "--to=v5p-8", "--resize=user=1e18"]


def many_bytes(folder):
    return ["convert", DEMO, folder / "b", "--to=v5p-8", "--resize=user=2e14", "--dry-run"]


@pytest.mark.parametrize(
    "case",
    [huge_index, many_data_files, deep_objects, many_tables, many_cores, many_rows, many_bytes],
)
def test_refused_under_a_memory_cap(tmp_path, case):
    words = case(tmp_path)
    result = subprocess.run([sys.executable, "-c", CAPPED, *words], capture_output=True, text=True)
    shutil.rmtree(tmp_path)
    assert result.returncode == 2, result.stderr
    assert "over the limit" in " ".join(result.stderr.split())
