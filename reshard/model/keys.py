"""Keys: the raw ids or tokens by which some tables go, in place of row numbers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reshard.model.tensor import Array, Tensor

_BLOCK_KEYS = 1 << 16


@dataclass(frozen=True, eq=False)
class KeyList:
    """Distinct keys in memory, each with its row of some table."""

    ids: Array | bytes
    """Integers of 64 bits, or UTF-8 with a line feed after each key."""
    rows: Array
    """-1 for a key that has no row there."""

    @classmethod
    def numbered(cls, count: int) -> KeyList:
        """Returns the keys of a table that goes by its row numbers."""
        numbers = np.arange(count)
        return cls(numbers, numbers)

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def _edges(self) -> Array:
        """Where each line of text starts, and last where the text ends."""
        return np.append(0, np.flatnonzero(np.frombuffer(self.ids, np.uint8) == ord("\n")) + 1)

    def between(self, start: int, stop: int) -> Array | bytes:
        """Returns the keys at these positions."""
        if isinstance(self.ids, bytes):
            return self.ids[self._edges[start] : self._edges[min(stop, len(self))]]
        return self.ids[start:stop]

    def at(self, position: int) -> int | str:
        """Returns the key at one position."""
        key = self.between(position, position + 1)
        return key[:-1].decode() if isinstance(key, bytes) else int(key[0])

    def lines(self) -> Iterator[bytes]:
        """Yields the keys as text, with one on each line and some thousands at a time."""
        for start in range(0, len(self), _BLOCK_KEYS):
            keys = self.between(start, start + _BLOCK_KEYS)
            yield keys if isinstance(keys, bytes) else b"%d\n" * len(keys) % tuple(keys.tolist())

    def where(self, is_kept: Array) -> KeyList:
        """Returns the keys that a mask keeps, in the same order."""
        if isinstance(self.ids, bytes):
            text = np.frombuffer(self.ids, np.uint8)[np.repeat(is_kept, np.diff(self._edges))]
            return KeyList(text.tobytes(), self.rows[is_kept])
        return KeyList(self.ids[is_kept], self.rows[is_kept])


class StoredKeys(ABC):
    """The part of a checkpoint that says which key has each row of a table."""

    scheme: str
    """Its name, for messages."""
    tensors: Mapping[str, Tensor]
    """The stored tensors that make it up, each by the last word of its key."""
    is_understood = True
    """If not, they can only be copied, and `load` refuses."""

    @abstractmethod
    def load(self, read: Callable[[Tensor], Array]) -> KeyList:
        """Returns the keys, with integers in ascending order. `read` gives a tensor's values."""


@dataclass(frozen=True)
class Shards:
    """How a job with managed collisions divides a table among its ranks."""

    edges: tuple[int, ...]
    """The first row of each rank, and last the number of rows."""
    buffers: frozenset[str]
    """The names of the buffers that it has for the table."""
    hash_size: int | None = None

    @property
    def ranks(self) -> int:
        return len(self.edges) - 1
