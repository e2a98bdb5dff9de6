"""From the edit keywords to the tables that a target must hold. Shared by convert and verify."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from reshard import formats
from reshard.api.edit_flags import parse_edits
from reshard.api.options import VerifyOptions, as_list, as_mapping
from reshard.api.sources import read_checkpoint, read_layouts_file
from reshard.compare.rows import mean_row
from reshard.engine.reader import Reader
from reshard.errors import RefusedError, suggestion
from reshard.formats.base import Format
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.target import EditedTable, Remarks
from reshard.resolve.edits import Edits, TargetRules, apply_edits
from reshard.resolve.matching import Placed, fit_into
from reshard.storage import PathLike
from reshard.storage.base import FileInfo


@dataclass(frozen=True)
class Edited:
    tables: list[EditedTable]
    selected: list[Table]
    """The source's tables that were taken up, dropped ones included."""
    edits: Edits
    rules: TargetRules
    files: dict[str, FileInfo]
    """Row maps."""


def edit(
    source: Checkpoint, target: Format, sharded: bool, options: VerifyOptions, remarks: Remarks
) -> Edited:
    selected = select(source, options.get("embedding"))
    edits, files = parse_edits(options)
    if sharded and edits.dtype not in (None, "float32"):
        raise RefusedError(f"--dtype {edits.dtype} is for exports: SparseCore tables are float32.")
    rules = TargetRules(
        sharded=sharded,
        enters_sparsecore_format=target.prefers_stacks and target.name != source.format,
        zero_accumulators=formats.named(source.format).zero_accumulators,
        initial_value=target.initial_value,
    )
    return Edited(apply_edits(selected, edits, rules, remarks), selected, edits, rules, files)


def select(source: Checkpoint, embedding: str | None) -> list[Table]:
    if embedding is None:
        source.require_readable()
        return list(source.tables)
    selected = [table for table in source.tables if table.embedding == embedding.strip("/")]
    if not selected:
        source.require_readable()
        raise RefusedError(
            f"--embedding: there is no embedding {embedding!r}. "
            + suggestion(embedding, source.layouts())
        )
    return selected


def target_keys(source: Checkpoint, options: VerifyOptions) -> dict[str, str]:
    """Where a target may hold our tables as plain tensors: at `--key`, or else at `--table`'s."""
    renames = as_mapping(options.get("rename"), "--rename OLD=NEW")
    dropped = as_list(options.get("drop"))
    keys = as_mapping(options.get("table"), "--table NAME=KEY")
    if (key := options.get("key")) is not None:
        added = as_mapping(options.get("add"), "--add T=ROWSxWIDTH", name_may_have_equals=True)
        names = [*(table.name for table in source.tables), *added]
        keys = {name: key.replace("{table}", renames.get(name, name)) for name in names}
    return {renames.get(name, name): found for name, found in keys.items() if name not in dropped}


def read_host(source: Checkpoint, options: VerifyOptions) -> Checkpoint | None:
    """The checkpoint of `--into`."""
    if (into := options.get("into")) is None:
        return None
    return read_target(into, source, options)


def read_target(path: PathLike, source: Checkpoint, options: VerifyOptions) -> Checkpoint:
    """A checkpoint on the target's side, which `--layouts` describes if it does not itself."""
    file = options.get("layouts")
    layouts = read_layouts_file(file) if file else {}
    target = read_checkpoint(path, ReadOptions(target_keys(source, options), True, layouts))
    if target.obstacles:
        raise RefusedError("\n".join(target.obstacles).replace("--source-layouts", "--layouts"))
    return target


def fit_host(
    tables: Sequence[EditedTable],
    host: Checkpoint,
    edited: Edited,
    options: VerifyOptions,
    remarks: Remarks,
) -> tuple[list[Placed], list[Table]]:
    """`--key PATH` picks one of the host's embeddings."""
    path = (options.get("key") or "").strip("/")
    if path and path in host.layouts():
        tables = [replace(table, embedding=path) for table in tables]
    return fit_into(tables, host, edited.edits, edited.rules, remarks)


def with_means(tables: Sequence[EditedTable]) -> list[EditedTable]:
    """Settles `--init mean`, which takes a pass over each table that has new rows."""
    settled = []
    for table in tables:
        contents = table.contents[PARAMETERS]
        has_new_rows = table.row_map or table.kept_rows < table.shape[0]
        if contents.new_rows.kind == "row" and table.source and has_new_rows:
            with Reader() as reader:
                mean = replace(contents.new_rows, row=mean_row(reader, table.source, PARAMETERS))
            filled = {**table.contents, PARAMETERS: replace(contents, new_rows=mean)}
            table = replace(table, contents=filled)
        settled.append(table)
    return settled
