"""What a convention says about the tensors that are no table's, in terms that all of them share."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from reshard.model.checkpoint import Table

KERNEL = "kernel"
"""The matrix of a linear layer, with a row for each input."""
EMBEDDING, SCALE, BIAS = "embedding", "scale", "bias"
MEAN, VARIANCE = "moving mean", "moving variance"
WEIGHT = "weight"
"""PyTorch's one name for an embedding, a scale, and a kernel that has a row for each output."""

FIRST_MOMENT, SECOND_MOMENT = "Adam's first moment", "Adam's second moment"
SUM_OF_SQUARES, MOMENTUM = "Adagrad's sum", "SGD's momentum"
"""The optimizer state that means the same in every framework."""

_WRAPPERS = {
    *("", "model", "module", "_orig_mod", "_dmp_wrapped_module", "app", "state_dict"),
    *("model_state_dict", "state", "train_state", "params", "batch_stats"),
}


@dataclass(frozen=True)
class Weight:
    """A variable of the model."""

    key: str
    layers: Sequence[str]
    """The dotted path of its layer. Keras may have a second: by attributes, and by names."""
    role: str
    """One of the roles above, or else the variable's own name."""
    is_numbered: bool = False
    """Whether its key tells only its position."""
    is_guess: bool = False
    """Whether only shapes suggest the role, so that `--dense` has to confirm it."""


@dataclass(frozen=True)
class State:
    """A tensor that an optimizer keeps for a weight."""

    key: str
    name: str
    owner: str | None
    """The key of the weight, if the file shows it."""
    rate: str | None = None
    """The key of the learning rate, if the state is stored times minus that, as in Keras's SGD."""
    by_order: bool = False
    """Whether the owner rests on the optimizer listing the weights in the model's order."""


@dataclass(frozen=True, kw_only=True)
class Description:
    framework: str
    defaults: str
    """Those of the framework's settings that others choose differently, and that no file shows."""
    weights: Sequence[Weight] = ()
    state: Sequence[State] = ()
    counters: Sequence[str] = ()
    """The keys of the tensors that count the job's steps."""
    table_counters: Mapping[Table, str] = field(default_factory=dict)
    """For a table whose optimizer counts its own steps: the key of that count."""
    schedules: Sequence[str] = ()
    """The keys of the counts that cannot be set alone, since the rate they gave is stored too."""
    settings: Collection[str] = ()
    """The keys of what is neither learned nor counted, such as a learning rate or a metric."""

    @cached_property
    def job_counters(self) -> list[str]:
        """Those of the `counters` that no table has to itself."""
        return [key for key in self.counters if key not in self.table_counters.values()]

    def counters_of(self, table: Table | None) -> list[str]:
        """Returns the keys of the counters that go with a table's slots."""
        own = self.table_counters.get(table) if table else None
        return [own] if own else self.job_counters


def layer_path(words: Iterable[str]) -> str:
    """Joins the words of a path, without the first ones that only say where the model is."""
    return ".".join(itertools.dropwhile(_WRAPPERS.__contains__, words))


def common_names(names: Collection[str], known: Iterable[Mapping[str, str]]) -> dict[str, str]:
    """Translates the names of one weight's state, if they are just those of a known optimizer."""
    found = next((each for each in known if each.keys() == set(names)), {})
    return {name: found.get(name, name) for name in names}
