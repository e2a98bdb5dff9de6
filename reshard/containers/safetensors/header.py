"""The JSON header that says where each tensor of a safetensors file lies."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reshard import storage
from reshard.containers.parsing import counts, expect, json_object, opaque, parsing, text
from reshard.conventions.huggingface import refuse_lfs_pointer
from reshard.errors import RefusedError
from reshard.model.output import Copy, Part, Rows
from reshard.model.tensor import Chunk, Extent, Tensor, numpy_dtype
from reshard.storage.base import truncated

_METADATA = "__metadata__"
_LARGEST_HEADER = 100_000_000
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {name: code for code, name in _DTYPES.items()}
_COPIED_ONLY = ("F4", "F6_E2M3", "F6_E3M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ")


@dataclass(frozen=True)
class Entry:
    key: str
    code: str
    shape: tuple[int, ...]
    data: Sequence[Rows | Copy]
    """Several, where its rows come from the files of several ranks."""

    @classmethod
    def of_rows(cls, key: str, rows: Rows) -> Entry:
        return cls(key, _CODES[rows.matrix.dtype], rows.matrix.shape, [rows])

    @property
    def size(self) -> int:
        return sum(part.size for part in self.data)

    @property
    def itemsize(self) -> int:
        return numpy_dtype(_DTYPES[self.code]).itemsize if self.code in _DTYPES else 0

    def tensor(self) -> Tensor:
        (stored,) = self.data
        assert isinstance(stored, Copy)
        if self.code in _COPIED_ONLY:
            return opaque(self.key, stored.extent, f"{self.code}{list(self.shape)}")
        if math.prod(self.shape) * self.itemsize != self.size:
            raise ValueError(f"the shape and dtype of {self.key!r} do not fit its bytes")
        chunk = Chunk((0,) * len(self.shape), self.shape, stored.extent)
        return Tensor.of(self.key, _DTYPES[self.code], self.itemsize, self.shape, [chunk])


@dataclass(frozen=True)
class Header:
    entries: Sequence[Entry]
    metadata: Mapping[str, str]

    def parts(self) -> list[Part]:
        """The whole file. Wider elements go first, so that each tensor is aligned."""
        fields: dict[str, object] = {_METADATA: self.metadata} if self.metadata else {}
        entries, end = sorted(self.entries, key=lambda entry: -entry.itemsize), 0
        for entry in entries:
            if entry.key == _METADATA:
                raise RefusedError(f"safetensors keeps {_METADATA} for itself. Change --key.")
            span = [end, end := end + entry.size]
            fields[entry.key] = {"dtype": entry.code, "shape": entry.shape, "data_offsets": span}
        encoded = json.dumps(fields, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % 8)
        data = (part for entry in entries for part in entry.data)
        return [len(encoded).to_bytes(8, "little") + encoded, *data]


def read_header(path: str, size: int) -> tuple[Header, dict[str, Tensor]]:
    head = storage.read_range(path, 0, max(8, min(size, 32)))
    refuse_lfs_pointer(path, head)
    start = 8 + int.from_bytes(head[:8], "little")
    with parsing(path, "a safetensors file"):
        if start > min(size, _LARGEST_HEADER):
            raise ValueError(f"it has {size:,} bytes, and claims a header of {start:,}")
        fields = json_object(storage.read_range(path, 8, start - 8))
        metadata = expect(fields.pop(_METADATA, None) or {}, dict)
        spans = sorted((counts(field["data_offsets"]), key) for key, field in fields.items())
        entries, end = [], 0
        for (first, last), key in spans:
            code = text(fields[key]["dtype"])
            if first != end or last < first:
                raise ValueError(f"there is a gap or an overlap where {key!r} begins")
            if code not in _DTYPES and code not in _COPIED_ONLY:
                raise ValueError(f"{key!r} has the unknown dtype {code!r}")
            extent, end = Extent(path, start + first, last - first, owner=key), last
            entries.append(Entry(key, code, counts(fields[key]["shape"]), [Copy(extent)]))
        if start + end > size:
            raise truncated(path, start + end)
        if start + end < size:
            raise ValueError(f"its last {size - start - end:,} bytes belong to no tensor")
        header = Header(entries, {name: text(value) for name, value in metadata.items()})
        return header, {entry.key: entry.tensor() for entry in entries}
