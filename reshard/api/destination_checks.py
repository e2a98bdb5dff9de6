"""What a conversion checks about its destination, the same for every format."""

from __future__ import annotations

import posixpath

from reshard import formats, storage
from reshard.containers import destinations
from reshard.containers.paths import latest_path
from reshard.engine import origin, publish
from reshard.errors import RefusedError, ReshardError
from reshard.model.checkpoint import Checkpoint
from reshard.model.output import Output
from reshard.remarks import Remark, requests
from reshard.resolve.target import Target


def check(
    output: Output, target: Target, overwrite: bool, resume: bool, dry_run: bool
) -> list[Remark]:
    """Refuses a destination that is in the way. A dry run gets a warning instead."""
    for checkpoint in filter(None, (target.source, target.base)):
        _require_outside(output, checkpoint)
    try:
        publish.require_free(output, overwrite, resume)
        if dry_run and isinstance(output, destinations.FolderOutput):
            output.require_only_own_files()
        return origin.check_resumable(output, target.source.path) if resume else []
    except RefusedError as refusal:
        if not dry_run:
            raise
        return [requests.WOULD_BE_REFUSED(refusal=refusal)]


def _require_outside(output: Output, checkpoint: Checkpoint) -> None:
    """Refuses a destination inside a checkpoint that is a folder, since that would change it."""
    folder = checkpoint.path
    model = folder.removesuffix("/variables/variables")
    if model != folder and storage.stat(f"{model}/saved_model.pb"):
        folder = model
    inside = storage.canonical(output.path).startswith(f"{storage.canonical(folder)}/")
    if inside and storage.is_folder(folder):
        raise RefusedError(
            f"{output.path} is inside the checkpoint {folder}, which is being read. "
            "Choose a destination outside it."
        )


def becomes_latest(output: Output, target: Target, named: storage.PathLike) -> list[Remark]:
    """Returns a remark if the source's folder will stand for the result. `named` is SRC."""
    folder, name = posixpath.split(output.path)
    homes = posixpath.dirname(target.source.path), storage.normalize(named)
    if storage.canonical(folder) not in map(storage.canonical, homes):
        return []
    try:
        latest = formats.read(folder)
        latest_name = latest.path.removeprefix(f"{folder}/").partition("/")[0]
        # TensorFlow's `checkpoint` file decides, where there is one.
        if latest.format != target.format.name or storage.stat(f"{folder}/checkpoint"):
            return []
        if latest_path(folder, [latest_name, name]) != output.path:
            return []
    except ReshardError:
        # A folder that holds several unrelated checkpoints stands for none of them.
        return []
    # With --into one of the run's own steps, the result is meant for that run.
    host = target.base if target.base is not target.source else None
    is_rollback = host and storage.canonical(posixpath.dirname(host.path)) == storage.canonical(
        folder
    )
    kind = requests.ROLLED_BACK if is_rollback else requests.BECOMES_LATEST
    return [kind(path=output.path, folder=folder, source=target.source.path)]
