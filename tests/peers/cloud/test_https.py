"""Over HTTPS, as real S3 is reached, botocore frames and checksums bodies in another way."""

import boto3
import pytest
from fsspec.config import conf

import reshard
from tests.support import stores
from tests.support.values import assert_same


@pytest.mark.filterwarnings("ignore:Unverified HTTPS request")
def test_s3_over_https(job, source, tmp_path, monkeypatch):
    with stores.serve("s3", "--ssl") as port:
        for name, value in stores.environment("s3", port).items():
            monkeypatch.setenv(name, value.replace("http:", "https:"))
        # The server has just made up its certificate.
        monkeypatch.setitem(conf, "s3", {"client_kwargs": {"verify": False}})
        endpoint = f"https://127.0.0.1:{port}"
        boto3.client("s3", endpoint_url=endpoint, verify=False).create_bucket(Bucket="secure")
        reshard.convert(source[0], "s3://secure/ckpt", to="unsharded", memory="16MiB")
        reshard.convert("s3://secure/ckpt", tmp_path / "ckpt", like=source[0])
    assert_same(job.restore(tmp_path / "ckpt"), source[1])
