"""OCDBT, the B+tree in which Orbax keeps its keys: which bytes of which file hold each value.

tensorstore decodes the nodes but never touches storage, so that every byte is read the same way.
It cannot index bytes that others wrote, so a new index is encoded here.
"""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable, Mapping
from typing import Any
from urllib.parse import unquote

from fastcrc import crc32

from reshard import limits, storage
from reshard.containers.bundle.encoding import varint
from reshard.containers.orbax.stored import KIND, damaged, read_all
from reshard.containers.parsing import parsing
from reshard.errors import import_extra
from reshard.model.tensor import Extent
from reshard.storage.base import FileInfo, missing, truncated

MANIFEST = "manifest.ocdbt"
MOST_INLINE_BYTES = 1024
_MOST_KEYS_PER_NODE = 1 << 20
_MANIFEST_MAGIC, _NODE_MAGIC = b"\x0c\xdb\x3a\x2a", b"\x0c\xdb\x20\xde"

Place = tuple[str, int, int]
"""A relative path, an offset and a size."""


def is_part(relative: str) -> bool:
    return relative.startswith((MANIFEST, "d/", "ocdbt.process_"))


def read_index(folder: str, files: Mapping[str, FileInfo]) -> dict[str, Extent]:
    """Returns where the value of each key lies. `files` go by their path below the folder."""
    tensorstore = import_extra("tensorstore", "jax", "Reading an Orbax checkpoint")
    memory = tensorstore.KvStore.open("memory://").result()

    def decode(data: bytes, path: str, is_node: bool) -> Any:
        memory["node" if is_node else MANIFEST] = data
        location = f"btreenode::node:0:{len(data)}" if is_node else None
        try:
            return tensorstore.ocdbt.dump(memory, location).result()
        except ValueError as error:
            raise damaged(path, "its index has a wrong checksum or cannot be decoded") from error

    def locate(location: str, inherited: str) -> tuple[Extent, str]:
        _, base, name, offset, size = map(unquote, location.split(":"))
        relative, end = inherited + base + name, int(offset) + int(size)
        path = storage.inside(folder, relative)
        if relative not in files:
            raise missing(path)
        if files[relative].size < end:
            raise truncated(path, end)
        return Extent(path, int(offset), int(size)), inherited + base

    manifest, values, seen = f"{folder}/{MANIFEST}", {}, set()
    with parsing(manifest, KIND):
        root = decode(storage.read_file(manifest), manifest, False)["versions"][-1]["root"]
        level = [(*locate(root["location"], ""), b"")] if "location" in root else []
        while level:
            parents, level = level, []
            nodes = read_all([extent for extent, _, _ in parents])
            for (extent, inherited, prefix), node in zip(parents, nodes, strict=True):
                if extent.address in seen:
                    raise ValueError("its tree reaches one node twice")
                seen.add(extent.address)
                for entry in decode(node, extent.file_name, True)["entries"]:
                    if "location" in entry:
                        common = prefix + entry["subtree_common_prefix"]
                        level.append((*locate(entry["location"], inherited), common))
                        continue
                    key = (prefix + entry["key"]).decode()
                    if "inline_value" in entry:
                        values[key] = Extent.in_memory(f"{folder}/{key}", entry["inline_value"])
                    else:
                        values[key] = locate(entry["indirect_value"], inherited)[0]
    return values


def data_file(number: int) -> str:
    return f"d/{number:032x}"


def encode_index(values: Mapping[str, bytes | Place]) -> dict[str, bytes]:
    """Returns the files of a database of one version and one node, by relative path."""
    limits.require(len(values), _MOST_KEYS_PER_NODE, "Chunks in one Orbax item")
    keys = sorted(key.encode() for key in values)
    in_order = [values[key.decode()] for key in keys]
    places = [value for value in in_order if isinstance(value, tuple)]
    numbers = {path: n for n, path in enumerate(sorted({path for path, _, _ in places}))}
    node = _framed(
        _NODE_MAGIC,
        b"\0",  # A leaf.
        _file_table(list(numbers)),
        _strings(keys),
        *keys,
        _varints(len(value) if isinstance(value, bytes) else value[2] for value in in_order),
        bytes(isinstance(value, tuple) for value in in_order),
        _varints(numbers[path] for path, _, _ in places),
        _varints(offset for _, offset, _ in places),
        *(value for value in in_order if isinstance(value, bytes)),
    )
    uuid = hashlib.sha256(node).digest()[:16]
    node_file = f"d/{uuid.hex()}"
    manifest = _framed(
        _MANIFEST_MAGIC,
        uuid,
        # Orbax's settings: one manifest, inline and node sizes, version arity, zstd at level 0.
        _varints([0, MOST_INLINE_BYTES, 100_000_000, 4, 1]) + struct.pack("<i", 0),
        _file_table([node_file]),
        # One version: its number, its root's height, file, offset and size, then its statistics.
        _varints([1, 1, 0, 0, 0, len(node), len(keys), len(node), sum(p[2] for p in places)]),
        struct.pack("<Q", 1),  # When it was committed. A real time would differ from run to run.
        b"\0",  # No older versions.
    )
    return {node_file: node, MANIFEST: manifest}


def _varints(numbers: Iterable[int]) -> bytes:
    return b"".join(map(varint, numbers))


def _strings(strings: list[bytes]) -> bytes:
    """Encodes the count and the lengths of strings that share no prefix with the one before."""
    return varint(len(strings)) + bytes(max(0, len(strings) - 1)) + _varints(map(len, strings))


def _file_table(paths: list[str]) -> bytes:
    names = [path.encode() for path in paths]
    return _strings(names) + bytes(len(names)) + b"".join(names)


def _framed(magic: bytes, *fields: bytes) -> bytes:
    body = b"".join((b"\0\0", *fields))  # Version 0, not compressed.
    framed = magic + struct.pack("<Q", len(magic) + 8 + len(body) + 4) + body
    return framed + struct.pack("<I", crc32.iscsi(framed))
