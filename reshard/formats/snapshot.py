"""torchsnapshot's folders."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from reshard import storage
from reshard.containers.paths import marked_folder
from reshard.containers.snapshot import MARKER, NewSnapshot, Snapshot, listed_files, read_snapshot
from reshard.formats.base import Format
from reshard.formats.keyed.naming import Style
from reshard.formats.keyed.reading import Contents, KeyedCheckpoint, find_among_ranks
from reshard.formats.keyed.writing import Changes, KeyedFolder
from reshard.model.checkpoint import ReadOptions
from reshard.model.output import Checksums, Output, Rows, WriteRequest
from reshard.remarks.requests import LATEST_CHOSEN
from reshard.remarks.torch import SNAPSHOT_SLOTS

_STYLE = Style(separator="/", model="model", optimizer="optimizer")
_FOLDERS = ("batched", "sharded", "replicated", "replicated_sharded")


@dataclass(frozen=True, eq=False, kw_only=True)
class SnapshotCheckpoint(KeyedCheckpoint):
    snapshot: Snapshot


class TorchSnapshot(Format):
    name = "torchsnapshot"
    holds_quantized = True

    def recognizes(self, path: str) -> bool:
        return bool(marked_folder(path, MARKER)) or storage.is_folder(f"{path}/batched")

    def read(self, path: str, options: ReadOptions) -> SnapshotCheckpoint:
        folder = marked_folder(path, MARKER) or path
        remarks = [] if path.startswith(folder) else [LATEST_CHOSEN(path=folder, folder=path)]
        snapshot = read_snapshot(folder)
        firsts = {key: tensors[0] for key, tensors in snapshot.tensors.items()}
        pickled = {
            key: f"{key!r} in {folder} is pickled, as a quantized tensor or a subclass is, so its "
            "rows cannot be read. Take the snapshot with a plain tensor or a ShardedTensor there."
            for key, tensor in firsts.items()
            if not tensor.itemsize
        }
        contents = Contents(folder, firsts, snapshot.notes, pickled)
        found, spare = find_among_ranks(contents, snapshot.tensors, options, remarks)
        return SnapshotCheckpoint(
            format=self.name, files=snapshot.files, snapshot=snapshot, bookkeeping=spare, **found
        )

    def write(self, request: WriteRequest) -> Output:
        return _SnapshotOutput(request)


FORMAT = TorchSnapshot()


class _SnapshotOutput(KeyedFolder):
    def __init__(self, request: WriteRequest) -> None:
        base, changes = request.base, Changes(request, _STYLE)
        assert base is None or isinstance(base, SnapshotCheckpoint)
        super().__init__(request.destination, MARKER, changes)
        old = base.snapshot if base else None
        self._snapshot = NewSnapshot(self.draft, old, changes.removed, changes.put)
        weights = {stack.matrices[0] for stack in request.stacks}
        for key, tensor in changes.put.items():
            # One sharded tensor below the top of a state dict would tie it to its number of ranks.
            sharded = isinstance(tensor.data, Rows) and tensor.data.matrix in weights
            self._snapshot.add(key, tensor, sharded)
        self._snapshot.add_notes(changes.notes)
        if not base and any(len(stack.matrices) > 1 for stack in request.stacks):
            request.remarks.add(SNAPSHOT_SLOTS())
        self.files = self._snapshot.files

    def owns(self, name: str) -> bool:
        folder, slash, _ = name.partition("/")
        if slash and folder.isdigit():
            # It may be named after a rank, or just as well after someone's step.
            return name in self._listed_before
        return name == MARKER or (bool(slash) and folder in _FOLDERS)

    @cached_property
    def _listed_before(self) -> set[str]:
        return listed_files(self.marker)

    def metadata(self, checksums: Checksums) -> Mapping[str, bytes]:
        return {MARKER: self._snapshot.manifest()}
