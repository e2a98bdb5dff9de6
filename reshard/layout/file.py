"""The contents of layouts files: text, JSON or binary, in full or in the short form."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from reshard import limits
from reshard.errors import RefusedError
from reshard.layout import messages
from reshard.layout.optimizers import parse_optimizer
from reshard.layout.table import TableLayout, build_stack, find_fault
from reshard.layout.topology import Topology, parse_slice
from reshard.protos.layouts_pb2 import Layout, Layouts
from reshard.text import decode
from reshard.units import parse_count

VERSION = 1
ANY_EMBEDDING = ""
ANY_TABLE = ""

_STRING = r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'"""
_COMMENT = re.compile(rf"({_STRING})|(?:#|//)[^\n]*|/\*.*?(?:\*/|\Z)", re.DOTALL)
_TYPED_NUMBER = re.compile(rf"({_STRING})|(?<![\w.])(\d+(?:_\d+)+|\d+(?:\.\d+)?[kKmMbB])(?![\w.])")
_GROUPED_DIGITS = re.compile(rf"({_STRING})|(?<![\w.])(0\d+)")
_TRAILING_COMMA = re.compile(rf"({_STRING})|,(?=\s*[\]}}])")
_HEADER = "# sparsecore-reshard layouts, version "
_HEADER_LINE = re.compile(rf"^{_HEADER}(\d{{1,9}})", re.MULTILINE)


@dataclass(frozen=True)
class LayoutsFile:
    """All that a layouts file says."""

    layouts: dict[str, list[TableLayout]]
    """By embedding; ANY_EMBEDDING holds those that name none. Empty if it lists no table."""
    topology: Topology | None
    """The topology that is given for the whole file."""
    optimizers: dict[str, str]
    """By table; ANY_TABLE holds that of the tables that name none."""


def format_layouts(
    embeddings: Mapping[str, Sequence[TableLayout]],
    kind: str = "text",
    optimizers: Mapping[str, str] | None = None,
) -> bytes:
    """Returns a layouts file of `kind` text, json or binary. `optimizers` go by table.

    TensorFlow can parse a file that describes a single embedding and no optimizers.
    """
    message = Layouts()
    for embedding, layouts in embeddings.items():
        for layout in sorted(layouts, key=lambda layout: layout.name):
            message.tables.append(messages.to_message(layout))
            message.tables[-1].embedding = embedding if len(embeddings) > 1 else ANY_EMBEDDING
            message.tables[-1].optimizer = (optimizers or {}).get(layout.name, "")
    if kind == "binary":
        return message.SerializeToString()
    if kind == "json":
        return (
            json_format.MessageToJson(message, preserving_proto_field_name=True) + "\n"
        ).encode()
    text = text_format.MessageToString(message, as_utf8=True, use_short_repeated_primitives=True)
    return f"{_HEADER}{VERSION}\n{text}".encode()


def parse_layouts(data: bytes, origin: str) -> dict[str, list[TableLayout]]:
    """Returns the layouts of each embedding, and refuses a file that lists no table."""
    layouts = parse_description(data, origin).layouts
    if not layouts:
        raise _unusable(origin, "it describes no table")
    return layouts


def parse_description(data: bytes, origin: str) -> LayoutsFile:
    try:
        message = _parse_message(data)
        _require_known_version(message.version)
        limits.require(len(message.tables), limits.TABLES, "Tables")
        by_embedding: dict[str, list[Layout]] = {}
        for table in message.tables:
            by_embedding.setdefault(table.embedding, []).append(table)
        topology = _default_topology(message)
        if not (by_embedding or topology or message.optimizer):
            raise ValueError("it describes no table")
        layouts = {name: _complete(tables, topology) for name, tables in by_embedding.items()}
        return LayoutsFile(layouts, topology, _optimizers(message))
    except (ValueError, RefusedError, text_format.Error, json_format.Error) as error:
        raise _unusable(origin, " ".join(str(error).split())[:400].rstrip(".")) from error


def _unusable(origin: str, cause: str) -> RefusedError:
    return RefusedError(f"{origin} is not a usable layouts file: {cause}.")


def _require_known_version(version: int) -> None:
    if version > VERSION:
        raise ValueError(f"it has version {version}; upgrade sparsecore-reshard to read it")


def _parse_message(data: bytes) -> Layouts:
    # Protobuf itself tells the binary form: text does not parse into whole tables.
    with contextlib.suppress(DecodeError, UnicodeDecodeError):
        message = Layouts.FromString(data)
        if any(table.table_name and table.unsharded_shape for table in message.tables):
            return message
    try:
        text = decode(data, "the file")
    except RefusedError as error:
        raise ValueError(f"it is neither text nor a whole binary message. {error}") from error
    return _parse_text(text)


