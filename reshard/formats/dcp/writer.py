"""Writes plain tables and SparseCore stacks into a distributed checkpoint, with its marker."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from reshard.containers.dcp import METADATA, SUFFIX
from reshard.containers.dcp.reading import MARKER, Metadata
from reshard.containers.dcp.writing import NewCheckpoint, Written
from reshard.containers.torch.numbers import number_in
from reshard.conventions.torchrec import marker as markers
from reshard.conventions.torchrec.names import split_fused_key
from reshard.errors import RefusedError
from reshard.formats.dcp.reader import LAYOUTS, DcpCheckpoint
from reshard.formats.dcp.stack_keys import DEFAULT_RATE, Path, StackKeys, optimizer_root
from reshard.formats.keyed.naming import Style
from reshard.formats.keyed.writing import Changes, KeyedFolder
from reshard.model.output import Checksums, WriteRequest
from reshard.model.tensor import Tensor

_NESTED = re.compile(r"(model)\.(.+)|(.+?)\.(state)\.(.*weight)\.(.+)", re.DOTALL)


class DcpOutput(KeyedFolder):
    def __init__(self, request: WriteRequest) -> None:
        base = request.base
        assert base is None or isinstance(base, DcpCheckpoint)
        root = ".".join(map(str, optimizer_root(request.source)))
        changes, stacks = Changes(request, Style(optimizer=root)), StackKeys(request, base)
        super().__init__(request.destination, METADATA, changes)
        self.matrix_keys = [*self.matrix_keys, *stacks.keys.values()]
        old = base.metadata if base else Metadata()
        self._checkpoint = NewCheckpoint(self.draft, old, changes.removed | stacks.removed)
        self._paths, self._notes = dict(old.paths), dict(changes.notes)
        for key, tensor in changes.put.items():
            if (key, None) in old.items and not tensor.shape:
                self._checkpoint.replace_number(key, number_in(tensor))
            else:
                self._list(key, self._checkpoint.write(tensor))
        self._add_stacks(stacks, old)
        self.files = self._checkpoint.files
        roots = {path[0] for path in old.paths.values() if len(path) == 2}
        keys = (*self._checkpoint.kept, *self._checkpoint.new)
        self._planner_data: dict[str, Any] = {
            key: self._paths.get(key) or _nested_path(key, roots) for key in keys
        }
        self._mark(stacks, old)

    def _add_stacks(self, stacks: StackKeys, old: Metadata) -> None:
        written = self._checkpoint.write_sharded(stacks.keys)
        for matrix, key in stacks.keys.items():
            self._list(key, written[matrix])
        # The fused optimizer's entries point at the bytes of the slots, which are stored once.
        for path, matrix in stacks.fused.items():
            key = ".".join(map(str, path))
            self._list(key, written[matrix])
            self._paths[key] = path
        for key, rate in stacks.rates.items():
            self._list(key, self._write_rate(rate, old))

    def _write_rate(self, rate: Tensor | None, old: Metadata) -> Written:
        if rate and not rate.shape and rate.itemsize:
            return self._checkpoint.copy_scalar(old.items[rate.key, ()], rate.dtype)
        return self._checkpoint.write_scalar(np.array(DEFAULT_RATE, "<f4"))

    def _list(self, key: str, tensor: Written) -> None:
        if key in self._checkpoint.kept or key in self._checkpoint.new:
            raise RefusedError(
                f"Two tensors would have the key {key!r}. Choose another --key, or --rename a "
                "table. To replace a tensor of another checkpoint, use --into."
            )
        self._checkpoint.new[key] = tensor

    def _mark(self, stacks: StackKeys, old: Metadata) -> None:
        if not (stacks.members or stacks.removed):
            self._planner_data |= {MARKER: old.marker} if old.marker else {}
            self._notes |= {LAYOUTS: old.notes[LAYOUTS]} if LAYOUTS in old.notes else {}
        elif marked := stacks.marker():
            from reshard.layout.file import format_layouts

            self._planner_data[MARKER] = markers.serialize(marked[0])
            self._notes[LAYOUTS] = format_layouts(marked[1]).decode()

    def owns(self, name: str) -> bool:
        return name.endswith((METADATA, SUFFIX))

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        return {METADATA: self._checkpoint.metadata(self._planner_data, self._notes)}


def _nested_path(key: str, roots: set[str]) -> Path:
    """Returns where `dcp_to_torch_save` puts a key: {"model": ..., "optim": {"state": ...}}."""
    if fused := split_fused_key(key):
        return fused[0], "state", *fused[1:]
    if match := _NESTED.fullmatch(key):
        return tuple(filter(None, match.groups()))
    root, _, rest = key.partition(".")
    return (root, rest) if rest and root in roots else (key,)
