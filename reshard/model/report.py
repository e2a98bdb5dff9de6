"""How a public function reports: in what it returns, and its warnings in the log too."""

import dataclasses
import json
import logging
from collections.abc import Iterable
from typing import Any


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        logging.getLogger("reshard").warning("%s", warning)


class Report:
    def to_dict(self: Any) -> dict[str, Any]:
        """Just what `--json` prints."""
        return dict(json.loads(json.dumps(dataclasses.asdict(self))))
