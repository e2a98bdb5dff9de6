"""Makes a variable's shards on the workers of a pod, so that no stored row meets the coordinator.

Each stored slice is read once, by one worker, which sends every row to the worker of its device.
The coordinator makes a few calls for each slice, however many rows that has.
"""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from reshard.adapter.tensorflow.internals import tf
from reshard.adapter.tensorflow.job import host_of, slice_spec, wait_for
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
        # Every other worker may be sending to one at the same time.
        in_flight = _COPIES_OF_A_BLOCK + 2 * len(set(self._hosts))
        block = int(memory * (1 - _STAGED_SHARE)) // in_flight
        block = max(_SMALLEST_BLOCK, min(block, _LARGEST_BLOCK))
        self._block_rows = max(1, block // (variable.matrix.row_bytes + _INDEX_BYTES_PER_ROW))
        self._routes = [
            Route(variable, tensor, len(devices), self._block_rows) for tensor in variable.sources
        ]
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
        readings = self._readings(group)

        def allocate(host: str) -> None:
            staged.update({at: self._blank(at) for at in group if self._hosts[at] == host})
            wait_for([host])

        def read(host: str) -> None:
            for route, rows, receivers in readings[host]:
                with tf.device(host):
                    route.deliver(self._prefix, rows, {shard: staged[shard] for shard in receivers})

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

    def _readings(self, group: Sequence[int]) -> dict[str, list[tuple[Route, range, list[int]]]]:
        """Returns the slices that each worker reads, with the shards of the group that they feed.

        They are shared out evenly, each if possible to a worker that keeps some of it.
        """
        readings: dict[str, list[tuple[Route, range, list[int]]]] = {at: [] for at in self._hosts}
        for route in self._routes:
            for rows in route.slices():
                if receivers := sorted(route.receivers(rows).intersection(group)):
                    keepers = {self._hosts[shard] for shard in receivers}
                    host = min(readings, key=lambda h: len(readings[h]) + 1.5 * (h not in keepers))
                    readings[host].append((route, rows, receivers))
        return readings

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

    def __init__(self, variable: Variable, tensor: Tensor, shards: int, block_rows: int) -> None:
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
        self._shards, self._block_rows = shards, block_rows
        self._functions: dict[int, Any] = {}
        """`_scatter` as a graph, by the number of shards that it feeds."""
        self._tracing = threading.Lock()

    def slices(self) -> list[range]:
        """Returns the runs of stored rows. TensorFlow reads all of them to give any one."""
        height, topology = self.tensor.shape[0], self._source.topology
        usual = range(0, height, max(1, height // (topology.devices if topology else 1)))
        starts = sorted({chunk.start[0] for chunk in self.tensor.chunks}) or list(usual)
        return list(map(range, starts, [*starts[1:], height]))

    def receivers(self, rows: range) -> set[int]:
        """Returns the shards that may get some of these stored rows."""
        old, new = self._source, self._target
        # Two cores share rows only if their ids are equal modulo this.
        classes = math.gcd(old.cores, new.cores)
        first, last = (row // old.stack_rows_per_core for row in (rows[0], rows[-1]))
        turns = np.unique((self._facts[4, 1:] - self._facts[1, 1:]) % classes)
        fed = np.unique((np.arange(first, last + 1)[:, None] + turns) % classes)
        cores = fed[:, None] + np.arange(0, new.cores, classes)
        return set(np.unique(cores * self._shards // new.cores).tolist())

    def deliver(self, prefix: str, rows: range, staged: Mapping[int, Any]) -> None:
        """Has the current device read a slice, and send its rows into these shards' variables."""
        (stored,) = tf.raw_ops.RestoreV2(
            prefix=prefix,
            tensor_names=[self.tensor.key],
            shape_and_slices=[slice_spec(self.tensor.shape, rows)],
            dtypes=[tf.as_dtype(self.tensor.dtype)],
        )
        parts = np.zeros(self._shards + 1, np.int32)
        parts[np.array(list(staged)) + 1] = np.arange(len(staged)) + 1
        span = np.array([rows.start, len(rows)], np.int64)
        scatter = self._function(len(staged))
        # Fetching the result waits for the workers, and raises their errors.
        scatter(stored, tf.constant(span), tf.constant(parts), *staged.values()).numpy()

    def _function(self, receivers: int) -> Any:
        inputs = [
            tf.TensorSpec([None, self.tensor.shape[1]], self.tensor.dtype),
            tf.TensorSpec([2], tf.int64),
            tf.TensorSpec([self._shards + 1], tf.int32),
            *[tf.TensorSpec([], tf.resource)] * receivers,
        ]
        with self._tracing, tf.device(None):
            if receivers not in self._functions:
                function = tf.function(self._scatter, autograph=False)
                self._functions[receivers] = function.get_concrete_function(*inputs)
        return self._functions[receivers]

    def _scatter(self, stored: Any, span: Any, part_of_shard: Any, *variables: Any) -> Any:
        """Sends the rows of a slice to their variables, one block after another.

        `span` has the slice's first row and its number of rows. Shard s is the variable of part
        `part_of_shard[s + 1]`. Part 0 is dropped, and takes the rows that have the place -1.
        """
        first, height = tf.unstack(span)
        depth = self._target.stack_shape[0] // self._shards

        def send_block(top: Any) -> list[Any]:
            bottom = tf.minimum(top + self._block_rows, height)
            places, tables = self._places(tf.range(first + top, first + bottom))
            parts, count = tf.gather(part_of_shard, places // depth + 1), len(variables) + 1
            rows = tf.dynamic_partition(places % depth, parts, count)[1:]
            cells = tf.dynamic_partition(self._finish(stored[top:bottom], tables), parts, count)[1:]
            sent = [
                tf.raw_ops.ResourceScatterUpdate(resource=variable, indices=some, updates=values)
                for variable, some, values in zip(variables, rows, cells, strict=True)
            ]
            # The next block waits for this one to arrive, which bounds the memory.
            with tf.control_dependencies(sent):
                return [tf.identity(bottom)]

        start = [tf.constant(0, tf.int64)]
        return tf.while_loop(lambda top: top < height, send_block, start, parallel_iterations=1)[0]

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
