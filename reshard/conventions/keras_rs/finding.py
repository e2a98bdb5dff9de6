"""Works out the layouts of stored stacks from the model's config and from what the user adds."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence

from reshard.conventions.keras_rs.stacking import LayerConfig
from reshard.errors import RefusedError
from reshard.layout.table import TableLayout
from reshard.layout.topology import Topology
from reshard.model.checkpoint import ReadOptions


class Undescribed(RefusedError):
    """The stacks cannot be read until the user fills in the file that the message holds."""


def described_layouts(
    embedding: str, config: LayerConfig | None, options: ReadOptions
) -> Sequence[TableLayout]:
    """What `--source-layouts` says of this layer, with the config's help. Empty if nothing."""
    if given := options.layouts.get(embedding) or options.layouts.get(""):
        return given
    return config.layouts(options.topology) if config and options.topology else []


def find_layouts(
    embedding: str,
    shapes: Mapping[str, tuple[int, ...]],
    config: LayerConfig | None,
    options: ReadOptions,
    devices: int | None,
    origin: str,
) -> list[TableLayout]:
    """For a container that stores the name of each stack, and perhaps the number of devices."""
    described = described_layouts(embedding, config, options)
    if not described:
        raise Undescribed(request_for_layouts(embedding, shapes, config, options, devices, origin))
    layouts = [layout for layout in described if layout.stack in shapes]
    topology = described[0].topology
    other_devices = devices is not None and (not topology or topology.devices != devices)
    if other_devices or {at.stack: at.stack_shape for at in layouts} != shapes:
        given = {layout.stack: layout.stack_shape for layout in described}
        stored = f"{dict(shapes)}{f' from {devices} devices' if devices else ''}"
        raise misfit(embedding, origin, topology, str(given), stored)
    require_agreement(embedding, layouts, config, origin)
    return layouts


def misfit(
    embedding: str, origin: str, topology: Topology | None, given: str, stored: str
) -> RefusedError:
    return RefusedError(
        f"--source-layouts does not fit {embedding!r} in {origin}: on {topology} the stacks would "
        f"be {given}, but it stores {stored}. Check the topology and the tables."
    )


def require_agreement(
    embedding: str, layouts: Sequence[TableLayout], config: LayerConfig | None, origin: str
) -> None:
    """Refuses typed layouts where the config gives stacks of the same shapes with other rows."""
    topology = layouts[0].topology
    if not (config and topology):
        return
    configured = config.layouts(topology)

    def places(group: Sequence[TableLayout]) -> set[object]:
        return {(at.name, at.shape, at.stack_shape, at.offset, at.rotation) for at in group}

    def sizes(group: Sequence[TableLayout]) -> list[tuple[int, int]]:
        return sorted({at.stack: at.stack_shape for at in group}.values())

    if sizes(configured) == sizes(layouts) and places(configured) != places(layouts):
        raise RefusedError(
            f"--source-layouts contradicts the config in {origin}, which lists the tables of "
            f"{embedding!r} with other names, shapes or stacks. Leave only the topology in it."
        )


def request_for_layouts(
    embedding: str,
    shapes: Mapping[str, tuple[int, ...]],
    config: LayerConfig | None,
    options: ReadOptions,
    devices: int | None,
    origin: str,
    more: Sequence[str] = (),
) -> str:
    """Asks for just what the checkpoint does not prove. `more` are further lines of the file."""
    lacks = "the topology" if config else "the topology or the tables in them"
    lines = ['topology: "SLICE"  # The slice that saved it, such as v5p-8 or v6e-16.']
    if devices:
        lines = [f"devices: {devices}", "cores_per_device: CORES  # 4 on v5p, 2 on v6e and tpu7x"]
    ask = "Fill in this file, and pass it with --source-layouts:"
    if given := options.topology:
        lines = [f"devices: {given.devices}", f"cores_per_device: {given.cores_per_device}"]
        ask = f"--source-layouts lists none of its tables, and no config does either. {ask}"
    for stack, shape in () if config else shapes.items():
        lines += [
            f"# A line for each table in this stack of shape {list(shape)}, in feature order:",
            f'tables {{ embedding: {_quoted(embedding)} table_name: "NAME" '
            f"stacked_table_name: {_quoted(stack)} unsharded_shape: [ROWS, WIDTH] }}",
        ]
    return "\n  ".join(
        [
            f"{origin}: {embedding!r} holds SparseCore stacks of keras-rs, which does not store "
            f"{lacks}.\n{ask}",
            *lines,
            *more,
        ]
    )


def _quoted(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)
