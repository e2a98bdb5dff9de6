"""Finds keras-rs's stacks among variables that have numbers and no names.

A layer's list holds a stack, its slots, the next stack and so on, and then the count of steps.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reshard.containers.hdf5.tree import join
from reshard.conventions.keras_rs.names import ITERATION, OPTIMIZERS, in_variable_order
from reshard.conventions.keras_rs.stacking import LayerConfig
from reshard.errors import RefusedError
from reshard.layout.optimizers import PARAMETERS, alternatives
from reshard.layout.stored_stacks import StoredStacks
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import ReadOptions, Table
from reshard.model.tensor import Tensor

_ALIGNMENT = 8
_OPTIMIZER_LINE = f'optimizer: "NAME"  # {alternatives(OPTIMIZERS)}. A table may name its own.'


@dataclass(frozen=True)
class DescribedStack:
    """All that it takes to read a stack and its slots from a numbered list."""

    layouts: Sequence[TableLayout]
    optimizer: str
    """Empty while it is not known."""

    @property
    def slots(self) -> tuple[str, ...]:
        """PARAMETERS and the slots, in the order of their variables."""
        return PARAMETERS, *OPTIMIZERS[self.optimizer]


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

    @property
    def lasting_keys(self) -> dict[str, Tensor]:
        """The variables after the stacks, by keys that do not depend on the number of stacks."""
        later = {f"{ITERATION}+{number}": tensor for number, tensor in enumerate(self.after, 1)}
        return {join(self.path, k): t for k, t in {ITERATION: self.iteration, **later}.items()}

    def stored_stacks(self, config: LayerConfig | None) -> StoredStacks:
        """Returns what the list shows of the layouts, and what to ask the user for."""
        longest = 0 if config else max(size for _, size in self.runs)
        lines = ["# Where several stacks have one shape, give each a name of its own."]
        lacks = "the topology" if config else "the topology or the tables in them"
        keep = (
            "If it is no DistributedEmbedding, and only has variables like one's, say so with "
            f"--keep {self.matrices[0].key}"
        )
        return StoredStacks(
            embedding=self.path,
            shapes={f"stack{number}": shape for number, (shape, _) in enumerate(self.runs)},
            named=False,
            configured=config.layouts if config else None,
            lack=f"keras-rs does not store {lacks}",
            more_lines=[
                *(lines if longest > 1 else ()),
                *([_OPTIMIZER_LINE] if longest > 2 else ()),
            ],
            advice="" if config else keep,
        )

    def with_optimizers(
        self, layouts: Sequence[TableLayout], config: LayerConfig | None, options: ReadOptions
    ) -> list[DescribedStack] | None:
        """Gives each stack the optimizer that is named, or that the number of matrices proves.

        Returns None if the stacks do not fit the list.
        """
        stacks = in_variable_order(layouts)
        runs = [list(run) for _, run in itertools.groupby(stacks, lambda s: s[0].stack_shape)]
        if [run[0][0].stack_shape for run in runs] != [shape for shape, _ in self.runs]:
            return None
        known = {table.name: table.optimizer for table in config.tables} if config else {}
        # A layer that is not trainable has no slots, whatever its optimizers.
        frozen = len(stacks) == len(self.matrices)
        chosen: list[str] = []
        for run, (_, size) in zip(runs, self.runs, strict=True):
            named = ["sgd" if frozen else _named_optimizer(stack, known, options) for stack in run]
            if (counted := _complete_by_count(named, size)) is None:
                return None
            chosen += counted
        return list(map(DescribedStack, stacks, chosen))

    def request_for_optimizer(self, origin: str, options: ReadOptions) -> str:
        return (
            f"{origin} does not name the slots of {self.path!r}, and their number fits more than "
            f"one optimizer. Add this line to the file of {options.layouts_flag}:\n"
            f"  {_OPTIMIZER_LINE}"
        )

    def tables(self, stacks: Sequence[DescribedStack]) -> list[Table]:
        """Deals the matrices out to the stacks. Raises ValueError unless they are just theirs."""
        shapes = [stack.layouts[0].stack_shape for stack in stacks for _ in stack.slots]
        if shapes != [matrix.shape for matrix in self.matrices]:
            raise ValueError(f"the variables of {self.path!r} are not those that were written")
        matrices, tables = iter(self.matrices), []
        for stack in stacks:
            tensors = {slot: next(matrices) for slot in stack.slots}
            tables += [Table(self.path, layout, tensors) for layout in stack.layouts]
        return tables


def find_stacked_layer(path: str, variables: Sequence[Tensor]) -> StackedLayer | None:
    """Returns the layer if its list could hold stacks, which must never be read as plain."""
    for end, tensor in enumerate(variables):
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


def _named_optimizer(
    stack: Sequence[TableLayout], known: Mapping[str, str | None], options: ReadOptions
) -> str:
    """Returns the optimizer that the config or the user names for a stack, or else ""."""
    given = options.optimizers
    own = {given.get(table.name) or known.get(table.name) for table in stack} - {None}
    name = next(iter(own), None) or given.get("", "")
    if len(own) > 1 or (name and name not in OPTIMIZERS):
        raise RefusedError(
            f"{options.layouts_flag}: the tables of stack {stack[0].stack!r} need one optimizer, "
            f"which in keras-rs is {alternatives(OPTIMIZERS)}."
        )
    return name


def _complete_by_count(optimizers: list[str], matrices: int) -> list[str] | None:
    """Fills in what the number of matrices proves, for stacks of one shape. None if none fits."""
    unknown = optimizers.count("")
    spare = matrices - sum(1 + len(OPTIMIZERS.get(name, ())) for name in optimizers)
    if not 0 <= spare <= unknown * max(map(len, OPTIMIZERS.values())):
        return None
    fitting = [name for name, slots in OPTIMIZERS.items() if len(slots) == spare]
    proven = fitting[0] if len(fitting) == 1 and (unknown == 1 or not spare) else ""
    return [name or proven for name in optimizers]
