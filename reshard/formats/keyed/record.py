"""The note that we leave in a checkpoint to say which tensors are tables and slots."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from reshard.containers.parsing import expect, json_object, parsing, text
from reshard.layout.optimizers import PARAMETERS

RECORD = "reshard_tables"
"""Its name, wherever a format has room for it."""


@dataclass(frozen=True)
class Recorded:
    embedding: str
    name: str
    keys: Mapping[str, str]
    """By slot, PARAMETERS included."""
    copies: Sequence[str] = ()
    """The keys of the tensors that were tied to it."""


def serialize(tables: Sequence[Recorded]) -> str:
    entries = [{name: v for name, v in vars(t).items() if v or name != "copies"} for t in tables]
    return json.dumps({"tables": entries}, separators=(",", ":"))


def parse(record: object, present: Collection[str], path: str) -> list[Recorded]:
    if record is None:
        return []
    with parsing(path, f"the checkpoint that its {RECORD} describes"):
        tables = [
            Recorded(
                text(table["embedding"]),
                text(table["name"]),
                {slot: text(key) for slot, key in expect(table["keys"], dict).items()},
                [text(key) for key in expect(table.get("copies", []), list)],
            )
            for table in json_object(text(record))["tables"]
        ]
        keys = [key for table in tables for key in table.keys.values()]
        if len(set(keys)) < len(keys) or any(PARAMETERS not in table.keys for table in tables):
            raise ValueError("it lists a tensor twice, or a table with no weights")
        for key in keys:
            if key not in present:
                raise KeyError(key)
    return tables
