"""Zarr and OCDBT, with tensorstore as the judge in both directions."""

import json
import tracemalloc

import numpy as np
import pytest

import reshard
from reshard.containers.orbax import codecs, item_writer
from tests.formats.orbax.fixtures import STEP, VALUES, open_array
from tests.support.values import read_values

CELLS = np.random.default_rng(0).standard_normal((61, 10), np.float32)
BYTES = {"name": "bytes", "configuration": {"endian": "little"}}
TABLE = {"table": {"t": "t"}}


def save(folder, cells, metadata, zarr3=False, **options):
    """A tree with one array, `t`."""
    dtype = {"data_type": "float32"} if zarr3 else {"dtype": "<f4"}
    metadata = {"shape": cells.shape, **dtype, **metadata}
    open_array(folder, "t", zarr3, create=True, metadata=metadata, **options).write(cells).result()
    value = {"value_type": "np.ndarray", "skip_deserialize": False}
    leaf = {"key_metadata": [{"key": "t", "key_type": 2}], "value_metadata": value}
    tree = {"tree_metadata": {"('t',)": leaf}, "use_zarr3": zarr3}
    (folder / "_METADATA").write_text(json.dumps(tree))
    return folder


def assert_converts(source, target, cells, **options):
    reshard.convert(source, target, to="v6e-4", **TABLE, **options)
    np.testing.assert_array_equal(read_values(target)["t"]["parameters"], cells)


@pytest.mark.parametrize("compressor", [None, {"id": "zstd"}, {"id": "blosc", "clevel": 0}])
@pytest.mark.parametrize("chunks", [[16, 10], [16, 4]])
def test_chunks_that_overhang_in_a_deep_tree(tmp_path, chunks, compressor):
    config = {"max_decoded_node_bytes": 100, "max_inline_value_bytes": 300}
    save(tmp_path / "in", CELLS, {"chunks": chunks, "compressor": compressor}, config=config)
    assert_converts(tmp_path / "in", tmp_path / "out", CELLS)


@pytest.mark.parametrize("inner", [[BYTES], [BYTES, {"name": "zstd"}]])
def test_shards_of_several_chunks_some_of_them_left_out(tmp_path, inner):
    cells = CELLS.copy()
    cells[8:16] = cells[32:] = 0.5
    shard = {"name": "sharding_indexed", "configuration": {"chunk_shape": [8, 5], "codecs": inner}}
    grid = {"name": "regular", "configuration": {"chunk_shape": [32, 10]}}
    metadata = {"chunk_grid": grid, "codecs": [shard], "fill_value": 0.5}
    save(tmp_path / "in", cells, metadata, zarr3=True, ocdbt=False)
    assert_converts(tmp_path / "in", tmp_path / "out", cells)
    assert "not stored" in reshard.verify(tmp_path / "in").warnings[0]


@pytest.mark.parametrize(
    ("codec", "compressor"), [(codecs.Zstd, "zstd"), (codecs.Blosc, "blosc")], ids=str
)
def test_a_table_in_one_chunk_is_decoded_once_within_the_memory(
    tmp_path, monkeypatch, codec, compressor
):
    cells = np.arange(100_003 * 64, dtype=np.float32).reshape(-1, 64)
    save(tmp_path / "in", cells, {"chunks": cells.shape, "compressor": {"id": compressor}})
    decoded, blocks = [], codec.blocks
    monkeypatch.setattr(codec, "blocks", lambda chunk: decoded.append(chunk) or blocks(chunk))
    reshard.convert(STEP, tmp_path / "imports", to="v6e-4")
    decoded.clear()
    tracemalloc.start()
    try:
        reshard.convert(tmp_path / "in", tmp_path / "out", to="v6e-4", memory="8MiB", **TABLE)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(decoded) == 1
    assert peak < 8 << 20 < cells.nbytes / 3
    np.testing.assert_array_equal(read_values(tmp_path / "out")["t"]["parameters"], cells)


@pytest.mark.parametrize("bucket", ["gs"], indirect=True)
@pytest.mark.parametrize("shuffled", [False, True])
def test_compressed_chunks_are_fetched_from_a_bucket_once(proxy, tmp_path, shuffled):
    random = np.random.default_rng(0)
    cells = random.random((40_000, 64), np.float32)
    save(tmp_path / "in", cells, {"chunks": cells.shape, "compressor": {"id": "zstd"}})
    (tmp_path / "in/commit_success.txt").touch()
    url, order = proxy.bucket.upload(tmp_path / "in", "in"), random.permutation(len(cells))
    flags = {"memory": "4MiB", "row_map": {"t": order} if shuffled else None}

    def fetched():
        size = sum(request.received for request in proxy.requests)
        proxy.requests.clear()
        return size / cells.nbytes

    assert_converts(url, tmp_path / "out", cells[order] if shuffled else cells, **flags)
    assert 0.8 < fetched() < 1
    assert reshard.verify(url, tmp_path / "out", **TABLE, **flags).ok
    assert 0.8 < fetched() < 1


def test_tensorstore_reads_a_plain_table_of_uneven_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(item_writer, "_FILE_BYTES", 300)
    assert reshard.convert(STEP, tmp_path, to="unsharded", verify=True).verification.ok
    user = open_array(tmp_path / "7/model", "embedding_layer.embedding_table.value.user.table")
    assert user.chunk_layout.read_chunk.shape == (13, 5)
    np.testing.assert_array_equal(user.read().result(), VALUES["user"]["parameters"])
