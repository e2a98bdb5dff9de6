"""Writes a Keras checkpoint in the form that the destination's name calls for."""

from __future__ import annotations

import posixpath
from dataclasses import replace

from reshard import storage
from reshard.containers.hdf5 import ARCHIVE, INDEX, LEGACY_SUFFIXES, WEIGHTS, writer
from reshard.containers.hdf5.files import ASSETS, CONFIG, LEGACY_CONFIG
from reshard.errors import RefusedError
from reshard.formats.keras.config_edits import ConfigEditor
from reshard.formats.keras.reader import KerasCheckpoint
from reshard.formats.keras.tree_edits import TreeEditor
from reshard.model.output import Copy, Output, WriteRequest
from reshard.remarks import keras as kinds
from reshard.remarks.core import Listed


def write(request: WriteRequest) -> Output:
    base = request.base
    assert base is None or isinstance(base, KerasCheckpoint)
    editor = TreeEditor(request, base)
    output = _output(request, base, editor)
    output.table_keys, output.matrix_keys = editor.table_keys, editor.matrix_keys
    output.uses_step = editor.uses_step
    if base is None:
        request.remarks.add(kinds.ONLY_TABLES_WRITTEN(path=output.path))
    elif base.stored.weights:
        first, *rest = output.files
        output.files = [replace(first, also_checked=[base.stored.weights]), *rest]
    return output


def _output(request: WriteRequest, base: KerasCheckpoint | None, editor: TreeEditor) -> Output:
    path, tree = request.destination, editor.tree
    name = "" if request.names_folder else posixpath.basename(path)
    if tree.is_legacy != (name.endswith(LEGACY_SUFFIXES) and not name.endswith(WEIGHTS)):
        endings = ".h5 without .weights" if tree.is_legacy else f"{WEIGHTS}, {INDEX} or {ARCHIVE}"
        raise RefusedError(f"Keras picks its loader by a file's name. End {path} in {endings}.")
    if name.endswith((*LEGACY_SUFFIXES, INDEX)):
        if base and base.stored.companions:
            request.remarks.add(
                kinds.FILES_NEED_ARCHIVE(files=Listed(base.stored.companions, None))
            )
        elif base and base.stored.config:
            config = ConfigEditor(base, request, editor.by_layer).config
            tree.set_attribute("", LEGACY_CONFIG, config.decode())
        if name.endswith(INDEX):
            return writer.sharded_set(path, tree, base.stored.shard_bytes if base else None)
        return writer.single_file(path, tree)
    companions = _companions(request, base, editor) if base and base.stored.companions else {}
    if name.endswith(ARCHIVE):
        if not companions:
            raise RefusedError(
                f"A {ARCHIVE} file holds a model's config, and the source has none. Write a "
                f"{WEIGHTS} file, or pass a {ARCHIVE} file of the model as --into."
            )
        return writer.archive(path, tree, companions)
    if storage.stat(path):
        raise RefusedError(f"{path} is a file. Name a folder, or end it in {WEIGHTS} or {ARCHIVE}.")
    return writer.unzipped(path, tree, companions)


def _companions(
    request: WriteRequest, base: KerasCheckpoint, editor: TreeEditor
) -> dict[str, writer.Contents]:
    """Returns the files that the new model has beside its weights, by name."""
    given = {ASSETS + name: extent for name, extent in request.assets.items()}
    copied = {name: given.get(name, extent) for name, extent in base.stored.companions.items()}
    companions: dict[str, writer.Contents] = {
        name: [Copy(extent) if extent.size else b""] for name, extent in copied.items()
    }
    edited = ConfigEditor(base, request, editor.by_layer)
    companions[CONFIG] = [edited.config]
    companions |= {ASSETS + name: [data] for name, data in edited.assets.items()}
    return companions
