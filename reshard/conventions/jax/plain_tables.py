"""Which arrays outside the stacks may be taken as plain tables, and which must never be."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from reshard.containers.orbax.items import Item
from reshard.containers.orbax.stored import Path
from reshard.conventions.jax import trees
from reshard.conventions.jax.find_layouts import Description
from reshard.conventions.jax.optimizer_state import is_optimizer_state
from reshard.conventions.jax.trees import Home
from reshard.conventions.keras_rs.names import parse_variable
from reshard.errors import RefusedError, listing
from reshard.formats.orbax import keras_trees
from reshard.model.checkpoint import ReadOptions
from reshard.model.tensor import FLOAT_DTYPES, Tensor

_VALUE = ".value"
_TABLE_WEIGHTS = (keras_trees.PLAIN, "embedding")


def find_loose_stacks(
    items: Mapping[str, Item], homes: Mapping[str, Home], stack_names: Collection[str]
) -> list[str]:
    """The keys of arrays that lie where stacks are kept, but not as a table beside its slots."""
    at_home = {(home.item, path) for home in homes.values() for path in home.leaves}
    # A job may have flattened its tree, by joining the keys of each path.
    arrays = [
        (tuple(re.split(r"[/.]", "/".join(path))), tensor)
        for item, path, tensor in _arrays(items)
        if (item, path) not in at_home and tensor.shape
    ]
    with_slots = {words[:-2] for words, _ in arrays if words[-2:-1] == (trees.SLOT,)}
    whole_stacks = with_slots & {words[:-1] for words, _ in arrays if words[-1] == trees.TABLE}
    return [
        tensor.key
        for words, tensor in arrays
        if _is_in_holder(words, stack_names)
        or parse_variable(tensor.key.rpartition("/")[2])
        or trees.stack_of(words) in whole_stacks
    ]


def _is_in_holder(path: Path, stack_names: Collection[str]) -> bool:
    if trees.LINEN_HOLDER in path[:-1]:
        return True
    below = (path[at:] for at in range(len(path)) if path[:at][-2:] == trees.NNX_TAIL)
    return any(rest[0] in stack_names or rest[1:] == (trees.TABLE,) for rest in below)


def requested_tables(
    options: ReadOptions,
    others: Mapping[str, Tensor],
    homes: Mapping[str, Home],
    descriptions: Mapping[str, Description],
    loose_stacks: Collection[str],
) -> dict[str, Tensor]:
    """The tensors that `--table` names. One whose rows are dealt over cores is refused."""
    dealt, taken = set(loose_stacks), set[str]()
    for name, home in homes.items():
        plain = name in descriptions and not descriptions[name].layouts[0].topology
        keys = (home.item.arrays[at].tensor.key for at in home.leaves if at in home.item.arrays)
        (taken if plain else dealt).update(keys)
    wrong = [key for key in options.tables.values() if not dealt.isdisjoint((key, key + _VALUE))]
    # A target's keys are only where its tables might be, and the user may not have typed them.
    if wrong and not options.tables_optional:
        raise RefusedError(
            f"--table: {listing(wrong)} is a SparseCore stack. Its rows are dealt over the cores, "
            "so they are not in id order. Leave the flag out."
        )
    wanted = {n: key for n, key in options.tables.items() if key not in taken and key not in wrong}
    return replace(options, tables=wanted).find_tables(others, _VALUE)


def table_hints(items: Mapping[str, Item], others: Mapping[str, Tensor]) -> dict[str, str]:
    """The weights of Keras's and Flax's own embedding layers, by the name of the layer."""
    layers = {}
    for item, path, tensor in _arrays(items):
        path = path[:-1] if path[-1:] == ("value",) else path
        is_matrix = len(tensor.shape) == 2 and tensor.dtype in FLOAT_DTYPES
        is_weight = path[-1:] and path[-1] in _TABLE_WEIGHTS and tensor.key in others
        if is_matrix and is_weight and not is_optimizer_state((item.name, *path)):
            layers[tensor.key] = path[:-1] or path
    hints = {layer[-1]: key for key, layer in layers.items()}
    return hints if len(hints) == len(layers) else {"_".join(at): k for k, at in layers.items()}


def _arrays(items: Mapping[str, Item]) -> Iterator[tuple[Item, Path, Tensor]]:
    for item in items.values():
        for path, array in item.arrays.items():
            yield item, path, array.tensor
