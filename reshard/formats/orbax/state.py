"""The optimizer state and the moving averages that a step keeps outside its tables."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from reshard.containers.orbax.items import Item
from reshard.containers.orbax.reader import StoredStep
from reshard.containers.orbax.stored import Leaves, read_all
from reshard.conventions.jax import optimizer_state
from reshard.conventions.keras import optimizers as keras
from reshard.conventions.keras_rs import orbax_trees as keras_trees
from reshard.errors import RefusedError
from reshard.formats.orbax.homes import Home
from reshard.layout.optimizers import PARAMETERS
from reshard.model.checkpoint import Table
from reshard.model.followers import Claim, Evidence, Slot
from reshard.model.target import EditedTable, Stack, tables_in
from reshard.model.tensor import Tensor


def find_claims(step: StoredStep, tables: Sequence[Table], others: Collection[str]) -> list[Claim]:
    """Claims for each table those of the `others` that Optax or Keras names after it."""
    arrays = {
        (item.name, *path): item.arrays[path].tensor
        for item, path in step.places.values()
        if path[:1] != (keras_trees.STATE,)
    }
    mirrors = optimizer_state.find_mirrors(arrays) if tables else {}
    keras_state = {item: keras_trees.find_state(item) for item in step.items.values()}
    claims: list[Claim] = []
    for weights, table in {table.tensors[PARAMETERS]: table for table in tables}.items():
        if weights.key not in step.places:
            continue
        (item, path), stacked = step.places[weights.key], bool(table.layout.topology)
        own = {mirror: arrays[mirror.path] for mirror in mirrors.get((item.name, *path), ())}
        claims += optimizer_state.claims(weights, own, stacked)
        claims += _keras_claims(weights, item, keras_state[item].get(path, {}), stacked)
    # The state lies apart from the weights, so exporting only a table needs no flag.
    return [
        replace(claim, part=replace(claim.part, may_stay_behind=True))
        for claim in claims
        if claim.part.tensor.key in others
    ]


def _keras_claims(weights: Tensor, item: Item, leaves: Leaves, stacked: bool) -> Iterator[Claim]:
    for number, (optimizer, paths) in enumerate(leaves.items()):
        tensors = {item.arrays[path].tensor: ending for ending, path in paths.items()}
        state = {tensor: name for tensor, name in tensors.items() if tensor.shape == weights.shape}
        if stacked:
            yield from (Claim(weights, Slot(*slot), Evidence.LIKELY) for slot in state.items())
        else:
            yield from keras.claims(weights, keras.Optimizer(optimizer), state, slots=not number)


def require_mirrors_alike(
    homes: Mapping[str, Home], moved: Collection[str], stacks: Mapping[str, Sequence[Stack]]
) -> None:
    """Raises unless each copy of a layer's stacks, such as their average, changes as they do.

    Such a copy is an embedding of its own, so that it can be restacked.
    """
    names = {(home.item.name, *home.path): name for name, home in homes.items()}
    for path, mirrors in optimizer_state.find_mirrors(names).items():
        for name, other in ((names[path], names[mirror.path]) for mirror in mirrors):
            alike = homes[name].paths.keys() == homes[other].paths.keys()
            if not alike or (name not in moved and other not in moved):
                continue
            subject = f"{other!r} is state that an optimizer keeps for {name!r}, row for row"
            if _rows(stacks.get(name, ())) != _rows(stacks.get(other, ())):
                raise RefusedError(
                    f"{subject}, and the two would differ. Convert both, without --embedding, "
                    "and give their tables the same edits.",
                    code="mirror-differs",
                )
            if any(map(_draws_new_rows, tables_in(stacks.get(other, ())))):
                raise RefusedError(
                    f"{subject}, so its new cells must not be random: --init zeros",
                    code="mirror-differs",
                )


def _rows(stacks: Sequence[Stack]) -> set[object]:
    """Returns a value that tells which row goes where."""
    return {
        (layout, table.source and table.source.name, table.kept_rows, _row_map(table))
        for stack in stacks
        for table, layout in stack.members
    }


def _row_map(table: EditedTable) -> bytes:
    chunks = table.row_map.chunks if table.row_map else ()
    return b"".join(read_all([chunk.extent for chunk in chunks]))


def _draws_new_rows(table: EditedTable) -> bool:
    grows = table.may_have_new_rows or table.is_widened
    return grows and "normal" in table.contents[PARAMETERS].new_rows.kind
