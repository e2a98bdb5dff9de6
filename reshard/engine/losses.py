"""What casting and quantizing do to the values, added up over the tasks of a run."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from reshard.model.quantizers import RoundingError


@dataclass
class Losses:
    not_finite: Counter[str] = field(default_factory=Counter)
    """How many NaNs and infinities were cast to fewer bits, by the label of the move."""
    rounding: dict[str, RoundingError] = field(default_factory=dict)
    """The error of each quantized table, by its full name."""

    def add_rounding(self, table: str, error: RoundingError) -> None:
        self.rounding[table] = error.plus(self.rounding.get(table, RoundingError()))

    def add(self, other: Losses) -> None:
        self.not_finite.update(other.not_finite)
        for table, error in other.rounding.items():
            self.add_rounding(table, error)
