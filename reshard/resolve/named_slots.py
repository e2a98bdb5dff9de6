"""`--slot`: gives a table the optimizer state that its reader could not know to be its own."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from reshard.errors import RefusedError, suggestion
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.names import Names
from reshard.model.tensor import Tensor


def find_tensor(key: str, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """A key may leave out an ending, such as TensorFlow's, if it still means one tensor."""
    longer = [t for whole, t in tensors.items() if whole.startswith((f"{key}/", f"{key}."))]
    return tensors.get(key) or (longer[0] if len(longer) == 1 else None)


def with_named_slots(checkpoint: Checkpoint, options: ReadOptions) -> Checkpoint:
    for (label, slot), key in options.slots.items():
        try:
            checkpoint = _with_slot(checkpoint, label, slot, key)
        except RefusedError:
            if not options.tables_optional:
                checkpoint.require_readable()
                raise
    return checkpoint


def _with_slot(checkpoint: Checkpoint, label: str, slot: str, key: str) -> Checkpoint:
    table, flag = Names(checkpoint.tables).find(label, "--slot"), f"--slot {label}:{slot}"
    weights = table.tensors[PARAMETERS]
    free = {**checkpoint.others, **{tensor.key: tensor for tensor in table.all_tensors}}
    tensor = find_tensor(key, free)
    if tensor is None:
        alike = [other.key for other in checkpoint.others.values() if other.shape == weights.shape]
        raise RefusedError(f"{flag}: there is no free tensor {key!r}. {suggestion(key, alike)}")
    if table.tensors.get(slot) is tensor:
        return checkpoint
    for name, stored in table.tensors.items():
        if name == slot or stored is tensor:
            raise RefusedError(f"{flag}: the table already has {stored.key!r} as its {name}.")
    if tensor.shape != weights.shape:
        raise RefusedError(
            f"{flag}: {tensor.key!r} has shape {tensor.shape}, and a slot has that of "
            f"{weights.key!r}, {weights.shape}."
        )

    def extended(member: Table) -> Table:
        return replace(
            member,
            tensors={**member.tensors, slot: tensor},
            external_slots=member.external_slots | {slot},
            foreign_state={k: t for k, t in member.foreign_state.items() if t is not tensor},
        )

    # A slot is laid out like its stack, so it belongs to every table there.
    tables = [extended(t) if t.tensors[PARAMETERS] is weights else t for t in checkpoint.tables]
    others = {name: other for name, other in checkpoint.others.items() if other is not tensor}
    return replace(checkpoint, tables=tables, others=others)
