"""Tied weights: tensors that are a table again under another key, as a model's output layer is."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping

import numpy as np

from reshard.engine.reader import Reader
from reshard.model.tensor import Tensor
from reshard.units import KIB, MIB

_OFTEN_TIED = re.compile(
    r"(?P<model>(?:.*?[./])??)"
    r"(lm_head|output|embed_out|shared|(en|de)coder\.embed_tokens"
    r"|(lm_head|cls\.predictions)\.decoder)\.weight",
    re.DOTALL,
)
_FIRST_BYTES, _BLOCK_BYTES = 64 * KIB, 4 * MIB


def stand_in(key: str) -> Tensor:
    """What a tied copy is among the other tensors.

    Its cells are the table's, so all that is left to list and to compare is that it is there.
    """
    return Tensor(key, "tied", 0, (), ())


def place_of(tensor: Tensor) -> object:
    """Equal for tensors that are the same cells of the same storage."""
    boxes = tuple((c.start, c.shape, c.extent.address, c.skip, c.strides) for c in tensor.chunks)
    return (tensor.dtype, boxes) if boxes else tensor.key


def find_copies(
    tables: Iterable[str],
    named: Mapping[str, Collection[str]],
    candidates: Mapping[str, Tensor],
    tensors: Mapping[str, Tensor],
    config_ties: bool | None,
) -> dict[str, list[str]]:
    """The keys among `candidates` that are tied to each table, by the table's key.

    Shared storage proves a tie. A format that cannot share stores the cells twice, but so does a
    frozen copy of the model. Equal cells therefore count only for the `named` tables, and only
    with a second sign: a config that ties weights, the usual name of an output layer, or an
    earlier conversion's record, which `named` holds.
    """
    by_place: dict[object, list[str]] = {}
    by_kind: dict[object, list[str]] = {}
    for key, tensor in candidates.items():
        by_place.setdefault(place_of(tensor), []).append(key)
        by_kind.setdefault((tensor.dtype, tensor.shape), []).append(key)
    found, taken = {}, set[str]()
    for key in tables:
        table = tensors[key]
        copies = [other for other in by_place.get(place_of(table), ()) if other != key]
        for other in by_kind.get((table.dtype, table.shape), ()) if key in named else ():
            signed = other in named[key] or _may_be_tied(other, key, config_ties)
            if signed and other not in (key, *copies) and same_cells(table, tensors[other]):
                copies.append(other)
        found[key] = [copy for copy in copies if copy not in taken]
        taken.update(copies)
    return found


def _may_be_tied(other: str, table: str, config_ties: bool | None) -> bool:
    if config_ties:
        return other.endswith("weight")
    match = _OFTEN_TIED.fullmatch(other)
    # T5's encoder and decoder share their table even where the config unties the output layer.
    untied = config_ties is False and not other.endswith(("embed_tokens.weight", "shared.weight"))
    return bool(match and table.startswith(match["model"])) and not untied


def same_cells(first: Tensor, second: Tensor) -> bool:
    """Reads no further than the first difference, which for unrelated tensors is at the start."""
    start, block, rows = 0, _FIRST_BYTES, first.shape[0]
    with Reader() as reader:
        while start < rows and first.row_bytes:
            stop = min(rows, start + max(1, block // first.row_bytes))
            ours, theirs = (reader.rows(tensor, start, stop) for tensor in (first, second))
            if not np.array_equal(ours, theirs):
                return False
            start, block = stop, _BLOCK_BYTES
    return True
