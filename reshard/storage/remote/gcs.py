"""Cloud Storage. gcsfs supplies the credentials, the endpoint and the HTTP session.

The requests are our own, because its calls hold a response twice in memory, retry a wrong endpoint
for half a minute, and take a `#` or `?` in a name for a generation.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote

from fastcrc import crc32

from reshard.errors import StorageError, import_extra
from reshard.storage.base import FileInfo
from reshard.storage.remote.client import Body, Client, Fault, Listing, Session, receive, split

_INCOMPLETE = 308
# Emulators that speak HTTP/1.0 queue five connections, and stall any more for seconds.
_SIMPLE_SERVER_CONNECTIONS = 4


class GcsClient(Client):
    credentials_advice = (
        "Check the bucket's permissions, and sign in with `gcloud auth application-default login` "
        "or set GOOGLE_APPLICATION_CREDENTIALS."
    )

    def __init__(self) -> None:
        # The class that gcsfs exports would first ask Google for each bucket's type, over gRPC.
        system = import_extra("gcsfs.core", "gcs", "A gs:// path").GCSFileSystem
        import aiohttp
        from fsspec.config import apply_config
        from gcsfs.retry import HttpError, NonRetryableError
        from google.auth.exceptions import GoogleAuthError

        self._broken = (aiohttp.ClientError, OSError)
        self._unauthorized = (GoogleAuthError, HttpError, NonRetryableError)
        self._timeout = aiohttp.ClientTimeout(sock_connect=15, sock_read=60)
        options = apply_config(system, {})
        emulated = os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default")
        if emulated and not os.environ.get("GOOGLE_APPLICATION_CREDENTIALS"):
            # As Google's own client does. Otherwise gcsfs looks for a metadata server.
            options.setdefault("token", "anon")
        try:
            self._system = system(**options, skip_instance_cache=True)
        except (*self._unauthorized, OSError, ValueError) as error:
            raise StorageError(f"Cannot load Google credentials: {error}") from error
        self._endpoint = self._system.base.removesuffix("/storage/v1/")
        super().__init__(self._system.loop)

    def _object(self, url: str, api: str = "") -> str:
        bucket, key = (quote(part, safe="") for part in split(url))
        return f"{self._endpoint}{api}/storage/v1/b/{bucket}/o/{key}"

    def _bucket(self, url: str, api: str = "") -> str:
        return self._object(url, api).rpartition("/")[0]

    @contextlib.asynccontextmanager
    async def call(
        self,
        method: str,
        address: str,
        headers: Mapping[str, str] | None = None,
        data: memoryview | None = None,
        **query: object,
    ) -> AsyncIterator[Any]:
        sent = dict(headers or {})
        if data is not None:
            sent |= {"Content-Length": str(len(data)), "Content-Type": "application/octet-stream"}
        elif method == "POST":
            sent["Content-Type"] = "application/json"
        try:
            self._system.credentials.apply(sent)
            session = await self._system._set_session()
            async with session.request(
                method,
                address,
                params=self._system._get_params(query),
                headers=sent,
                data=Body(data) if data else None,
                timeout=self._timeout,
                allow_redirects=method == "GET",
            ) as response:
                if response.version < (1, 1):
                    self._limit_connections(_SIMPLE_SERVER_CONNECTIONS)
                if response.status >= 400:
                    raise _refusal(response.status, await response.read())
                yield response
        except self._unauthorized as error:
            raise Fault(str(error), 401, passing=self._has_answered) from error
        except self._broken as error:
            raise Fault(str(error) or type(error).__name__) from error

    async def _ask(self, method: str, address: str, **options: Any) -> Any:
        async with self.call(method, address, **options) as response:
            return await _json(response)

    async def stat(self, url: str) -> FileInfo:
        return _info(await self._ask("GET", self._object(url)))

    async def list_page(
        self, prefix: str, deep: bool, token: str | None, most: int
    ) -> tuple[Listing, str | None]:
        page = await self._ask(
            "GET",
            self._bucket(prefix),
            prefix=split(prefix)[1] or None,
            delimiter=None if deep else "/",
            pageToken=token,
            maxResults=most,
            fields="items(name,size,generation),prefixes,nextPageToken",
        )
        found: Listing = dict.fromkeys(page.get("prefixes", ()))
        found |= {item["name"]: _info(item) for item in page.get("items", ())}
        return found, page.get("nextPageToken")

    async def get(self, url: str, offset: int, buffer: memoryview) -> None:
        wanted = {"Range": f"bytes={offset}-{offset + len(buffer) - 1}"}
        async with self.call("GET", self._object(url, "/download"), wanted, alt="media") as answer:
            await receive(url, offset, buffer, answer.status, answer.content.read)

    async def put(self, url: str, data: memoryview) -> None:
        if not data:
            # Some emulators fail on a plain upload with no body.
            return await (await self.begin(url, 0)).send(0, data, last=True)
        digest = _digest(crc32.iscsi(data))
        address, headers = self._bucket(url, "/upload"), {"X-Goog-Hash": f"crc32c={digest}"}
        query = {"uploadType": "media", "name": split(url)[1]}
        stored = await self._ask("POST", address, headers=headers, data=data, **query)
        return _require_digest(stored, digest, passing=True)

    async def delete(self, url: str) -> None:
        async with self.call("DELETE", self._object(url)):
            pass

    async def begin(self, url: str, size: int) -> Session:
        address, headers = self._bucket(url, "/upload"), {"X-Upload-Content-Length": str(size)}
        query: dict[str, Any] = {"uploadType": "resumable", "name": split(url)[1]}
        async with self.call("POST", address, headers, **query) as response:
            return _Resumable(self, response.headers["Location"], size)

    async def copy(self, url: str, new_url: str) -> None:
        target = self._object(new_url).removeprefix(f"{self._endpoint}/storage/v1")
        address = f"{self._object(url)}/rewriteTo{target}"
        progress: dict[str, Any] = {}

        async def advance() -> None:
            token = progress.get("rewriteToken")
            progress.update(await self._ask("POST", address, rewriteToken=token))

        while not progress.get("done"):
            await self.request("copy to", new_url, advance)


class _Resumable(Session):
    def __init__(self, client: GcsClient, address: str, size: int) -> None:
        self._client, self._address, self._size = client, address, size
        self._crc = 0

    async def send(self, offset: int, data: memoryview, last: bool) -> None:
        crc, end = crc32.iscsi(data, self._crc), offset + len(data) - 1
        headers = {"Content-Range": f"bytes {f'{offset}-{end}' if data else '*'}/{self._size}"}
        if last:
            headers["X-Goog-Hash"] = f"crc32c={_digest(crc)}"
        async with self._client.call("PUT", self._address, headers, data) as response:
            if last and response.status != _INCOMPLETE:
                _require_digest(await _json(response), _digest(crc), passing=False)
            elif last or response.headers.get("Range") != f"bytes=0-{end}":
                # The store skips the bytes that it has when the part comes again.
                raise Fault("the store kept only some of a part")
        self._crc = crc

    async def abort(self) -> None:
        async with self._client.call("DELETE", self._address):
            pass


def _info(resource: Mapping[str, Any]) -> FileInfo:
    return FileInfo(int(resource["size"]), str(resource["generation"]))


def _digest(crc: int) -> str:
    return base64.b64encode(crc.to_bytes(4, "big")).decode()


def _require_digest(stored: Mapping[str, Any], digest: str, passing: bool) -> None:
    if stored.get("crc32c", digest) != digest:
        raise Fault("the store received other bytes than were sent", 400, passing)


async def _json(response: Any) -> Any:
    try:
        return json.loads(await response.read())
    except ValueError as error:
        raise Fault("the endpoint does not answer as Cloud Storage", response.status) from error


def _refusal(status: int, body: bytes) -> Fault:
    try:
        return Fault(f"HTTP {status}, {json.loads(body)['error']['message']}", status)
    except (ValueError, KeyError, TypeError):
        return Fault(f"HTTP {status}", status)
