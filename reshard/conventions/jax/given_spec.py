"""An `EmbeddingSpecProto` that a user gives in place of a layouts file."""

from __future__ import annotations

import contextlib

from google.protobuf import json_format, text_format
from google.protobuf.message import DecodeError

from reshard import text
from reshard.conventions.jax.spec import layouts_of
from reshard.errors import DamagedError, RefusedError
from reshard.layout.jax_stacking import rotation_step
from reshard.layout.table import TableLayout, by_stack
from reshard.layout.topology import CORES_PER_DEVICE, Topology
from reshard.protos.embedding_spec_pb2 import EmbeddingSpec
from reshard.remarks import Remark
from reshard.remarks.jax import DEVICES_OF_SPEC


def layouts_from_spec(
    data: bytes, origin: str, assumptions: list[Remark], topology: Topology | None = None
) -> dict[str, list[TableLayout]] | None:
    """Returns the layouts of a spec in binary, text or JSON, or None if the data is no spec.

    A spec places every row, but does not say how many devices its cores make up. That is taken
    from `topology`, or else from the rotations, and then stated in `assumptions`.
    """
    try:
        spec = _parse(data, origin)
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


def _parse(data: bytes, origin: str) -> EmbeddingSpec | None:
    with contextlib.suppress(DecodeError):
        spec = EmbeddingSpec.FromString(data)
        # A binary layouts file parses too, but has nothing where a spec has its tables.
        if any(stack.table_specs for stack in spec.stacked_table_specs):
            return spec
    try:
        typed = text.decode(data, origin)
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
