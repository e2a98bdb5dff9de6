"""Tensors that go by a table's ids, and the claims that a convention makes about them."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from reshard.model.tensor import Tensor


class Role(enum.Enum):
    """What a follower is, which decides what its new entries hold. The values are for messages."""

    ROWWISE = "row-wise Adagrad state"
    """One sum of squared gradients for each row. `--expand-rowwise` can make a slot of it."""
    STATE = "optimizer state"
    """Any other state of the table's optimizer. New entries hold `Follower.initial`."""
    UNKNOWN_STATE = "state of an unknown optimizer"
    """State whose order or initial value is not known, so the table's rows cannot move under it."""
    AVERAGE = "moving average"
    """It has the table's shape, and its new rows start as the table's new rows."""
    COPY = "copy"
    """The table itself again under another key. It gets the table's values and dtype."""
    WEIGHTS = "weights"
    """Other weights of the model, such as a bias or an output layer. New entries are 0."""
    SCALES = "quantization scales"
    """A part of a quantized table beside its codes. It is computed from the table's rows."""

    @property
    def is_state(self) -> bool:
        """Whether it belongs to the optimizer, and so leaves with `--drop-slots`."""
        return self in (Role.ROWWISE, Role.STATE, Role.UNKNOWN_STATE)


@dataclass(frozen=True, eq=False)
class Follower:
    """A tensor with an axis that has an entry for each id of a table, in id order."""

    tensor: Tensor
    role: Role
    axis: int | None = 0
    """None for state with no such axis, such as Adafactor's columns, which stays as it is.

    The axis may hold the ids several times in a row, as the row-wise state of a table that is
    sharded by columns does.
    """
    initial: float = 0.0
    may_stay_behind: bool = False
    """Whether the table can leave its checkpoint without it, and with no flag that says so."""
    twin: str | None = None
    """The key of another follower, where the checkpoint stores the same weights twice."""

    def __str__(self) -> str:
        return f"{self.role.value} {self.tensor.key!r}"


@dataclass(frozen=True)
class Slot:
    """A tensor that is laid out just like a table's stack, and that an optimizer keeps for it."""

    tensor: Tensor
    name: str
    initial: float | None = None
    """The value that the optimizer starts it at, if the file states that."""
    may_stay_behind: bool = False
    """Whether an export of the plain table leaves it, unless the target has this slot too."""


class Evidence(enum.Enum):
    PROVEN = "the file leaves no other reading, so the tensor is carried with the table"
    LIKELY = "the file strongly suggests it, so the rows cannot move until a flag settles it"


@dataclass(frozen=True)
class Claim:
    """A convention's word that one of a checkpoint's other tensors is a table's."""

    weights: Tensor
    """The table's own tensor. A slot belongs to every table of a stack.

    It may also be one of the other tensors. Its copy then follows whichever table it follows.
    """
    part: Slot | Follower
    evidence: Evidence = Evidence.PROVEN
