"""Writes a TensorFlow checkpoint, and publishes it by its index."""

from __future__ import annotations

import contextlib
import posixpath
import re
from collections.abc import Mapping, Set

from reshard import storage
from reshard.containers.bundle import paths, saved_model
from reshard.containers.bundle import reader as bundle
from reshard.containers.bundle.writer import BundleContents, BundleWriter
from reshard.conventions.tensorflow.checkpoint import BundleCheckpoint
from reshard.conventions.tensorflow.rewrite import Rewrite
from reshard.errors import DamagedError, RefusedError
from reshard.model.output import Checksums, Output, WriteRequest
from reshard.model.target import Matrix, Stack
from reshard.remarks import Listed
from reshard.remarks import tensorflow as said

_MANY_CORES = 256


def bundle_writer(
    prefix: str,
    request: WriteRequest,
    keys: Mapping[Matrix, str],
    removed: Set[str],
    strings: Mapping[str, bytes] | None = None,
    count_in_use: int | None = None,
) -> BundleWriter:
    """Returns the writer of the request's bundle, once each matrix has been given a key."""
    base = request.base
    assert base is None or isinstance(base, BundleCheckpoint)
    contents = BundleContents(
        base=base.bundle if base else None,
        removed={*removed, *request.put},
        matrices=keys,
        by_device={m for s in request.stacks if _wants_device_slices(s) for m in s.matrices},
        tensors=request.put,
        strings=strings or {},
        history=request.history,
    )
    if iterators := [
        key for key in (base.others if base else ()) if "/.ATTRIBUTES/ITERATOR" in key
    ]:
        request.remarks.add(said.ITERATORS_COPIED(tensors=iterators, example=iterators[0]))
    return BundleWriter(prefix, contents, request.streaming, count_in_use)


def _wants_device_slices(stack: Stack) -> bool:
    """Whether a streamed stack is worth cutting into one slice for each device.

    TensorFlow restores such slices fastest, but streaming them may take another pass over the rows.
    """
    topology = stack.topology
    if topology is None:
        return False
    # With other slices, a restore takes time in proportion to devices x slices.
    if topology.cores > _MANY_CORES:
        return True
    sources = (table.source.layout for table in stack.tables if table.source)
    return all(source.cores % topology.cores_per_device == 0 for source in sources)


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
        self._bundle = bundle_writer(
            self.path,
            request,
            rewrite.keys,
            rewrite.removed,
            rewrite.strings,
            self._published_count(),
        )
        self.files = self._bundle.files
        self._check_state_file(request)
        _warn_of_several_embeddings(request)
        if request.assets:
            request.remarks.add(said.ASSETS_NEED_MODEL(files=Listed(request.assets)))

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
            request.remarks.add(said.NO_STATE_FILE(path=state))
        elif not request.set_latest:
            request.remarks.add(said.NOT_LATEST(path=state, latest=latest, name=name))

    def _data_files(self) -> dict[str, int]:
        """Returns the data files with our prefix, and the count in each one's name."""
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
        storage.put(self.marker, self._bundle.index(checksums))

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
        request.remarks.add(said.SEVERAL_EMBEDDINGS())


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
    """Raises if the destination is in a SavedModel, which would ignore the result or break."""
    folder, name = posixpath.split(prefix)
    in_variables = posixpath.basename(folder) == "variables"
    # A user who names the variables of a copy of `--into` keeps the keys that it needs.
    own = name in saved_model.PROGRAM_FILES or (name == "variables" and not request.into)
    if not (request.names_folder or own):
        return
    for model in (folder, *([posixpath.dirname(folder)] if in_variables else [])):
        if saved_model.program_file(model):
            raise RefusedError(
                f"{model} is a SavedModel, which cannot be given new tables in place. Write a new "
                f"one to another folder with --format savedmodel --into {model}."
            )
