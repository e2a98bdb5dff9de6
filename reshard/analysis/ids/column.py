"""What the readers of ids have in common."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from reshard import storage
from reshard.storage.base import RangeReader
from reshard.storage.window import Window

Integers = NDArray[np.int64]


@dataclass(frozen=True)
class Block:
    """The ids of consecutive samples."""

    ids: NDArray[Any]
    lengths: Integers
    """How many of `ids` each sample has."""


@dataclass(frozen=True)
class Column:
    """The ids of one feature."""

    samples: int
    blocks: Iterator[Block]
    steps: int = 1
    """The samples that each example has, which is more than one for a sequence."""
    fault: str | None = None
    """Why it cannot hold ids, if it cannot."""
    optional: bool = False
    """Whether its file may well have other columns too, such as labels."""


class Cursor:
    """Cuts a column's blocks into pieces of any number of samples."""

    def __init__(self, column: Column) -> None:
        self._blocks = column.blocks
        self._rest: Block | None = None

    def take(self, samples: int) -> Block:
        ids, lengths = [], []
        while samples:
            block = self._rest or next(self._blocks)
            lengths.append(block.lengths[:samples])
            taken, count = len(lengths[-1]), int(lengths[-1].sum())
            ids.append(block.ids[:count])
            rest = Block(block.ids[count:], block.lengths[taken:])
            self._rest = rest if len(rest.lengths) else None
            samples -= taken
        return Block(np.concatenate(ids), np.concatenate(lengths))


def open_stored(path: str, reader: RangeReader) -> Window:
    """A whole file, for the libraries that want to seek in one."""
    info = storage.stat(path)
    return Window(reader, path, 0, info.size if info else 0)
