"""The embedding spec, which describes the stacks of a checkpoint and the features of its job.

It is stored beside the stacks, and a user may also give it in place of a layouts file.
"""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError, Message

from reshard import limits
from reshard.containers.orbax.stored import KIND, damaged
from reshard.containers.parsing import parsing
from reshard.errors import DamagedError, RefusedError
from reshard.layout.jax_stacking import rotation_step
from reshard.layout.table import TableLayout, by_stack, find_fault
from reshard.layout.topology import CORES_PER_DEVICE, Topology
from reshard.protos.embedding_spec_pb2 import EmbeddingSpec, FeatureSpec, StackSpec, TableSpec
from reshard.remarks import Remark
from reshard.remarks.jax import DEVICES_OF_SPEC
from reshard.text import decode

SIGN = b"stacked_table_specs"
_FIELD = re.compile(r'"(?:\\.|[^"\\\n])*"|#.*|\b(\w+)\s*(?::?\s*(\{)|:)|(\})')
_GEOMETRY: dict[str, type[Message]] = {
    "stacked_table_specs": StackSpec,
    "table_specs": TableSpec,
    "feature_specs": FeatureSpec,
}


@dataclass(frozen=True)
class SpecFile:
    message: EmbeddingSpec
    complaint: str = ""
    """What a strict parser says of fields that this release does not know."""
    unknown_geometry: Sequence[str] = ()
    """Those of the unknown fields that could move rows."""


def parse_spec(data: bytes, path: str) -> SpecFile:
    with parsing(path, KIND):
        text = data.decode("utf-8-sig")
        try:
            return SpecFile(text_format.Parse(text, EmbeddingSpec()))
        except text_format.Error as unknown:
            try:
                spec = text_format.Parse(text, EmbeddingSpec(), allow_unknown_field=True)
            except text_format.Error as error:
                raise ValueError(error) from error
            return SpecFile(spec, str(unknown)[:200], _unknown_geometry(text))


def _unknown_geometry(text: str) -> list[str]:
    """Lists the unknown fields of stacks, tables and features. An optimizer's move no row."""
    inside, unknown = [""], []
    for name, opens, closes in _FIELD.findall(text):
        known = _GEOMETRY.get(inside[-1])
        if name and known and name not in known.DESCRIPTOR.fields_by_name:
            unknown.append(name)
        if opens:
            inside.append(name)
        elif closes and inside[1:]:
            inside.pop()
    return list(dict.fromkeys(unknown))


def count_feature_samples(feature: FeatureSpec) -> int:
    return math.prod(feature.output_shape[:-1])


def count_samples(stack: StackSpec, table: TableSpec) -> int:
    """Counts a table's samples on all devices together."""
    if not table.feature_specs:
        return stack.total_sample_count // len(stack.table_specs)
    return sum(map(count_feature_samples, table.feature_specs))


def layouts_of(stacks: Sequence[StackSpec], devices: int, path: str) -> list[TableLayout]:
    """Returns the tables' layouts. As in TensorFlow, only the first one states the batch."""
    with parsing(path, KIND):
        layouts = [_layout(s, table, devices) for s in stacks for table in s.table_specs]
    if fault := find_fault(layouts):
        raise damaged(path, fault)
    if not all(stack.table_specs for stack in stacks):
        raise damaged(path, "a stack has no tables")
    if batch := count_samples(stacks[0], stacks[0].table_specs[0]) // layouts[0].cores:
        layouts[0] = replace(layouts[0], batch_per_core=batch, features=1)
    return layouts


def _layout(stack: StackSpec, table: TableSpec, devices: int) -> TableLayout:
    cores, name = stack.num_sparsecores, table.table_name
    if not 0 < devices <= cores <= limits.CORES or cores % devices:
        raise ValueError(
            f"stack {stack.stack_name!r} has {cores} cores, but was saved from {devices} devices"
        )
    layout = TableLayout(
        name=name,
        stack=stack.stack_name,
        topology=Topology(devices, cores // devices),
        shape=(table.vocab_size, table.embedding_dim),
        padded_shape=(table.padded_vocab_size, table.padded_embedding_dim),
        stack_rows_per_core=stack.stack_vocab_size // cores,
        offset=table.row_offset_in_shard,
        rotation=table.shard_rotation,
    )
    if not name or (0 in layout.shape and 0 not in layout.padded_shape):
        raise ValueError(f"a table of stack {stack.stack_name!r} lacks its name or its shape")
    if not 0 <= count_samples(stack, table) <= limits.ROWS:
        raise ValueError(f"table {name!r} has an impossible batch size")
    for feature in table.feature_specs:
        if (feature.col_offset, feature.col_shift) != (layout.offset * cores, layout.rotation):
            raise ValueError(
                f"table {name!r} and its feature {feature.feature_name!r} disagree on its place"
            )
    return layout


def layouts_from_spec(
    data: bytes, origin: str, assumptions: list[Remark], topology: Topology | None = None
) -> dict[str, list[TableLayout]] | None:
    """Returns the layouts of a spec in binary, text or JSON, or None if the data is no spec.

    A spec places every row, but does not say how many devices its cores make up. That is taken
    from `topology`, or else from the rotations, and then stated in `assumptions`.
    """
    try:
        spec = _parse_given(data, origin)
        if spec is None:
            return None
        if not spec.stacked_table_specs:
            raise ValueError("it describes no stack")
        layouts = layouts_of(spec.stacked_table_specs, 1, origin)
    except (ValueError, text_format.Error, json_format.Error, DamagedError) as error:
        cause = " ".join(str(error.__cause__ or error).split())[:400].rstrip(".")
        raise RefusedError(f"{origin} is not a usable embedding spec: {cause}.") from error
    cores = {layout.cores for layout in layouts}
    if len(cores | {(topology or layouts[0]).cores}) > 1:
        wanted = f", and not for {topology}" if topology else ""
        raise RefusedError(f"{origin} is for {' and '.join(map(str, cores))} cores{wanted}.")
    topology = topology or _likely_topology(layouts, origin, assumptions)
    return {"": layouts_of(spec.stacked_table_specs, topology.devices, origin)}


def _parse_given(data: bytes, origin: str) -> EmbeddingSpec | None:
    with contextlib.suppress(DecodeError):
        spec = EmbeddingSpec.FromString(data)
        # A binary layouts file parses too, but has nothing where a spec has its tables.
        if any(stack.table_specs for stack in spec.stacked_table_specs):
            return spec
    try:
        typed = decode(data, origin)
    except RefusedError:
        return None
    if '"stackedTableSpecs"' in typed or '"stacked_table_specs"' in typed:
        return json_format.Parse(typed, EmbeddingSpec())
    if any(line.lstrip().startswith("stacked_table_specs") for line in typed.splitlines()):
        return text_format.Parse(typed, EmbeddingSpec())
    return None


def _likely_topology(
    layouts: list[TableLayout], origin: str, assumptions: list[Remark]
) -> Topology:
    """Infers the devices from the rotations, which by default grow by one device a table."""
    cores = layouts[0].cores
    steps = {rotation_step(stack) for stack in by_stack(layouts).values() if stack[1:]}
    per_device = next((n for n in CORES_PER_DEVICE if steps == {n} and cores % n == 0), cores)
    topology = Topology(cores // per_device, per_device)
    assumptions.append(DEVICES_OF_SPEC(path=origin, cores=cores, topology=topology))
    return topology
