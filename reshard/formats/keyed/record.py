"""The record that we store in a checkpoint, which says which tensors belong to each table."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from reshard import limits
from reshard.containers.parsing import count, expect, json_object, parsing, text
from reshard.layout.optimizers import PARAMETERS
from reshard.model.followers import Follower, Role
from reshard.model.quantizers import BITS
from reshard.model.tensor import Tensor

RECORD, HISTORY = "reshard_tables", "reshard_history"
"""The names of the notes, in whatever place a format has for them."""


@dataclass(frozen=True)
class Recorded:
    embedding: str
    name: str
    keys: Mapping[str, str]
    """By slot, PARAMETERS included."""
    followers: Sequence[Follower] = ()
    quantized: tuple[str, int] | None = None
    """The dtype and the width of a table in TorchRec's quantized rows, which show neither."""

    def fields(self) -> dict[str, Any]:
        copies = [each.tensor.key for each in self.followers if each.role is Role.COPY]
        followers = [
            {"key": f.tensor.key, "role": f.role.name, "axis": f.axis, "initial": f.initial}
            for f in self.followers
            if f.role is not Role.COPY
        ]
        optional = {"copies": copies, "followers": followers, "quantized": self.quantized}
        required = {"embedding": self.embedding, "name": self.name, "keys": self.keys}
        return required | {name: value for name, value in optional.items() if value}


def serialize(tables: Iterable[Recorded]) -> str:
    return json.dumps({"tables": [table.fields() for table in tables]}, separators=(",", ":"))


def parse(record: str | None, tensors: Mapping[str, Tensor], path: str) -> list[Recorded]:
    if record is None:
        return []
    with parsing(path, f"the checkpoint that its {RECORD} describes"):
        tables = [_table(expect(table, dict), tensors) for table in json_object(record)["tables"]]
        keys = [tensors[key].key for table in tables for key in table.keys.values()]
        if len(set(keys)) < len(keys) or any(PARAMETERS not in table.keys for table in tables):
            raise ValueError("it lists a tensor twice, or a table with no weights")
    return tables


def _table(fields: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Recorded:
    copies = map(text, expect(fields.get("copies", []), list))
    followers = [Follower(tensors[key], Role.COPY) for key in copies if key in tensors]
    for each in expect(fields.get("followers", []), list):
        tensor, axis = tensors[each["key"]], each["axis"]
        if axis is not None and count(axis) >= len(tensor.shape):
            raise ValueError(f"{tensor.key!r} has no axis {axis}")
        followers.append(Follower(tensor, Role[each["role"]], axis, float(each["initial"])))
    keys = {slot: text(key) for slot, key in expect(fields["keys"], dict).items()}
    quantized = None
    if "quantized" in fields:
        dtype, width = expect(fields["quantized"], list)
        if text(dtype) not in BITS or not 0 < count(width) <= limits.WIDTH:
            raise ValueError(f"it has quantized rows of an unknown kind, {width} times {dtype}")
        if len(tensors[keys[PARAMETERS]].shape) != 2:
            raise ValueError("it has quantized rows in a tensor that is no matrix")
        quantized = dtype, width
    return Recorded(text(fields["embedding"]), text(fields["name"]), keys, followers, quantized)
