"""Tells the tables among a checkpoint's tensors, and their slots, from the rest."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict

from reshard.conventions import colossal, torch_optim
from reshard.conventions.torch_optim import Parameter
from reshard.conventions.torchrec import names as torchrec
from reshard.errors import RefusedError
from reshard.formats.keyed import record, state, ties
from reshard.formats.keyed.record import Recorded
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import DEFAULT_EMBEDDING, Checkpoint, ReadOptions, Table
from reshard.model.tensor import FLOAT_DTYPES, Tensor

_EMBEDDING_KEY = re.compile(
    r"(?<![^./])([^./]{0,80}(?:emb|wte)[^./]{0,80})\.weight$", re.IGNORECASE
)


@dataclass(frozen=True, eq=False, kw_only=True)
class KeyedCheckpoint(Checkpoint):
    loose_tables = True

    tensors: Mapping[str, Tensor]
    """Tables and others alike, by key."""
    recorded: Sequence[Recorded]
    copies: Mapping[str, Sequence[str]]
    """The keys that are tied to each table, by the table's key."""
    kept: frozenset[str]
    """The keys of `--keep`."""

    @property
    def optimizer_is_closed(self) -> bool:
        """torch.optim lists its parameters, while TorchRec's fused state goes by their names."""
        is_fused = self.sharded or any(map(torchrec.state_head, self.tables))
        return not is_fused and any(table.external_slots for table in self.tables)

    @property
    def all_tensors(self) -> list[Tensor]:
        tied = [self.tensors[key] for keys in self.copies.values() for key in keys]
        return [*super().all_tensors, *tied]


class Found(TypedDict):
    """Fields of a KeyedCheckpoint."""

    path: str
    tensors: Mapping[str, Tensor]
    recorded: Sequence[Recorded]
    copies: Mapping[str, Sequence[str]]
    kept: frozenset[str]
    tables: list[Table]
    others: dict[str, Tensor]
    table_hints: dict[str, str]
    notes: list[str]
    obstacles: list[str]


def find_tables(
    path: str,
    tensors: Mapping[str, Tensor],
    stored_record: object,
    options: ReadOptions,
    notes: Sequence[str] = (),
    *,
    unreadable: Mapping[str, str] | None = None,
    parameters: Mapping[str, Parameter] | None = None,
    config_ties: bool | None = None,
) -> Found:
    """`--table` has the last word on a name, then our record, then the owners' conventions.

    `unreadable` says, by key, why a tensor cannot be a table or a slot. `parameters` describes
    numbered optimizer state, and `config_ties` is what a model's config says about tied weights.
    """
    recorded, remarks = record.parse(stored_record, tensors, path), list(notes)
    barred = {**(unreadable or {}), **torchrec.sparsecore_stacks(tensors)}
    named = options.find_tables(tensors)
    named_keys = {tensor.key for tensor in named.values()}
    for key in sorted(barred.keys() & {*named_keys, *options.slots.values()}):
        raise RefusedError(barred[key])
    cached, obstacles = colossal.find_cached(tensors)
    in_record = {key for entry in recorded for key in entry.keys.values()}
    for key in sorted(barred.keys() - options.keep):
        if key in in_record or key in cached or torchrec.TABLE_KEY.fullmatch(key):
            obstacles.append(barred[key])

    readable = {key: tensor for key, tensor in tensors.items() if key not in barred}
    usable = {e.keys[PARAMETERS]: e for e in recorded if barred.keys().isdisjoint(e.keys.values())}
    tables = _by_convention(readable, cached, remarks)
    tables = {
        key: t for key, t in tables.items() if key not in options.keep and key not in in_record
    }
    tables |= {key: _recorded(entry, tensors, named_keys) for key, entry in usable.items()}
    _add_named(tables, named)

    chosen = {key: usable[key].copies if key in usable else () for key in (*named_keys, *usable)}
    spoken_for = {*in_record, *options.keep, *options.slots.values()}
    copies = _settle_ties(tables, chosen, readable, spoken_for, config_ties)
    tables = {key: table for key, table in tables.items() if key in copies}

    # An earlier conversion has recorded all the slots that it knew. If it changed a table's shape,
    # state that was left as it was could now seem to be another table's.
    numbered = torch_optim.proven_state(tensors, copies, parameters or {})
    numbered = {key: entry for key, entry in numbered.items() if key not in usable}
    tables = state.attach(tables, tensors, copies, numbered, options, barred)
    for key in tables.keys() & cached.keys():
        tables[key] = replace(tables[key], row_index=cached[key].idx_map)
    remarks += [
        f"The rows of table {tables[key].name!r} are not in the order of its raw ids: "
        f"{map_key!r} remaps them, and whatever uses the table needs that map too."
        for key, map_key in torchrec.id_maps(tensors).items()
        if key in tables
    ]
    taken = {tensor.key for table in tables.values() for tensor in table.all_tensors}
    others = {key: tensor for key, tensor in tensors.items() if key not in taken}
    others |= {key: ties.stand_in(key) for keys in copies.values() for key in keys}
    return Found(
        path=path,
        tensors=tensors,
        recorded=recorded,
        copies={key: keys for key, keys in copies.items() if keys},
        kept=options.keep,
        tables=sorted(tables.values(), key=lambda table: (table.embedding, table.name)),
        others=others,
        table_hints=_table_hints(others),
        notes=remarks,
        obstacles=obstacles,
    )


def _table(embedding: str, name: str, tensor: Tensor) -> Table:
    return replace(Table.from_tensor(name, tensor), embedding=embedding, plain=False)


def _recorded(entry: Recorded, tensors: Mapping[str, Tensor], named: Collection[str]) -> Table:
    """A slot that `--table` names is a table of its own instead."""
    held = {s: tensors[key] for s, key in entry.keys.items() if s == PARAMETERS or key not in named}
    return replace(_table(entry.embedding, entry.name, held[PARAMETERS]), tensors=held)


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


def _settle_ties(
    tables: Mapping[str, Table],
    chosen: Mapping[str, Collection[str]],
    tensors: Mapping[str, Tensor],
    spoken_for: Collection[str],
    config_ties: bool | None,
) -> dict[str, list[str]]:
    """The copies of each table that is no copy itself.

    Two tables in one storage stay two, unless a user has singled out one of a collection's.
    """
    free = {key: t for key, t in tensors.items() if key not in chosen and key not in spoken_for}
    leaders = [k for k in tables if k in chosen and (chosen[k] or torchrec.TABLE_KEY.fullmatch(k))]
    copies = ties.find_copies(leaders, chosen, free, tensors, config_ties)
    tied = {key for keys in copies.values() for key in keys}
    free = {key: tensor for key, tensor in free.items() if key not in tables and key not in tied}
    rest = [key for key in tables if key not in copies and key not in tied]
    return copies | ties.find_copies(rest, chosen, free, tensors, config_ties)


def _table_hints(others: Mapping[str, Tensor]) -> dict[str, str]:
    """The matrices whose keys speak of an embedding, each by the name of its module."""
    hints: dict[str, str] = {}
    for key, tensor in others.items():
        match = _EMBEDDING_KEY.search(key)
        if match and len(tensor.shape) == 2 and tensor.dtype in FLOAT_DTYPES:
            hints[key if match[1] in hints else match[1]] = key
    return hints
