"""A folder that holds tensors by their keys."""

from reshard.containers.destinations import FolderOutput
from reshard.formats.keyed.placing import KeyedOutput


class KeyedFolder(KeyedOutput, FolderOutput):
    pass
