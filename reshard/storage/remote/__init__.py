"""Object stores, through their makers' own clients. A folder is a common prefix of keys."""

from __future__ import annotations

import contextlib
import importlib
import os
import threading
from collections.abc import Collection, Iterable, Mapping

from reshard.errors import RefusedError, import_extra
from reshard.storage import interruption, stat_cache
from reshard.storage.base import FileInfo, RangeReader, RangeWriter, Span, Store, Upload
from reshard.storage.remote.client import Listing, RequestError, StoreClient, split
from reshard.storage.remote.reading import ObjectReader
from reshard.storage.remote.uploading import ObjectWriter

# Each scheme's module here, which is also the name of its extra, and the library that it needs.
_GCS, _S3 = ("gcs", "google.cloud.storage"), ("s3", "boto3")
_SCHEMES = {"gs": _GCS, "gcs": _GCS, "s3": _S3, "s3a": _S3}
_SETTINGS = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR_")
PAGE_ITEMS = 1000


class RemoteStore(Store):
    seekable = renames_folders = False
    distant = True

    def __init__(self, scheme: str) -> None:
        if scheme not in _SCHEMES:
            raise RefusedError(
                f"{scheme}:// is not a known kind of storage. Use gs://, s3:// or a local path."
            )
        self._scheme = scheme
        self._connecting = threading.Lock()
        self._connected: tuple[object, StoreClient] | None = None

    @property
    def _client(self) -> StoreClient:
        """The client. It is made anew after a fork, or a change of endpoint or credentials."""
        settings = os.getpid(), {n: os.getenv(n) for n in os.environ if n.startswith(_SETTINGS)}
        with self._connecting:
            if not self._connected or self._connected[0] != settings:
                extra, library = _SCHEMES[self._scheme]
                for needed in (library, "fsspec"):
                    import_extra(needed, extra, f"A path in {self._scheme}://")
                self._connected = settings, importlib.import_module(f"{__name__}.{extra}").connect()
            return self._connected[1]

    def stat(self, path: str) -> FileInfo | None:
        client, files = self._client, stat_cache.current().files
        if not split(path)[1] or stat_cache.current().is_absent(path):
            return None
        if path not in files:
            files[path] = client.request("find", path, lambda: client.stat(path))
        return files[path]

    def is_folder(self, path: str) -> bool:
        if stat_cache.current().is_absent(path):
            return False
        return bool(self._list(f"{path}/", deep=False, stop_at_first=True)) or not split(path)[1]

    def children(self, folder: str) -> Listing:
        folder, known = folder.rstrip("/"), stat_cache.current()
        if folder not in known.folders:
            found = {} if known.is_absent(folder) else self._list(f"{folder}/", deep=False)
            skip = len(split(f"{folder}/")[1])
            # Where a file and a folder share a name, this order lets the file win.
            named = {key[skip:].removesuffix("/"): found[key] for key in sorted(found)[::-1]}
            # Consoles and mounts leave an empty object with the name of the folder itself.
            known.add_listing(folder, {name: named[name] for name in sorted(named) if name})
        return dict(known.folders[folder])

    def _list(self, prefix: str, deep: bool, stop_at_first: bool = False) -> Listing:
        client, most = self._client, 1 if stop_at_first else PAGE_ITEMS
        found: Listing = {}
        token = None
        while True:
            page, token = client.request(
                "list",
                prefix,
                lambda: client.list_page(prefix, deep, token, most),  # noqa: B023
            )
            found |= page
            if not token or (found and stop_at_first):
                return found

    def put(self, path: str, data: bytes) -> None:
        client = self._client
        stat_cache.current().forget()
        client.request("write", path, lambda: client.put(path, data))

    def remove(self, path: str) -> None:
        if not stat_cache.current().is_absent(path):
            # An S3 directory bucket lists only prefixes that end in a slash.
            keys = self._list(f"{path}/", deep=True)
            paths = [f"{self._scheme}://{split(path)[0]}/{key}" for key in keys]
            self.remove_files([*paths, path] if self.stat(path) else paths)

    def remove_files(self, paths: Iterable[str]) -> None:
        client = self._client
        if doomed := list(paths):
            stat_cache.current().forget()
            interruption.run_each(
                lambda path: client.request("remove", path, lambda: client.delete(path)), doomed
            )

    def move(self, path: str, new_path: str) -> None:
        client = self._client
        client.request("copy to", new_path, lambda: client.copy(path, new_path))
        self.remove_files([path])

    def abort_uploads(self, paths: Collection[str]) -> None:
        client = self._client
        # This takes a permission that a conversion does not otherwise need.
        with contextlib.suppress(RequestError):
            if paths:
                client.request("clean up", min(paths), lambda: client.abort_uploads(paths))

    def reader(self, foreseen: Iterable[Span] = (), window_bytes: int = 0) -> RangeReader:
        return ObjectReader(self._client, foreseen, window_bytes)

    def writer(self, uploads: Mapping[str, Upload]) -> RangeWriter:
        return ObjectWriter(self._client, uploads)
