"""From the edit keywords to the tables that a target must hold. Shared by convert and verify."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from reshard import formats
from reshard.api.options import Count, VerifyOptions, as_list, as_mapping
from reshard.api.row_maps import load_row_map
from reshard.api.sources import read_checkpoint, read_layouts_file
from reshard.compare.rows import mean_row
from reshard.engine.reader import Reader
from reshard.errors import RefusedError, suggestion
from reshard.formats.base import Format
from reshard.layout.optimizers import PARAMETERS, parse_optimizer
from reshard.layout.table import Shape
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.target import EditedTable, Remarks
from reshard.plan.edits import Arrival, Edits, apply_edits
from reshard.storage import PathLike
from reshard.storage.base import FileInfo
from reshard.units import parse_count

_DTYPES = {"float32": ("fp32", "f32"), "float16": ("fp16", "f16", "half"), "bfloat16": ("bf16",)}


@dataclass(frozen=True)
class Edited:
    tables: list[EditedTable]
    selected: list[Table]
    """The source's tables that were taken up, dropped ones included."""
    edits: Edits
    arrival: Arrival
    files: dict[str, FileInfo]
    """Row maps."""


def edit(
    source: Checkpoint, target: Format, sharded: bool, options: VerifyOptions, remarks: Remarks
) -> Edited:
    selected = select(source, options.get("embedding"))
    edits, files = _parse(options)
    if sharded and edits.dtype not in (None, "float32"):
        raise RefusedError(f"--dtype {edits.dtype} is for exports: SparseCore tables are float32.")
    arrival = Arrival(
        sharded=sharded,
        enters_sparsecore_format=target.sparsecore and target.name != source.format,
        zero_accumulators=not formats.named(source.format).sparsecore,
        initial_value=target.initial_value,
    )
    return Edited(apply_edits(selected, edits, arrival, remarks), selected, edits, arrival, files)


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


def _parse(options: VerifyOptions) -> tuple[Edits, dict[str, FileInfo]]:
    optimizer, dtype = options.get("optimizer"), options.get("dtype")
    init, deviation = _parse_init(options.get("init"))
    files: dict[str, FileInfo] = {}
    row_maps = as_mapping(options.get("row_map"), "--row-map T=FILE.npy")
    resizes = as_mapping(options.get("resize"), "--resize T=ROWS", name_may_have_equals=True)
    additions = as_mapping(options.get("add"), "--add T=ROWSxWIDTH", name_may_have_equals=True)
    slot_values = as_mapping(options.get("slot_init"), "--slot-init SLOT=VALUE")
    edits = Edits(
        drop=as_list(options.get("drop")),
        row_map={name: load_row_map(name, rows, files) for name, rows in row_maps.items()},
        resize={name: parse_count(rows, f"--resize {name}") for name, rows in resizes.items()},
        rename=as_mapping(options.get("rename"), "--rename OLD=NEW"),
        add={name: _parse_shape(shape, f"--add {name}") for name, shape in additions.items()},
        optimizer=parse_optimizer(optimizer) if optimizer else None,
        drop_slots=bool(options.get("drop_slots")),
        dtype=_parse_dtype(dtype) if dtype else None,
        init=init,
        init_deviation=deviation,
        seed=parse_count(options.get("seed") or 0, "--seed", least=0),
        slot_init={s: _parse_number(v, f"--slot-init {s}") for s, v in slot_values.items()},
    )
    return edits, files


def _parse_shape(shape: tuple[Count, Count] | str, flag: str) -> Shape:
    sizes = re.split(r"[xX*\N{MULTIPLICATION SIGN}]", shape) if isinstance(shape, str) else shape
    if len(sizes) != 2:
        raise RefusedError(f"{flag}: {shape!r} is not ROWSxWIDTH, such as 2Mx64.")
    return parse_count(sizes[0], flag), parse_count(sizes[1], flag)


def _parse_dtype(dtype: object) -> str:
    text = str(getattr(dtype, "__name__", dtype)).strip().lower()
    for name, aliases in _DTYPES.items():
        if text in (name, *aliases):
            return name
    raise RefusedError(f"--dtype: unknown dtype {text!r}. {suggestion(text, _DTYPES)}")


def _parse_init(text: str | None) -> tuple[str | None, float | None]:
    if text is None:
        return None, None
    kind, colon, deviation = text.strip().lower().partition(":")
    if kind not in ("zeros", "mean", "normal") or (colon and kind != "normal"):
        raise RefusedError(f"--init: {text!r} is none of zeros, mean, normal and normal:STD.")
    if colon and _parse_number(deviation, "--init normal") < 0:
        raise RefusedError("--init normal: a standard deviation cannot be negative.")
    return kind, float(deviation) if colon else None


def _parse_number(value: float | str, flag: str) -> float:
    try:
        number = float(value)
    except ValueError:
        number = math.nan
    if not abs(number) <= float(np.finfo(np.float32).max):
        raise RefusedError(f"{flag}: {value!r} is not a finite number, such as 0.1.")
    return number
