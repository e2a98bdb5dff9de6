"""An S3 directory bucket lists only prefixes that end in a slash. A proxy imitates that rule."""

import re

import numpy as np
import pytest

import reshard
from reshard import storage
from tests.support.formats import WRITERS, published

pytestmark = pytest.mark.parametrize("bucket", ["s3"], indirect=True)


@pytest.fixture(autouse=True)
def _lists_only_folders(proxy):
    refused = proxy.fail(lambda r: re.search(r"[?&]prefix=[^&]*[^/&](&|$)", r.path), 400, 1 << 30)
    yield
    assert refused == []


def stop_at_the_end(done, total):
    if done == total:
        raise KeyboardInterrupt


@pytest.mark.parametrize("writer", ["tf", "orbax", "safetensors", "npy"])
def test_a_run_resumes_and_cleans_up(steps, bucket, tmp_path, writer):
    name, flags = WRITERS[writer]
    url = f"{bucket.url}/run/{name}"
    with pytest.raises(KeyboardInterrupt):
        reshard.convert(steps[1], url, progress=stop_at_the_end, **flags)
    assert reshard.convert(steps[1], url, resume=True, **flags).bytes_reused
    assert [key for key in bucket.keys("run/") if ".reshard" in key] == []
    reshard.convert(steps[1], tmp_path / name, **flags)
    np.testing.assert_equal(published(url), published(tmp_path / name))


def test_only_what_is_named_is_removed(bucket):
    for key in ("run/a", "run/a/inner", "run/ab", "run/b/inner"):
        bucket.put(key, b"1")
    storage.remove(f"{bucket.url}/run/a")
    assert bucket.keys() == ["run/ab", "run/b/inner"]


@pytest.mark.parametrize("folder", ["", "run/"])
def test_the_uploads_of_a_killed_run_are_aborted(bucket, folder):
    for name in ("data-0", "data-1", "data-of-another-run"):
        bucket.begin_upload(folder + name)
    urls = [f"{bucket.url}/{folder}data-{number}" for number in range(2)]
    storage.store_for(bucket.url).abort_uploads(urls)
    assert bucket.open_uploads() == [f"{folder}data-of-another-run"]
