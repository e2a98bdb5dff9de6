"""Decides whose each tensor is, from the conventions' claims and the user's flags.

A flag has the last word. Otherwise a proven claim gives the tensor to its table. All other claims
stay in `Checkpoint.claims`, and `look_alikes` holds them against any move of the table's rows.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from reshard.errors import RefusedError, suggestion
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.followers import Claim, Evidence, Follower, Role, Slot
from reshard.model.names import Names
from reshard.model.tensor import FLOAT_DTYPES, Tensor


def find_tensor(key: str, tensors: Mapping[str, Tensor]) -> Tensor | None:
    """Finds a tensor by a key that may leave out an ending, such as TensorFlow's."""
    if key in tensors:
        return tensors[key]
    longer = [t for whole, t in tensors.items() if whole.startswith((f"{key}/", f"{key}."))]
    return longer[0] if len(longer) == 1 else None


def judge(checkpoint: Checkpoint, options: ReadOptions) -> Checkpoint:
    """Returns the checkpoint with each table's slots and followers moved out of `others`."""
    names = Names(checkpoint.tables)
    if not (checkpoint.claims or options.slots or options.follow):
        return checkpoint
    owners = _Owners(checkpoint)
    spoken_for = {find_tensor(key, checkpoint.others) for key in options.keep}
    # The flags describe the source. Another checkpoint may number its state differently.
    if not options.tables_optional:
        spoken_for |= {find_tensor(key, checkpoint.others) for key in options.slots.values()}
    free = set(checkpoint.others.values()) - spoken_for
    claims = [claim for claim in checkpoint.claims if claim.part.tensor in free]
    on_others = [claim for claim in claims if claim.weights.key in checkpoint.others]
    twins = {claim.weights: claim.part.tensor for claim in _undisputed(on_others)}
    claims = [claim for claim in claims if claim.weights.key not in checkpoint.others]
    owners.take(_undisputed(claims))
    for (label, slot), key in options.slots.items():
        with _unless_optional(checkpoint, options):
            table = owners.current(names.find(label, "--slot"))
            owners.take(_named_slot(table, slot, key, owners.others))
    for label, key, axis in options.follow:
        with _unless_optional(checkpoint, options):
            table = owners.current(names.find(label, "--follow"))
            if follower := _named_follower(table, key, axis, owners.others):
                owners.give(table, follower)
                if (twin := twins.get(follower.tensor)) and twin.key in owners.others:
                    copy = replace(follower, tensor=twin, twin=follower.tensor.key)
                    owners.give(table, replace(copy, may_stay_behind=True))
    return replace(
        checkpoint,
        tables=[owners.current(table) for table in checkpoint.tables],
        others=owners.others,
        claims=[claim for claim in claims if claim.part.tensor.key in owners.others],
    )


@contextlib.contextmanager
def _unless_optional(checkpoint: Checkpoint, options: ReadOptions) -> Iterator[None]:
    """Lets a flag's refusal through, except for a checkpoint that the flag need not fit."""
    try:
        yield
    except RefusedError:
        if not options.tables_optional:
            checkpoint.require_readable()
            raise


class _Owners:
    """The parts that each stack has been given so far, and the tensors that are still free."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.others = dict(checkpoint.others)
        self._parts: dict[Tensor, list[Slot | Follower]] = {}
        self._followers: dict[tuple[str, str], list[Follower]] = {}

    def give(self, table: Table, follower: Follower) -> None:
        """Gives a follower to one table, and not to the others of its stack."""
        self._followers.setdefault((table.embedding, table.name), []).append(follower)
        del self.others[follower.tensor.key]

    def take(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            self._parts.setdefault(claim.weights, []).append(claim.part)
            self.others.pop(claim.part.tensor.key, None)

    def current(self, table: Table) -> Table:
        """Returns the table with its parts. A stack's slot belongs to every table in it."""
        own = self._followers.get((table.embedding, table.name), ())
        for part in (*self._parts.get(table.tensors[PARAMETERS], ()), *own):
            if isinstance(part, Slot) and not _can_be_slot(part, table):
                part = Follower(part.tensor, Role.UNKNOWN_STATE, axis=None)
            if isinstance(part, Follower):
                table = replace(table, followers=[*table.followers, part])
                continue
            initial = {} if part.initial is None else {part.name: part.initial}
            optional = {part.name} if part.may_stay_behind else set()
            table = replace(
                table,
                optional_slots=table.optional_slots | optional,
                tensors={**table.tensors, part.name: part.tensor},
                external_slots=table.external_slots | {part.name},
                initial_values={**table.initial_values, **initial},
            )
        return table


