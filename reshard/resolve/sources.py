"""Opens the checkpoints and layouts files that a request names."""

from __future__ import annotations

from collections.abc import Sequence

from reshard import formats, storage
from reshard.errors import RefusedError, suggestion
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.names import Names
from reshard.resolve.request import GivenLayouts, Request
from reshard.storage import PathLike, stat_cache


@stat_cache.remembering()
def read_checkpoint(path: PathLike, options: ReadOptions | None = None) -> Checkpoint:
    checkpoint = formats.read(storage.normalize(path), options)
    Names(checkpoint.tables)
    return checkpoint


def read_layouts_file(path: PathLike) -> GivenLayouts:
    from reshard.layout.file import parse_layouts

    file = storage.normalize(path)
    if not storage.stat(file):
        raise RefusedError(f"There is no layouts file at {file}.")
    return GivenLayouts(file, parse_layouts(storage.read_file(file), file))


def read_counterpart(path: PathLike, source: Checkpoint, request: Request) -> Checkpoint:
    """A checkpoint on the target's side: that of `--into`, or the second one of `verify`."""
    layouts = request.layouts.by_embedding if request.layouts else request.reading.layouts
    keys = _plain_keys(source, request)
    found = read_checkpoint(path, ReadOptions(keys, tables_optional=True, layouts=layouts))
    if found.obstacles:
        raise RefusedError("\n".join(found.obstacles).replace("--source-layouts", "--layouts"))
    return found


def _plain_keys(source: Checkpoint, request: Request) -> dict[str, str]:
    """Where a target may hold our tables as plain tensors: at `--key`, or else at `--table`'s."""
    edits, names = request.edits, Names(source.tables)
    new_names = {table: table.name for table in source.tables}
    for label, name in edits.rename.items():
        table = names.find(label, "--rename")
        new_names[table] = name.removeprefix(f"{table.embedding}:")
    for label in edits.drop:
        new_names.pop(names.find(label, "--drop"), None)
    if request.key is not None:
        return {n: request.key.replace("{table}", n) for n in (*new_names.values(), *edits.add)}
    keys = request.reading.tables
    return {name: keys[table.name] for table, name in new_names.items() if table.name in keys}


def select(source: Checkpoint, request: Request) -> Sequence[Table]:
    """The tables that the request is about. The others pass through."""
    selected = [table for table in source.tables if request.embedding in (None, table.embedding)]
    if request.embedding is None or not selected:
        source.require_readable()
    if request.embedding is not None and not selected:
        raise RefusedError(
            f"--embedding: there is no embedding {request.embedding!r}. "
            + suggestion(request.embedding, source.layouts())
        )
    return selected
