"""Writes one step into a manager's folder: new stacks, and the files that describe them."""

from __future__ import annotations

import copy
import posixpath

from google.protobuf import text_format

from reshard.containers.orbax import step_folders
from reshard.containers.orbax.step_folders import PROTO_FILE, SPEC_ITEM
from reshard.containers.orbax.stored import read_json, to_json
from reshard.containers.orbax.writer import StepOutput
from reshard.conventions.jax.spec_writer import describe_stacks, set_id_limits
from reshard.conventions.jax.stacking import SourceJob
from reshard.conventions.keras_rs.config import edited_config
from reshard.conventions.keras_rs.orbax_trees import CONFIG_FILE, CONFIG_KEY, RECORD_KEY
from reshard.errors import RefusedError
from reshard.formats.orbax.homes import is_for_keras
from reshard.formats.orbax.layouts import encode_note
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.formats.orbax.tree_edits import TreeEdits
from reshard.model.output import WriteRequest
from reshard.model.target import tables_in
from reshard.protos.embedding_spec_pb2 import EmbeddingSpec, StackSpec
from reshard.remarks.jax import LATER_STEP, STALE_CONFIG


def write(request: WriteRequest) -> StepOutput:
    base, path = request.base, _step_path(request)
    assert base is None or isinstance(base, StepCheckpoint)
    trees = TreeEdits(request, base)
    edit = trees.edit
    specs, described = _spec_files(request, base, trees)
    edit.files |= specs | _layouts_note(base, trees, described)
    if base and not request.into and CONFIG_FILE in base.stored.files:
        edit.files |= _keras_config(request, base, trees)
    if request.history is not None:
        edit.files[step_folders.HISTORY_NOTE] = request.history.encode()
    # The job's record describes the old stacks, and our layouts note takes its place.
    custom = edit.metadata.get("custom_metadata")
    if isinstance(custom, dict):
        edit.metadata["custom_metadata"] = {k: v for k, v in custom.items() if k != RECORD_KEY}
    output = StepOutput(path, edit, request.streaming)
    output.table_keys, output.slot_keys = trees.table_keys, trees.slot_keys
    output.uses_id_limits = bool(described & trees.stacks.keys())
    return output


def _step_path(request: WriteRequest) -> str:
    folder, origins = request.destination, (request.base, request.source)
    models = [origin.path for origin in origins if isinstance(origin, StepCheckpoint)]
    path = step_folders.new_step(folder, request.step, models)
    if later := step_folders.later_step(folder, request.step):
        request.remarks.add(LATER_STEP(folder=folder, later=later, name=posixpath.basename(path)))
    return path


def _spec_files(
    request: WriteRequest, base: StepCheckpoint | None, trees: TreeEdits
) -> tuple[dict[str, bytes], set[str]]:
    """Returns the spec files that change, and the embeddings that a spec describes."""
    old = base.descriptions if base else {}
    file_of = {name: found.spec_file for name, found in old.items() if found.spec_file}
    up_to_date = (old[n].specs[0].num_sparsecores == old[n].layouts[0].cores for n in file_of)
    if request.into and all(up_to_date):
        return _with_new_limits(base, file_of, trees) if base else {}, set(file_of)
    files = _remaining_specs(base, file_of, set(trees.vacated)) if base else {}
    source, described = request.source, set()
    job = source.job if isinstance(source, StepCheckpoint) else SourceJob([])
    for number, (embedding, stacks) in enumerate(trees.stacks.items()):
        homes = [t.source.embedding for t in tables_in(stacks) if t.source]
        file = next((file_of[name] for name in (embedding, *homes) if name in file_of), None)
        if base is None:
            item = f"{SPEC_ITEM}_{number + 1}" if number else SPEC_ITEM
            file = f"{item}/{PROTO_FILE}"
        if file is None or is_for_keras(embedding, trees.homes):
            continue
        described.add(embedding)
        measured = {stack.name: stack.id_limits for stack in stacks}
        for stack in describe_stacks(stacks, job):
            if limits := measured[stack.stack_name]:
                set_id_limits(stack, limits)
            if files.setdefault(file, {}).setdefault(stack.stack_name, stack) != stack:
                raise RefusedError(
                    f"{file} would describe stack {stack.stack_name!r} in two ways, since "
                    f"{embedding!r} shares it with another embedding. Convert both alike."
                )
    texts = {}
    for file, by_name in files.items():
        if not by_name:
            for_keras = any(is_for_keras(embedding, trees.homes) for embedding in trees.stacks)
            raise RefusedError(
                f"--key leaves no table for JAX's {file} to describe. To move these tables to "
                "keras-rs, give --into with a checkpoint of that job."
                if for_keras
                else f"--drop leaves no table for {file} to describe."
            )
        message = EmbeddingSpec(stacked_table_specs=by_name.values())
        texts[file] = text_format.MessageToString(message).encode()
    return texts, described


