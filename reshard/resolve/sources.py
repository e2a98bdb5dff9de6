"""Opens the checkpoints and layouts files that a request names."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from reshard import formats, storage
from reshard.errors import RefusedError, suggestion
from reshard.layout.topology import Topology
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.names import Names, expand_stars
from reshard.remarks import Remark
from reshard.resolve.ownership import judge
from reshard.resolve.padding import check_typed_layouts
from reshard.resolve.request import GivenLayouts, Request
from reshard.storage import PathLike, stat_cache


@stat_cache.remembering()
def read_checkpoint(path: PathLike, options: ReadOptions | None = None) -> Checkpoint:
    """Reads a checkpoint's metadata, and gives each table its slots and followers."""
    options = options or ReadOptions()
    checkpoint = judge(formats.read(storage.normalize(path), options), options)
    typed = check_typed_layouts(checkpoint, options.layouts_flag)
    return replace(checkpoint, notes=[*checkpoint.notes, *typed]) if typed else checkpoint


def read_layouts_file(path: PathLike) -> GivenLayouts:
    from reshard.layout.file import parse_description

    if spec := read_spec(path):
        return spec
    file = storage.normalize(path)
    if not storage.stat(file):
        raise RefusedError(f"There is no layouts file at {file}.")
    found = parse_description(storage.read_file(file), file)
    return GivenLayouts(file, found.layouts, found.topology, found.optimizers)


def read_spec(given: Any, topology: Topology | None = None) -> GivenLayouts | None:
    """Returns the layouts of JAX's `EmbeddingSpecProto`, if `given` is one or a file of one."""
    from reshard.conventions.jax.spec import layouts_from_spec

    is_message = hasattr(given, "SerializeToString")
    origin = "The given spec" if is_message else storage.normalize(given)
    if not (is_message or storage.stat(origin)):
        return None
    data = given.SerializeToString() if is_message else storage.read_file(origin)
    assumptions: list[Remark] = []
    if layouts := layouts_from_spec(data, origin, assumptions, topology):
        return GivenLayouts(origin, layouts, assumptions=assumptions)
    if is_message:
        raise RefusedError(f"This {type(given).__name__} is no EmbeddingSpecProto with tables.")
    return None


def read_counterpart(path: PathLike, source: Checkpoint, request: Request) -> Checkpoint:
    """Reads a checkpoint on the target's side: `--into` or `--like`, or B of `verify`."""
    options = replace(counterpart_options(source, request), layouts_flag="--layouts")
    found = read_checkpoint(
        path, request.layouts.describing(options) if request.layouts else options
    )
    found.require_readable()
    return found


def counterpart_options(source: Checkpoint, request: Request) -> ReadOptions:
    """Returns the options that find our tables in a target, at `--key` or `--table`'s keys."""
    edits, names, reading = request.edits, Names(source.tables), request.reading
    taken = names.matching(request.only, "--only") if request.only else source.tables
    new_names = {table: table.name for table in taken}
    for label, name in expand_stars(edits.rename, map(names.label, taken)).items():
        table = names.find(label, "--rename")
        new_names[table] = name.removeprefix(f"{table.embedding}:")
    for label in edits.drop:
        new_names.pop(names.find(label, "--drop"), None)
    keys = {new: reading.tables[t.name] for t, new in new_names.items() if t.name in reading.tables}
    for name in (*new_names.values(), *edits.add):
        if (template := request.table_keys.get(name, request.key)) is not None:
            keys[name] = template.replace("{table}", name)
    slots = {
        (new_names[table], slot): key
        for (label, slot), key in reading.slots.items()
        if (table := names.find(label, "--slot")) in new_names
    }
    follow = [
        (new_names[table], key, axis)
        for label, key, axis in reading.follow
        if (table := names.find(label, "--follow")) in new_names
    ]
    # The source's layouts are no guide to another checkpoint: two topologies can share shapes.
    lone_name = next(iter(new_names.values())) if len(new_names) == 1 else None
    widened = {names.get(label): width for label, width in edits.widen.items()}
    widths = {new: widened.get(table, table.shape[1]) for table, new in new_names.items()}
    return ReadOptions(
        widths=widths | {name: width for name, (_, width) in edits.add.items()},
        tables=keys,
        tables_optional=True,
        slots=slots,
        follow=follow,
        keep=reading.keep,
        lone_name=lone_name,
    )


def in_embedding(source: Checkpoint, request: Request) -> Sequence[Table]:
    """Returns the tables that `--embedding` takes. The others pass through."""
    tables = [table for table in source.tables if request.embedding in (None, table.embedding)]
    if request.embedding is None or not tables:
        source.require_readable()
    if request.embedding is not None and not tables:
        raise RefusedError(
            f"--embedding: there is no embedding {request.embedding!r}. "
            + suggestion(request.embedding, source.layouts())
        )
    return tables


def select(source: Checkpoint, request: Request) -> Sequence[Table]:
    """Returns the tables that both `--embedding` and `--only` take."""
    tables = in_embedding(source, request)
    return Names(tables).matching(request.only, "--only") if request.only else tables
