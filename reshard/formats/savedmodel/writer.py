"""Writes a copy of a SavedModel in which the tables hold new values."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import farmhash
from google.protobuf.message import DecodeError

from reshard import storage
from reshard.containers.bundle import paths
from reshard.containers.bundle.data_files import DataFiles
from reshard.containers.destinations import FolderOutput
from reshard.errors import DamagedError, RefusedError, listing
from reshard.model.output import Checksums, Copy, OutputFile, WriteRequest
from reshard.model.target import Matrix
from reshard.model.tensor import Extent
from reshard.protos.fingerprint_pb2 import Fingerprint

_VARIABLES = "variables/variables"
_FINGERPRINT = "fingerprint.pb"
_FOLDERS = ("variables", "assets", "assets.extra", "debug")
_ENTRIES = (*paths.SAVED_MODEL_FILES, _FINGERPRINT, "keras_metadata.pb", *_FOLDERS)


class SavedModelOutput(FolderOutput):
    def __init__(self, request: WriteRequest) -> None:
        self._old, self._program = _old_model(request)
        super().__init__(request.destination, self._program)
        if f"{storage.canonical(self.path)}/".startswith(f"{storage.canonical(self._old)}/"):
            raise RefusedError(
                f"{self.path} is part of {self._old}, which is being read. Choose a folder beside "
                "it."
            )
        changes = _SameKeys(request)
        self.table_keys, self.matrix_keys = changes.table_keys, list(changes.keys.values())
        self._data = DataFiles(f"{self.draft}/{_VARIABLES}", changes, request)
        found = storage.walk(self._old)
        self._fingerprint = _read_fingerprint(self._old) if _FINGERPRINT in found else None
        copies = [
            OutputFile(f"{self.draft}/{name}", [Copy(Extent(f"{self._old}/{name}", 0, info.size))])
            for name, info in found.items()
            if name not in (self._program, _FINGERPRINT) and not name.startswith(f"{_VARIABLES}.")
        ]
        self.files = [*self._data.files, *copies]
        self._copied = set(found)
        request.remarks.assumptions.append(
            f"The model still turns its inputs into ids as {self._old} does, with the same "
            "vocabulary files (--into)."
        )
        if mapped := [t.name for stack in request.stacks for t, _ in stack.members if t.row_map]:
            request.remarks.warnings.append(
                f"The ids of {listing(mapped)} change, but not the vocabularies of {self._old}. "
                "Unless it already has the new ones, export the model again with them."
            )

    def owns(self, name: str) -> bool:
        return name in self._copied or name.partition("/")[0] in _ENTRIES

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        index = self._data.index(checksums)
        program = storage.read_file(f"{self._old}/{self._program}")
        files = {f"{_VARIABLES}.index": index, self._program: program}
        if self._fingerprint is not None:
            files[_FINGERPRINT] = _with_new_variables(self._fingerprint, index)
        return files


class _SameKeys:
    """The program names its variables by their keys, so each table goes just where it was."""

    def __init__(self, request: WriteRequest) -> None:
        homes = {(table.embedding, table.name): table for table in request.replaced}
        self.keys: dict[Matrix, str] = {}
        self.table_keys: dict[str, str] = {}
        for stack in request.stacks:
            home = homes[stack.embedding, stack.members[0][0].name]
            self.keys |= {matrix: home.tensors[matrix.slot].key for matrix in stack.matrices}
            if home.plain:
                self.table_keys[home.name] = self.keys[stack.matrices[0]]
        self.strings: dict[str, bytes] = {}
        self.removed = set(self.keys.values())
        if state := [phrase for table in request.replaced for phrase in table.foreign_state]:
            raise RefusedError(
                f"The SavedModel holds {listing(state)}, which would not fit the new tables. "
                "Export it again without its optimizer."
            )


def _old_model(request: WriteRequest) -> tuple[str, str]:
    """The folder of `--into`, and the name of the file that holds its program."""
    prefix = request.base.path if request.base and request.into else ""
    folder = prefix.removesuffix(f"/{_VARIABLES}")
    if folder == prefix or not (program := paths.saved_model_file(folder)):
        raise RefusedError(
            "--format savedmodel needs --into with the folder of an earlier export of the model, "
            "since a checkpoint does not hold the model's program."
        )
    return folder, program


def _read_fingerprint(folder: str) -> Fingerprint:
    path = f"{folder}/{_FINGERPRINT}"
    try:
        return Fingerprint.FromString(storage.read_file(path))
    except DecodeError as error:
        raise DamagedError(f"{path} is damaged. Use another copy of the SavedModel.") from error


def _with_new_variables(old: Fingerprint, index: bytes) -> bytes:
    new = Fingerprint()
    new.CopyFrom(old)
    new.checkpoint_hash = farmhash.Fingerprint64(index)
    if old.uuid:
        # TensorFlow draws this at random, but a resumed run must write what the first would have.
        digest = hashlib.sha256(old.uuid.encode() + index).digest()
        new.uuid = str(int.from_bytes(digest[:16], "big"))
    return new.SerializeToString()
