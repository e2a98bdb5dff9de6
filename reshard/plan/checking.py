"""Decides which step adds up the checksum of each stored extent."""

from __future__ import annotations

import bisect
import math
from collections import Counter
from collections.abc import Iterable

from reshard.layout.table import TableLayout
from reshard.model.tensor import Extent, Packed, Tensor
from reshard.plan.steps import Transfer
from reshard.units import MIB

_TRANSFER_BYTES = 64 * MIB


class Checker:
    """Gives stored bytes to the first step that claims them, so that each is added up once."""

    def __init__(self) -> None:
        self._claims: dict[tuple[str, int], _Claims] = {}

    @property
    def checked(self) -> list[Extent]:
        return [claims.extent for claims in self._claims.values() if claims.extent.checksum]

    def claim_stacks(self, passes: Iterable[tuple[Tensor, TableLayout | None]]) -> set[Tensor]:
        """Claims the stacks of which these passes read every row, and none twice.

        A pass reads one table of a stack with its padding. With no layout, it reads scattered rows.
        """
        rows: Counter[Tensor] = Counter()
        seen, spoiled = set(), set()
        for tensor, layout in passes:
            if layout is None or (tensor, layout.name) in seen:
                spoiled.add(tensor)
            else:
                seen.add((tensor, layout.name))
                rows[tensor] += layout.padded_shape[0]
        covered = [t for t, count in rows.items() if count == t.shape[0] and t not in spoiled]
        return set(filter(self.claim_tensor, covered))

    def claim_tensor(self, tensor: Tensor) -> bool:
        """Claims a tensor, if reading each cell once, in any order, reads its bytes once.

        It may be only a part of its extents. `check` then finds what is left of them.
        """
        if any(chunk.strides or _is_sequential(chunk.extent) for chunk in tensor.chunks):
            return False
        taken: list[tuple[_Claims, range]] = []
        for chunk in (chunk for chunk in tensor.chunks if chunk.extent.checksum):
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
        """Steps for all the bytes of these extents that nobody has claimed."""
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
        at = bisect.bisect_right(self.parts, part.start, key=lambda taken: taken.stop)
        free = at == len(self.parts) or part.stop <= self.parts[at].start
        if free:
            self.parts.insert(at, part)
        return free

    def take_rest(self) -> list[range]:
        starts = [0, *(part.stop for part in self.parts)]
        stops = [*(part.start for part in self.parts), self.extent.size]
        self.parts = [range(self.extent.size)]
        return list(filter(None, map(range, starts, stops)))


def is_checkable(extent: Extent) -> bool:
    """Decoding is the check on packed bytes."""
    return bool(extent.checksum) or isinstance(extent.file, Packed)


def _is_sequential(extent: Extent) -> bool:
    """Whether it can only be checked in one go, from front to back."""
    return isinstance(extent.file, Packed) or bool(extent.checksum and extent.checksum.framed)


def _transfers(source: Extent, part: range, target: Extent | None, checks: bool) -> list[Transfer]:
    step = max(1, source.size) if _is_sequential(source) else _TRANSFER_BYTES
    return [
        Transfer(source, start, min(start + step, part.stop), target, checks)
        for start in part[::step]
    ]
