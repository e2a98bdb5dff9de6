"""Shortens a report's sentences for a screen. JSON has them all, whole."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby

_MOST_ALIKE = 3
_MOST_LISTED = 4
_MOST_LINES = 20
_MOST_LINES_ALIKE = 5
_LONGEST_NAME = 60
_QUOTED = r"(?<!\w)'[^']*'"
_PARTICULARS = re.compile(rf"(slot {_QUOTED})|{_QUOTED}(?:, {_QUOTED})*|\d[\d,.]*")
_LONG_LIST = re.compile(
    rf"((?:{_QUOTED}[,;] ){{{_MOST_LISTED - 1}}}{_QUOTED})((?:[,;] {_QUOTED}| and \d+ more)+)"
)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shorten(name: str, longest: int = _LONGEST_NAME) -> str:
    """Keeps both ends, since numbered names differ only at the last."""
    end = (longest - 3) // 2
    return name if len(name) <= longest else f"{name[: longest - 3 - end]}...{name[-end:]}"


def condense(sentences: Iterable[str]) -> list[str]:
    """Of many sentences that differ only in their names and numbers, the first stands for all."""
    groups: dict[str, list[str]] = {}
    for sentence in sentences:
        groups.setdefault(_kind(sentence), []).append(sentence)
    shown = []
    for group in groups.values():
        many = len(group) > _MOST_ALIKE
        shown += [f"{group[0]} ({len(group) - 1:,} more like it)"] if many else group
    return [_with_short_lists(sentence) for sentence in shown]


def _kind(sentence: str) -> str:
    return _PARTICULARS.sub(lambda match: match[1] or "", sentence)


def condense_error(message: str) -> str:
    """Cuts each long list of indented lines to a few of every kind."""
    shown = []
    for indented, group in groupby(message.split("\n"), lambda line: line.startswith(" ")):
        lines = list(group)
        shown += _examples(lines) if indented and len(lines) > _MOST_LINES else lines
    return "\n".join(shown)


def _examples(lines: Sequence[str]) -> list[str]:
    seen: Counter[str] = Counter()
    kept: list[str] = []
    for line in lines:
        kind = _kind(line.partition(": ")[0])
        seen[kind] += 1
        if seen[kind] <= _MOST_LINES_ALIKE and len(kept) < _MOST_LINES:
            kept.append(line)
    return [*kept, f"  ... and {len(lines) - len(kept):,} more; --json lists them all."]


def _with_short_lists(sentence: str) -> str:
    def cut(match: re.Match[str]) -> str:
        rest = re.findall(rf"{_QUOTED}| and (\d+) more", match[2])
        left_out = sum(int(more or 1) for more in rest)
        return match[0] if left_out == 1 else f"{match[1]} and {left_out:,} more"

    listed = _LONG_LIST.sub(cut, sentence)
    return re.sub(_QUOTED, lambda name: f"'{shorten(name[0][1:-1], 2 * _LONGEST_NAME)}'", listed)
