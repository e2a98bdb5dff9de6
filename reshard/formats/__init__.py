"""A reader and a writer per checkpoint format. A new format is a module and a line here."""

from __future__ import annotations

import importlib
from collections.abc import Iterator

from reshard import storage
from reshard.errors import RefusedError, suggestion
from reshard.formats.base import Format
from reshard.model.checkpoint import Checkpoint, ReadOptions

# Asked in this order whether a path is theirs, and imported only then.
MODULES = {
    "tf": "reshard.formats.tensorflow",
    "savedmodel": "reshard.formats.savedmodel",
    "orbax": "reshard.formats.orbax",
    "dcp": "reshard.formats.dcp",
    "torchsnapshot": "reshard.formats.snapshot",
    "safetensors": "reshard.formats.safetensors",
    "keras": "reshard.formats.keras",
    "torch": "reshard.formats.torch_save",
    "npy": "reshard.formats.npy",
    "parquet": "reshard.formats.parquet",
}
_ALIASES = {
    "keras-rs": "keras",
    "keras_rs": "keras",
    "h5": "keras",
    "tensorflow": "tf",
    "jax": "orbax",
    "pytorch": "torch",
    "torchrec": "dcp",
}


def named(name: str) -> Format:
    key = name.strip().lower()
    key = _ALIASES.get(key, key)
    if key not in MODULES:
        raise RefusedError(f"Unknown format {name!r}. {suggestion(name, MODULES)}")
    found: Format = importlib.import_module(MODULES[key]).FORMAT
    return found


def _every_format() -> Iterator[Format]:
    # A SavedModel is read as "tf", and has no suffix. Asking it would only import its writer.
    return (named(name) for name in MODULES if name != "savedmodel")


def by_suffix(path: str) -> str | None:
    """The format that a destination's extension calls for, if any."""
    if "." not in path.rpartition("/")[2]:
        return None
    return next(
        (each.name for each in _every_format() if path.lower().endswith(each.suffixes)), None
    )


def is_checkpoint(path: str) -> bool:
    return any(candidate.recognizes(path) for candidate in _every_format())


def read(path: str, options: ReadOptions | None = None) -> Checkpoint:
    """Reads the metadata of the checkpoint that a normalized path stands for."""
    for candidate in _every_format():
        if candidate.recognizes(path):
            return candidate.read(path, options or ReadOptions())
    if storage.stat(path) or storage.is_folder(path):
        raise RefusedError(
            f"{path} is not a whole checkpoint in a known format ({', '.join(MODULES)})."
        )
    folder, _, name = path.rpartition("/")
    nearby = {other.removesuffix(".index") for other in storage.children(folder or "/")}
    hint = suggestion(name, sorted(nearby))
    raise RefusedError(
        f"There is no checkpoint at {path}. {hint if hint.startswith('Did') else ''}".strip()
    )
