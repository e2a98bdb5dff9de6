"""Shortens a report's sentences for a screen. JSON has them all, whole."""

from __future__ import annotations

import re
from collections.abc import Iterable

_MOST_ALIKE = 3
_MOST_LISTED = 4
_LONGEST_NAME = 60
_QUOTED = r"(?<!\w)'[^']*'"
_PARTICULARS = re.compile(rf"(slot {_QUOTED})|{_QUOTED}(?:, {_QUOTED})*|\d[\d,.]*")
_LONG_LIST = re.compile(
    rf"((?:{_QUOTED}[,;] ){{{_MOST_LISTED - 1}}}{_QUOTED})((?:[,;] {_QUOTED}| and \d+ more)+)"
)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shorten(name: str, longest: int = _LONGEST_NAME) -> str:
    return name if len(name) <= longest else f"{name[: longest - 3]}..."


def condense(sentences: Iterable[str]) -> list[str]:
    """Of many sentences that differ only in their names and numbers, the first stands for all."""
    groups: dict[str, list[str]] = {}
    for sentence in sentences:
        kind = _PARTICULARS.sub(lambda match: match[1] or "", sentence)
        groups.setdefault(kind, []).append(sentence)
    shown = []
    for group in groups.values():
        many = len(group) > _MOST_ALIKE
        shown += [f"{group[0]} ({len(group) - 1:,} more like it)"] if many else group
    return [_with_short_lists(sentence) for sentence in shown]


def _with_short_lists(sentence: str) -> str:
    def cut(match: re.Match[str]) -> str:
        rest = re.findall(rf"{_QUOTED}| and (\d+) more", match[2])
        return f"{match[1]} and {sum(int(more or 1) for more in rest):,} more"

    listed = _LONG_LIST.sub(cut, sentence)
    return re.sub(_QUOTED, lambda name: f"'{shorten(name[0][1:-1], 2 * _LONGEST_NAME)}'", listed)
