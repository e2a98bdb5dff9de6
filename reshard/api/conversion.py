"""`reshard.convert`: resolve the request, describe the files, plan, run and publish."""

from __future__ import annotations

import os
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from reshard import storage
from reshard.analysis.readiness import cast_warnings, prepare_for_job
from reshard.api import destination_checks, running, unused_flags
from reshard.api.keywords import Count, Pairs, Strings, make_request, suggesting_keywords
from reshard.api.reports import Conversion, StackSummary, summarize_quantized, summarize_stacks
from reshard.engine import publish
from reshard.engine.reader import Reader
from reshard.errors import RefusedError, StorageError
from reshard.model.output import Output, Rows, VocabularyChange, WriteRequest
from reshard.model.target import Stack
from reshard.plan.build import build_plan
from reshard.remarks import Remark
from reshard.remarks.core import log_warnings
from reshard.resolve import history
from reshard.resolve.assets import check_vocabularies, new_assets
from reshard.resolve.init_mean import with_means
from reshard.resolve.keys import vocabularies_beside
from reshard.resolve.request import Request
from reshard.resolve.sources import read_checkpoint
from reshard.resolve.target import Target, resolve
from reshard.storage import PathLike, stat_cache
from reshard.storage.base import FileInfo
from reshard.units import format_size


