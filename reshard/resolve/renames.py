"""Decides which entries of `rename=` apply: the line may outlive the checkpoint it was for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from reshard.errors import RefusedError, listing
from reshard.layout.table import Shape
from reshard.model.checkpoint import Table


def applicable_renames(
    stored: Sequence[Table],
    job: Mapping[str, Shape],
    rename: Mapping[str, str],
    warnings: list[str],
) -> dict[str, str]:
    """The job's name for each stored table that is to be renamed."""
    by_name, moves = {table.name: table for table in stored}, dict[str, str]()
    for table in stored:
        name = rename.get(f"{table.embedding}:{table.name}", rename.get(table.name, table.name))
        name = name.removeprefix(f"{table.embedding}:")
        if name in job and name != table.name:
            if rivals := [old for old, new in moves.items() if new == name]:
                raise RefusedError(
                    f"rename= gives both {rivals[0]!r} and {table.name!r} the name "
                    f"{name!r}. Keep one of the two."
                )
            moves[table.name] = name
    if doubtful := _doubtful(moves, by_name, job):
        before = all(by_name[old].shape == job[new] for old, new in doubtful.items())
        after = all(by_name[new].shape == job[new] for new in doubtful.values())
        if before == after:
            raise RefusedError(
                f"the checkpoint and the job both have the old and the new name of "
                f"{listing(doubtful)}, so it may have been saved after the rename. If so, take "
                "that out of rename=. If not, rename once with `reshard-checkpoint convert "
                "--rename`."
            )
        if after:
            warnings.append(
                f"the rename of {listing(doubtful)} is not applied: the shapes show that the "
                "checkpoint was saved after it."
            )
            moves = {old: new for old, new in moves.items() if old not in doubtful}
    return moves


def _doubtful(
    moves: Mapping[str, str], stored: Mapping[str, Table], job: Mapping[str, Shape]
) -> dict[str, str]:
    """The moves that would also apply to a checkpoint which this very job saved."""
    found = {old: new for old, new in moves.items() if old in job and new in stored}
    # A name that is certainly being vacated still has its old meaning.
    while certain := [old for old, new in found.items() if new in moves and new not in found]:
        found = {old: new for old, new in found.items() if old not in certain}
    return found
