"""Standard output for results; standard error for progress and warnings. Names are never markup."""

from __future__ import annotations

import contextlib
import json
import logging
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

_COLORS = {"error": 31, "warning": 33}


def printable(text: str) -> str:
    """Shows control characters rather than letting the terminal obey them."""
    encoding = sys.stdout.encoding or "utf-8"
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "") -> None:
    print(printable(text))


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings:
        table.add_column(heading, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    # A pipe has no width to fit, and whoever searches the output wants names unbroken.
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def complain(level: str, message: str) -> None:
    label = f"\x1b[{_COLORS.get(level, 0)}m{level}:\x1b[0m" if sys.stderr.isatty() else f"{level}:"
    print(label, "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


class _Complaints(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        complain(record.levelname.lower(), record.getMessage())


@contextlib.contextmanager
def logging_to_stderr(verbose: bool) -> Iterator[None]:
    logger, handler = logging.getLogger("reshard"), _Complaints()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG if verbose else logging.WARNING)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = True


@contextlib.contextmanager
def progress_bar(label: str) -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.DownloadColumn(binary_units=True),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=5,
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)
