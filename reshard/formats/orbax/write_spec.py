"""The files that say which tables a new step holds: its specs, or else a layouts file of ours."""

from __future__ import annotations

from dataclasses import replace

from google.protobuf import text_format

from reshard.errors import RefusedError
from reshard.formats.orbax import spec
from reshard.formats.orbax.find_layouts import LAYOUTS
from reshard.formats.orbax.history import History
from reshard.formats.orbax.placement import Placement
from reshard.formats.orbax.reader import StepCheckpoint
from reshard.formats.orbax.spec_writer import describe_stacks
from reshard.layout.file import format_layouts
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
        return {}, set(file_of)
    files = _without(base, file_of, set(placement.left)) if base else {}
    history, described = History(request.source), set()
    for number, (embedding, stacks) in enumerate(placement.stacks.items()):
        homes = [t.source.embedding for stack in stacks for t, _ in stack.members if t.source]
        file = next((file_of[name] for name in (embedding, *homes) if name in file_of), None)
        if base is None:
            file = f"{spec.ITEM}{f'_{number + 1}' if number else ''}/{spec.FILE}"
        if file is None:
            continue
        described.add(embedding)
        for stack in describe_stacks(stacks, history):
            if files.setdefault(file, {}).setdefault(stack.stack_name, stack) != stack:
                raise RefusedError(
                    f"{file} would describe stack {stack.stack_name!r} in two ways, since "
                    f"{embedding!r} shares it with another embedding. Convert both alike."
                )
    texts = {}
    for file, by_name in files.items():
        if not by_name:
            raise RefusedError(f"--drop leaves no table for {file} to describe.")
        message = EmbeddingSpec(stacked_table_specs=by_name.values())
        texts[file] = text_format.MessageToString(message).encode()
    return texts, described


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
    # With a second entry, even a single embedding is named in the file.
    return {LAYOUTS: format_layouts({**on_cores, "": []})}
