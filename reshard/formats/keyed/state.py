"""Gives each table the optimizer state that the checkpoint shows to be its own."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from reshard.conventions.torchrec import names as torchrec
from reshard.layout import optimizers
from reshard.model.checkpoint import ReadOptions, Table
from reshard.model.tensor import Tensor

_KNOWN_SLOTS = sorted({slot for slots in optimizers.SLOTS.values() for slot in slots})


def attach(
    tables: Mapping[str, Table],
    tensors: Mapping[str, Tensor],
    copies: Mapping[str, Sequence[str]],
    numbered: Mapping[str, Sequence[Tensor]],
    options: ReadOptions,
    barred: Collection[str],
) -> dict[str, Table]:
    """Tables, their tied `copies` and their `numbered` state go by the table's key.

    The `barred` keys cannot be slots, and those that a flag names are left to that flag.
    """
    tied_to = {copy: key for key, group in copies.items() for copy in group}
    stored = {key: list(state) for key, state in numbered.items()}
    doubtful = set()
    for key, names in torchrec.state_owners(tensors).items():
        owners = {tied_to.get(name, name) for name in names}
        for owner in owners:
            stored.setdefault(owner, []).append(tensors[key])
            doubtful |= {owner} if len(owners) > 1 else set()
    taken = {tensor.key for table in tables.values() for tensor in table.tensors.values()}
    found = {}
    for key, table in tables.items():
        # --slot describes the source. Another checkpoint may number its parameters differently.
        flagged = options.keep.union(
            slot_key
            for (label, _), slot_key in options.slots.items()
            if not options.tables_optional
            or label in (table.name, f"{table.embedding}:{table.name}")
        )
        beside = {slot: tensors.get(f"{key}.{slot}") for slot in _KNOWN_SLOTS}
        own = {
            slot: tensor for slot, tensor in beside.items() if tensor and tensor.key not in taken
        }
        state = [tensor for tensor in stored.get(key, ()) if tensor.key not in taken]
        certain = not (own or table.slots or key in doubtful or any(t.key in barred for t in state))
        slots, foreign = torchrec.sort_state(tensors[key], state, certain)
        own = {s: t for s, t in (own | slots).items() if t.key not in flagged} | dict(table.tensors)
        found[key] = replace(
            table,
            tensors=own,
            foreign_state={kind: t for kind, t in foreign.items() if t.key not in flagged},
            external_slots=frozenset(s for s, t in own.items() if t.key not in (key, f"{key}.{s}")),
        )
    return found
