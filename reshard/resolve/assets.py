"""Keeps the vocabularies that a served model stores true to its tables."""

from __future__ import annotations

import functools
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from reshard import formats
from reshard.errors import RefusedError, suggestion
from reshard.model.checkpoint import Checkpoint, Table
from reshard.model.history import History, TableHistory
from reshard.model.target import EditedTable
from reshard.model.tensor import Extent
from reshard.remarks import Listed, Remarks, vocabularies
from reshard.resolve.look_alikes import LookAlikes, kept_tensors
from reshard.resolve.request import Request
from reshard.resolve.target import Target
from reshard.vocabulary.files import LINES, Vocabulary
from reshard.vocabulary.matching import Refresh

_USUAL_RESERVED = (1, 2)
"""How many rows Keras's lookup layers put before the first token, unless told otherwise."""


def new_assets(
    base: Checkpoint | None,
    given: Mapping[str, Extent],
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
    for refresh in refreshes.values() if stored else ():
        # An asset has either the bare tokens, or their counts too, just as OLD has.
        whole_lines = replace(refresh.old, format=LINES), replace(refresh.new, format=LINES)
        successors = {refresh.digests[0]: refresh.new}
        if refresh.old.format == refresh.new.format != LINES:
            successors[whole_lines[0].digest()] = whole_lines[1]
        for name in (name for name in stored if name not in given):
            if new := successors.get(_digest(stored[name]) or ""):
                replaced[name] = new.as_extent()
                remarks.add(vocabularies.ASSET_REPLACED(name=name, file=new.name))
    return replaced


def check_vocabularies(
    target: Target,
    request: Request,
    replaced: Mapping[str, Extent],
    histories: Mapping[EditedTable, TableHistory],
    refreshes: Mapping[Table, Refresh],
) -> None:
    """Holds each table against the vocabularies of the model that it goes into, once `replaced`."""
    base, source = target.base, target.source
    if not base:
        return
    base_history, ours = History.of(base), set(source.tables)
    is_served = bool(request.into) and formats.named(base.format).looks_up_tokens(base)
    renumbered: dict[Table, list[str]] = {}
    unrefreshed: list[Table] = []
    for table in target.tables:
        theirs, history = table.replaces or table.source, histories.get(table)
        if not (theirs and table.source):
            continue
        assets, refresh = base.assets_for(theirs), refreshes.get(table.source)
        noted = history if history and history.vocabulary else None
        if not (table.row_map or (noted and request.into)):
            unrefreshed.append(theirs)
        elif names := _getting_other_tokens(assets, replaced, refresh):
            renumbered[theirs] = names
        served = base_history.of_table(theirs) if request.into and table.replaces else None
        if served and table.source in ours and _predates(table, noted, source.step, served):
            target.remarks.add(
                vocabularies.PREDATES_REFRESH(
                    table=table.name, path=base.path, file=served.vocabulary_file
                )
            )
        if not is_served or (refresh and target.format.replaces_vocabularies):
            continue
        if noted:
            _require_noted_vocabulary(table, noted, served, assets, replaced, target)
        elif table.source in ours and not table.ids_change:
            after = {name: replaced.get(name, extent) for name, extent in assets.items()}
            _compare_models(table, after, histories, target)
            if names := _getting_other_tokens(assets, replaced, None):
                renumbered[theirs] = names
    _warn_of_sharing(renumbered, unrefreshed, base, target.remarks)
    if request.into:
        _warn_of_old_order(renumbered, target, request)


def _warn_of_sharing(
    renumbered: Mapping[Table, Sequence[str]],
    unrefreshed: Sequence[Table],
    base: Checkpoint,
    remarks: Remarks,
) -> None:
    """Warns of the tables that keep their order, though an asset that may be theirs changes."""
    for table, names in renumbered.items():
        for name in () if table in unrefreshed else names:
            peers = (peer for peer in unrefreshed if name in base.assets_for(peer))
            is_known = name in base.asset_feeds
            if alike := [t.name for t in peers if is_known or t.shape[0] == table.shape[0]]:
                remarks.add(vocabularies.ASSET_SHARED(table=table.name, tables=alike, name=name))
                break


def _warn_of_old_order(
    renumbered: Mapping[Table, Sequence[str]], target: Target, request: Request
) -> None:
    """Warns of the host's other tensors that may go by the ids of a vocabulary which changes."""
    host = target.base
    assert host
    changing = {name for names in renumbered.values() for name in names}
    keys = {key for name, fed in host.asset_feeds.items() if name not in changing for key in fed}
    keys |= {move.key for move in target.moves}
    settled = {tensor for key, tensor in host.others.items() if key in keys}
    settled |= kept_tensors([target.source, host], request.reading.keep)
    LookAlikes(host, settled, target.remarks).check_new_vocabulary(renumbered)


def _is_anothers(asset: Extent, histories: Mapping[EditedTable, TableHistory]) -> bool:
    """Returns whether an asset has the vocabulary that the result notes for some table."""
    noted = (history for history in histories.values() if history.vocabulary)
    return any(history.vocabulary in _readings(asset, history.reserved) for history in noted)


def _predates(
    table: EditedTable, noted: TableHistory | None, step: int | None, served: TableHistory
) -> bool:
    """Returns whether a table is from before the refresh that the one which it replaces has had."""
    if served.vocabulary is None or table.ids_change:
        return False
    step, then = noted.refreshed_at if noted else step, served.refreshed_at
    is_earlier = None if step is None or then is None else step <= then
    if noted:
        # A later refresh may well go back to an earlier vocabulary.
        return noted.vocabulary in served.earlier_vocabularies and is_earlier is not False
    return bool(is_earlier)


def _require_noted_vocabulary(
    table: EditedTable,
    history: TableHistory,
    served: TableHistory | None,
    assets: Mapping[str, Extent],
    replaced: Mapping[str, Extent],
    target: Target,
) -> None:
    """Refuses to put a table beside an asset that is known to be another of its vocabularies."""
    assert target.base
    file, path = history.vocabulary_file, target.base.path
    if served and _is_out_of_turn(history, served):
        target.remarks.add(
            vocabularies.OUT_OF_TURN(
                table=table.name,
                step=history.refreshed_at,
                path=path,
                served_step=served.refreshed_at,
            )
        )
    wrong = {*history.earlier_vocabularies, served.vocabulary if served else None}
    wrong -= {history.vocabulary, None}
    before = {name: _readings(extent, history.reserved) for name, extent in assets.items()}
    after = before | {n: _readings(replaced[n], history.reserved) for n in assets if n in replaced}
    matching = [name for name in assets if history.vocabulary in after[name]]
    has_own = any(before[name] & {*wrong, history.vocabulary} for name in matching)
    for name in (name for name in assets if name not in matching):
        # Once the table has its own asset, one that is given by hand serves another table.
        if wrong & (before[name] | after[name]) and not (has_own and name in replaced):
            advice = "Replace it with that vocabulary"
            if matching or assets.keys() - {name} - target.base.asset_feeds.keys():
                advice = (
                    "If it serves only other tables, give --asset the tokens that it has. "
                    "Otherwise, replace it with that vocabulary"
                )
            raise RefusedError(
                f"Table {table.name!r} is in the vocabulary that {file} had when it was "
                f"converted, and the asset {name!r} has other tokens, so the model would serve "
                f"wrong vectors. {advice}: --asset {shlex.quote(f'{name}={file}')}",
                code="wrong-vocabulary",
            )
    if not matching and not (served and not assets and served.vocabulary == history.vocabulary):
        target.remarks.add(vocabularies.ASSET_NOT_FOUND(table=table.name, file=file, path=path))


def _compare_models(
    table: EditedTable,
    assets: Mapping[str, Extent],
    histories: Mapping[EditedTable, TableHistory],
    target: Target,
) -> None:
    """Warns where the source stores a vocabulary for a table, and the host's `assets` differ."""
    assert target.base and table.source
    rows = table.shape[0]
    own = _fitting(target.source.assets_for(table.source), rows)
    if not own:
        return
    others = {
        name: digests
        for name, digests in _fitting(assets, rows).items()
        if name in target.base.asset_feeds or not _is_anothers(assets[name], histories)
    }
    strangers = [name for name in others if not any(others[name] & each for each in own.values())]
    if len(strangers) < len(others):
        # Some of them match, so only an asset with a namesake in the source is known to be amiss.
        strangers = [name for name in strangers if name in own]
    if strangers:
        paths = {"source": target.source.path, "path": target.base.path}
        target.remarks.add(
            vocabularies.VOCABULARIES_DIFFER(table=table.name, names=Listed(strangers), **paths)
        )


def _getting_other_tokens(
    assets: Mapping[str, Extent], replaced: Mapping[str, Extent], refresh: Refresh | None
) -> list[str]:
    """Returns those of the assets whose tokens `--asset` or `--vocab` changes."""

    def changes(name: str) -> bool:
        if name in replaced:
            return not _readings(assets[name], *_USUAL_RESERVED) & _readings(replaced[name])
        if not refresh or refresh.digests[0] == refresh.digests[1]:
            return False
        return refresh.digests[0] in _readings(assets[name], refresh.reserved or 0)

    return list(filter(changes, assets))


def _is_out_of_turn(ours: TableHistory, served: TableHistory) -> bool:
    """Whether a refresh took the job to be in the served vocabulary too early, or not in it later.

    The job's own checkpoints have no note, so only the last export can tell what they are in.
    """
    if ours.refreshed_at is None or served.refreshed_at is None or served.vocabulary is None:
        return False
    was_in_served = ours.earlier_vocabularies[-1:] == [served.vocabulary]
    return was_in_served != (ours.refreshed_at > served.refreshed_at)


def _fitting(assets: Mapping[str, Extent], rows: int) -> dict[str, frozenset[str | None]]:
    """Returns the digests of each asset that has a line for most of so many rows, and no more."""
    return {
        name: _readings(asset, *_USUAL_RESERVED)
        for name, asset in assets.items()
        if _digest(asset) and rows // 2 < _lines(asset) <= rows
    }


@functools.lru_cache(maxsize=256)
def _lines(asset: Extent) -> int:
    return sum(block.count(b"\n") for block in Vocabulary(asset.file_name, asset=asset).blocks())


@functools.lru_cache(maxsize=256)
def _readings(asset: Extent, *reserved: int) -> frozenset[str | None]:
    """Returns an asset's digests as bare tokens, after `reserved` rows, and without counts."""
    plain = _digest(asset)
    if plain is None:
        return frozenset()
    counted = Vocabulary(asset.file_name, asset=asset).formats_with_counts()
    after_reserved = (_digest(asset, skipped=count) for count in reserved if count)
    return frozenset([plain, *after_reserved, *(_digest(asset, format) for format in counted)])


@functools.lru_cache(maxsize=256)
def _digest(asset: Extent, format: str = LINES, skipped: int = 0) -> str | None:
    """Returns None for an asset that is no vocabulary of that format."""
    try:
        return Vocabulary(asset.file_name, format, asset=asset).digest(skipped)
    except RefusedError:
        return None
