"""`reshard.fit`: will the tables fit a slice, and which id limits does a job need there?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from reshard import formats, storage
from reshard.analysis import capacity, configs, limits
from reshard.analysis.limits import StackFit
from reshard.analysis.readiness import topology_of
from reshard.api import unused_flags
from reshard.api.keywords import Count, Pairs, Strings, make_request, suggesting_keywords
from reshard.errors import RefusedError
from reshard.layout.topology import GENERATIONS, Topology
from reshard.model.checkpoint import Checkpoint
from reshard.model.report import Report
from reshard.remarks import Remarks
from reshard.remarks.analysis import (
    CORES_REFUSED,
    FRAMEWORK_ASSUMED,
    GENERATION_ASSUMED,
    LIMITS_MIXED,
)
from reshard.remarks.core import log_warnings
from reshard.remarks.edits import DEFAULT_INITIALIZER, SLOT_INITIAL_VALUE
from reshard.resolve.request import Request
from reshard.resolve.sources import read_checkpoint
from reshard.resolve.target import Target, resolve
from reshard.storage import PathLike, stat_cache

_ABOUT_VALUES = DEFAULT_INITIALIZER.code, SLOT_INITIAL_VALUE.code


@dataclass(frozen=True)
class TargetFit:
    slice: str
    format: str
    """That of the framework whose stacks these are."""
    devices: int
    cores_per_device: int
    cores: int
    bytes_per_device: int
    """Of the tables and their slots."""
    hbm_bytes: int | None
    """Of one device. None if no known TPU has these cores per device."""
    too_large: bool
    """True proves that the job cannot run there. False does not prove that it can."""
    smallest_slice: str | None
    """The smallest of the same kind of TPU that the tables allow."""
    cores_refused: bool
    """Whether the libraries' preprocessing refuses this number of cores."""
    batch_size: int | None
    """The first feature's samples on all devices together. None without ids, as is `batches`."""
    batches: int | None
    stacks: list[StackFit]
    config: dict[str, str]
    """Lines to paste, by framework. With sequences, either TorchRec's or all the others'."""
    files: list[str]
    """What `write_limits` wrote."""


@dataclass(frozen=True)
class Fit(Report):
    source: str
    targets: list[TargetFit]
    smallest_slices: dict[str, str | None]
    """By kind of TPU."""
    headroom: float
    assumptions: list[str] = field(init=False)


@suggesting_keywords
def fit(
    src: PathLike,
    to: Strings = None,
    *,
    ids: PathLike | None = None,
    headroom: float | str | None = None,
    write_limits: PathLike | None = None,
    devices: Count | None = None,
    cores_per_device: Count | None = None,
    layouts: PathLike | None = None,
    like: PathLike | None = None,
    format: str | None = None,
    batch_size: Count | None = None,
    first_table: str | None = None,
    stack: Sequence[Sequence[str] | str] | str | None = None,
    no_stacking: bool = False,
    tf_version: str | None = None,
    table: Pairs[str] = None,
    slot: Pairs[str] = None,
    follow: Mapping[str, Strings] | Strings = None,
    source_layouts: PathLike | None = None,
    keep: Strings = None,
    only: Strings = None,
    embedding: str | None = None,
    drop: Strings = None,
    row_map: Pairs[Any] = None,
    vocab: Pairs[Sequence[PathLike] | str] = None,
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
) -> Fit:
    """Says what the tables of `src` would need on each target. It reads none of their rows.

    Each keyword is a flag of `reshard-checkpoint fit`. Those that are not listed here mean what
    they do in `convert`: they describe the source, edit its tables or correct a prediction.

    Args:
        to: One or several slices, such as "v5p-128" or "v6e-4x4". With no target at all, the
            smallest slice of each kind of TPU that the tables allow.
        ids: A sample of the job's ids, as an .npz file or Parquet, from which to compute limits.
        headroom: What suggested limits add to those observed. 1.25, 0.25 and "25%" all mean the
            default.
        write_limits: A folder for the files that FDO clients load. Several targets each get a
            folder inside it.
        devices, cores_per_device, layouts, like: Any other target, as in `convert`.
        format: The format of the job's framework, if it is not the source's.
        batch_size: The first feature's samples per device, if that is not the stored batch.
        strict, allow: Raise StrictError at any warning, except those with these codes.
    """
    keywords = {name: value for name, value in locals().items() if name != "to"}
    names = [
        name for text in ([to] if isinstance(to, str) else to or ()) for name in text.split(",")
    ]
    requests = [make_request(keywords | {"to": name}) for name in names if name.strip()]
    request = requests[0] if requests else make_request(keywords)
    if write_limits is not None and not request.ids:
        raise RefusedError("--write-limits needs --ids, a sample from which to compute limits.")
    if any(each.unsharded for each in requests):
        raise RefusedError("fit is about SparseCore slices, and `unsharded` is not one.")
    with stat_cache.remembering():
        source = read_checkpoint(src, request.reading)
        if not requests:
            named = request.topology or request.layouts or request.like
            requests = [request] if named else _smallest_of_each_kind(source, request)
        # A slice may have been named twice, by its size and by its shape.
        requests = list({each.topology and each.topology.name: each for each in requests}.values())
        targets = [_resolve(source, each) for each in requests]
    fits = [_fit(*pair) for pair in zip(targets, requests, strict=True)]
    remarks = Remarks([*source.notes, *(remark for each in targets for remark in each.remarks)])
    unused = {"--headroom": not request.ids and "without --ids there are no limits"}
    remarks.extend(unused_flags.warnings(request, unused))
    if write_limits is not None:
        fits = _write_limits(storage.normalize(write_limits), fits, remarks)
    report = Fit(
        source=source.path,
        targets=fits,
        smallest_slices={
            name: found.name if found else None for name, found in _smallest(targets[0]).items()
        },
        headroom=float(request.headroom),
        remarks=list(remarks),
    )
    log_warnings(report.remarks)
    request.gate(report.remarks, report)
    return report


