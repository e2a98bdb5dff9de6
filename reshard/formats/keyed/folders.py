"""A folder that is replaced as a whole, but never at the cost of someone's other files."""

from __future__ import annotations

from abc import abstractmethod

from reshard import storage
from reshard.errors import RefusedError, listing
from reshard.formats.destinations import FolderOutput
from reshard.formats.keyed.placing import KeyedOutput


class KeyedFolder(KeyedOutput, FolderOutput):
    @abstractmethod
    def owns(self, name: str) -> bool:
        """Whether a file, by its relative path, is one that a checkpoint of this format has."""

    def prepare(self) -> None:
        super().prepare()
        if foreign := [name for name in storage.walk(self.path) if not self.owns(name)]:
            raise RefusedError(
                f"Replacing {self.path} would delete {listing(foreign)}, which the checkpoint "
                "does not own. Move that away, or write to a new folder."
            )