@suggesting_keywords
def convert(
    src: PathLike,
    dst: PathLike,
    *,
    to: str | None = None,
    devices: Count | None = None,
    cores_per_device: Count | None = None,
    like: PathLike | None = None,
    format: str | None = None,
    step: Count | None = None,
    batch_size: Count | None = None,
    first_table: str | None = None,
    stack: Sequence[Sequence[str] | str] | str | None = None,
    no_stacking: bool = False,
    tf_version: str | None = None,
    ids: PathLike | None = None,
    headroom: float | str | None = None,
    table: Pairs[str] = None,
    slot: Pairs[str] = None,
    follow: Mapping[str, Strings] | Strings = None,
    keep: Strings = None,
    source_layouts: PathLike | None = None,
    only: Strings = None,
    embedding: str | None = None,
    into: PathLike | None = None,
    layouts: PathLike | None = None,
    key: Pairs[str] = None,
    with_dense: bool = False,
    dense: Pairs[str] = None,
    asset: Pairs[PathLike] = None,
    drop: Strings = None,
    row_map: Pairs[Any] = None,
    vocab: Pairs[tuple[PathLike, PathLike] | str] = None,
    tokens: Pairs[PathLike] = None,
    ranks: Count | None = None,
    hash_size: Pairs[Count] | Count = None,
    changed_since: PathLike | None = None,
    vocab_format: str | None = None,
    reserved: Pairs[Count] = None,
    resize: Pairs[Count] = None,
    widen: Pairs[Count] = None,
    rename: Pairs[str] = None,
    add: Pairs[tuple[Count, Count] | str] = None,
    expand_rowwise: bool = False,
    optimizer: str | None = None,
    drop_slots: bool = False,
    dtype: str | None = None,
    init: str | None = None,
    seed: Count | None = None,
    slot_init: Pairs[float | str] = None,
    strict: bool = False,
    allow: Strings = None,
    memory: Count | None = None,
    workers: Count | None = None,
    dask: str | None = None,
    executor: Any = None,
    progress: Callable[[int, int], None] | None = None,
    dry_run: bool = False,
    verify: bool = False,
    overwrite: bool = False,
    resume: bool = False,
    set_latest: bool = False,
) -> Conversion:
    """Writes the checkpoint `src` to `dst`, with its tables in another layout or format.

    The source is never changed, and `dst` appears whole or not at all. Each keyword is a flag of
    `reshard-checkpoint convert`.

    Args:
        to: The target's slice, such as "v5p-128", or "unsharded". Its layouts are predicted.
        devices, cores_per_device: Any other topology.
        layouts, like: Exactly the layouts of this file or JAX `EmbeddingSpecProto`, or of this
            checkpoint.
        into: The result is a copy of this checkpoint, with our tables in it.
        with_dense: With `into`, the source's dense weights, their state and its steps come too.
        dense: With `with_dense`, the target's path for each layer that has another in the source.
        format: The result's format, if it is not the source's.
        step: The result's step number, if it is not the source's.
        key: Where tables go in the result, such as "emb.{table}.weight", or {table: template}.
        batch_size, first_table, stack, no_stacking, tf_version: Facts that correct a prediction.
        ids, headroom: Compute id limits from this sample, as `fit` does, and store them.
        table: Plain 2-D tensors to take for tables, as {name: key}.
        slot: Tensors that are optimizer state, as {"table:slot": key}.
        follow: Tensors that go by a table's ids, as {table: "key"} or {table: ["key:axis", ...]}.
        keep: The keys of tensors that only look like a table's, to copy as they are.
        source_layouts: A file that describes a source which stores no layouts.
        embedding: The one embedding to convert. The others pass through.
        only, drop: Tables to take, as names or patterns, and tables to leave out.
        row_map: {table: array or .npy file}. New row i is old row map[i], and -1 is a fresh row.
        vocab: {table: (old file, new file)}. Rows follow their tokens.
        tokens: {table: file}. It numbers the rows on the side that has no keys.
        ranks, hash_size: The world size and `input_hash_size` of a job with managed collisions.
        changed_since: A Parquet result gets only the rows that differ from this checkpoint's.
        vocab_format: "lines", "count-token" or "token-count", or two of them as "OLD,NEW".
        asset: {name: file}, to replace these files of a SavedModel's assets.
        reserved: {table: rows} that come before the first token.
        resize, widen, rename, add: {table: rows}, {table: width}, {old: new} and {table: shape}.
        expand_rowwise: Row-wise Adagrad state becomes a full accumulator.
        optimizer, drop_slots: Give every table this optimizer's slots, or none.
        dtype: Cast plain tables to "float32", "float16" or "bfloat16". "int8" and "int4" quantize
            them as TorchRec does, or as the quantized model of `into` does, and drop their slots.
        init, seed: New rows are "zeros", "mean", "normal[:STD]" or, by default, a truncated normal.
        slot_init: {slot: value}, for what is new in a slot.
        strict, allow: Stop at any warning, except those with these codes.
        memory, workers: The budget for buffers, and the number of threads.
        dask, executor: Run on this Dask scheduler, Dask client or `concurrent.futures` executor.
        progress: Called with the bytes done and the bytes in all.
        dry_run: Report the plan, and write nothing.
        verify: Then compare the result with the source.
        overwrite, resume: Replace what is at `dst`, or finish an interrupted run.
        set_latest: Make TensorFlow's `checkpoint` file name the result.
    """
    request, started = make_request(locals()), time.monotonic()
    with stat_cache.remembering():
        target = prepare_for_job(resolve_conversion(src, request), request)
        if not dry_run:
            _require_possible_size(target, storage.normalize(dst))
        output, inputs = describe_output(target, request, dst), _inputs(target, request)
        publish.require_distinct(output, [*inputs, *_consulted(target, request)])
        marker = storage.stat(output.marker)
        target.remarks.extend(destination_checks.check(output, target, overwrite, resume, dry_run))
        if not (dry_run or set_latest):
            target.remarks.extend(destination_checks.becomes_latest(output, target, src))
    remarks, reused, verification, errors = target.remarks, 0, None, None
    remarks.extend(_unused_flags(request, target, output, dry_run))
    request.gate(remarks)

    def check_casts(not_finite: Mapping[str, int]) -> None:
        late = cast_warnings(not_finite)
        request.gate(late)
        log_warnings(late)
        remarks.extend(late)

    with running.resources(request.running, [output.path, *inputs], not dry_run) as resources:
        target = target if dry_run else replace(target, stacks=with_means(target.stacks))
        scratch = publish.scratch_folder(output)
        plan = build_plan(
            [*output.as_stored(target.stacks), *_other_stacks(target, output)],
            output.files,
            scratch,
            resources.memory,
            resources.workers,
            Reader,
        )
        log_warnings(remarks)

        def is_finished() -> bool:
            # The comparison is imported on demand, since most runs start sooner without it.
            from reshard.api.verification import holds_result

            return holds_result(output, target, request, resources)

        if not dry_run:
            reused, losses = publish.write_checkpoint(
                plan,
                output,
                inputs,
                resources,
                origin=target.source.path,
                overwrite=overwrite,
                resume=resume,
                marker_before=marker,
                is_finished=is_finished,
                before_publishing=check_casts,
            )
            errors = losses.rounding
            # A resumed run may have found the result finished, and tied tables are written once.
            if unseen := [t for t in target.written if t.coding and t.full_name not in errors]:
                from reshard.api.verification import measure_rounding

                errors |= measure_rounding(unseen, output, target, request, resources)
        if verify and not dry_run:
            from reshard.api.verification import compare_result

            verification = compare_result(output, target, request, resources)
    size = sum(file.size for file in output.files)
    return Conversion(
        source=target.source.path,
        destination=output.path,
        format=target.format.name,
        dry_run=bool(dry_run),
        stacks_before=summarize_stacks(target.source, target.selected),
        stacks_after=list(map(StackSummary.of_stack, target.stacks)),
        bytes_to_move=size,
        bytes_reused=size * reused // max(1, plan.nbytes),
        scratch_bytes=sum(f.size for phase in plan.phases if phase.scratch for f in phase.files),
        scratch_reasons=list(plan.scratch_reasons),
        memory=resources.memory,
        workers=plan.workers,
        seconds=round(time.monotonic() - started, 3),
        remarks=list(remarks),
        row_counts=target.row_counts,
        verification=verification,
        quantized=summarize_quantized(target.written, errors),
    )


