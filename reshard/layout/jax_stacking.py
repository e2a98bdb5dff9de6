"""The stacking rules of jax-tpu-embedding, on which keras-rs and TorchRec build as well."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from reshard.layout.stacking import Candidate, first_fit
from reshard.layout.table import Shape, TableLayout, build_stack
from reshard.layout.topology import Topology

ACTIVATION_BYTES_LIMIT = 2 << 20
_LONGEST_NAME = 50


def stack_name(tables: Iterable[str], short: bool = True, cut: str = "...") -> str:
    """Joins the tables' names. A long name is shortened, with `cut` before a hash of the whole."""
    name = "_".join(tables)
    if not short or len(name) <= _LONGEST_NAME:
        return name
    return f"{name[:_LONGEST_NAME]}{cut}{hashlib.sha256(name.encode()).hexdigest()[:12]}"


def auto_stack(tables: Iterable[Candidate], cores: int, limit: int) -> list[list[str]]:
    """Stacks tables in the order given, up to `limit` bytes of activations on each of `cores`."""
    return first_fit(tables, lambda table: (table.activation_bytes(cores),), (limit,))


def lay_out(
    stack: str,
    shapes: Mapping[str, Shape],
    topology: Topology,
    rotations: Iterable[int] | None = None,
) -> list[TableLayout]:
    """Lays out a stack whose tables, unlike TensorFlow's, may have any width and any rotation."""
    layouts = build_stack(stack, shapes, topology)
    width = max(layout.padded_shape[1] for layout in layouts)
    if rotations is None:
        rotations = [layout.rotation for layout in layouts]
    return [
        replace(
            each, padded_shape=(each.padded_shape[0], width), rotation=rotation % topology.cores
        )
        for each, rotation in zip(layouts, rotations, strict=True)
    ]


def rotation_step(stack: Sequence[TableLayout]) -> int | None:
    """Returns how much further each table of a stack of several is rotated, if that is constant."""
    step = stack[1].rotation % stack[0].cores
    return step if rotates_by(stack, step) else None


def rotates_by(stack: Sequence[TableLayout], step: int) -> bool:
    return all((each.rotation - index * step) % each.cores == 0 for index, each in enumerate(stack))
