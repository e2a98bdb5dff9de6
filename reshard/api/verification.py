"""`reshard.verify`: checks checksums, and compares logical contents across layouts."""

from __future__ import annotations

from dataclasses import replace

from typing_extensions import Unpack

from reshard import formats, storage
from reshard.api import editing, running
from reshard.api.options import EDITS, VerifyOptions, given, require_known
from reshard.api.sources import read_checkpoint, read_options
from reshard.compare.checkpoints import Verification, check, compare
from reshard.errors import RefusedError
from reshard.model.checkpoint import Checkpoint
from reshard.model.target import Remarks
from reshard.resolve.edits import unchanged
from reshard.storage import PathLike


def verify(
    a: PathLike, b: PathLike | None = None, **options: Unpack[VerifyOptions]
) -> Verification:
    """Checks every checksum of `a` and `b`, and that `b` holds what `a` does after the edits.

    A difference makes the result's `ok` false. A wrong checksum raises DamagedError.
    """
    require_known(options, VerifyOptions.__annotations__)
    first = read_checkpoint(a, read_options(options))
    if b is None:
        if flags := given(options, (*EDITS, "into", "layouts")):
            raise RefusedError(f"{flags[0]} needs a second checkpoint to compare with.")
        with running.resources(options, storage.store_for(first.path).distant) as resources:
            checked, warnings = check([first], set(), resources)
        result = Verification(True, [first.path], checked, 0, 0, [], [*first.notes, *warnings])
    else:
        result = _verify_pair(first, b, options)
    running.warn(result.warnings)
    return result


def _verify_pair(first: Checkpoint, b: PathLike, options: VerifyOptions) -> Verification:
    described: VerifyOptions = {"layouts": options.get("layouts") or options.get("source_layouts")}
    second = editing.read_target(b, first, options | described)
    target, host = formats.named(second.format), editing.read_host(first, options)
    sharded = any(table.layout.topology for table in second.tables)
    # State that no slot can hold is compared as it is stored, unless a flag drops it.
    keeps_state = not given(options, ("optimizer", "drop_slots")) and first.format == second.format
    plain_first = _state_as_tensors(first) if keeps_state else first
    edited = editing.edit(plain_first, target, sharded, options, Remarks())
    expected, replaced = editing.with_means(edited.tables), edited.selected
    base = host or (plain_first if first.format == second.format else None)
    if base is None and not expected:
        raise RefusedError(
            f"{first.path} has no tables, and across formats only tables are compared. "
            "--table NAME=KEY makes one of a 2-D tensor."
        )
    if host:
        placed, replaced = editing.fit_host(expected, host, edited, options, Remarks())
        expected = [table for table, _ in placed]
    untouched = [table for table in base.tables if table not in replaced] if base else []
    expected += [unchanged(table, target.initial_value) for table in untouched]
    second = _state_as_tensors(second) if keeps_state and not host else second
    remote = any(storage.store_for(at.path).distant for at in (first, second))
    with running.resources(options, remote) as resources:
        checkpoints = [first, second, *([host] if host else [])]
        result = compare(checkpoints, expected, base, second, first.path, resources)
    return replace(result, warnings=[*first.notes, *second.notes, *result.warnings])


def _state_as_tensors(checkpoint: Checkpoint) -> Checkpoint:
    state = {t.key: t for table in checkpoint.tables for t in table.foreign_state.values()}
    tables = [replace(table, foreign_state={}) for table in checkpoint.tables]
    return replace(checkpoint, tables=tables, others={**checkpoint.others, **state})
