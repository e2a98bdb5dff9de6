"""Plain tensors that every rank of a job saved: copies, or else parts that nothing places."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from reshard.conventions.torch_optim import Parameter
from reshard.formats.keyed import ties
from reshard.formats.keyed.finding import Found, find_tables
from reshard.model.checkpoint import ReadOptions
from reshard.model.tensor import Tensor


def find_among_ranks(
    path: str,
    saved: Mapping[str, Sequence[Tensor]],
    record: object,
    options: ReadOptions,
    notes: Sequence[str],
    unreadable: Mapping[str, str],
    parameters: Mapping[str, Parameter] | None = None,
) -> tuple[Found, list[Tensor]]:
    """As `find_tables` for the first rank's tensors. Also gives the spare copies of tables."""
    firsts = {key: tensors[0] for key, tensors in saved.items()}

    def find(barred: Mapping[str, str]) -> Found:
        return find_tables(
            path, firsts, record, options, notes, unreadable=barred, parameters=parameters
        )

    found = find(unreadable)
    in_tables = {tensor.key for table in found["tables"] for tensor in table.tensors.values()}
    differing = {
        key: f"Each rank has a different {key!r} of its own, with no offsets to join them by. "
        "Save it as a ShardedTensor."
        for key in sorted(in_tables.union(options.slots.values()) & saved.keys())
        if not _are_copies(saved[key])
    }
    if differing:
        found = find({**unreadable, **differing})
    spare: list[Tensor] = []
    for key, (first, *rest) in saved.items():
        if found["others"].get(key) is first and key not in options.slots.values():
            found["others"] |= {tensor.key: tensor for tensor in rest}
        elif any(ties.place_of(tensor) != ties.place_of(first) for tensor in rest):
            found["notes"].append(f"Each rank saved a copy of {key!r}. The first rank's is used.")
            spare += rest
    return found, spare


def _are_copies(tensors: Sequence[Tensor]) -> bool:
    """Every row counts: replicas that trained on other ids may differ in just a few."""
    first, *rest = tensors
    return all(
        (tensor.shape, tensor.dtype) == (first.shape, first.dtype)
        and (ties.place_of(tensor) == ties.place_of(first) or ties.same_cells(first, tensor))
        for tensor in rest
    )
