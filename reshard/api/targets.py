"""From the target keywords to a format, and to a layout for every table."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from reshard import formats, storage
from reshard.api import options as keywords
from reshard.api.options import ConvertOptions
from reshard.api.sources import read_checkpoint, read_layouts_file
from reshard.errors import RefusedError
from reshard.formats.base import Format
from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology, parse_slice
from reshard.model.checkpoint import Checkpoint
from reshard.model.names import Names
from reshard.model.target import EditedTable, Remarks, StackingHints
from reshard.resolve.matching import Placed, fit_layouts
from reshard.units import parse_count

_WAYS = ("to", "devices", "layouts", "like", "into")
_CHOICES = (
    "--to SLICE, --to unsharded, --devices with --cores-per-device, --layouts, --like, --into"
)


@dataclass(frozen=True)
class Target:
    format: Format
    sharded: bool
    topology: Topology | None = None
    """Set when the layouts are to be predicted."""
    layouts: Mapping[str, Sequence[TableLayout]] = field(default_factory=dict)
    """Set when they are given."""
    origin: str = ""
    files: Sequence[str] = ()
    """What was read to find this out."""


def choose_target(
    source: Checkpoint, host: Checkpoint | None, options: ConvertOptions, remarks: Remarks
) -> Target:
    # Beside --into, --layouts describes a checkpoint that stores none.
    ways = [way for way in keywords.given(options, _WAYS) if not (host and way == "--layouts")]
    if (options.get("devices") is None) != (options.get("cores_per_device") is None):
        raise RefusedError(
            "--devices and --cores-per-device go together: v5p has 4 cores per device, and v6e "
            "and tpu7x have 2. Or name the slice with --to."
        )
    if len(ways) > 1:
        raise RefusedError(f"{ways[0]} and {ways[1]} each give the target. Use one of them.")
    format = formats.named(options.get("format") or (host or source).format)
    if host and format.name != host.format:
        raise RefusedError(f"--into {host.path} is in the {host.format} format, not {format.name}.")
    target = _target(source, host, format, options, remarks)
    if target.sharded and not format.holds_stacks:
        raise RefusedError(
            f"The {format.name} format holds plain tables. Add --format tf or --format orbax, or "
            "use --to unsharded."
        )
    if (idle := keywords.given(options, keywords.STACKING)) and not target.topology:
        raise RefusedError(f"{idle[0]} corrects predicted layouts, and this target needs none.")
    return target


def _target(
    source: Checkpoint,
    host: Checkpoint | None,
    format: Format,
    options: ConvertOptions,
    remarks: Remarks,
) -> Target:
    if host:
        return Target(format, any(table.layout.topology for table in host.tables))
    if like := options.get("like"):
        model = read_checkpoint(like)
        model.require_readable()
        remarks.assumptions += [f"{note} (--like)" for note in model.notes]
        if not model.tables:
            raise RefusedError(f"--like: {model.path} has no tables to take layouts from.")
        sharded = any(table.layout.topology for table in model.tables)
        return Target(format, sharded, None, model.layouts(), model.path, list(model.files))
    if file := options.get("layouts"):
        path = storage.normalize(file)
        return Target(format, True, None, read_layouts_file(path), path, [path])
    topology = _topology(source, format, options, remarks)
    return Target(format, topology is not None, topology)


def _topology(
    source: Checkpoint, format: Format, options: ConvertOptions, remarks: Remarks
) -> Topology | None:
    to, devices, cores = options.get("to"), options.get("devices"), options.get("cores_per_device")
    if to is not None:
        return None if to.strip().lower() == "unsharded" else parse_slice(to)
    if devices is not None and cores is not None:
        return Topology(parse_count(devices, "--devices"), parse_count(cores, "--cores-per-device"))
    was_stacked = source.format == format.name and any(t.layout.topology for t in source.tables)
    if not (format.prefers_stacks or was_stacked):
        return None
    topologies = {table.layout.topology for table in source.tables}
    changes = keywords.given(options, (*keywords.EDITS, *keywords.STACKING, "format", "key"))
    if len(topologies) != 1 or not (source.knows_devices and changes):
        raise RefusedError(f"Say where the tables are going: {_CHOICES}.")
    (topology,) = topologies
    remarks.assumptions.append(f"The target is {topology or 'unsharded'}, as the source is (--to).")
    return topology


def place(
    tables: Sequence[EditedTable],
    target: Target,
    source: Checkpoint,
    options: ConvertOptions,
    remarks: Remarks,
) -> list[Placed]:
    homes = target.format.rehome(tables, source, options.get("key"))
    Names(homes)
    if target.layouts:
        return fit_layouts(homes, target.layouts, target.origin)
    if target.topology is None:
        return [(table, TableLayout.unsharded(table.name, table.shape)) for table in homes]
    placed = []
    for embedding, hints in _hints(homes, options).items():
        members = {table.name: table for table in homes if table.embedding == embedding}
        layouts = target.format.predict(
            list(members.values()), target.topology, hints, source, remarks
        )
        placed += [(members[layout.name], layout) for layout in layouts]
    return placed


def _hints(tables: Sequence[EditedTable], options: ConvertOptions) -> dict[str, StackingHints]:
    names = Names(tables)
    stacks = [
        [names.find(label, "--stack") for label in _split(stack, names)]
        for stack in keywords.as_list(options.get("stack"))
    ]
    stacked = [table for stack in stacks for table in stack]
    if len(set(stacked)) < len(stacked):
        raise RefusedError("--stack names a table twice.")
    if any(len({table.embedding for table in stack}) != 1 for stack in stacks):
        raise RefusedError("--stack takes one or more tables, all of one embedding.")
    if stacks and options.get("no_stacking"):
        raise RefusedError("--stack and --no-stacking contradict each other.")
    label, batch = options.get("first_table"), options.get("batch_size")
    first = None if label is None else names.find(label, "--first-table")
    return {
        embedding: StackingHints(
            no_stacking=bool(options.get("no_stacking")),
            stacks=[[t.name for t in stack] for stack in stacks if stack[0].embedding == embedding],
            batch_size=None if batch is None else parse_count(batch, "--batch-size"),
            first_table=first.name if first and first.embedding == embedding else None,
            tf_version=_parse_version(options.get("tf_version")),
        )
        for embedding in dict.fromkeys(table.embedding for table in tables)
    }


def _split(stack: Sequence[str] | str, names: Names[EditedTable]) -> Sequence[str]:
    if not isinstance(stack, str):
        return stack
    return [label if names.get(label) else label.strip() for label in stack.split(",") if label]


def _parse_version(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"v?(\d{1,4})\.(\d{1,4})(\.\S*)?", str(text).strip())
    if match is None:
        raise RefusedError(f"--tf-version: {text!r} is not a version, such as 2.21.")
    return int(match[1]), int(match[2])