def resolve_conversion(src: PathLike, request: Request) -> Target:
    source = read_checkpoint(src, request.reading)
    has_tables = bool(source.tables or request.edits.add)
    if not has_tables:
        source.require_readable()
    target = resolve(request, source) if has_tables or request.with_dense else None
    # Dense weights may cross alone, unless that leaves tables of --into stale beside them.
    if target is None or (not has_tables and target.tables):
        raise RefusedError(
            f"{source.path} has no embedding tables. --table NAME=KEY makes one of a 2-D tensor; "
            "`reshard-checkpoint inspect` lists the keys."
        )
    if has_tables and not target.stacks:
        raise RefusedError("--drop leaves no table to convert.")
    return target


def describe_output(target: Target, request: Request, dst: PathLike) -> Output:
    """Asks the target's format for the files of the result."""
    destination = storage.normalize(dst)
    refreshes = history.refreshes(target.selected, request.edits)
    histories = history.table_histories(target.tables, target.source, target.base, refreshes)
    note = history.extended(target.source, target.base, histories.values(), target.remarks)
    ours = {} if target.format.replaces_vocabularies else refreshes
    assets = new_assets(target.base, request.assets, ours, target.remarks)
    if request.into or refreshes:
        check_vocabularies(target, request, assets, histories, refreshes)
    vocabularies = [
        VocabularyChange(table.name, refresh.old.tokens, refresh.new.tokens, refresh.reserved or 0)
        for table in target.written
        if table.source and (refresh := refreshes.get(table.source))
    ]
    output = target.format.write(
        WriteRequest(
            destination=destination,
            names_folder=os.fspath(dst).endswith("/") or storage.is_folder(destination),
            stacks=target.stacks,
            source=target.source,
            base=target.base,
            replaced=target.replaced,
            streaming=not storage.store_for(destination).seekable,
            remarks=target.remarks,
            removed=target.removed,
            put={move.key: move.new_tensor for move in target.moves},
            history=note.serialize(),
            assets=assets,
            vocabularies=vocabularies,
            key=request.key,
            table_keys=request.table_keys,
            step=target.step,
            step_is_given=request.step is not None,
            set_latest=request.set_latest,
            memory=request.running.memory,
            changed_since=request.edits.changed_since,
        )
    )
    output.beside = vocabularies_beside(output.path, target.written, target.remarks)
    return output


def _other_stacks(target: Target, output: Output) -> list[Stack]:
    """Returns the followers and the dense tensors that the mover fills as plain tables.

    The files do not hold a copy that shares its table's storage, so that is left out.
    """
    parts = (part for file in output.files if target.followers for part in file.parts)
    stored = {part.matrix for part in parts if isinstance(part, Rows)}
    followers = [move.stack for move in target.followers if move.stack.matrices[0] in stored]
    return followers + [move.stack for move in target.dense if move.stack]


def _require_possible_size(target: Target, destination: str) -> None:
    """Describing and planning a result takes time in proportion to its size, so this is first."""
    if not storage.store_for(destination).seekable:
        return
    size = sum(matrix.nbytes for stack in target.stacks for matrix in stack.matrices)
    folder = next(parent for parent in Path(destination, "_").parents if os.path.isdir(parent))
    if 0 < (capacity := shutil.disk_usage(folder).total) < size:
        raise StorageError(
            f"Writing needs {format_size(size)}, but the disk of {folder} holds only "
            f"{format_size(capacity)}."
        )


def _inputs(target: Target, request: Request) -> dict[str, FileInfo]:
    """The files that rows are read from."""
    places = (row_map.chunks[0].extent.file for row_map in request.edits.row_map.values())
    maps = storage.stat_all(place for place in places if isinstance(place, str))
    found = {path: info for path, info in maps.items() if info}
    return {**target.source.files, **(target.base.files if target.base else {}), **found}


def _consulted(target: Target, request: Request) -> list[str]:
    """The files that only gave layouts or vocabularies, or rows to compare with."""
    files = [
        path for pair in request.edits.vocab.values() for path in (pair.old.name, pair.new.name)
    ]
    files += [tokens.vocabulary.name for tokens in request.edits.tokens.values()]
    files += target.earlier.files if target.earlier else []
    files += [extent.file_name for extent in request.assets.values()]
    files += [request.layouts.origin] if request.layouts else []
    return [*files, *(target.like.files if target.like else ())]


def _unused_flags(request: Request, target: Target, output: Output, dry_run: bool) -> list[Remark]:
    reasons = unused_flags.for_target(request, target) | {
        "--step": not output.uses_step and f"{output.path} is not named after a step",
        "--set-latest": not output.uses_set_latest and "only TensorFlow has a `checkpoint` file",
        "--ids": not output.uses_id_limits
        and "only a JAX spec stores id limits, so put those of this report in the job's config",
        "--headroom": not request.ids and "without --ids no limits are computed",
        "--verify": dry_run and "a dry run writes nothing to compare",
    }
    return unused_flags.warnings(request, reasons)
