"""Makes a variable's shards on the workers of a pod, so that no stored row meets the coordinator.

Each stored slice is read once, by one worker, which sends every row to the worker of its device.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from reshard.adapter.tensorflow.internals import tf
from reshard.adapter.tensorflow.job import host_of, slice_spec
from reshard.engine.initializers import new_cells
from reshard.errors import DamagedError, StorageError
from reshard.layout.table import TableLayout
from reshard.model.target import EditedTable
from reshard.model.tensor import Tensor
from reshard.restore.variables import Variable
from reshard.units import KIB, MIB

_LARGEST_BLOCK = 32 * MIB
_SMALLEST_BLOCK = 64 * KIB
_INDEX_BYTES_PER_ROW = 64
_COPIES_OF_A_BLOCK = 4
_STAGED_SHARE = 3 / 4


def obstacle(variable: Variable) -> str | None:
    """Returns why TensorFlow's ops cannot make this variable, or None if they can."""
    for table, _ in variable.stack.members:
        if table.row_map or table.is_widened or table.contents[variable.slot].repeats_column:
            return "a table's rows are mapped, widened or expanded"
    return None


class WorkerShards:
    """Makes shards in their hosts' memory, as many at a time as the budget of each host holds."""

    def __init__(
        self, variable: Variable, devices: Sequence[str], prefix: str, memory: int
    ) -> None:
        self._variable, self._prefix, self._memory = variable, prefix, memory
        self._hosts = list(map(host_of, devices))
        self._depth = variable.matrix.shape[0] // len(devices)
        self._routes = [Route(variable, tensor, len(devices)) for tensor in variable.sources]
        # Every other worker may be sending to one at the same time.
        in_flight = _COPIES_OF_A_BLOCK + 2 * len(set(self._hosts))
        block = int(memory * (1 - _STAGED_SHARE)) // in_flight
        block = max(_SMALLEST_BLOCK, min(block, _LARGEST_BLOCK))
        self._block_rows = max(1, block // (variable.matrix.row_bytes + _INDEX_BYTES_PER_ROW))
        self._staged: dict[int, Any] = {}
        self._taken: set[int] = set()

    def take(self, shard: int) -> Any:
        """Returns a shard, as a tensor on the host of its device."""
        if shard not in self._staged:
            self._make(self._group(shard))
        self._taken.add(shard)
        staged = self._staged.pop(shard)
        with tf.device(self._hosts[shard]):
            # Scattering into a variable makes each later read a copy, unless that is switched off.
            tf.raw_ops.DisableCopyOnRead(resource=staged)
            return tf.raw_ops.ReadVariableOp(resource=staged, dtype=tf.float32)

    def _group(self, wanted: int) -> list[int]:
        shard_bytes = max(1, self._depth * self._variable.matrix.row_bytes)
        # The requested shard is outside the budget, since it becomes the variable.
        room = 1 + int(self._memory * _STAGED_SHARE) // shard_bytes
        held, group = Counter(self._hosts[shard] for shard in self._staged), []
        for shard in dict.fromkeys([wanted, *range(len(self._hosts))]):
            is_open = shard not in self._staged and shard not in self._taken
            if shard == wanted or (is_open and held[self._hosts[shard]] < room):
                held[self._hosts[shard]] += 1
                group.append(shard)
        return group

    def _make(self, group: Sequence[int]) -> None:
        staged: dict[int, Any] = {}
        readings = self._readings()

        def allocate(host: str) -> None:
            staged.update({at: self._blank(at) for at in group if self._hosts[at] == host})

        def read(host: str) -> None:
            for route, rows in readings[host]:
                self._distribute(host, route, rows, staged)

        _on_threads(allocate, readings)
        try:
            _on_threads(read, readings)
        except tf.errors.DataLossError as error:
            raise DamagedError(f"{self._prefix} is damaged: {error.message}") from error
        except tf.errors.NotFoundError as error:
            raise StorageError(
                f"A worker cannot read {self._prefix}. Put it where every worker can, such as in "
                f"a bucket: {error.message}"
            ) from error
        for table, layout in self._variable.stack.members:
            self._add_new_rows(table, layout, staged)
        self._staged |= staged

    def _blank(self, shard: int) -> Any:
        matrix, (table, _) = self._variable.matrix, self._variable.stack.members[0]
        shape, padding = (self._depth, matrix.shape[1]), table.contents[matrix.slot].padding
        with tf.device(self._hosts[shard]):
            return tf.Variable(tf.fill(shape, np.float32(padding)), trainable=False).handle

    def _readings(self) -> dict[str, list[tuple[Route, range]]]:
        """Shares the slices out evenly, each if possible to a worker that keeps some of it."""
        readings: dict[str, list[tuple[Route, range]]] = {host: [] for host in self._hosts}
        for route in self._routes:
            for rows in route.slices():
                keepers = {self._hosts[place // self._depth] for place in route.some_places(rows)}
                host = min(readings, key=lambda at: len(readings[at]) + 1.5 * (at not in keepers))
                readings[host].append((route, rows))
        return readings

    def _distribute(self, host: str, route: Route, rows: range, staged: dict[int, Any]) -> None:
        tensor = route.tensor
        with tf.device(host):
            (stored,) = tf.raw_ops.RestoreV2(
                prefix=self._prefix,
                tensor_names=[tensor.key],
                shape_and_slices=[slice_spec(tensor.shape, rows)],
                dtypes=[tf.as_dtype(tensor.dtype)],
            )
            for top in range(0, len(rows), self._block_rows):
                span = np.array([rows.start, top, min(top + self._block_rows, len(rows))], np.int64)
                counts, places, cells = route.split(stored, tf.constant(span))
                for shard in staged.keys() & np.flatnonzero(counts).tolist():
                    self._put(staged, shard, places[shard], cells[shard])

    def _put(self, staged: dict[int, Any], shard: int, rows: Any, cells: Any) -> None:
        with tf.device(self._hosts[shard]):
            tf.raw_ops.ResourceScatterUpdate(resource=staged[shard], indices=rows, updates=cells)

    def _add_new_rows(
        self, table: EditedTable, layout: TableLayout, staged: dict[int, Any]
    ) -> None:
        """Sends a table's new rows from the coordinator, where the job's initializer is."""
        contents, (height, width) = table.contents[self._variable.slot], layout.shape
        own, first = self._variable.initializers.get(table.name), table.kept_rows
        first = first if contents.source else 0
        step = max(1, self._memory // (_COPIES_OF_A_BLOCK * self._variable.matrix.row_bytes))
        for top in range(first // step * step, height, step) if first < height else ():
            ids = np.arange(max(top, first), min(top + step, height))
            if own:
                values = own(range(top, min(top + step, layout.padded_shape[0])))[ids - top, :width]
            else:
                values = new_cells(contents.new_rows, ids, width)
            if (values == np.float32(contents.padding)).all():
                continue
            margin = ((0, 0), (0, layout.stack_shape[1] - width))
            shards, rows = np.divmod(layout.locate(ids), self._depth)
            for shard in staged:
                chosen = np.flatnonzero(shards == shard)
                for start in range(0, len(chosen), self._block_rows):
                    some = chosen[start : start + self._block_rows]
                    cells = np.pad(values[some], margin, constant_values=contents.padding)
                    self._put(staged, shard, rows[some], cells)


class Route:
    """Works out on a worker where each row of one stored tensor goes in one variable.

    The coordinator sends only a few numbers for each table, since an index for each row could be
    as large as a narrow table itself.
    """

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
        """Returns the runs of stored rows. TensorFlow reads all of them to give any one."""
        height, topology = self.tensor.shape[0], self._source.topology
        usual = range(0, height, max(1, height // (topology.devices if topology else 1)))
        starts = sorted({chunk.start[0] for chunk in self.tensor.chunks}) or list(usual)
        return list(map(range, starts, [*starts[1:], height]))

    def some_places(self, rows: range) -> list[int]:
        """Returns where a few rows of a slice go, to choose a worker that needs it."""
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


def _on_threads(work: Callable[[str], None], hosts: Collection[str]) -> None:
    """Runs `work` for each host, on exactly one thread for each.

    TensorFlow shares constants between threads, and two that send one to the same worker would
    race. Threads are also outside the caller's variable creators.
    """
    with ThreadPoolExecutor(len(hosts)) as threads:
        list(threads.map(work, hosts))
