"""Tells the tables among a checkpoint's tensors, and their slots, from the rest."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

from reshard.errors import RefusedError
from reshard.formats.keyed import colossal, record, torchrec
from reshard.formats.keyed.record import Recorded
from reshard.layout import optimizers
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import DEFAULT_EMBEDDING, Checkpoint, ReadOptions, Table
from reshard.model.tensor import FLOAT_DTYPES, Tensor

_KNOWN_SLOTS = sorted({slot for slots in optimizers.SLOTS.values() for slot in slots})


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyedCheckpoint(Checkpoint):
    loose_tables = True

    tensors: Mapping[str, Tensor]
    """Tables and others alike, by key."""
    recorded: Sequence[Recorded]


class Found(TypedDict):
    """Fields of a KeyedCheckpoint."""

    path: str
    tensors: Mapping[str, Tensor]
    recorded: Sequence[Recorded]
    tables: list[Table]
    others: dict[str, Tensor]
    notes: list[str]
    obstacles: list[str]


def find_tables(
    path: str,
    tensors: Mapping[str, Tensor],
    stored_record: object,
    options: ReadOptions,
    notes: Sequence[str] = (),
) -> Found:
    """`--table` has the last word on a name, then our record, then the owners' conventions."""
    recorded, remarks = record.parse(stored_record, tensors, path), list(notes)
    cached, obstacles = colossal.find_cached(tensors)
    tables = _by_convention(tensors, cached, remarks)
    for entry in recorded:
        slots = {slot: tensors[key] for slot, key in entry.keys.items()}
        table = _table(entry.embedding, entry.name, slots[PARAMETERS])
        tables[entry.keys[PARAMETERS]] = replace(table, tensors=slots)
    _add_named(tables, options.find_tables(tensors))
    in_slots = {
        t.key for table in tables.values() for t in map(table.tensors.get, table.slots) if t
    }
    tables = {key: table for key, table in tables.items() if key not in in_slots}
    tables = _with_state(tables, {key: t for key, t in tensors.items() if key not in in_slots})
    for key in tables.keys() & cached.keys():
        tables[key] = replace(tables[key], row_index=cached[key].idx_map)
    taken = {tensor.key for table in tables.values() for tensor in table.all_tensors}
    return Found(
        path=path,
        tensors=tensors,
        recorded=recorded,
        tables=sorted(tables.values(), key=lambda table: (table.embedding, table.name)),
        others={key: tensor for key, tensor in tensors.items() if key not in taken},
        notes=remarks,
        obstacles=obstacles,
    )


def _table(embedding: str, name: str, tensor: Tensor) -> Table:
    return replace(Table.from_tensor(name, tensor), embedding=embedding, plain=False)


def _by_convention(
    tensors: Mapping[str, Tensor], cached: Mapping[str, colossal.Cached], notes: list[str]
) -> dict[str, Table]:
    tables, collected = {}, torchrec.collected(tensors)
    for key, tensor in tensors.items():
        if match := collected.get(key):
            embedding, name = match["head"][:-1], match["name"]
        elif key in cached:
            name = re.split(r"[./]", cached[key].owner)[-1]
            embedding, name = cached[key].owner.removesuffix(name)[:-1], name or "weight"
        else:
            continue
        if tensor.dtype in FLOAT_DTYPES:
            tables[key] = _table(embedding, name, tensor)
        else:
            notes.append(f"{key!r} holds {tensor.dtype}, so it is not taken for a table.")
    return tables


def _add_named(tables: dict[str, Table], named: Mapping[str, Tensor]) -> None:
    names: dict[str, str] = {}
    for name, tensor in named.items():
        if names.setdefault(tensor.key, name) != name:
            raise RefusedError(
                f"Tables {names[tensor.key]!r} and {name!r} would both be {tensor.key!r}. Give "
                "each --table its own key, and put {table} in --key."
            )
        known = tables.get(tensor.key) or Table.from_tensor(name, tensor)
        layout = replace(known.layout, name=name, stack=name)
        tables[tensor.key] = replace(known, embedding=DEFAULT_EMBEDDING, layout=layout, plain=True)


def _with_state(tables: Mapping[str, Table], tensors: Mapping[str, Tensor]) -> dict[str, Table]:
    stored: dict[str, list[Tensor]] = {}
    doubtful = set()
    for key, owners in torchrec.state_owners(tensors).items():
        for owner in owners if key not in tables else ():
            stored.setdefault(owner, []).append(tensors[key])
            doubtful |= {owner} if len(owners) > 1 else set()
    found = dict(tables)
    for key, table in tables.items():
        beside = {slot: tensors.get(f"{key}.{slot}") for slot in _KNOWN_SLOTS}
        own = {s: t for s, t in beside.items() if t and t.key not in tables} | dict(table.tensors)
        certain = key not in doubtful and len(own) == 1
        slots, foreign = torchrec.sort_state(tensors[key], stored.get(key, ()), certain)
        found[key] = replace(table, tensors=own | slots, foreign_state=foreign)
    return found
