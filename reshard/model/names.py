"""Tables as users name them, and which tables of two checkpoints are the same."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Generic, Protocol, TypeVar

from reshard.errors import RefusedError, listing, suggestion


class Named(Protocol):
    @property
    def embedding(self) -> str: ...

    @property
    def name(self) -> str: ...


T = TypeVar("T", bound=Named)


class Names(Generic[T]):
    """Tables as users name them: bare, or `PATH:table` where two embeddings have the name."""

    def __init__(self, tables: Iterable[T]) -> None:
        self._by_path: dict[str, T] = {}
        for table in tables:
            if self._by_path.setdefault(f"{table.embedding}:{table.name}", table) is not table:
                raise RefusedError(
                    f"Two tables of {table.embedding!r} would be named {table.name!r}."
                )
        self._uses = Counter(table.name for table in self._by_path.values())
        self.by_label = {self.label(table): table for table in self._by_path.values()}

    def label(self, table: Named) -> str:
        return table.name if self._uses[table.name] < 2 else f"{table.embedding}:{table.name}"

    def get(self, label: str) -> T | None:
        return self.by_label.get(label) or self._by_path.get(label)

    def matching(self, patterns: Iterable[str], flag: str) -> list[T]:
        """In their own order. An exact name means that table, even if it looks like a pattern."""
        found: set[T] = set()
        for text in patterns:
            for pattern in [text] if self._named(text) else text.strip(",").split(","):
                found.update(self._named(pattern) or self._like(pattern.strip(), flag))
        return [table for table in self.by_label.values() if table in found]

    def _named(self, text: str) -> list[T]:
        return [t for path, t in self._by_path.items() if text in (path, t.name)]

    def _like(self, pattern: str, flag: str) -> list[T]:
        by_path = ":" in pattern
        tables = self._named(pattern) or [
            table
            for path, table in self._by_path.items()
            if fnmatchcase(table.name, pattern) or (by_path and fnmatchcase(path, pattern))
        ]
        if not tables:
            raise RefusedError(
                f"{flag}: no table matches {pattern!r}. {suggestion(pattern, self.by_label)}",
                code="unknown-table",
            )
        return tables

    def find(self, label: str, flag: str) -> T:
        if table := self.get(label):
            return table
        if self._uses[label]:
            choices = [full for full, table in self.by_label.items() if table.name == label]
            raise RefusedError(
                f"{flag}: several embeddings have a table {label!r}. Say {listing(choices)}."
            )
        raise RefusedError(
            f"{flag}: there is no table {label!r}. {suggestion(label, self.by_label)}",
            code="unknown-table",
        )


def expand_stars(pairs: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """Replaces each OLD=NEW that has a `*` by a pair for each of the names that OLD matches.

    Each `*` of NEW takes what that of OLD matched. A pair without one comes first, and a pattern
    that matches nothing stays, for the caller to refuse as an unknown name.
    """
    known = list(names)
    found = {old: new for old, new in pairs.items() if "*" not in old or old in known}
    for old, new in [(old, new) for old, new in pairs.items() if old not in found]:
        if new.count("*") > old.count("*"):
            raise RefusedError(f"{old}={new} has more * on its right side than on its left.")
        pattern = re.compile("(.*)".join(map(re.escape, old.split("*"))), re.DOTALL)
        matches = [match for name in known if (match := pattern.fullmatch(name))]
        for match in matches:
            renamed = "".join(
                map(
                    "".join,
                    zip(new.split("*"), (*match.groups()[: new.count("*")], ""), strict=True),
                )
            )
            found.setdefault(match[0], renamed)
        if not matches:
            found[old] = new
    return found


def pair_up(ours: Iterable[Named], theirs: Iterable[Named]) -> dict[int, int]:
    """Positions of the same tables: by embedding and name, or else by a name used only once."""
    left, right = list(ours), list(theirs)
    by_path = {(table.embedding, table.name): j for j, table in enumerate(right)}
    keys = ((i, (table.embedding, table.name)) for i, table in enumerate(left))
    pairs = {i: by_path[key] for i, key in keys if key in by_path}
    taken = set(pairs.values())
    spare_left = _only_ones((i, table) for i, table in enumerate(left) if i not in pairs)
    spare_right = _only_ones((j, table) for j, table in enumerate(right) if j not in taken)
    return pairs | {i: spare_right[name] for name, i in spare_left.items() if name in spare_right}


def _only_ones(tables: Iterable[tuple[int, Named]]) -> dict[str, int]:
    positions: dict[str, list[int]] = {}
    for position, table in tables:
        positions.setdefault(table.name, []).append(position)
    return {name: found[0] for name, found in positions.items() if len(found) == 1}
