"""Decides which step adds up the checksum of each stored extent."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Collection, Iterable

from reshard.layout.table import TableLayout
from reshard.model.tensor import Extent, Packed, Tensor
from reshard.plan.shuffle_steps import may_be_shuffled
from reshard.plan.steps import StoredTable, Transfer
from reshard.units import MIB

_TRANSFER_BYTES = 64 * MIB


class Checker:
    """Gives stored bytes to the first step that claims them, so that each is added up once."""

    def __init__(self) -> None:
        self._claims: dict[tuple[str, int], _Claims] = {}

    @property
    def checked(self) -> list[Extent]:
        return [claims.extent for claims in self._claims.values() if claims.extent.checksum]

    def copied(self) -> Checker:
        """Returns another checker with the same claims, for a plan that may be given up."""
        other = Checker()
        for claims in self._claims.values():
            other._of(claims.extent).parts = list(claims.parts)
        return other

    def claim_stacks(
        self, passes: Iterable[tuple[Tensor, TableLayout, bool]]
    ) -> tuple[set[Tensor], Collection[StoredTable]]:
        """Claims the stacks of which these passes read every table, and none twice.

        A pass is over one table, and says whether it takes scattered rows. Those cannot add up a
        checksum, so such tables of the claimed stacks are returned too, for their shuffles to do.
        """
        rows: Counter[Tensor] = Counter()
        seen, repeated = set(), set()
        scattered: list[StoredTable] = []
        for tensor, layout, is_scattered in passes:
            if (tensor, layout.name) in seen:
                repeated.add(tensor)
            seen.add((tensor, layout.name))
            rows[tensor] += layout.padded_shape[0]
            if is_scattered:
                scattered.append((tensor, layout))
        # With no shuffle to read the tables, one plain pass over the stack is the cheaper check.
        shuffled = {tensor for tensor, layout in scattered if may_be_shuffled(tensor, layout)}
        spoiled = repeated | ({tensor for tensor, _ in scattered} - shuffled)
        covered = [t for t, count in rows.items() if count == t.shape[0] and t not in spoiled]
        claimed = set(filter(self.claim_tensor, covered))
        return claimed, dict.fromkeys(table for table in scattered if table[0] in claimed)

    def claim_tensor(self, tensor: Tensor) -> bool:
        """Claims a tensor, if reading each cell once, in any order, reads its bytes once.

        It may be only a part of its extents. `check` then finds what is left of them.
        """
        if any(chunk.strides or _is_framed(chunk.extent) for chunk in tensor.chunks):
            return False
        taken: list[tuple[_Claims, range]] = []
        for chunk in (chunk for chunk in tensor.chunks if is_checkable(chunk.extent)):
            size = math.prod(chunk.shape) * tensor.itemsize or chunk.extent.size
            claims, part = self._of(chunk.extent), range(chunk.skip, chunk.skip + size)
            if not claims.take(part):
                for claims, part in taken:
                    claims.parts.remove(part)
                return False
            taken.append((claims, part))
        return True

    def copy(self, source: Extent, target: Extent) -> list[Transfer]:
        whole = range(source.size)
        checks = bool(whole) and is_checkable(source) and self._of(source).take(whole)
        return _transfers(source, whole, target, checks)

    def check(self, tensors: Iterable[Tensor], others: Iterable[Extent] = ()) -> list[Transfer]:
        """Returns steps that check whatever bytes of these extents nobody has claimed."""
        extents = (chunk.extent for tensor in dict.fromkeys(tensors) for chunk in tensor.chunks)
        return [
            step
            for extent in (*extents, *others)
            if extent.size and is_checkable(extent)
            for part in self._of(extent).take_rest()
            for step in _transfers(extent, part, None, checks=True)
        ]

    def _of(self, extent: Extent) -> _Claims:
        return self._claims.setdefault(extent.address, _Claims(extent))


class _Claims:
    """The parts of one extent that have been claimed, in order."""

    def __init__(self, extent: Extent) -> None:
        self.extent = extent
        self.parts: list[range] = []

    def take(self, part: range) -> bool:
        """Claims the part, unless some of it is taken. Returns whether it did."""
        index = bisect.bisect_right(self.parts, part.start, key=lambda taken: taken.stop)
        free = index == len(self.parts) or part.stop <= self.parts[index].start
        if free:
            self.parts.insert(index, part)
        return free

    def take_rest(self) -> list[range]:
        starts = [0, *(part.stop for part in self.parts)]
        stops = [*(part.start for part in self.parts), self.extent.size]
        self.parts = [range(self.extent.size)]
        return list(filter(None, map(range, starts, stops)))


def is_checkable(extent: Extent) -> bool:
    """Returns whether it has a checksum, or is compressed: decoding it to its end is a check."""
    return bool(extent.checksum) or isinstance(extent.file, Packed)


def _is_framed(extent: Extent) -> bool:
    """Returns whether its checksum can only be computed in one go, from front to back."""
    return bool(extent.checksum and extent.checksum.framed)


def _transfers(source: Extent, part: range, target: Extent | None, checks: bool) -> list[Transfer]:
    in_one_go = _is_framed(source) or isinstance(source.file, Packed)
    step = max(1, source.size) if in_one_go else _TRANSFER_BYTES
    return [
        Transfer(source, start, min(start + step, part.stop), target, checks)
        for start in part[::step]
    ]
