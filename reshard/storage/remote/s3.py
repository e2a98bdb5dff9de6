"""S3, and stores that speak its protocol, through s3fs."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Collection, Iterator
from typing import Any

from reshard.errors import import_extra
from reshard.storage.base import FileInfo
from reshard.storage.remote.client import (
    CONNECTIONS,
    Body,
    Client,
    Fault,
    Listing,
    Session,
    concurrently,
    receive,
    split,
)
from reshard.units import MIB

# One request copies at most 5 GiB.
COPY_PART_BYTES = 1024 * MIB
_PASSING_CODES = ("RequestTimeout", "BadDigest", "XAmzContentSHA256Mismatch", "InternalError")


class S3Client(Client):
    credentials_advice = (
        "Check the bucket's permissions, and set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
        "AWS_SECRET_ACCESS_KEY."
    )

    def __init__(self) -> None:
        system = import_extra("s3fs", "s3", "An s3:// path").S3FileSystem(skip_instance_cache=True)
        # The retries of botocore and of s3fs would multiply with ours.
        system.retries = 1
        system.config_kwargs = {
            "retries": {"total_max_attempts": 1},
            "max_pool_connections": CONNECTIONS,
            "read_timeout": 60,
            **system.config_kwargs,
        }
        self._system = system
        super().__init__(system.loop)

    async def call(self, method: str, url: str, **parameters: Any) -> Any:
        bucket, key = split(url)
        with _as_fault():
            # s3fs leaves out the parameters that a method does not take.
            return await self._system._call_s3(method, Bucket=bucket, Key=key, **parameters)

    async def stat(self, url: str) -> FileInfo:
        head = await self.call("head_object", url)
        return FileInfo(head["ContentLength"], head.get("ETag", ""))

    async def list_page(
        self, prefix: str, deep: bool, token: str | None, most: int
    ) -> tuple[Listing, str | None]:
        query = {"Prefix": split(prefix)[1], "MaxKeys": most}
        query |= {} if deep else {"Delimiter": "/"}
        query |= {"ContinuationToken": token} if token else {}
        page = await self.call("list_objects_v2", prefix, **query)
        found: Listing = {item["Prefix"]: None for item in page.get("CommonPrefixes", ())}
        for item in page.get("Contents", ()):
            found[item["Key"]] = FileInfo(item["Size"], item.get("ETag", ""))
        return found, page.get("NextContinuationToken")

    async def get(self, url: str, offset: int, buffer: memoryview) -> None:
        wanted = f"bytes={offset}-{offset + len(buffer) - 1}"
        answer = await self.call("get_object", url, Range=wanted)
        status, body = answer["ResponseMetadata"]["HTTPStatusCode"], answer["Body"]

        async def read(size: int) -> Any:
            with _as_fault():
                return await body.read(size)

        with contextlib.closing(body):
            await receive(url, offset, buffer, status, read)

    async def put(self, url: str, data: memoryview) -> None:
        await self.call("put_object", url, Body=Body(data) if data else b"")

    async def delete(self, url: str) -> None:
        await self.call("delete_object", url)

    async def begin(self, url: str, size: int) -> _Multipart:
        return _Multipart(self, url, (await self.call("create_multipart_upload", url))["UploadId"])

    async def copy(self, url: str, new_url: str) -> None:
        request = functools.partial(self.request, "copy to", new_url)
        source = dict(zip(("Bucket", "Key"), split(url), strict=True))
        size = (await self.request("read", url, lambda: self.stat(url))).size
        if size <= COPY_PART_BYTES:
            await request(lambda: self.call("copy_object", new_url, CopySource=source))
            return
        upload = await self.request("write", new_url, lambda: self.begin(new_url, size))
        starts = range(0, size, COPY_PART_BYTES)
        try:
            await concurrently(
                request(functools.partial(upload.copy, source, start, size)) for start in starts
            )
            await request(upload.complete)
        except BaseException:
            with contextlib.suppress(Fault):
                await upload.abort()
            raise

    async def unfinished(self, urls: Collection[str]) -> list[Session]:
        common = os.path.commonprefix(list(urls))  # noqa: RUF071 - a prefix of keys is no folder
        by_key = {split(url)[1]: url for url in urls}
        found: list[Session] = []
        query = {"Prefix": split(common)[1]}
        while True:
            page = await self.call("list_multipart_uploads", common, **query)
            ours = [upload for upload in page.get("Uploads", ()) if upload["Key"] in by_key]
            found += [_Multipart(self, by_key[item["Key"]], item["UploadId"]) for item in ours]
            if not page.get("IsTruncated"):
                return found
            query |= {name: page[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker")}


class _Multipart(Session):
    def __init__(self, client: S3Client, url: str, upload_id: str) -> None:
        self._call = functools.partial(client.call, url=url, UploadId=upload_id)
        self._tags: dict[int, str] = {}
        """By the offset of each part."""

    async def send(self, offset: int, data: memoryview, last: bool) -> None:
        if offset not in self._tags:
            part = await self._call("upload_part", PartNumber=len(self._tags) + 1, Body=Body(data))
            self._tags[offset] = part["ETag"]
        if last:
            await self.complete()

    async def copy(self, source: dict[str, str], start: int, size: int) -> None:
        part = await self._call(
            "upload_part_copy",
            PartNumber=start // COPY_PART_BYTES + 1,
            CopySource=source,
            CopySourceRange=f"bytes={start}-{min(start + COPY_PART_BYTES, size) - 1}",
        )
        self._tags[start] = part["CopyPartResult"]["ETag"]

    async def complete(self) -> None:
        tags = [tag for _, tag in sorted(self._tags.items())]
        parts = [{"PartNumber": number, "ETag": tag} for number, tag in enumerate(tags, 1)]
        await self._call("complete_multipart_upload", MultipartUpload={"Parts": parts})

    async def abort(self) -> None:
        await self._call("abort_multipart_upload")


@contextlib.contextmanager
def _as_fault() -> Iterator[None]:
    import aiohttp
    from botocore import exceptions, parsers

    broken = (
        OSError,
        aiohttp.ClientError,
        exceptions.ConnectionError,
        exceptions.HTTPClientError,
        exceptions.IncompleteReadError,
        parsers.ResponseParserError,
    )
    try:
        yield
    except (*broken, exceptions.BotoCoreError, ValueError) as error:
        # s3fs turns the store's refusals into OSErrors.
        if isinstance(error.__cause__, exceptions.ClientError):
            answer = error.__cause__.response
            status, code = answer["ResponseMetadata"]["HTTPStatusCode"], answer["Error"].get("Code")
            raise Fault(f"HTTP {status}, {error}", status, code in _PASSING_CODES) from error
        if isinstance(error, broken):
            raise Fault(str(error) or type(error).__name__) from error
        unsigned = isinstance(error, exceptions.NoCredentialsError)
        raise Fault(str(error), 401 if unsigned else 400) from error
