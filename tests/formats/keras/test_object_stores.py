"""Keras files are read by range and written front to back."""

import pytest

import reshard
from tests.formats.keras.fixtures import ARCHIVE, topology_file
from tests.support.files import contents


@pytest.mark.parametrize("name", ["out.keras", "out.weights.json"])
@pytest.mark.slow
def test_a_bucket_gets_the_same_bytes_as_a_disk(s3_bucket, tmp_path, name):
    large = {"to": "v6e-3", "resize": {"user": 300_000}, "source_layouts": topology_file(tmp_path)}
    reshard.convert(ARCHIVE, source := tmp_path / "in.keras", **large)
    s3_bucket.put("in.keras", source.read_bytes())
    paths = f"{s3_bucket.url}/in.keras", f"{s3_bucket.url}/out/{name}"
    # A result notes where it came from, so both have the same source.
    reshard.convert(paths[0], tmp_path / "disk" / name, to="v5p-8")
    assert reshard.verify(source, tmp_path / "disk" / name).ok
    assert reshard.convert(*paths, to="v5p-8", memory="16MiB", verify=True).verification.ok
    keys = set(s3_bucket.keys()) - {"in.keras"}
    stored = {key.removeprefix("out/"): s3_bucket.get(key) for key in keys}
    assert stored == contents(tmp_path / "disk")
