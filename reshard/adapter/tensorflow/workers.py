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
from reshard.adapter.tensorflow.routes import Route
from reshard.adapter.tensorflow.specs import host_of, slice_spec
from reshard.engine.initializers import new_cells
from reshard.errors import DamagedError, StorageError
from reshard.layout.table import TableLayout
from reshard.model.target import EditedTable
from reshard.restore.variables import Variable
from reshard.units import KIB, MIB

_LARGEST_BLOCK = 32 * MIB
_SMALLEST_BLOCK = 64 * KIB
_INDEX_BYTES_PER_ROW = 64
_COPIES_OF_A_BLOCK = 4
_STAGED_SHARE = 3 / 4


def obstacle(variable: Variable) -> str | None:
    """Why TensorFlow's ops cannot make this variable, if they cannot."""
    for table, _ in variable.stack.members:
        if table.row_map or table.is_widened or table.contents[variable.slot].repeats_column:
            return "a table's rows are mapped, widened or expanded"
    return None


class WorkerShards:
    """Shards wait in their host's memory, as many at a time as the budget of each host holds."""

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
        """A tensor on the host of that shard's device."""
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
        # One shard is not ours to count: it becomes the variable.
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
        """These come from the coordinator, where the job's initializer is."""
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


def _on_threads(work: Callable[[str], None], hosts: Collection[str]) -> None:
    """One thread for each host: TensorFlow shares constants between threads, and two that send one
    to the same worker would race. Threads are also outside the caller's variable creators."""
    with ThreadPoolExecutor(len(hosts)) as threads:
        list(threads.map(work, hosts))
