"""Digests that tell whether a journal belongs to this source, this result and these tasks.

They are part of the journal's format: to describe a move differently, raise `journal.VERSION`.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from reshard.layout.table import TableLayout
from reshard.model.tensor import Extent, Memory, Tensor
from reshard.plan.shuffle_steps import Gather, ShuffleStep, Sort
from reshard.plan.steps import Put, Step, Transfer
from reshard.plan.sweeps import Batch, Sweep
from reshard.plan.work import Move, Plan
from reshard.storage.base import FileInfo


def of_sources(files: Mapping[str, FileInfo]) -> str:
    return _digest(sorted((path, info.size, info.version) for path, info in files.items()))


def of_result(plan: Plan) -> str:
    """Returns a digest of the result, which is the same however the work is cut into tasks."""
    describer = _Describer()
    files = [
        (file.path, file.offsets, _digest(*(p for p in file.parts if isinstance(p, bytes))))
        for file in plan.phases[-1].files
    ]
    return _digest([files, [describer.move(move) for move in plan.moves]])


def of_tasks(plan: Plan) -> str:
    digest, describer = hashlib.sha256(), _Describer()
    for phase in plan.phases:
        digest.update(repr([(file.path, file.offsets) for file in phase.files]).encode())
        for task in phase.tasks:
            # Batches depend on the memory, which a resumed run may change.
            groups = [step.sweeps if isinstance(step, Batch) else [step] for step in task.steps]
            digest.update(repr([describer.step(s) for group in groups for s in group]).encode())
    return digest.hexdigest()


def _digest(*facts: object) -> str:
    digest = hashlib.sha256()
    for fact in facts:
        digest.update(fact if isinstance(fact, bytes) else repr(fact).encode())
    return digest.hexdigest()


class _Describer:
    def __init__(self) -> None:
        self._known: dict[Move | Tensor, str] = {}

    def step(self, step: Step) -> object:
        if isinstance(step, Sweep):
            where = (step.stride, step.residues, step.start, step.stop, step.cores, step.checks)
            shuffled = [_digest(d.places.counts.tolist()) for d in step.replies if d]
            return self.move(step.move), where, *shuffled
        if isinstance(step, Sort):
            return _layout(step.blocks.layout), step.region_rows, _digest(step.counts.tobytes())
        if isinstance(step, Gather):
            return self._tensor(step.tensor), step.stack_rows, step.height, step.checks
        if isinstance(step, ShuffleStep):
            return step.height
        if isinstance(step, Put):
            return _extent(step.target), _digest(step.data) if isinstance(step.data, bytes) else ""
        assert isinstance(step, Transfer)
        return _extent(step.source), step.start, step.stop, _extent(step.target), step.checks

    def move(self, move: Move) -> str:
        if move not in self._known:
            contents, new = move.contents, move.contents.new_rows
            self._known[move] = _digest(
                [
                    (move.shape, move.kept_rows, move.kept_width, move.checks),
                    (contents.padding, contents.floor, contents.scale),
                    (new.kind, new.value, new.seed, new.row),
                    *([contents.coding] if contents.coding else []),
                    [_layout(layout) for layout in (move.source_layout, move.target_layout)],
                    [self._tensor(t) for t in (contents.source, move.target, *move.lookups) if t],
                ]
            )
        return self._known[move]

    def _tensor(self, tensor: Tensor) -> str:
        if tensor not in self._known:
            chunks = [
                (c.start, c.shape, c.skip, c.strides, _extent(c.extent)) for c in tensor.chunks
            ]
            self._known[tensor] = _digest((tensor.dtype, tensor.shape, chunks))
        return self._known[tensor]


def _layout(layout: TableLayout | None) -> object:
    if layout is None:
        return None
    return layout.cores, layout.padded_shape, layout.stack_shape, layout.offset, layout.rotation


def _extent(extent: Extent | None) -> object:
    if extent is None:
        return None
    if isinstance(extent.file, Memory):
        return hashlib.sha256(extent.file.bytes.data).hexdigest()
    return extent.address, extent.size, extent.checksum and extent.checksum.value
