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
    """From one stored tensor into one variable of `shards` equal parts."""

    def __init__(self, variable: Variable, tensor: Tensor, shards: int) -> None:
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
        self._shards = shards
        # As one function, a block costs one request to its worker, and not one for each op.
        inputs = [
            tf.TensorSpec([None, tensor.shape[1]], tensor.dtype),
            tf.TensorSpec([3], tf.int64),
        ]
        with tf.device(None):
            self.split = tf.function(self._split, autograph=False).get_concrete_function(*inputs)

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

    def _split(self, stored: Any, span: Any) -> tuple[Any, list[Any], list[Any]]:
        """For each shard: how many rows of a block it gets, their places in it, and their cells.

        `span` has the first row of the slice `stored`, and where the block starts and stops in it.
        """
        first, start, stop = tf.unstack(span)
        places, tables = self._places(tf.range(first + start, first + stop))
        depth = self._target.stack_shape[0] // self._shards
        # Rows that are not kept have the place -1, and so fall into part 0.
        parts, count = tf.cast(places // depth + 1, tf.int32), self._shards + 1
        return (
            tf.math.bincount(parts, minlength=count, dtype=tf.int64)[1:],
            tf.dynamic_partition(places % depth, parts, count)[1:],
            tf.dynamic_partition(self._finish(stored[start:stop], tables), parts, count)[1:],
        )

    def _places(self, stored: Any) -> tuple[Any, Any]:
        """For each of these stored rows: its row in the variable or -1, and its table's number."""
        old, new = self._source, self._target
        offsets, rotations, kept_rows, new_offsets, new_rotations, _ = self._facts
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

    def _finish(self, cells: Any, table: Any) -> Any:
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
