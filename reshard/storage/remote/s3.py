"""S3, and stores that speak its protocol, through boto3."""

from __future__ import annotations

import functools
import mmap
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any

import boto3
import botocore
import fsspec.config
import urllib3
from boto3.s3.transfer import TransferConfig
from botocore import exceptions, parsers
from botocore.config import Config

from reshard.errors import StorageError
from reshard.storage import retry
from reshard.storage.base import FileInfo, Upload
from reshard.storage.remote.client import CONNECTIONS, Listing, RequestError, StoreClient, split
from reshard.units import MIB

# One request copies at most 5 GiB.
COPY_PART_BYTES = 1024 * MIB
_TRANSIENT_CODES = ("RequestTimeout", "BadDigest", "XAmzContentSHA256Mismatch", "InternalError")
_NO_ANSWER = (
    OSError,
    urllib3.exceptions.HTTPError,
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    parsers.ResponseParserError,
)
# fsspec's names for boto3's arguments.
_ARGUMENTS = {
    "key": "aws_access_key_id",
    "secret": "aws_secret_access_key",
    "token": "aws_session_token",
    "endpoint_url": "endpoint_url",
}


def connect() -> StoreClient:
    try:
        return S3Client(fsspec.config.conf.get("s3", {}))
    except (exceptions.BotoCoreError, ValueError) as error:
        raise StorageError(f"Cannot load the AWS settings: {error}") from error


class S3Client(StoreClient):
    credentials_advice = (
        "Check the bucket's permissions, and set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
        "AWS_SECRET_ACCESS_KEY."
    )

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        config = dict(zip(("connect_timeout", "read_timeout"), retry.timeouts(), strict=True))
        config |= {"max_pool_connections": CONNECTIONS, **settings.get("config_kwargs", {})}
        switches = {name for name, value in settings.items() if str(value).lower() == "true"}
        if "anon" in switches:
            config["signature_version"] = botocore.UNSIGNED
        arguments = {new: settings[old] for old, new in _ARGUMENTS.items() if old in settings}
        arguments |= settings.get("client_kwargs", {})
        extra = {"RequestPayer": "requester"} if "requester_pays" in switches else {}
        extra |= settings.get("s3_additional_kwargs", {})
        session = boto3.Session(profile_name=settings.get("profile"))

        def add_extra(params: dict[str, Any], model: Any, **_: object) -> None:
            params.update({n: extra[n] for n in extra if n in model.input_shape.members})

        def client(attempts: int) -> Any:
            retries = {"retries": {"mode": "standard", "total_max_attempts": attempts}}
            return session.client("s3", config=Config(**retries | config), **arguments)

        session.events.register("provide-client-params.s3.*", add_extra)
        # A copy takes many requests, and only boto3 can repeat just the one that failed.
        self._s3, self._copier = client(attempts=1), client(attempts=10)

    def stat(self, url: str) -> FileInfo:
        head = self._s3.head_object(**_location(url))
        return FileInfo(head["ContentLength"], head.get("ETag", ""))

    def list_page(self, prefix: str, deep: bool, token: Any, most: int) -> tuple[Listing, Any]:
        bucket, key = split(prefix)
        query = {} if deep else {"Delimiter": "/"}
        query |= {"ContinuationToken": token} if token else {}
        page = self._s3.list_objects_v2(Bucket=bucket, Prefix=key, MaxKeys=most, **query)
        found: Listing = {item["Prefix"]: None for item in page.get("CommonPrefixes", ())}
        for item in page.get("Contents", ()):
            found[item["Key"]] = FileInfo(item["Size"], item.get("ETag", ""))
        return found, page.get("NextContinuationToken")

    def get(self, url: str, offset: int, size: int, file: Any) -> None:
        body = self._s3.get_object(**_location(url), Range=f"bytes={offset}-{offset + size - 1}")[
            "Body"
        ]
        shutil.copyfileobj(body, file)

    def put(self, url: str, data: bytes) -> None:
        self._s3.put_object(**_location(url), Body=data)

    def delete(self, url: str) -> None:
        self._s3.delete_object(**_location(url))

    def copy(self, url: str, new_url: str) -> None:
        parts = TransferConfig(COPY_PART_BYTES, multipart_chunksize=COPY_PART_BYTES)
        self._copier.copy(_location(url), **_location(new_url), Config=parts)

    def upload(self, url: str, upload: Upload, parts: Iterator[mmap.mmap], undo: ExitStack) -> None:
        def call(action: str, method: Any, **arguments: Any) -> Any:
            def once() -> Any:
                if "Body" in arguments:
                    arguments["Body"].seek(0)
                return method(**_location(url), **arguments)

            return self.request(action, url, once)

        if upload.size <= upload.part_bytes:
            with next(parts) as part:
                call("write", self._s3.put_object, Body=part)
            return
        upload_id = call("write", self._s3.create_multipart_upload)["UploadId"]
        send = functools.partial(call, "upload", UploadId=upload_id)
        undo.callback(send, self._s3.abort_multipart_upload)
        sent = []
        for number, part in enumerate(parts, 1):
            with part:
                tag = send(self._s3.upload_part, PartNumber=number, Body=part)["ETag"]
            sent.append({"PartNumber": number, "ETag": tag})
        send(self._s3.complete_multipart_upload, MultipartUpload={"Parts": sent})
        undo.pop_all()

    def abort_uploads(self, urls: Collection[str]) -> None:
        keys = {split(url)[1] for url in urls}
        bucket, shared = split(os.path.commonprefix(list(urls)))  # noqa: RUF071 - keys, not paths
        # A directory bucket lists only prefixes that end in a slash.
        prefix = shared[: shared.rfind("/") + 1]
        pages = self._s3.get_paginator("list_multipart_uploads")
        for page in pages.paginate(Bucket=bucket, Prefix=prefix):
            for found in page.get("Uploads", ()):
                if found["Key"] in keys:
                    named = {"Key": found["Key"], "UploadId": found["UploadId"]}
                    self._s3.abort_multipart_upload(Bucket=bucket, **named)

    def translate(self, error: Exception) -> RequestError | None:
        if isinstance(error, exceptions.ClientError):
            status = error.response["ResponseMetadata"]["HTTPStatusCode"]
            transient = error.response["Error"].get("Code") in _TRANSIENT_CODES
            return RequestError(f"HTTP {status}, {error}", status, transient)
        if isinstance(error, _NO_ANSWER):
            return RequestError(str(error))
        if isinstance(error, exceptions.BotoCoreError):
            unsigned = isinstance(error, exceptions.NoCredentialsError)
            return RequestError(str(error), 401 if unsigned else 400)
        return None


def _location(url: str) -> dict[str, str]:
    bucket, key = split(url)
    return {"Bucket": bucket, "Key": key}
