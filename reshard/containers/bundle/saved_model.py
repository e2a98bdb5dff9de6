"""The folder of a SavedModel: its program, its variables' bundle, its assets and fingerprint."""

from __future__ import annotations

import hashlib

from google.protobuf.message import DecodeError

from reshard import storage
from reshard.errors import DamagedError
from reshard.model.tensor import Extent
from reshard.protos.fingerprint_pb2 import Fingerprint

PROGRAM_FILES = ("saved_model.pb", "saved_model.pbtxt", "saved_model.cpb")
VARIABLES = "variables/variables"
ASSETS = "assets"
FINGERPRINT = "fingerprint.pb"
_LOOKUP_OP = b"LookupTableFind"
_FOLDERS = ("variables", ASSETS, "assets.extra", "debug")
ENTRIES = (*PROGRAM_FILES, FINGERPRINT, "keras_metadata.pb", *_FOLDERS)
"""All that TensorFlow puts at the top of the folder."""


def program_file(folder: str) -> str | None:
    """Returns the name of the file that makes a folder a SavedModel, if it has one."""
    return next((name for name in PROGRAM_FILES if storage.stat(f"{folder}/{name}")), None)


def folder_of(prefix: str) -> str | None:
    """Returns the SavedModel whose variables a bundle is, if there is one."""
    folder = prefix.removesuffix(f"/{VARIABLES}")
    return folder if folder != prefix and program_file(folder) else None


def assets_beside(prefix: str) -> dict[str, Extent]:
    """Returns the assets of the SavedModel whose variables a bundle is, by name."""
    folder = folder_of(prefix)
    found = storage.walk(f"{folder}/{ASSETS}") if folder else {}
    return {name: Extent(f"{folder}/{ASSETS}/{name}", 0, info.size) for name, info in found.items()}


def has_lookup(prefix: str) -> bool:
    """Returns whether a bundle is the variables of a program that looks keys up in a hash table."""
    folder = folder_of(prefix)
    return bool(folder and _LOOKUP_OP in storage.read_file(f"{folder}/{program_file(folder)}"))


def read_fingerprint(folder: str) -> Fingerprint:
    path = f"{folder}/{FINGERPRINT}"
    try:
        return Fingerprint.FromString(storage.read_file(path))
    except DecodeError as error:
        raise DamagedError(f"{path} is damaged. Use another copy of the SavedModel.") from error


def new_fingerprint(old: Fingerprint, index: bytes, new_assets: bytes) -> bytes:
    """Returns the fingerprint of the same program with the variables of another index.

    TensorFlow hashes no asset, so `new_assets`, which stands for those that changed, can only
    show in the uuid.
    """
    import farmhash

    new = Fingerprint()
    new.CopyFrom(old)
    new.checkpoint_hash = farmhash.Fingerprint64(index)
    if old.uuid:
        # TensorFlow draws this at random, but a resumed run must write what the first would have.
        digest = hashlib.sha256(old.uuid.encode() + index + new_assets).digest()
        new.uuid = str(int.from_bytes(digest[:16], "big"))
    return new.SerializeToString()