def _can_be_slot(slot: Slot, table: Table) -> bool:
    fits = slot.tensor.shape == table.layout.stack_shape and slot.tensor.dtype in FLOAT_DTYPES
    return fits and slot.name not in table.tensors


def _undisputed(claims: list[Claim]) -> list[Claim]:
    """Returns the proven claims, each once, but none on a tensor that two tables prove theirs."""
    proven = {(c.weights, c.part.tensor): c for c in claims if c.evidence is Evidence.PROVEN}
    owners = Counter(tensor for _, tensor in proven)
    return [claim for claim in proven.values() if owners[claim.part.tensor] == 1]


def _named_slot(table: Table, slot: str, key: str, others: Mapping[str, Tensor]) -> list[Claim]:
    """Returns the claim that `--slot` makes, unless the table has that slot already."""
    weights, flag = table.tensors[PARAMETERS], f"--slot {table.name}:{slot}"
    tensor = find_tensor(key, {**others, **{t.key: t for t in table.tensors.values()}})
    if tensor is None:
        alike = [other.key for other in others.values() if other.shape == weights.shape]
        raise RefusedError(
            f"{flag}: there is no free tensor {key!r}. {suggestion(key, alike)}",
            code="unknown-tensor",
        )
    if table.tensors.get(slot) is tensor:
        return []
    for name, stored in table.tensors.items():
        if name == slot or stored is tensor:
            raise RefusedError(f"{flag}: the table already has {stored.key!r} as its {name}.")
    if tensor.shape != weights.shape:
        advice = " Any other tensor that goes by its ids takes --follow."
        raise RefusedError(
            f"{flag}: {tensor.key!r} has shape {tensor.shape}, and a slot has that of "
            f"{weights.key!r}, {weights.shape}.{advice if table.shape[0] in tensor.shape else ''}"
        )
    if tensor.dtype not in FLOAT_DTYPES:
        raise RefusedError(f"{flag}: {tensor.key!r} holds {tensor.dtype}, and a slot holds floats.")
    return [Claim(weights, Slot(tensor, slot))]


def _named_follower(
    table: Table, key: str, axis: int | None, others: Mapping[str, Tensor]
) -> Follower | None:
    """Returns the follower that `--follow` names, unless it follows the table already."""
    flag, rows = f"--follow {table.name}", table.shape[0]
    tensor = find_tensor(key, {**others, **{t.key: t for t in table.all_tensors}})
    if tensor is None:
        fitting = [other.key for other in others.values() if rows in other.shape]
        raise RefusedError(
            f"{flag}: there is no free tensor {key!r}. {suggestion(key, fitting)}",
            code="unknown-tensor",
        )
    if tensor.key not in others:
        return None
    if not tensor.itemsize:
        raise RefusedError(f"{flag}: {tensor.key!r} holds {tensor.dtype}, and not numbers.")
    rank = len(tensor.shape)
    axes = [number for number, size in enumerate(tensor.shape) if size == rows]
    if axis is not None:
        axes = [number for number in axes if axis in (number, number - rank)]
    if not axes:
        which = "no axis of it has" if axis is None else f"its axis {axis} does not have"
        raise RefusedError(
            f"{flag}: {tensor.key!r} has shape {tensor.shape}, so {which} the table's {rows:,} ids."
        )
    if len(axes) > 1:
        raise RefusedError(
            f"{flag}: {tensor.key!r} has shape {tensor.shape}, so several axes fit. Say which "
            f"goes by the ids, as in {key}:{axes[0]} or {key}:{axes[1]}."
        )
    return Follower(tensor, Role.WEIGHTS, axes[0])