def _parse_text(text: str) -> Layouts:
    text = re.sub(r"\r\n?", "\n", text).rstrip("\x1a")
    if header := _HEADER_LINE.search(text):
        _require_known_version(int(header[1]))
    text = _as_protobuf_reads_it(text)
    try:
        return _parse_fields(text, skip_unknown=False)
    except (text_format.Error, json_format.Error):
        # An unknown field may be a newer version's, and then that is the cause to give.
        with contextlib.suppress(text_format.Error, json_format.Error, RecursionError):
            _require_known_version(_parse_fields(text, skip_unknown=True).version)
        raise


def _as_protobuf_reads_it(text: str) -> str:
    """Takes out comments and trailing commas, and spells out counts such as 2M."""
    text = _COMMENT.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    text = _TRAILING_COMMA.sub(lambda match: match[1] or "", text)
    text = _TYPED_NUMBER.sub(lambda match: match[1] or str(parse_count(match[2], "Number")), text)
    for match in _GROUPED_DIGITS.finditer(text):
        # The text format would read it as octal, and [1,000] as two numbers.
        if match[2]:
            raise ValueError(f"{match[2]} starts with a zero; write 1000 or 1_000")
    return text


def _parse_fields(text: str, skip_unknown: bool) -> Layouts:
    if text.lstrip().startswith("{"):
        return json_format.Parse(text, Layouts(), ignore_unknown_fields=skip_unknown)
    return text_format.Parse(text, Layouts(), allow_unknown_field=skip_unknown)


def _default_topology(message: Layouts) -> Topology | None:
    counted = message.devices or message.cores_per_device
    if message.topology and counted:
        raise ValueError("give topology, or devices with cores_per_device, but not both")
    if message.topology:
        return parse_slice(message.topology)
    return Topology(message.devices, message.cores_per_device) if counted else None


def _optimizers(message: Layouts) -> dict[str, str]:
    optimizers = {ANY_TABLE: parse_optimizer(message.optimizer)} if message.optimizer else {}
    for table in message.tables:
        if table.optimizer:
            name = parse_optimizer(table.optimizer)
            if optimizers.setdefault(table.table_name, name) != name:
                raise ValueError(f"two tables named {table.table_name!r} have different optimizers")
    return optimizers


def _complete(tables: list[Layout], topology: Topology | None) -> list[TableLayout]:
    """Returns the layouts of one embedding, deriving what the short form leaves out."""
    stacks: dict[str, list[Layout]] = {}
    for table in tables:
        if not table.table_name:
            raise ValueError("each table needs a table_name")
        if len(table.unsharded_shape) != 2:
            raise ValueError(
                f"table {table.table_name!r} needs an unsharded_shape: [rows, width], not "
                f"{list(table.unsharded_shape)}; write large numbers as 2500 or 2_500"
            )
        if min(table.unsharded_shape) < 0:
            raise ValueError(f"table {table.table_name!r} has a negative shape")
        table.stacked_table_name = table.stacked_table_name or table.table_name
        if topology and not (table.num_sparse_cores or table.num_partitions):
            table.num_sparse_cores, table.num_partitions = topology.cores, topology.devices
        if not table.num_sparse_cores:
            raise ValueError('it needs a topology, such as: topology: "v5p-8"')
        stacks.setdefault(table.stacked_table_name, []).append(table)
    layouts = [layout for stack in stacks.values() for layout in _complete_stack(stack)]
    if fault := find_fault(layouts):
        raise ValueError(fault)
    return layouts


def _complete_stack(tables: list[Layout]) -> list[TableLayout]:
    if all(t.unsharded_padded_shape and t.total_rows_per_sparse_core_shard for t in tables):
        return [messages.from_message(table) for table in tables]
    stack = tables[0].stacked_table_name
    by_name = {table.table_name: table for table in tables}
    if len(by_name) < len(tables):
        raise ValueError(f"stack {stack!r} has a table twice")
    if len({messages.topology_of(table) for table in tables}) > 1:
        raise ValueError(f"the tables of stack {stack!r} disagree on its topology")
    # A name that TensorFlow made up gives the order away, however the tables were listed.
    order = sorted(by_name) if stack == "_".join(sorted(by_name)) else list(by_name)
    if offsets := any(table.sparse_core_shard_row_offset for table in tables):
        order.sort(key=lambda name: by_name[name].sparse_core_shard_row_offset)
    shapes = {n: (by_name[n].unsharded_shape[0], by_name[n].unsharded_shape[1]) for n in order}
    rotated = any(table.sparse_core_shard_rotation for table in tables)
    listed = {name: 0 if offsets or rotated else place for place, name in enumerate(by_name)}
    layouts = []
    for derived in build_stack(stack, shapes, messages.topology_of(tables[0])):
        merged, typed = messages.to_message(derived), by_name[derived.name]
        merged.ClearField("unsharded_shape")
        if typed.unsharded_padded_shape:
            merged.ClearField("unsharded_padded_shape")
        merged.MergeFrom(typed)
        layout = replace(messages.from_message(merged), listed_at=listed[derived.name])
        layouts.append(
            replace(layout, rotation=typed.sparse_core_shard_rotation) if rotated else layout
        )
    return layouts
