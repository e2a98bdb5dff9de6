"""A SavedModel as a target. As a source, it is a TensorFlow checkpoint like any other."""

from __future__ import annotations

from collections.abc import Mapping

from reshard import storage
from reshard.containers.bundle import saved_model
from reshard.containers.bundle.saved_model import ASSETS, FINGERPRINT, VARIABLES
from reshard.containers.destinations import FolderOutput
from reshard.conventions.tensorflow.graph import VALUE_SUFFIX
from reshard.errors import RefusedError
from reshard.formats.tensorflow import TensorFlow
from reshard.formats.tensorflow.writer import bundle_writer
from reshard.layout.optimizers import PARAMETERS
from reshard.model.output import Checksums, Copy, Output, OutputFile, WriteRequest
from reshard.model.target import Matrix, tables_in
from reshard.model.tensor import Extent
from reshard.remarks.tensorflow import SAME_INPUTS, VOCABULARIES_STAY


class SavedModel(TensorFlow):
    name = "savedmodel"
    serves = True

    @property
    def container(self) -> str:
        return TensorFlow.name

    def recognizes(self, path: str) -> bool:
        return False

    def write(self, request: WriteRequest) -> Output:
        return SavedModelOutput(request)


class SavedModelOutput(FolderOutput):
    """A copy of the SavedModel of `--into`, with new values in its tables and perhaps assets."""

    def __init__(self, request: WriteRequest) -> None:
        old = saved_model.folder_of(request.base.path) if request.base and request.into else None
        if not (old and (program := saved_model.program_file(old))):
            raise RefusedError(
                "--format savedmodel needs --into with the folder of an earlier export of the "
                "model, since a checkpoint does not hold the model's program."
            )
        super().__init__(request.destination, program)
        if f"{storage.canonical(self.path)}/".startswith(f"{storage.canonical(old)}/"):
            raise RefusedError(
                f"{self.path} is part of {old}, which is being read. Choose a folder beside it."
            )
        _require_same_shapes(request, old)
        self._old, self._program = old, program
        keys = self._keep_keys(request)
        prefix = f"{self.draft}/{VARIABLES}"
        self._bundle = bundle_writer(prefix, request, keys, removed=set(keys.values()))
        found = storage.walk(old)
        self._old_files = set(found)
        self._fingerprint = saved_model.read_fingerprint(old) if FINGERPRINT in found else None
        assets = {f"{ASSETS}/{name}": extent for name, extent in sorted(request.assets.items())}
        self._new_assets = [
            OutputFile(f"{self.draft}/{name}", [Copy(extent)], "crc32c")
            for name, extent in assets.items()
        ]
        copies = [
            OutputFile(f"{self.draft}/{name}", [Copy(Extent(f"{old}/{name}", 0, info.size))])
            for name, info in found.items()
            if name not in (program, FINGERPRINT, *assets) and not name.startswith(f"{VARIABLES}.")
        ]
        self.files = [*self._bundle.files, *self._new_assets, *copies]
        if not request.assets:
            request.remarks.add(SAME_INPUTS(path=old))
        mapped = [t.name for t in tables_in(request.stacks) if t.row_map]
        if len(mapped) > len(request.assets):
            request.remarks.add(VOCABULARIES_STAY(tables=mapped, path=old))

    def _keep_keys(self, request: WriteRequest) -> dict[Matrix, str]:
        """Puts each table just where it was, since the program names variables by their keys."""
        keys, table_keys = dict[Matrix, str](), dict[str, str]()
        for stack in request.stacks:
            old = stack.first.replaces
            assert old
            keys |= {matrix: old.tensors[matrix.slot].key for matrix in stack.matrices}
            if old.plain:
                table_keys[old.name] = old.tensors[PARAMETERS].key
        self.table_keys, self.matrix_keys = table_keys, list(keys.values())
        return keys

    def owns(self, name: str) -> bool:
        return name in self._old_files or name.partition("/")[0] in saved_model.ENTRIES

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        index = self._bundle.index(checksums)
        program = storage.read_file(f"{self._old}/{self._program}")
        files = {f"{VARIABLES}.index": index, self._program: program}
        if self._fingerprint is not None:
            assets = b"".join(checksums(file, 0).to_bytes(4, "big") for file in self._new_assets)
            files[FINGERPRINT] = saved_model.new_fingerprint(self._fingerprint, index, assets)
        return files


def _require_same_shapes(request: WriteRequest, folder: str) -> None:
    """Raises if a variable would change its shape or dtype, which the program has built in."""
    stored = request.base.outside_stacks if request.base else {}
    for key, new in request.put.items():
        old = stored[key]
        if key.endswith(VALUE_SUFFIX) and (old.shape, old.dtype) != (new.shape, new.dtype):
            raise RefusedError(
                f"{key!r} would become {new.dtype}{list(new.shape)}, but the program of {folder} "
                f"needs {old.dtype}{list(old.shape)}. Export the model again with TensorFlow."
            )


FORMAT = SavedModel()