def _with_new_limits(
    base: StepCheckpoint, file_of: dict[str, str], trees: TreeEdits
) -> dict[str, bytes]:
    """Returns those specs of `--into` that get measured limits. The rest of them is right."""
    changed: dict[str, EmbeddingSpec] = {}
    for embedding, file in file_of.items():
        measured = {s.name: s.id_limits for s in trees.stacks.get(embedding, ())}
        if any(measured.values()):
            message = changed.setdefault(file, copy.deepcopy(base.spec_files[file]))
            for stack in message.stacked_table_specs:
                if limits := measured.get(stack.stack_name):
                    set_id_limits(stack, limits)
    return {file: text_format.MessageToString(m).encode() for file, m in changed.items()}


def _remaining_specs(
    base: StepCheckpoint, file_of: dict[str, str], leaving: set[str]
) -> dict[str, dict[str, StackSpec]]:
    """Returns what remains of the specs that these embeddings leave, by file and stack."""
    users: dict[tuple[str, str], set[str]] = {}
    for name, file in file_of.items():
        for stack in base.descriptions[name].specs:
            users.setdefault((file, stack.stack_name), set()).add(name)
    gone = {entry for entry, names in users.items() if names <= leaving}
    return {
        file: {
            stack.stack_name: stack
            for stack in base.spec_files[file].stacked_table_specs
            if (file, stack.stack_name) not in gone
        }
        for name, file in file_of.items()
        if name in leaving
    }


def _layouts_note(
    base: StepCheckpoint | None, trees: TreeEdits, described: set[str]
) -> dict[str, bytes]:
    """Returns our note if there is no spec, or if a spec could be taken for another embedding's."""
    old = base.descriptions if base else {}
    layouts = {name: old[name].layouts for name in old if name not in trees.vacated}
    for name, stacks in trees.stacks.items():
        layouts[name] = [layout for stack in stacks for layout in stack.layouts]
    if not layouts or (len(layouts) == 1 and layouts.keys() <= described):
        return {}
    return {step_folders.LAYOUTS_NOTE: encode_note(layouts)}


def _keras_config(
    request: WriteRequest, base: StepCheckpoint, trees: TreeEdits
) -> dict[str, bytes]:
    """Returns the model's config with the new tables, since `load_model` builds layers from it."""
    unlisted = [
        table.name
        for stack in request.stacks
        for table, layout in stack.members
        if table.source and table.source.plain
        if layout.topology or table.shape != table.source.shape
    ]
    if unlisted:
        request.remarks.add(STALE_CONFIG(tables=unlisted))
    if not base.keras_config:
        return {}
    layers = {
        base.homes[name].path[-1]: trees.stacks.get(name, [])
        for name in trees.vacated
        if name in base.keras_layers
    }
    config = edited_config(base.keras_config, layers, request.remarks).decode()
    return {CONFIG_FILE: to_json(read_json(f"{base.path}/{CONFIG_FILE}") | {CONFIG_KEY: config})}
