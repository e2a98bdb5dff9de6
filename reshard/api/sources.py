"""Opens the checkpoints and layouts files that a call names."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from reshard import formats, storage
from reshard.api.options import SourceOptions, as_mapping
from reshard.errors import RefusedError
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, ReadOptions
from reshard.model.names import Names
from reshard.storage import PathLike, stat_cache


def read_options(options: SourceOptions) -> ReadOptions:
    layouts = options.get("source_layouts")
    return ReadOptions(
        tables=as_mapping(options.get("table"), "--table NAME=KEY"),
        layouts=read_layouts_file(layouts) if layouts else {},
    )


@stat_cache.remembering()
def read_checkpoint(path: PathLike, options: ReadOptions | None = None) -> Checkpoint:
    checkpoint = formats.read(storage.normalize(path), options)
    Names(checkpoint.tables)
    return checkpoint


def read_layouts_file(path: PathLike) -> Mapping[str, Sequence[TableLayout]]:
    from reshard.layout.file import parse_layouts

    file = storage.normalize(path)
    if not storage.stat(file):
        raise RefusedError(f"There is no layouts file at {file}.")
    return parse_layouts(storage.read_file(file), file)