def _resolve(source: Checkpoint, request: Request) -> Target:
    if not source.tables and not request.edits.add:
        source.require_readable()
        raise RefusedError(
            f"{source.path} has no embedding tables to fit. `reshard-checkpoint inspect` lists "
            "its tensors, and --table NAME=KEY takes one for a table."
        )
    is_assumed = not (request.format or formats.named(source.format).holds_stacks)
    target = resolve(replace(request, format="tf") if is_assumed else request, source)
    if not target.stacks:
        raise RefusedError("--drop leaves no table to fit.")
    # The other remarks are about a converted checkpoint, and `fit` writes none.
    assumptions = [
        remark
        for remark in target.remarks
        if remark.level == "assumption" and remark.code not in _ABOUT_VALUES
    ]
    framework = [FRAMEWORK_ASSUMED()] if is_assumed else []
    return replace(target, remarks=Remarks([*framework, *assumptions]))


def _smallest(target: Target) -> Mapping[str, Topology | None]:
    stacks = capacity.sharded_stacks(target)
    return {name: capacity.smallest_slice(stacks, kind) for name, kind in GENERATIONS.items()}


def _smallest_of_each_kind(source: Checkpoint, request: Request) -> list[Request]:
    """Returns a request for each kind of TPU: its smallest slice that fits, or its largest."""
    largest = [kind.slice_of(kind.usual_chips[-1]) for kind in GENERATIONS.values()]
    smallest = _smallest(_resolve(source, replace(request, topology=largest[0]))).values()
    return [replace(request, topology=a or b) for a, b in zip(smallest, largest, strict=True)]


def _fit(target: Target, request: Request) -> TargetFit:
    topology, stacks = request.topology or topology_of(target), capacity.sharded_stacks(target)
    generation = capacity.generation_of(topology)
    smallest = generation and capacity.smallest_slice(stacks, generation)
    if generation and not topology.generation:
        assumed = GENERATION_ASSUMED(generation=generation.name, cores=topology.cores_per_device)
        target.remarks.add(assumed)
    too_large, cores_refused = capacity.too_large(stacks, topology), topology.cores.bit_count() != 1
    target.remarks.extend([*too_large, *capacity.too_many_rows(stacks, target.format.name)])
    if cores_refused:
        target.remarks.add(CORES_REFUSED(slice=topology.name, cores=topology.cores))
    measured = limits.measure(target, topology, request)
    frameworks = configs.frameworks_served(target.format.name, measured.has_sequences)
    return TargetFit(
        slice=topology.name,
        format=target.format.name,
        devices=topology.devices,
        cores_per_device=topology.cores_per_device,
        cores=topology.cores,
        bytes_per_device=capacity.bytes_per_device(stacks, topology),
        hbm_bytes=generation.hbm_bytes if generation else None,
        too_large=bool(too_large),
        smallest_slice=smallest.name if smallest else None,
        cores_refused=cores_refused,
        batch_size=measured.batch_size,
        batches=measured.batches,
        stacks=measured.stacks,
        config=configs.config_lines(measured.stacks, topology, frameworks),
        files=[],
    )


def _write_limits(folder: str, fits: Sequence[TargetFit], remarks: Remarks) -> list[TargetFit]:
    if storage.stat(folder):
        raise RefusedError(f"--write-limits takes a folder, and {folder} is a file.")
    limits.require_complete([stack for each in fits for stack in each.stacks])
    written = []
    for each in fits:
        place = f"{folder}/{each.slice}" if len(fits) > 1 else folder
        if configs.has_other_processes(place):
            remarks.add(LIMITS_MIXED(folder=place))
        topology = Topology(each.devices, each.cores_per_device)
        files = configs.write_limits(place, each.stacks, topology, each.config)
        written.append(replace(each, files=files))
    return written
