"""Publishes a checkpoint that is one file or one folder, in one atomic step."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections.abc import Mapping

from reshard import storage
from reshard.engine.journal import Journal
from reshard.errors import RefusedError, listing
from reshard.model.output import Checksums, Output, work_folder
from reshard.storage import local, mounts
from reshard.storage.base import FileInfo

_WORK_INSIDE = ".reshard"
# A folder with only these in it counts as empty. A new volume comes with lost+found.
_NO_CONTENT = (_WORK_INSIDE, "lost+found")


class FileOutput(Output):
    """A subclass sets `files` to one file at `draft`, which is then moved into place."""

    def __init__(self, path: str) -> None:
        if storage.is_folder(path):
            raise RefusedError(f"{path} is a folder, and this checkpoint is one file.")
        self.path = self.marker = path
        self.draft = f"{self.work}/draft"
        self.replaces = [path] if storage.stat(path) else []

    def discard(self) -> None:
        """Does nothing, since the draft is inside `work`."""

    def commit(self, checksums: Checksums) -> None:
        storage.store_for(self.path).move(self.draft, self.path)


class FolderOutput(Output):
    """A subclass sets `files` to paths below `draft`, and may add `metadata`.

    The draft is renamed into place, exchanged with the old checkpoint, or emptied into a folder
    that is already there. A bucket cannot rename a folder, so there `draft` is the folder itself.
    The marker, which must be one of the `metadata`, always arrives last.
    """

    def __init__(self, path: str, marker: str) -> None:
        if os.path.islink(path):
            path = os.path.realpath(path)
        if path == storage.bucket_of(path):
            raise RefusedError(f"{path} is a whole bucket. Name a folder in it.")
        if storage.stat(path):
            raise RefusedError(f"{path} is a file, and this checkpoint is a folder.")
        self.path, self.marker, self._marker_name = path, f"{path}/{marker}", marker
        self._in_place = not storage.store_for(path).renames_folders
        # Nothing can be moved into a volume from beside it, or made beside a folder like a home.
        self._work_is_inside = os.path.isdir(path) and (
            mounts.is_mount_point(path) or not os.access(os.path.dirname(path), os.W_OK)
        )
        self.draft = path if self._in_place else f"{self.work}/draft"
        self.replaces = [path] if self._entries() else []

    @property
    def work(self) -> str:
        return f"{self.path}/{_WORK_INSIDE}" if self._work_is_inside else work_folder(self.path)

    @abstractmethod
    def owns(self, name: str) -> bool:
        """Whether a file, by its relative path, is one that a checkpoint of this format has."""

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        """Small files by relative path, made once all of `files` are written."""
        return {}

    def prepare(self) -> None:
        self.require_only_own_files()
        fixed = self._in_place or self._work_is_inside
        if storage.stat(self.marker) and (fixed or not local.can_swap(self.work)):
            raise RefusedError(
                f"{self.path} cannot be replaced in one step on this storage, and a crash half-way "
                "would leave neither checkpoint. Write to a new folder."
            )

    def require_only_own_files(self) -> None:
        if not self._entries():
            return
        if not (storage.stat(self.marker) or self._holds_unfinished_run()):
            raise RefusedError(
                f"{self.path} holds files but no {self._marker_name}, so it is not a checkpoint "
                "to replace. Choose a new or empty folder."
            )
        if foreign := self._foreign_files():
            raise RefusedError(
                f"Replacing {self.path} would delete {listing(foreign)}, which the checkpoint "
                "does not own. Move that away, or write to a new folder."
            )

    def discard(self) -> None:
        entries = self._entries()
        unfinished = entries and not storage.stat(self.marker) and self._holds_unfinished_run()
        if unfinished and not self._foreign_files():
            store = storage.store_for(self.path)
            store.remove_files(f"{self.path}/{name}" for name in self._files_there())
            for name in (name for name, file in entries.items() if not file):
                store.remove(f"{self.path}/{name}")

    def commit(self, checksums: Checksums) -> None:
        metadata = self.metadata(checksums)
        for name in sorted(metadata, key=lambda name: name == self._marker_name):
            storage.put(f"{self.draft}/{name}", metadata[name])
        if self._in_place:
            return
        # Someone may have saved a file there during the run.
        self.require_only_own_files()
        store = storage.store_for(self.path)
        if storage.stat(self.marker):
            self._keep_access()
            local.swap(self.draft, self.path)
        elif storage.is_folder(self.path):
            for name in sorted(storage.children(self.draft), key=lambda n: n == self._marker_name):
                store.remove(f"{self.path}/{name}")  # An interrupted run may have moved it.
                store.move(f"{self.draft}/{name}", f"{self.path}/{name}")
        else:
            store.move(self.draft, self.path)

    def _entries(self) -> dict[str, FileInfo | None]:
        found = storage.children(self.path)
        return {name: file for name, file in found.items() if name not in _NO_CONTENT}

    def _files_there(self) -> list[str]:
        names = storage.walk(self.path) if storage.bucket_of(self.path) else local.walk(self.path)
        return [name for name in names if name.partition("/")[0] not in _NO_CONTENT]

    def _foreign_files(self) -> list[str]:
        ours = {file.path.removeprefix(f"{self.draft}/") for file in self.files}
        others = (name for name in self._files_there() if name not in ours)
        return [name for name in others if not (self.owns(name) or local.is_draft(name))]

    def _holds_unfinished_run(self) -> bool:
        if self._in_place:
            return storage.is_folder(f"{self.work}/journal")
        return Journal(self.work).was_publishing()

    def _keep_access(self) -> None:
        """Gives each file and folder of the draft the mode and owners of the one that it replaces.

        A new file takes those of the marker, and a new folder those of the checkpoint's folder.
        """
        for folder, _, files in os.walk(self.draft, topdown=False):
            old = self.path + folder.removeprefix(self.draft)
            for name in files:
                model = f"{old}/{name}" if os.path.isfile(f"{old}/{name}") else self.marker
                local.copy_access(model, f"{folder}/{name}")
            local.copy_access(old if os.path.isdir(old) else self.path, folder)
