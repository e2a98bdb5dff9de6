"""The files that say which tables a new step holds: its specs, or else a layouts file of ours."""

from __future__ import annotations

import copy
from dataclasses import replace

from google.protobuf import text_format

from reshard.containers.orbax.stored import read_json, to_json
from reshard.conventions.jax import spec
from reshard.conventions.jax.history import History
from reshard.conventions.jax.spec_writer import describe_stacks, set_id_limits
from reshard.conventions.keras_rs.config import edited_config
from reshard.errors import RefusedError, listing
from reshard.formats.orbax import keras_trees
from reshard.formats.orbax.own_layouts import LAYOUTS, encode
from reshard.formats.orbax.placement import Placement
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.formats.orbax.rehoming import is_for_keras
from reshard.layout.topology import Topology
from reshard.model.output import WriteRequest
from reshard.protos.embedding_spec_pb2 import EmbeddingSpec, StackSpec


def spec_files(
    request: WriteRequest, base: StepCheckpoint | None, placement: Placement
) -> tuple[dict[str, bytes], set[str]]:
    """The spec files that change, and the new embeddings that a spec describes."""
    old = base.descriptions if base else {}
    file_of = {name: at.spec_file for name, at in old.items() if at.spec_file}
    up_to_date = (old[n].specs[0].num_sparsecores == old[n].layouts[0].cores for n in file_of)
    if request.into and all(up_to_date):
        return _with_new_limits(base, file_of, placement) if base else {}, set(file_of)
    files = _without(base, file_of, set(placement.left)) if base else {}
    history, described = History(request.source), set()
    for number, (embedding, stacks) in enumerate(placement.stacks.items()):
        homes = [t.source.embedding for stack in stacks for t, _ in stack.members if t.source]
        file = next((file_of[name] for name in (embedding, *homes) if name in file_of), None)
        if base is None:
            file = f"{spec.ITEM}{f'_{number + 1}' if number else ''}/{spec.FILE}"
        if file is None or is_for_keras(embedding, base):
            continue
        described.add(embedding)
        measured = {stack.name: stack.id_limits for stack in stacks}
        for stack in describe_stacks(stacks, history):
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
            for_keras = any(is_for_keras(embedding, base) for embedding in placement.stacks)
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
    base: StepCheckpoint, file_of: dict[str, str], placement: Placement
) -> dict[str, bytes]:
    """The specs of `--into` are right as they are, but for limits that were measured."""
    changed: dict[str, EmbeddingSpec] = {}
    for embedding, file in file_of.items():
        measured = {at.name: at.id_limits for at in placement.stacks.get(embedding, ())}
        if any(measured.values()):
            message = changed.setdefault(file, copy.deepcopy(base.spec_files[file]))
            for stack in message.stacked_table_specs:
                if limits := measured.get(stack.stack_name):
                    set_id_limits(stack, limits)
    return {file: text_format.MessageToString(at).encode() for file, at in changed.items()}


def _without(
    base: StepCheckpoint, file_of: dict[str, str], leaving: set[str]
) -> dict[str, dict[str, StackSpec]]:
    """What remains of the specs that these embeddings leave, by file and stack."""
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


def keras_config(
    request: WriteRequest, base: StepCheckpoint | None, placement: Placement
) -> dict[str, bytes]:
    """`load_model` builds the layers from it, so it must list the tables as they now are."""
    if not base or request.into or f"{base.path}/{keras_trees.CONFIG_FILE}" not in base.files:
        return {}
    _warn_of_stale_config(request)
    if not base.keras_config:
        return {}
    layers = {
        base.homes[name].path[-1]: placement.stacks.get(name, [])
        for name in placement.left
        if base.keras_layers.get(name)
    }
    config = edited_config(base.keras_config, layers, request.remarks).decode()
    strings = read_json(f"{base.path}/{keras_trees.CONFIG_FILE}")
    return {keras_trees.CONFIG_FILE: to_json(strings | {keras_trees.CONFIG_KEY: config})}


def _warn_of_stale_config(request: WriteRequest) -> None:
    changed = [
        table.name
        for stack in request.stacks
        for table, layout in stack.members
        if table.source and table.source.plain
        if layout.topology or table.shape != table.source.shape
    ]
    if changed:
        request.remarks.warnings.append(
            f"The model's config still describes {listing(changed)} as before. Build the model "
            "in code and call load_weights, since load_model would build the old one."
        )


def own_layouts(
    base: StepCheckpoint | None, placement: Placement, described: set[str]
) -> dict[str, bytes]:
    """Needed where there is no spec, or where it could be taken for another embedding's."""
    old = base.descriptions if base else {}
    layouts = {name: at.layouts for name, at in old.items() if name not in placement.left}
    layouts |= {n: [at for s in new for at in s.layouts] for n, new in placement.stacks.items()}
    if not layouts or (len(layouts) == 1 and layouts.keys() <= described):
        return {}
    on_cores = {
        name: [replace(at, topology=at.topology or Topology(1, 1)) for at in group]
        for name, group in layouts.items()
    }
    return {LAYOUTS: encode(on_cores)}
