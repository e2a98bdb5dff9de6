"""Object stores: gs:// through gcsfs and s3:// through s3fs. A folder is a common prefix."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Mapping

from reshard.errors import RefusedError
from reshard.storage import stat_cache
from reshard.storage.base import FileInfo, RangeReader, RangeWriter, Store, Upload
from reshard.storage.remote.client import Client, Fault, Listing, concurrently, split
from reshard.storage.remote.gcs import GcsClient
from reshard.storage.remote.reading import ObjectReader, Span
from reshard.storage.remote.s3 import S3Client
from reshard.storage.remote.uploading import ObjectWriter

_CLIENTS: dict[str, Callable[[], Client]] = {
    "gs": GcsClient,
    "gcs": GcsClient,
    "s3": S3Client,
    "s3a": S3Client,
}
_SETTINGS = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR_")
PAGE_ITEMS = 1000


class RemoteStore(Store):
    seekable = renames_folders = False
    distant = True

    def __init__(self, scheme: str) -> None:
        if scheme not in _CLIENTS:
            raise RefusedError(
                f"{scheme}:// is not a known kind of storage. Use gs://, s3:// or a local path."
            )
        self._scheme = scheme
        self._connecting = threading.Lock()
        self._connected: tuple[object, Client] | None = None

    @property
    def _client(self) -> Client:
        """A new one after a fork, or once the endpoint or the credentials have been changed."""
        settings = os.getpid(), {n: os.getenv(n) for n in os.environ if n.startswith(_SETTINGS)}
        with self._connecting:
            if not self._connected or self._connected[0] != settings:
                self._connected = settings, _CLIENTS[self._scheme]()
            return self._connected[1]

    def stat(self, path: str) -> FileInfo | None:
        known = stat_cache.answers()
        if not split(path)[1] or known.is_absent(path):
            return None
        siblings, name = known.siblings(path)
        if siblings is not None:
            return siblings[name]
        if path not in known.files:
            known.files[path] = self._stat(path)
        return known.files[path]

    def _stat(self, path: str) -> FileInfo | None:
        client = self._client
        try:
            return client.run(lambda: client.request("read", path, lambda: client.stat(path)))
        except Fault as fault:
            if fault.status != 404:
                raise
        return None

    def is_folder(self, path: str) -> bool:
        if stat_cache.answers().is_absent(path):
            return False
        return bool(self._list(f"{path}/", deep=False, any_will_do=True)) or not split(path)[1]

    def children(self, folder: str) -> dict[str, FileInfo | None]:
        folder, known = folder.rstrip("/"), stat_cache.answers()
        if folder not in known.folders:
            known.folders[folder] = {} if known.is_absent(folder) else self._children(f"{folder}/")
        return dict(known.folders[folder])

    def _children(self, prefix: str) -> dict[str, FileInfo | None]:
        skip, found = len(split(prefix)[1]), self._list(prefix, deep=False)
        # Consoles and mounts leave an empty object with the name of the folder itself.
        named = {key[skip:].removesuffix("/"): found[key] for key in sorted(found, reverse=True)}
        return {name: named[name] for name in sorted(named) if name}

    def _list(self, prefix: str, deep: bool, any_will_do: bool = False) -> Listing:
        client, most = self._client, 1 if any_will_do else PAGE_ITEMS
        found: Listing = {}
        token = None
        while True:
            once = functools.partial(client.list_page, prefix, deep, token, most)
            page, token = client.run(functools.partial(client.request, "list", prefix, once))
            found |= page
            if not token or (found and any_will_do):
                return found

    def put(self, path: str, data: bytes) -> None:
        client, view = self._client, memoryview(data)
        stat_cache.answers().forget()
        client.run(lambda: client.request("write", path, lambda: client.put(path, view)))

    def remove(self, path: str) -> None:
        if stat_cache.answers().is_absent(path):
            return
        bucket, key = split(path)
        keys = [k for k in self._list(path, deep=True) if k == key or k.startswith(f"{key}/")]
        self.remove_files(f"{self._scheme}://{bucket}/{key}" for key in keys)

    def remove_files(self, paths: Iterable[str]) -> None:
        client = self._client
        if doomed := list(paths):
            stat_cache.answers().forget()
            client.run(lambda: concurrently(_delete(client, path) for path in doomed))

    def move(self, path: str, new_path: str) -> None:
        client = self._client
        client.run(lambda: client.copy(path, new_path))
        self.remove_files([path])

    def abort_uploads(self, paths: Collection[str]) -> None:
        client = self._client

        async def abort() -> None:
            await concurrently(session.abort() for session in await client.unfinished(paths))

        # It takes a permission that a conversion does not otherwise need.
        with contextlib.suppress(Fault):
            if paths:
                client.run(abort)

    def reader(self, foreseen: Iterable[Span] = (), window_bytes: int = 0) -> RangeReader:
        return ObjectReader(self._client, foreseen, window_bytes)

    def writer(self, uploads: Mapping[str, Upload]) -> RangeWriter:
        return ObjectWriter(self._client, uploads)


async def _delete(client: Client, path: str) -> None:
    try:
        await client.request("remove", path, lambda: client.delete(path))
    except Fault as fault:
        if fault.status != 404:
            raise
