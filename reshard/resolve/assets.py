"""Keeps the vocabularies that a served model stores true to its tables."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard.errors import RefusedError, suggestion
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.history import History, TableHistory
from reshard.model.target import EditedTable
from reshard.model.tensor import Extent
from reshard.remarks import Remarks, vocabularies
from reshard.vocabulary.files import LINES, Vocabulary
from reshard.vocabulary.matching import Refresh


def new_assets(
    base: Checkpoint | None,
    given: Mapping[str, Extent],
    tables: Sequence[EditedTable],
    refreshes: Mapping[Table, Refresh],
    remarks: Remarks,
) -> dict[str, Extent]:
    """Returns the assets to replace: those of `--asset`, and each that is an OLD vocabulary."""
    stored, replaced = base.assets if base else {}, dict(given)
    for name, extent in given.items():
        if name not in stored:
            raise RefusedError(
                f"--asset: the result has no asset {name!r}. {suggestion(name, stored)}",
                code="unknown-asset",
            )
        remarks.add(vocabularies.ASSET_REPLACED(name=name, file=extent.file_name))
    for old, refresh in refreshes.items() if stored else ():
        # An asset has either the bare tokens, or their counts too, just as OLD has.
        whole_lines = replace(refresh.old, format=LINES), replace(refresh.new, format=LINES)
        successors = {refresh.digests[0]: refresh.new}
        if refresh.old.format == refresh.new.format != LINES:
            successors[whole_lines[0].digest()] = whole_lines[1]
        for name in (name for name in stored if name not in given):
            if new := successors.get(_digest(stored[name]) or ""):
                replaced[name] = new.as_extent()
                remarks.add(vocabularies.ASSET_REPLACED(name=name, file=new.name))
                peers = (t for t in tables if t.source and not t.row_map)
                if alike := [table.name for table in peers if table.shape[0] == old.shape[0]]:
                    remarks.add(vocabularies.ASSET_SHARED(table=old.name, tables=alike, name=name))
    return replaced


def require_matching_assets(
    host: Checkpoint,
    replaced: Mapping[str, Extent],
    histories: Mapping[EditedTable, TableHistory],
    remarks: Remarks,
) -> None:
    """Refuses to put a table beside an asset that is known to be another of its vocabularies."""
    host_history = History.of(host)
    for table, history in histories.items() if host.assets else ():
        if history.vocabulary is None:
            continue
        theirs = host_history.of_table(table.replaces) if table.replaces else None
        if theirs and _is_out_of_turn(history, theirs):
            remarks.add(
                vocabularies.OUT_OF_TURN(
                    table=table.name,
                    step=history.refreshed_at,
                    path=host.path,
                    served_step=theirs.refreshed_at,
                )
            )
        wrong = {*history.earlier_vocabularies, theirs.vocabulary if theirs else None}
        wrong -= {history.vocabulary, None}
        before = {name: _readings(extent, history) for name, extent in host.assets.items()}
        after = before | {name: _readings(extent, history) for name, extent in replaced.items()}
        for name in host.assets:
            if wrong & (before[name] | after[name]) and history.vocabulary not in after[name]:
                flag = shlex.quote(f"{name}={history.vocabulary_file}")
                raise RefusedError(
                    f"Table {table.name!r} is in the vocabulary that {history.vocabulary_file} had "
                    f"when it was converted, and the asset {name!r} has other tokens, so the model "
                    f"would serve wrong vectors. Replace it with that vocabulary: --asset {flag}",
                    code="wrong-vocabulary",
                )
        if not any(history.vocabulary in digests for digests in after.values()):
            file = history.vocabulary_file
            remarks.add(vocabularies.ASSET_NOT_FOUND(table=table.name, file=file, path=host.path))


def _is_out_of_turn(ours: TableHistory, served: TableHistory) -> bool:
    """Whether a refresh took the job to be in the served vocabulary too early, or not in it later.

    The job's own checkpoints have no note, so only the last export can tell what they are in.
    """
    if ours.refreshed_at is None or served.refreshed_at is None or served.vocabulary is None:
        return False
    was_in_served = ours.earlier_vocabularies[-1:] == [served.vocabulary]
    return was_in_served != (ours.refreshed_at > served.refreshed_at)


def _readings(asset: Extent, history: TableHistory) -> set[str | None]:
    """Returns an asset's digests as bare tokens, after the reserved rows, and without counts."""
    plain = _digest(asset)
    if plain is None:
        return set()
    formats = Vocabulary(asset.file_name, asset=asset).formats_with_counts()
    return {plain, _digest(asset, skipped=history.reserved), *(_digest(asset, f) for f in formats)}


@functools.lru_cache(maxsize=256)
def _digest(asset: Extent, format: str = LINES, skipped: int = 0) -> str | None:
    """Returns None for an asset that is no vocabulary of that format."""
    try:
        return Vocabulary(asset.file_name, format, asset=asset).digest(skipped)
    except RefusedError:
        return None
