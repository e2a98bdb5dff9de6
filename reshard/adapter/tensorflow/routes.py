"""Where each row of a stored stack goes in a variable, worked out by TensorFlow's ops on a worker.

The coordinator sends only a few numbers for each table, since an index for each row could be as
large as a narrow table itself.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from reshard.adapter.tensorflow.internals import tf
from reshard.model.tensor import Tensor
from reshard.restore.variables import Variable


class Route:
    """From one stored tensor into one variable. Its methods run on the current device."""

    def __init__(self, variable: Variable, tensor: Tensor) -> None:
        self.tensor, self._target = tensor, variable.stack.layouts[0]
        members = [
            (table.source.layout, table, layout)
            for table, layout in variable.stack.members
            if table.source and table.contents[variable.slot].source is tensor
        ]
        members.sort(key=lambda member: member[0].offset)
        self._source = members[0][0]
        self._contents = [table.contents[variable.slot] for _, table, _ in members]
        # The first entry stands for the rows before these tables, of which none is kept.
        self._facts = np.array(
            [(0, 0, 0, 0, 0, 0)]
            + [
                (old.offset, old.rotation, table.kept_rows, new.offset, new.rotation, old.shape[1])
                for old, table, new in members
            ],
            np.int64,
        ).T

    def slices(self) -> list[range]:
        """The rows that are stored together. TensorFlow reads all of them to give any one."""
        height, topology = self.tensor.shape[0], self._source.topology
        usual = range(0, height, max(1, height // (topology.devices if topology else 1)))
        starts = sorted({chunk.start[0] for chunk in self.tensor.chunks}) or list(usual)
        return list(map(range, starts, [*starts[1:], height]))

    def some_places(self, rows: range) -> list[int]:
        """Where a few rows of a slice go, to choose a worker that needs it."""
        old, new = self._source, self._target
        _, rotation, _, offset, new_rotation, _ = self._facts[:, -1]
        first = (rows.start // old.stack_rows_per_core - rotation) % old.cores
        ids = first + old.cores * np.arange(8)
        return list((ids + new_rotation) % new.cores * new.stack_rows_per_core + offset)

    def places(self, rows: range) -> tuple[Any, Any]:
        """For each of these stored rows: its row in the variable or -1, and its table's number."""
        old, new = self._source, self._target
        offsets, rotations, kept_rows, new_offsets, new_rotations, _ = self._facts
        stored = tf.range(rows.start, rows.stop, dtype=tf.int64)
        core = stored // old.stack_rows_per_core
        depth = stored - core * old.stack_rows_per_core
        table = tf.searchsorted(offsets, depth, side="right") - 1
        lane = (core - tf.gather(rotations, table)) % old.cores
        ids = (depth - tf.gather(offsets, table)) * old.cores + lane
        new_core = (ids + tf.gather(new_rotations, table)) % new.cores
        places = (
            new_core * new.stack_rows_per_core + tf.gather(new_offsets, table) + ids // new.cores
        )
        return tf.where(ids < tf.gather(kept_rows, table), places, np.int64(-1)), table

    def finish(self, cells: Any, table: Any) -> Any:
        """Gives stored rows the variable's dtype, width and padding."""
        width, widths = self._target.stack_shape[1], self._facts[-1]
        cells = tf.cast(cells, tf.float32)
        floors = np.array([0, *(contents.floor for contents in self._contents)], np.float32)
        if floors.any():
            floor = tf.gather(floors, table)[:, None]
            cells = tf.where((cells == 0) & (floor > 0), floor, cells)
        if (lacking := width - self.tensor.shape[1]) != 0:
            cells = tf.pad(cells, [[0, 0], [0, lacking]]) if lacking > 0 else cells[:, :width]
        if (widths[1:] < width).any():
            is_real = tf.sequence_mask(tf.gather(widths, table), width)
            cells = tf.where(is_real, cells, self._contents[0].padding)
        return cells
