"""`reshard.convert`: open, edit, place, plan, run, publish."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from typing_extensions import Unpack

from reshard import storage
from reshard.api import editing, running, targets
from reshard.api.options import ConvertOptions, require_known
from reshard.api.reports import Conversion, StackSummary, summarize_stacks
from reshard.api.sources import read_checkpoint, read_options
from reshard.compare.checkpoints import Verification
from reshard.engine import publish
from reshard.engine.run import Resources, share_out
from reshard.errors import DamagedError, RefusedError, listing
from reshard.formats.base import Format
from reshard.layout.table import TableLayout
from reshard.model.checkpoint import Checkpoint, ReadOptions, Table
from reshard.model.output import Output, WriteRequest
from reshard.model.target import EditedTable, Remarks, Stack
from reshard.plan.build import build_plan
from reshard.resolve.edits import require_known_slots, unchanged
from reshard.resolve.matching import Placed, make_stacks
from reshard.storage import PathLike, stat_cache
from reshard.storage.base import FileInfo
from reshard.units import parse_count


@dataclass(frozen=True)
class _Job:
    request: WriteRequest
    output: Output
    format: Format
    selected: Sequence[Table]
    inputs: dict[str, FileInfo]


def convert(src: PathLike, dst: PathLike, **options: Unpack[ConvertOptions]) -> Conversion:
    """Writes the checkpoint `src` to `dst` with its tables in another layout or format.

    Every flag of `reshard-checkpoint convert` is a keyword: `to="v5p-128"`, `drop=["user"]`.
    The source is never changed, and `dst` appears whole or not at all.
    """
    require_known(options, ConvertOptions.__annotations__)
    started = time.monotonic()
    dry_run, overwrite, resume = (bool(options.get(n)) for n in ("dry_run", "overwrite", "resume"))
    with stat_cache.remembering():
        job = _describe(read_checkpoint(src, read_options(options)), dst, options)
        request, output, remarks = job.request, job.output, job.request.remarks
        marker = storage.stat(output.marker)
        publish.require_free(output, overwrite, resume)
    remote = any(storage.store_for(path).distant for path in (output.path, *job.inputs))
    reused, verification = 0, None
    with running.resources(options, remote, connect=not dry_run) as resources:
        scratch = publish.scratch_folder(output)
        plan = build_plan(output.as_stored(request.stacks), output.files, scratch, resources.memory)
        workers = max(share_out(phase, resources)[0] for phase in plan.phases)
        warnings = list(dict.fromkeys(remarks.warnings))
        running.warn(warnings)
        if not dry_run:
            reused = publish.write_checkpoint(
                plan,
                output,
                job.inputs,
                resources,
                overwrite=overwrite,
                resume=resume,
                marker_before=marker,
                is_finished=lambda: _is_finished(job, resources),
            )
            verification = _verify(job, resources) if options.get("verify") else None
    size = sum(file.size for file in output.files)
    return Conversion(
        source=request.source.path,
        destination=output.path,
        format=job.format.name,
        dry_run=dry_run,
        stacks_before=summarize_stacks(job.selected),
        stacks_after=[_summary(stack) for stack in request.stacks],
        bytes_to_move=size,
        bytes_reused=size * reused // max(1, plan.nbytes),
        scratch_bytes=sum(f.size for phase in plan.phases if phase.scratch for f in phase.files),
        memory=resources.memory,
        workers=workers,
        seconds=round(time.monotonic() - started, 3),
        changes=list(dict.fromkeys(remarks.changes)),
        assumptions=list(dict.fromkeys(remarks.assumptions)),
        warnings=warnings,
        verification=verification,
    )


def _describe(source: Checkpoint, dst: PathLike, options: ConvertOptions) -> _Job:
    """Everything up to the files that will be written."""
    if not source.tables and not options.get("add"):
        source.require_readable()
        raise RefusedError(
            f"{source.path} has no embedding tables. --table NAME=KEY makes one of a 2-D tensor; "
            "`reshard-checkpoint inspect` lists the keys."
        )
    host = editing.read_host(source, options)
    remarks = Remarks(warnings=[*source.notes, *(host.notes if host else ())])
    target = targets.choose_target(source, host, options, remarks)
    edited = editing.edit(source, target.format, target.sharded, options, remarks)
    if not edited.tables:
        raise RefusedError("--drop leaves no table to convert.")
    tables = edited.tables if options.get("dry_run") else editing.with_means(edited.tables)
    base = host or (source if source.format == target.format.name else None)
    placed: list[Placed]
    if host:
        placed, replaced = editing.fit_host(tables, host, edited, options, remarks)
    else:
        placed = targets.place(tables, target, source, options, remarks)
        replaced = edited.selected if base else []
    require_known_slots(edited.edits, [table for table, _ in placed])
    if base is not source:
        _list_left_behind(source, edited.selected, remarks)
    else:
        _warn_of_unmoved_state(source, tables, remarks)
    destination, step = storage.normalize(dst), options.get("step")
    step = None if step is None else parse_count(step, "--step", least=0)
    request = WriteRequest(
        destination=destination,
        names_folder=os.fspath(dst).endswith("/") or storage.is_folder(destination),
        stacks=make_stacks(placed),
        source=source,
        base=base,
        replaced=replaced,
        streaming=not storage.store_for(destination).seekable,
        remarks=remarks,
        key=options.get("key"),
        step=next((n for n in (step, (host or source).step, source.step) if n is not None), 0),
        step_is_given=step is not None,
        set_latest=bool(options.get("set_latest")),
    )
    output = target.format.write(request)
    inputs = {**source.files, **(host.files if host else {}), **edited.files}
    publish.require_distinct(output, [*inputs, *target.files])
    return _Job(request, output, target.format, edited.selected, inputs)


def _list_left_behind(source: Checkpoint, selected: Sequence[Table], remarks: Remarks) -> None:
    taken = set(selected)
    left = [f"{t.embedding}:{t.name}" for t in source.tables if t not in taken] + [*source.others]
    if left:
        remarks.changes.append(f"Left behind, in the source only: {listing(left, len(left))}.")


def _warn_of_unmoved_state(
    source: Checkpoint, tables: Sequence[EditedTable], remarks: Remarks
) -> None:
    """A dense optimizer keeps its state for a plain table where nothing marks it as a slot."""
    by_shape: dict[tuple[int, ...], list[str]] = {}
    for key, tensor in source.others.items():
        by_shape.setdefault(tensor.shape, []).append(key)
    for table in tables:
        old = table.source
        moved = old and not old.layout.topology and (table.row_map or table.shape != old.shape)
        if old and moved and (alike := by_shape.get(old.shape)):
            remarks.warnings.append(
                f"The rows of table {old.name!r} change, but not those of {listing(alike)}, of "
                "the same shape. If that is its optimizer state or a tied weight, name it with "
                "--table too, and give it the same edit."
            )


def _summary(stack: Stack) -> StackSummary:
    dtypes = {matrix.slot: matrix.dtype for matrix in stack.matrices}
    return StackSummary.of(stack.embedding, stack.layouts, dtypes)


def _read_result(job: _Job) -> Checkpoint:
    layouts: dict[str, list[TableLayout]] = {}
    for stack in job.request.stacks:
        if stack.topology:
            layouts.setdefault(stack.embedding, []).extend(stack.layouts)
    return job.format.read(job.output.path, ReadOptions(job.output.table_keys, layouts=layouts))


def _verify(job: _Job, resources: Resources, result: Checkpoint | None = None) -> Verification:
    from reshard.compare.checkpoints import compare

    request, result = job.request, result or _read_result(job)
    base, replaced = request.base, set(request.replaced)
    expected = [table for stack in request.stacks for table, _ in stack.members]
    untouched = [table for table in base.tables if table not in replaced] if base else []
    expected += [unchanged(table, job.format.initial_value) for table in untouched]
    # The conversion has just checked what it read of its inputs.
    return compare([result], expected, base, result, request.source.path, resources)


def _has_our_places(job: _Job, result: Checkpoint) -> bool:
    """What a comparison of the rows does not show, and yet decides whether they restore."""

    def place(embedding: str, layout: TableLayout) -> object:
        return embedding if layout.topology else None, layout, layout.batch_per_core

    stored = {place(table.embedding, table.layout) for table in result.tables}
    keys = {tensor.key for tensor in result.all_tensors}
    stacks = job.request.stacks
    return keys >= set(job.output.matrix_keys) and all(
        place(stack.embedding, layout) in stored for stack in stacks for layout in stack.layouts
    )


def _is_finished(job: _Job, resources: Resources) -> bool:
    try:
        result = _read_result(job)
        quiet = replace(resources, progress=None)
        return _has_our_places(job, result) and _verify(job, quiet, result).ok
    except (DamagedError, RefusedError):
        return False
