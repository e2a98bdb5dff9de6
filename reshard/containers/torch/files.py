"""Finds and opens the files that `torch.save` wrote for one checkpoint."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator

from reshard import limits, storage
from reshard.containers import series
from reshard.containers.paths import require_files
from reshard.containers.torch.zip_reader import open_archives
from reshard.conventions import huggingface as hugging_face
from reshard.errors import DamagedError, RefusedError
from reshard.formats.keyed import runs
from reshard.formats.pytorch.state_dict import (
    LEGACY_MAGIC,
    SINGLE,
    START_BYTES,
    saved_files,
)
from reshard.formats.pytorch.state_dict.contents import Contents
from reshard.model.tensor import Extent

_SAVE_AGAIN = "torch.save(torch.load(OLD, map_location='cpu', weights_only=False), NEW)"


def resolve(path: str) -> tuple[str, list[str]]:
    """The file or the index that a path stands for, with a note on any choice."""
    if storage.stat(path):
        return hugging_face.whole_set(path)
    names = saved_files(path)
    if weights := hugging_face.weights_in(path, names, SINGLE):
        return weights
    if not names and (step := runs.trainer_step(path)) and saved_files(step):
        file, notes = resolve(step)
        return file, series.chosen(step, path)[1] + notes
    if not names and (folder := runs.lightning_folder(path)):
        return series.chosen(runs.latest_lightning_file(folder), path)
    names = sorted({hugging_face.index_of(name) or name for name in names})
    if len(names) > 1 and not names[-1].endswith(hugging_face.INDEX_SUFFIX):
        return _latest_of_ranks(path, names) or runs.latest_file(path, names)
    return runs.latest_file(path, names)


def _latest_of_ranks(folder: str, names: list[str]) -> tuple[str, list[str]] | None:
    """A file of the latest set, if each rank of the job saved its own shards here."""
    if not all(map(runs.numbered_part, names)):
        return None
    sets = {runs.without_part_number(name): name for name in reversed(names)}
    chosen, _ = series.latest(folder, sorted(sets))
    path = f"{folder}/{sets[chosen.removeprefix(f'{folder}/')]}"
    if open_file(path).ranks < 2:
        return None
    return series.chosen(path, folder) if len(sets) > 1 else (path, [])


def open_file(path: str) -> Contents:
    size = require_files([path])[path].size
    start = storage.read_range(path, 0, min(size, START_BYTES))
    hugging_face.refuse_lfs_pointer(path, start)
    if LEGACY_MAGIC in start:
        raise RefusedError(
            f"{path} has the format of torch.save before 1.6, which is not read. If you trust "
            f"the file, save it again: {_SAVE_AGAIN}"
        )
    if start[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"):
        raise RefusedError(
            f"{path} is a plain pickle, which is not read. If you trust the file, load it with "
            "pickle, and write it with torch.save."
        )
    if start.startswith(b"\x1f\x8b"):
        raise RefusedError(f"{path} is compressed with gzip. Unpack it first.")
    (archive,) = open_archives([Extent(path, 0, size)])
    return Contents.of(archive)


def all_ranks(one: Contents) -> list[Contents]:
    """The files of a job's ranks, whose paths differ from this one's only in the rank's number."""
    limits.require(one.ranks, limits.DATA_FILES, "Ranks of a checkpoint")
    path, missing = one.archive.path, None
    for paths in _numberings(path, one.rank, one.ranks):
        if absent := next((other for other in paths if not storage.stat(other)), None):
            missing = missing or absent
            continue
        ranks = [one if other == path else open_file(other) for other in paths]
        if all((found.rank, found.ranks) == (at, one.ranks) for at, found in enumerate(ranks)):
            return ranks
    part = f"{path} has only the shards of rank {one.rank} of {one.ranks}"
    if missing:
        raise DamagedError(f"{part}, and {missing} is missing. Copy the files of all ranks.")
    raise RefusedError(
        f"{part}. Put the files of all ranks in one folder, as rank0.pt, rank1.pt and so on."
    )


def _numberings(path: str, rank: int, ranks: int) -> Iterator[list[str]]:
    """The paths of all ranks, for each number in the file's or its folder's name that may be it."""
    folder = posixpath.dirname(path)
    by_folder = runs.numbered_part(folder) or posixpath.basename(folder).isdigit()
    start = len(posixpath.dirname(folder) if by_folder else folder)
    for number in reversed(list(re.compile(r"\d{1,18}").finditer(path, start))):
        if int(number[0]) == rank:
            before, after = path[: number.start()], path[number.end() :]
            for width in dict.fromkeys([len(number[0]), 1]):
                yield [f"{before}{other:0{width}}{after}" for other in range(ranks)]
