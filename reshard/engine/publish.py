"""Takes a conversion from an empty or interrupted destination to a published checkpoint."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable, Iterable, Mapping

from reshard import storage
from reshard.engine import fingerprint
from reshard.engine.journal import Journal, Outcome, TaskId
from reshard.engine.losses import Losses
from reshard.engine.origin import note_origin
from reshard.engine.row_transform import Overflow
from reshard.engine.run import Execution, Resources
from reshard.engine.sinks import FileSink
from reshard.errors import DamagedError, RefusedError, StorageError, StrictError
from reshard.model.output import Output
from reshard.plan.parts import part_extent
from reshard.plan.work import Plan
from reshard.storage import local, stat_cache
from reshard.storage.base import FileInfo
from reshard.storage.lock import lock
from reshard.units import format_size


def scratch_folder(output: Output) -> str:
    return f"{output.work}/scratch"


def require_distinct(output: Output, sources: Iterable[str]) -> None:
    """Refuses a destination that is, or holds, any file that is being read."""
    paths = [*output.replaces, *output.beside, output.marker, output.work]
    doomed = {storage.canonical(path) for path in paths}
    identities = set(map(storage.identity, doomed))
    for source in sources:
        path = storage.canonical(source)
        parents = {path[:end] for end, char in enumerate(path) if char == "/"}
        if storage.identity(path) in identities or not doomed.isdisjoint(parents | {path}):
            raise RefusedError(
                f"Writing {output.path} would change {source}, which is being read. "
                "Choose another destination."
            )


def require_free(output: Output, overwrite: bool, resume: bool) -> None:
    """Refuses a destination that exists, unless it may be overwritten or is ours to resume."""
    whole = storage.stat(output.marker) is not None
    if overwrite or (whole and resume):
        return
    if output.replaces and (whole or not Journal(output.work).exists()):
        raise _exists(output.path)
    if taken := [path for path in output.beside if storage.stat(path)]:
        raise _exists(taken[0])


def _exists(path: str) -> RefusedError:
    return RefusedError(f"{path} already exists. --overwrite replaces it.")


def write_checkpoint(
    plan: Plan,
    output: Output,
    sources: Mapping[str, FileInfo],
    resources: Resources,
    *,
    origin: str,
    overwrite: bool,
    resume: bool,
    marker_before: FileInfo | None,
    is_finished: Callable[[], bool],
    before_publishing: Callable[[Mapping[str, int]], None] = lambda _: None,
) -> tuple[int, Losses]:
    """Writes and publishes. Returns the bytes that an earlier run moved, and the losses.

    `origin` is the source checkpoint's path. `marker_before` is the marker as it was when `output`
    was made. `is_finished` tells whether the destination already holds just this result.
    `before_publishing` gets the counts of NaNs, and may raise StrictError to discard the result.
    """
    journal = Journal(output.work)
    with lock(output.work) as require_lock:
        if storage.stat(output.marker) != marker_before:
            raise RefusedError(f"Another run has just written {output.path}. Nothing was changed.")
        if marker_before and resume:
            may_be_ours = journal.was_publishing() or not (overwrite or journal.exists())
            if may_be_ours and is_finished():
                _finish(output, journal)
                return plan.nbytes, Losses()
            if not overwrite:
                raise _exists(output.path)
        run = _execute(plan, output, origin, sources, resources, journal, resume)
        storage.store_for(output.path).abort_uploads(_file_sizes(plan))
        require_lock()
        try:
            before_publishing(run.losses.not_finite)
        except StrictError:
            _discard_run(output, journal)
            raise
        journal.mark_publishing()
        _keep_access(output)
        if resume:
            _remove_drafts(output)
        # A crash must not leave the new rows beside an old vocabulary.
        for path in output.beside:
            storage.remove(path)
        with local.drafts_in(output.work):
            output.commit(lambda file, index: run.written.total(part_extent(file, index)))
        _finish(output, journal)
        return run.bytes_reused, run.losses


def _remove_drafts(output: Output) -> None:
    """Removes the drafts of small files that an older release, when killed, left in the result."""
    for folder in (f"{output.work}/draft", output.path):
        for name in filter(local.is_draft, local.walk(folder)):
            storage.remove(f"{folder}/{name}")


def _keep_access(output: Output) -> None:
    """Gives the new data files the mode of the first file that they replace, whatever its name."""
    if output.replaces and os.path.isfile(output.replaces[0]):
        for file in output.files:
            local.copy_access(output.replaces[0], file.path)


def _execute(
    plan: Plan,
    output: Output,
    origin: str,
    sources: Mapping[str, FileInfo],
    resources: Resources,
    journal: Journal,
    resume: bool,
) -> Execution:
    """Runs the tasks that are not done yet."""
    done = _start(plan, output, sources, journal, resume)
    if not done:
        note_origin(output, origin)
    run = Execution(plan, resources, FileSink(journal, done))
    try:
        run.execute()
        _require_unchanged(sources)
    except (DamagedError, Overflow) as error:
        # Resuming would only fail again.
        with contextlib.suppress(StorageError):
            _discard_run(output, journal)
        # Scratch files are not synced, so a power cut may have cost the ones that were reused.
        if not (isinstance(error, DamagedError) and any(plan.phases[n].scratch for n, _ in done)):
            raise
        _require_unchanged(sources)
        return _execute(plan, output, origin, sources, resources, Journal(output.work), False)
    return run


@stat_cache.remembering()
def _start(
    plan: Plan, output: Output, sources: Mapping[str, FileInfo], journal: Journal, resume: bool
) -> dict[TaskId, Outcome]:
    """Returns the tasks that a resumed run may skip. If there are none, it starts afresh."""
    digests = (
        fingerprint.of_sources(sources),
        fingerprint.of_result(plan),
        fingerprint.of_tasks(plan),
    )
    output.prepare()
    if resume and journal.exists() and (done := _still_valid(plan, journal.load(*digests))):
        return done
    _discard_run(output, journal)
    sizes = _file_sizes(plan)
    if storage.store_for(output.path).seekable:
        _require_room(output.work, sum(sizes.values()))
    journal.begin(*digests)
    for path, size in sizes.items():
        if storage.store_for(path).seekable:
            local.create(path, size)
    return {}


def _still_valid(plan: Plan, done: dict[TaskId, Outcome]) -> dict[TaskId, Outcome]:
    """Returns the finished tasks, or none if a file of theirs is gone or has another size."""
    uploaded = {path for phase, task in done for path in plan.phases[phase].tasks[task].uploads}
    sizes = _file_sizes(plan)
    found = storage.stat_all(p for p in sizes if p in uploaded or storage.store_for(p).seekable)
    intact = all(info and info.size == sizes[path] for path, info in found.items())
    return done if intact else {}


def _file_sizes(plan: Plan) -> dict[str, int]:
    """Returns the size of every file that the plan writes, scratch files included, by path."""
    return {file.path: file.size for phase in plan.phases for file in phase.files}


def _require_room(folder: str, needed: int) -> None:
    with local.reporting("read", folder):
        usage = shutil.disk_usage(folder)
    if usage.total and usage.free < needed:
        raise StorageError(
            f"Writing needs {format_size(needed)}, but the disk of {folder} has "
            f"{format_size(usage.free)} free."
        )


def _require_unchanged(sources: Mapping[str, FileInfo]) -> None:
    for path, info in storage.stat_all(sources).items():
        if info != sources[path]:
            raise DamagedError(f"{path} changed while it was being read. Nothing was published.")


def _discard_run(output: Output, journal: Journal) -> None:
    output.discard()
    _empty_work_folder(output.work, journal)


@stat_cache.remembering()
def _finish(output: Output, journal: Journal) -> None:
    with local.drafts_in(output.work):
        for path, keys in output.beside.items():
            storage.put(path, b"".join(keys.lines()))
        output.tidy()
    _empty_work_folder(output.work, journal)


def _empty_work_folder(work: str, journal: Journal) -> None:
    for name in storage.children(work).keys() - {"lock", "journal"}:
        storage.remove(f"{work}/{name}")
    journal.clear()
