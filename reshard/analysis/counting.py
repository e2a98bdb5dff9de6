"""Counts the ids that each core sends to each other core, as the libraries' preprocessing does.

A batch is cut into one part for each sending core. The ids of a part that go to one core make a
partition. Parts do not affect each other, so a few are counted at a time, however large a batch is.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import cast

import numpy as np

from reshard.analysis.features import Feature
from reshard.analysis.samples import Block, Cursor, Integers
from reshard.errors import RefusedError
from reshard.layout.table import TableLayout

BUFFER_ALIGNMENT = 8
_IDS_AT_ONCE = 1 << 16
_IDS_AT_ONCE_PER_FEATURE = 1 << 12
_HOT_CANDIDATES = 512
_LARGE_BLOCK_BYTES = 1 << 24
_LARGEST_KEY = 1 << 62


class Tally:
    """The most that one stack has needed so far."""

    def __init__(self, layout: TableLayout) -> None:
        self._cores, self._rows_per_core = layout.cores, layout.stack_rows_per_core
        self.max_ids = self.max_unique_ids = self.buffer_size = 0
        self.load = np.zeros(layout.cores, np.int64)
        """The ids that each core has received."""
        self.hot_rows = self.hot_counts = np.zeros(0, np.int64)
        """The stack's most used rows. Each is counted from when it first stood out."""

    def add(self, parts: Integers, rows: Integers) -> None:
        """Counts whole parts, where part `parts[i]` looks up the stack's row `rows[i]`."""
        if not len(rows):
            return
        # A stack's rows lie core by core, so this order brings each partition's ids together.
        stack_rows = self._cores * self._rows_per_core
        keys = _sorted(parts * stack_rows + rows, (int(parts.max()) + 1) * stack_rows)
        distinct = _starts(keys)
        partitions = keys[distinct] // self._rows_per_core
        firsts = _starts(partitions)
        counts = _lengths(distinct[firsts], len(keys))
        senders, receivers = _divmod(partitions[firsts], self._cores)
        aligned = -(-counts // BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT
        unique_counts = _lengths(firsts, len(distinct))
        self.max_ids = max(self.max_ids, int(counts.max()))
        self.max_unique_ids = max(self.max_unique_ids, int(unique_counts.max()))
        buffers = np.add.reduceat(aligned, _starts(senders))
        self.buffer_size = max(self.buffer_size, int(buffers.max()))
        np.add.at(self.load, receivers, counts)
        self._note_hot_rows(_sorted(rows, stack_rows))

    def _note_hot_rows(self, ordered: Integers) -> None:
        starts = _starts(ordered)
        rows, counts = ordered[starts], _lengths(starts, len(ordered))
        at = np.minimum(np.searchsorted(rows, self.hot_rows), len(rows) - 1)
        again = rows[at] == self.hot_rows
        counts[at[again]] += self.hot_counts[again]
        rows = np.concatenate([rows, self.hot_rows[~again]])
        counts = np.concatenate([counts, self.hot_counts[~again]])
        kept = np.argpartition(-counts, min(_HOT_CANDIDATES, len(counts) - 1))[:_HOT_CANDIDATES]
        self.hot_rows, self.hot_counts = rows[kept], counts[kept]


def _starts(ordered: Integers) -> Integers:
    """Returns where each run of equal values begins."""
    begins = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=begins[1:])
    return np.flatnonzero(begins)


def _lengths(starts: Integers, end: int) -> Integers:
    lengths = np.empty_like(starts)
    np.subtract(starts[1:], starts[:-1], out=lengths[:-1])
    lengths[-1] = end - starts[-1]
    return lengths


def _sorted(values: Integers, bound: int) -> Integers:
    """Sorts values that are below `bound`, in 32 bits if they fit, which is twice as quick."""
    ordered = values.astype(np.int32 if bound < 1 << 31 else np.int64)
    ordered.sort()
    return cast(Integers, ordered)


def _divmod(values: Integers, divisor: int) -> tuple[Integers, Integers]:
    """Does what np.divmod does, many times quicker, by avoiding its remainder operation."""
    quotients = values // divisor
    return quotients, values - quotients * divisor


