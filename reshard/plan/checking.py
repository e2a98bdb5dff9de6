"""Decides which step adds up the checksum of each stored extent."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from reshard.layout.table import TableLayout
from reshard.model.tensor import Extent, Packed, Tensor
from reshard.plan.steps import Transfer
from reshard.units import MIB

_TRANSFER_BYTES = 64 * MIB


class Checker:
    """Gives each extent to the first step that claims it, so that it is added up exactly once."""

    def __init__(self) -> None:
        self._claimed: dict[tuple[str, int], Extent] = {}

    @property
    def checked(self) -> list[Extent]:
        return [extent for extent in self._claimed.values() if extent.checksum]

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
        """Claims a tensor, if reading each cell once, in any order, checks each stored byte."""
        extents = {chunk.extent.address: chunk.extent for chunk in tensor.chunks}
        if (
            len(extents) < len(tensor.chunks)
            or not self._claimed.keys().isdisjoint(extents)
            or not all(map(tensor.fills_extent, tensor.chunks))
            or any(map(_is_sequential, extents.values()))
        ):
            return False
        for extent in extents.values():
            self._claim(extent)
        return True

    def copy(self, source: Extent, target: Extent) -> list[Transfer]:
        return _transfers(source, target, self._claim(source))

    def check(self, tensors: Iterable[Tensor], others: Iterable[Extent] = ()) -> list[Transfer]:
        """Steps for the extents that nobody has claimed."""
        extents = (chunk.extent for tensor in dict.fromkeys(tensors) for chunk in tensor.chunks)
        return [
            step
            for extent in (*extents, *others)
            if self._claim(extent)
            for step in _transfers(extent, None, checks=True)
        ]

    def _claim(self, extent: Extent) -> bool:
        if not (extent.size and is_checkable(extent)) or extent.address in self._claimed:
            return False
        self._claimed[extent.address] = extent
        return True


def is_checkable(extent: Extent) -> bool:
    """Decoding is the check on packed bytes."""
    return bool(extent.checksum) or isinstance(extent.file, Packed)


def _is_sequential(extent: Extent) -> bool:
    """Whether it can only be checked in one go, from front to back."""
    return isinstance(extent.file, Packed) or bool(extent.checksum and extent.checksum.framed)


def _transfers(source: Extent, target: Extent | None, checks: bool) -> list[Transfer]:
    step = max(1, source.size) if _is_sequential(source) else _TRANSFER_BYTES
    return [
        Transfer(source, start, min(start + step, source.size), target, checks)
        for start in range(0, source.size, step)
    ]
