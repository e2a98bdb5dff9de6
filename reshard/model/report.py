"""The base of what the public functions return."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, fields
from typing import Any

from reshard.remarks import Remark


@dataclass(frozen=True)
class Report:
    """A subclass that declares `changes` or `assumptions` as `warnings` is gets them filled too."""

    remarks: list[Remark] = field(kw_only=True)
    warnings: list[str] = field(init=False)
    """The messages of the remarks of that level."""

    def __post_init__(self) -> None:
        for level in ("change", "assumption", "warning"):
            if f"{level}s" in self.__dataclass_fields__:
                messages = [remark.message for remark in self.remarks if remark.level == level]
                object.__setattr__(self, f"{level}s", messages)

    def to_dict(self) -> dict[str, Any]:
        """Returns just what `--json` prints."""
        return dict(json.loads(json.dumps(self, default=_shown_fields)))


def _shown_fields(record: Any) -> dict[str, Any]:
    return {each.name: getattr(record, each.name) for each in fields(record) if each.repr}