def _stack_rows(layout: TableLayout, ids: Integers) -> Integers:
    """Returns each id's row in the stack, as `layout.locate` does, but quicker."""
    cores = _divmod(ids + layout.rotation, layout.cores)[1]
    return cores * layout.stack_rows_per_core + (ids // layout.cores + layout.offset)


def count(
    stacks: Mapping[Tally, Sequence[Feature]], parts: int, cores_per_device: int, origin: str
) -> None:
    """Adds the first `parts` parts of the sample to each stack's tally."""
    # Once glibc has freed a block this large, it keeps smaller ones for reuse. Otherwise each
    # temporary array below would be paged in afresh, which takes a quarter of the time.
    np.empty(_LARGE_BLOCK_BYTES, np.uint8)
    # One thread adds up while this one reads on. NumPy lets both run at once.
    with ThreadPoolExecutor(1) as adder:
        adding = adder.submit(lambda: None)
        for tally, senders, rows in _lookups(stacks, parts, cores_per_device, origin):
            adding.result()
            adding = adder.submit(tally.add, senders, rows)
        adding.result()


def _lookups(
    stacks: Mapping[Tally, Sequence[Feature]], parts: int, cores_per_device: int, origin: str
) -> Iterator[tuple[Tally, Integers, Integers]]:
    """Yields a few whole parts of one stack at a time. Ids past the last part are only checked."""
    features = [feature for group in stacks.values() for feature in group]
    cursors = {feature: Cursor(feature.column) for feature in features}
    budget = max(_IDS_AT_ONCE, _IDS_AT_ONCE_PER_FEATURE * len(features))
    most = min(_LARGEST_KEY // (f.samples_per_core * f.layout.stack_shape[0] + 1) for f in features)
    # Packing moves ids between the cores of a device, so it takes whole devices.
    unit = cores_per_device if any(feature.places_per_core for feature in features) else 1
    done, step = 0, 1
    while done < parts:
        step, seen = max(unit, min(step, most, parts - done) // unit * unit), 0
        for tally, group in stacks.items():
            senders, rows = [], []
            for feature in group:
                block = cursors[feature].take(step * feature.samples_per_core)
                _require_in_range(feature, block, done * feature.samples_per_core, origin)
                sent_by, ids = _sent(feature, block, cores_per_device, origin)
                senders.append(sent_by)
                rows.append(_stack_rows(feature.layout, ids))
                seen += max(len(block.ids), len(block.lengths))
            yield tally, np.concatenate(senders), np.concatenate(rows)
        done += step
        step = step * budget // seen
    for feature, cursor in cursors.items():
        for start in range(parts * feature.samples_per_core, feature.column.samples, _IDS_AT_ONCE):
            block = cursor.take(min(_IDS_AT_ONCE, feature.column.samples - start))
            _require_in_range(feature, block, start, origin)


def _require_in_range(feature: Feature, block: Block, first_sample: int, origin: str) -> None:
    rows = feature.table.shape[0]
    if len(block.ids) and int(block.ids.max()) >= rows:
        at = int(block.ids.argmax())
        sample = first_sample + int(np.searchsorted(np.cumsum(block.lengths), at, side="right"))
        raise RefusedError(
            f"--ids: sample {sample:,} of {feature.name!r} in {origin} has id "
            f"{int(block.ids[at])}, which is out of range: table {feature.table.name!r} has "
            f"{rows:,} rows. Give the ids as the job looks them up, after any hashing."
        )


def _sent(
    feature: Feature, block: Block, cores_per_device: int, origin: str
) -> tuple[Integers, Integers]:
    """Returns the part that sends each of the block's ids, and the ids."""
    samples = np.repeat(np.arange(len(block.lengths)), block.lengths)
    ids = block.ids.astype(np.int64, copy=False)
    if len(ids) and ids.min() < 0:
        present = ids >= 0
        samples, ids = samples[present], ids[present]
    if feature.places_per_core:
        devices = samples // (feature.samples_per_core * cores_per_device)
        cores = (np.arange(len(ids)) - np.searchsorted(devices, devices)) // feature.places_per_core
        if cores.max(initial=0) >= cores_per_device:
            raise RefusedError(
                f"--ids: a batch of {feature.name!r} in {origin} has more ids than the stored "
                f"max_seq_len of table {feature.table.name!r} has room for. Cut the sequences as "
                "the job does."
            )
        return devices * cores_per_device + cores, ids
    if len(ids) and block.lengths.max() > 1:
        # An id that a sample repeats is sent once, with a greater weight.
        rows = feature.table.shape[0]
        keys = _sorted(samples * rows + ids, len(block.lengths) * rows)
        samples, ids = _divmod(keys[_starts(keys)].astype(np.int64, copy=False), rows)
    return samples // feature.samples_per_core, ids
