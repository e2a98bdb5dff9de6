"""Writes a TensorFlow checkpoint, and publishes it by its index."""

from __future__ import annotations

import contextlib
import posixpath
import re

from reshard import storage
from reshard.containers.bundle import paths
from reshard.containers.bundle import reader as bundle
from reshard.containers.bundle.data_files import DataFiles
from reshard.conventions.tensorflow.rewrite import Rewrite
from reshard.errors import DamagedError, RefusedError
from reshard.formats.tensorflow.reader import BundleCheckpoint
from reshard.model.output import Checksums, Output, WriteRequest


class BundleOutput(Output):
    def __init__(self, request: WriteRequest) -> None:
        base = request.base
        assert base is None or isinstance(base, BundleCheckpoint)
        self.path = _prefix(request)
        _refuse_saved_model(self.path, request)
        self.uses_step, self.uses_set_latest = request.names_folder, True
        self.marker = f"{self.path}.index"
        self.replaces = [*self._data_files(), *([self.marker] if storage.stat(self.marker) else [])]
        self._set_latest = request.set_latest
        rewrite = Rewrite(request, base)
        self.table_keys, self.matrix_keys = rewrite.table_keys, list(rewrite.keys.values())
        self._data = DataFiles(self.path, rewrite, request, self._published_count())
        self.files = self._data.files
        self._check_state_file(request)
        _warn_of_several_embeddings(request)

    def _check_state_file(self, request: WriteRequest) -> None:
        folder, name = posixpath.split(self.path)
        state = f"{folder}/{paths.STATE_FILE}"
        if re.search("[\ud800-\udfff]", name):
            raise RefusedError(f"{name!r} is not UTF-8, as a checkpoint's name must be.")
        if not storage.stat(state) or (latest := paths.latest_name(folder)) == name:
            return
        if latest is None and request.set_latest:
            raise RefusedError(
                f"--set-latest would replace {state}, which is no state file. Move it away first."
            )
        if latest is None:
            request.remarks.warnings.append(f"{state} is no state file, and is left as it is.")
        elif not request.set_latest:
            request.remarks.warnings.append(
                f"{state} still names {latest!r}, so a job would resume from that and not from "
                f"{name!r}. --set-latest changes it."
            )

    def _data_files(self) -> dict[str, int]:
        """The data files with our prefix, and the count in each one's name."""
        folder = posixpath.dirname(self.path)
        found = (posixpath.join(folder, name) for name in storage.children(folder))
        matches = map(paths.DATA_FILE.fullmatch, found)
        return {match[0]: int(match[2]) for match in matches if match and match[1] == self.path}

    def _published_count(self) -> int | None:
        if storage.stat(self.marker):
            with contextlib.suppress(DamagedError):
                return bundle.read_index(self.path)[0].num_shards
        return None

    def discard(self) -> None:
        files = self._data_files()
        published = self._published_count() if files else None
        stale = [path for path, count in files.items() if count != published]
        storage.store_for(self.path).remove_files(stale)

    def commit(self, checksums: Checksums) -> None:
        storage.put(self.marker, self._data.index(checksums))

    def tidy(self) -> None:
        self.discard()
        folder, name = posixpath.split(self.path)
        found = storage.children(folder)
        # Beside other checkpoints, a new state file would decide which of them a job resumes from.
        alone = not any(n.endswith(".index") and n != f"{name}.index" for n in found)
        if paths.STATE_FILE in found:
            wanted = self._set_latest and found[paths.STATE_FILE] is not None
        else:
            wanted = self._set_latest or alone
        if wanted:
            paths.set_latest(self.path)


def _warn_of_several_embeddings(request: WriteRequest) -> None:
    sharded = {stack.embedding for stack in request.stacks if stack.topology}
    kept = set(request.base.tables) - set(request.replaced) if request.base else set()
    if len(sharded | {table.embedding for table in kept if table.layout.topology}) > 1:
        request.remarks.warnings.append(
            "The result has several SparseCore embeddings, and stock TensorFlow holds each to the "
            "layouts of the first. Call reshard.register() before restoring it."
        )


def _prefix(request: WriteRequest) -> str:
    path = request.destination
    if request.names_folder:
        return f"{path}/{_base_name(request)}"
    data_file = paths.DATA_FILE.fullmatch(path)
    return data_file[1] if data_file else path.removesuffix(".index")


def _base_name(request: WriteRequest) -> str:
    if request.base and not request.step_is_given:
        return posixpath.basename(request.base.path)
    return f"ckpt-{request.step}"


def _refuse_saved_model(prefix: str, request: WriteRequest) -> None:
    """A SavedModel ignores a checkpoint in its folder, and depends on its own variables' keys."""
    folder, name = posixpath.split(prefix)
    in_variables = posixpath.basename(folder) == "variables"
    # A user who names the variables of a copy of `--into` keeps the keys that it needs.
    own = name in paths.SAVED_MODEL_FILES or (name == "variables" and not request.into)
    if not (request.names_folder or own):
        return
    for model in (folder, *([posixpath.dirname(folder)] if in_variables else [])):
        if paths.saved_model_file(model):
            raise RefusedError(
                f"{model} is a SavedModel, which cannot be given new tables in place. Write a new "
                f"one to another folder with --format savedmodel --into {model}."
            )
