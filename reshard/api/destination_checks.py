"""What a conversion checks about its destination, the same for every format."""

from __future__ import annotations

import contextlib
import posixpath

from reshard import formats, storage
from reshard.containers import destinations
from reshard.engine import leftovers, publish
from reshard.errors import RefusedError, ReshardError
from reshard.model.output import Output
from reshard.resolve.target import Target


def check(
    output: Output, target: Target, overwrite: bool, resume: bool, dry_run: bool
) -> list[str]:
    """Gives warnings. What is in a real run's way is one of them in a dry run."""
    for checkpoint in filter(None, (target.source, target.base)):
        destinations.require_outside(output, checkpoint)
    try:
        publish.require_free(output, overwrite, resume)
        if dry_run and isinstance(output, destinations.FolderOutput):
            output.require_only_own_files()
        return leftovers.check_resumable(output, target.source.path) if resume else []
    except RefusedError as refusal:
        if not dry_run:
            raise
        return [f"A real run would be refused: {refusal}"]


def became_latest(output: Output, source: str, named: storage.PathLike) -> list[str]:
    """A warning if the source's folder now stands for the result. `named` is SRC as given."""
    folder = posixpath.dirname(output.path)
    homes = posixpath.dirname(source), storage.normalize(named)
    if storage.canonical(folder) in map(storage.canonical, homes):
        # A folder that now holds several unrelated checkpoints stands for none of them.
        with contextlib.suppress(ReshardError):
            if f"{formats.read(folder).path}/".startswith(f"{output.path}/"):
                return [
                    f"{output.path} is now the latest checkpoint in {folder}, so whatever is given "
                    f"that folder takes it and not {source}. Move it away if it is only an export."
                ]
    return []
