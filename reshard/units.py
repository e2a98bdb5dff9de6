"""Counts and sizes as people type and read them."""

from __future__ import annotations

import operator
import re
from typing import SupportsIndex

from reshard.errors import RefusedError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_QUANTITY = re.compile(
    r"(\d{1,3}(?:,\d{3})+|\d{1,20}(?:_\d{1,20})*)(?:\.(\d{1,12}))?(?:e\+?(\d\d?))?\s*([a-z]*)"
)
_DOTTED_THOUSANDS = re.compile(r"\d{1,3}(\.\d{3})+")
_COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9}
_SIZE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: 1024**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix in ("", "b", "i", "ib")
}


def parse_count(value: SupportsIndex | str, what: str, least: int = 1) -> int:
    """Reads `1000`, `1_000_000`, `1,000`, `1e6` or `2.5M`."""
    if _DOTTED_THOUSANDS.fullmatch(text := str(value).strip()):
        raise RefusedError(
            f"{what}: {text!r} is ambiguous, since a dot may group thousands or start a fraction. "
            f"For the first, write {text.replace('.', '_')}."
        )
    amount, remainder = _parse(value, _COUNT_UNITS)
    if amount is None or remainder or amount < least:
        raise RefusedError(
            f"{what}: {value!r} is not a whole number of at least {least}, "
            "such as 64, 1_000_000 or 2M."
        )
    return amount


def parse_size(value: SupportsIndex | str, what: str) -> int:
    """Reads `512mb`, `1.5GiB` or a number of bytes. Units are powers of 1024."""
    amount, _ = _parse(value, _SIZE_UNITS)
    if amount is None or amount < 1:
        raise RefusedError(f"{what}: {value!r} is not a size, such as 512MiB or 2GB.")
    return amount


def _parse(value: SupportsIndex | str, units: dict[str, int]) -> tuple[int | None, int]:
    if isinstance(value, SupportsIndex) and not isinstance(value, bool):
        return operator.index(value), 0
    match = _QUANTITY.fullmatch(str(value).strip().lower())
    if not match or match[4] not in units:
        return None, 0
    fraction = match[2] or ""
    digits = int(match[1].replace(",", "") + fraction)
    scaled: int = digits * 10 ** int(match[3] or 0) * units[match[4]]
    return divmod(scaled, int(10 ** len(fraction)))


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def ceil_div(amount: int, divisor: int) -> int:
    return -(-amount // divisor)


def round_up(amount: int, multiple: int) -> int:
    return ceil_div(amount, multiple) * multiple


def count(number: int, noun: str) -> str:
    """Returns a phrase such as "1 table" or "1,024 tables"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
