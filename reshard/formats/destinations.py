"""Publishing for the formats whose checkpoint is one file, or one folder."""

from __future__ import annotations

import os
from collections.abc import Mapping

from reshard import storage
from reshard.errors import RefusedError
from reshard.model.output import Checksums, Output
from reshard.storage import local


class FileOutput(Output):
    """A subclass sets `files` to one file at `draft`, which is then moved into place."""

    def __init__(self, path: str) -> None:
        if storage.is_folder(path):
            raise RefusedError(f"{path} is a folder, and this checkpoint is one file.")
        self.path = self.marker = path
        self.draft = f"{self.work}/draft"
        self.replaces = [path] if storage.stat(path) else []

    def discard(self) -> None:
        """The draft is inside `work`."""

    def commit(self, checksums: Checksums) -> None:
        storage.store_for(self.path).move(self.draft, self.path)


class FolderOutput(Output):
    """A subclass sets `files` to paths below `draft`, and may add `metadata`.

    A local folder is renamed into place. An object store cannot rename one, so there `draft` is
    the folder itself and the marker, which must be one of the `metadata`, is put last.
    """

    def __init__(self, path: str, marker: str) -> None:
        self._in_place = not storage.store_for(path).renames_folders
        if not self._in_place and os.path.islink(path):
            path = os.path.realpath(path)
        if path == storage.bucket_of(path):
            raise RefusedError(f"{path} is a whole bucket. Name a folder in it.")
        if storage.stat(path):
            raise RefusedError(f"{path} is a file, and this checkpoint is a folder.")
        self.path, self.marker, self._marker_name = path, f"{path}/{marker}", marker
        self.draft = path if self._in_place else f"{self.work}/draft"
        self.replaces = [path] if storage.children(path) else []

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        """Small files by relative path, made once all of `files` are written."""
        return {}

    def prepare(self) -> None:
        if not self.replaces:
            return
        whole = storage.stat(self.marker) is not None
        ours = self._in_place and storage.is_folder(f"{self.work}/journal")
        if not (whole or ours):
            raise RefusedError(
                f"{self.path} holds files but no {self._marker_name}, so it is not a checkpoint "
                "to replace. Choose a new or empty folder."
            )
        if whole and (self._in_place or not self._can_swap()):
            raise RefusedError(
                f"{self.path} cannot be replaced in one step on this storage, and a crash half-way "
                "would leave neither checkpoint. Write to a new folder."
            )

    def _can_swap(self) -> bool:
        from reshard.storage.swap import can_swap

        return can_swap(self.work)

    def discard(self) -> None:
        if self._in_place and not storage.stat(self.marker):
            storage.remove(self.path)

    def commit(self, checksums: Checksums) -> None:
        metadata = self.metadata(checksums)
        for name in sorted(metadata, key=lambda name: name == self._marker_name):
            storage.put(f"{self.draft}/{name}", metadata[name])
        if self._in_place:
            return
        if self.replaces:
            from reshard.storage.swap import swap

            swap(self.draft, self.path)
        else:
            local.LocalStore().move(self.draft, self.path)
