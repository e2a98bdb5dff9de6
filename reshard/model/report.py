"""The base of everything that a public function returns."""

import dataclasses
import json
from typing import Any


class Report:
    def to_dict(self: Any) -> dict[str, Any]:
        """Just what `--json` prints."""
        return dict(json.loads(json.dumps(dataclasses.asdict(self))))
