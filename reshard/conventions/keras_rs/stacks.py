"""Finds keras-rs's stacks among variables that have numbers and no names.

A layer's list holds a stack, its slots, the next stack and so on, and then the count of steps.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from reshard.containers.hdf5.tree import is_optimizer
from reshard.conventions.keras_rs import finding
from reshard.conventions.keras_rs.finding import Undescribed
from reshard.conventions.keras_rs.names import OPTIMIZERS, in_variable_order
from reshard.conventions.keras_rs.stacking import LayerConfig
from reshard.errors import DamagedError, RefusedError
from reshard.formats.keras.note import NotedStack
from reshard.layout.optimizers import PARAMETERS
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import ReadOptions, Table
from reshard.model.tensor import Tensor

_ALIGNMENT = 8
_OPTIMIZER_LINE = 'optimizer: "NAME"  # sgd, adagrad, adam or ftrl. A table may name its own.'


@dataclass(frozen=True)
class StackedLayer:
    """The list of a layer's own variables. Only a subclass has any before or after."""

    path: str
    before: Sequence[Tensor]
    matrices: Sequence[Tensor]
    iteration: Tensor
    after: Sequence[Tensor]

    @property
    def runs(self) -> list[tuple[tuple[int, ...], int]]:
        """Each shape, with the number of matrices in a row that have it."""
        shapes = (matrix.shape for matrix in self.matrices)
        return [(shape, len(list(run))) for shape, run in itertools.groupby(shapes)]


def find_stacked_layer(path: str, variables: list[Tensor]) -> StackedLayer | None:
    """Any layer that could hold stacks counts as one, or else they could be read as plain."""
    for end, tensor in enumerate(() if is_optimizer(variables) else variables):
        if (tensor.shape, tensor.dtype) == ((), "float32"):
            start = end
            while start and _could_be_stack(variables[start - 1]):
                start -= 1
            if start < end:
                matrices, after = variables[start:end], variables[end + 1 :]
                return StackedLayer(path, variables[:start], matrices, tensor, after)
    return None


def _could_be_stack(tensor: Tensor) -> bool:
    aligned = all(size % _ALIGNMENT == 0 for size in tensor.shape)
    return len(tensor.shape) == 2 and tensor.dtype == "float32" and aligned


def noted_tables(layer: StackedLayer, stacks: Sequence[NotedStack], origin: str) -> list[Table]:
    shapes = [
        stack.layouts[0].stack_shape
        for stack in stacks
        for _ in (PARAMETERS, *OPTIMIZERS[stack.optimizer])
    ]
    if shapes != [matrix.shape for matrix in layer.matrices]:
        raise DamagedError(
            f"{origin} is damaged: the variables of {layer.path!r} are not those that "
            "sparsecore-reshard wrote there. Use another copy of it."
        )
    return _tables(layer, stacks)


def described_tables(
    layer: StackedLayer, config: LayerConfig | None, options: ReadOptions, origin: str
) -> list[Table]:
    """Raises Undescribed, with the file to fill in, unless the user's file says enough."""
    layouts = finding.described_layouts(layer.path, config, options)
    if not layouts:
        raise Undescribed(_request(layer, config, options, origin))
    stacks = in_variable_order(layouts)
    runs = [list(run) for _, run in itertools.groupby(stacks, lambda at: at[0].stack_shape)]
    known = {table.name: table.optimizer for table in config.tables} if config else {}
    chosen: list[str] | None = None
    if [run[0][0].stack_shape for run in runs] == [shape for shape, _ in layer.runs]:
        # A layer that is not trainable has no slots, whatever its optimizers.
        frozen = len(stacks) == len(layer.matrices)
        named = [["sgd" if frozen else _optimizer(s, known, options) for s in run] for run in runs]
        counted = [_by_count(run, size) for run, (_, size) in zip(named, layer.runs, strict=True)]
        chosen = None if None in counted else [name for run in counted for name in run or ()]
    if chosen is None:
        given = [stack[0].stack_shape for stack in stacks]
        stored = ", ".join(f"{size} of {shape}" for shape, size in layer.runs)
        topology = layouts[0].topology
        raise finding.misfit(layer.path, origin, topology, f"{given} with their slots", stored)
    if "" in chosen:
        raise Undescribed(
            f"{origin} does not name the slots of {layer.path!r}, and their number fits more than "
            f"one optimizer. Add this line to the file of --source-layouts:\n  {_OPTIMIZER_LINE}"
        )
    finding.require_agreement(layer.path, layouts, config, origin)
    return _tables(layer, list(map(NotedStack, stacks, chosen)))


def _optimizer(
    stack: Sequence[TableLayout], known: dict[str, str | None], options: ReadOptions
) -> str:
    """The one that the config or the user names, or else ""."""
    given = options.optimizers
    own = {given.get(at.name) or known.get(at.name) for at in stack} - {None}
    name = next(iter(own), None) or given.get("", "")
    if len(own) > 1 or (name and name not in OPTIMIZERS):
        raise RefusedError(
            f"--source-layouts: the tables of stack {stack[0].stack!r} need one optimizer, which "
            "in keras-rs is sgd, adagrad, adam or ftrl."
        )
    return name


def _by_count(optimizers: list[str], matrices: int) -> list[str] | None:
    """Fills in what the number of matrices proves, for stacks of one shape. None if none fits."""
    unknown = optimizers.count("")
    spare = matrices - sum(1 + len(OPTIMIZERS.get(name, ())) for name in optimizers)
    if not 0 <= spare <= 2 * unknown:
        return None
    proven = "sgd" if not spare else "adagrad" if spare == unknown == 1 else ""
    return [name or proven for name in optimizers]


def _tables(layer: StackedLayer, stacks: Sequence[NotedStack]) -> list[Table]:
    matrices, tables = iter(layer.matrices), []
    for stack in stacks:
        tensors = {slot: next(matrices) for slot in (PARAMETERS, *OPTIMIZERS[stack.optimizer])}
        tables += [Table(layer.path, layout, tensors) for layout in stack.layouts]
    return tables


def _request(
    layer: StackedLayer, config: LayerConfig | None, options: ReadOptions, origin: str
) -> str:
    shapes = {f"stack{number}": shape for number, (shape, _) in enumerate(layer.runs)}
    more = []
    if not config and any(size > 1 for _, size in layer.runs):
        more.append("# Where several stacks have one shape, give each a name of its own.")
    if not config and any(size > 2 for _, size in layer.runs):
        more.append(_OPTIMIZER_LINE)
    request = finding.request_for_layouts(layer.path, shapes, config, options, None, origin, more)
    if config:
        return request
    return (
        f"{request}\nIf it is no DistributedEmbedding, and only has variables like one's, say so "
        f"with --keep {layer.matrices[0].key}"
    )
