"""Standard output for results; standard error for progress and warnings. Names are never markup."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import re
import shutil
import sys
import textwrap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TextIO

from reshard.remarks import Remark

_COLORS = {"error": 31, "warning": 33}
_UNLIMITED = 10_000
_HELD_SECONDS = 3
_COLUMN_GAP = 2
_MOST_ALIKE = 3
_MOST_ERROR_LINES = 20
_FIRST_ERROR_LINES, _LAST_ERROR_LINES = 8, 4


def condense(remarks: Iterable[Remark]) -> list[str]:
    """Returns the lines for a screen. Of many remarks that are alike, the first stands for all."""
    groups: dict[tuple[str, str], list[Remark]] = {}
    for remark in remarks:
        groups.setdefault((remark.code, remark.group), []).append(remark)
    lines = []
    for (code, _), group in groups.items():
        briefs = [remark.brief or remark.message for remark in group]
        if len(briefs) > _MOST_ALIKE:
            briefs = [f"{briefs[0]} ({len(briefs) - 1:,} more like it)"]
        lines += [f"{brief} [{code}]" if group[0].level == "warning" else brief for brief in briefs]
    return lines


def with_short_lists(message: str) -> str:
    """Cuts the middle out of each long run of indented lines."""
    shown = []
    for indented, run in itertools.groupby(message.split("\n"), lambda line: line.startswith(" ")):
        lines, middle = list(run), slice(_FIRST_ERROR_LINES, -_LAST_ERROR_LINES)
        if indented and len(lines) > _MOST_ERROR_LINES:
            lines[middle] = [f"  ... and {len(lines[middle]):,} more; --json lists them all."]
        shown += lines
    return "\n".join(shown)


def printable(text: str) -> str:
    """Shows control characters rather than letting the terminal obey them."""
    encoding = sys.stdout.encoding or "utf-8"
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return shown.encode(encoding, "backslashreplace").decode(encoding)


def say(text: str = "", indent: int = 0) -> None:
    """Prints a line. If it has to be wrapped, its later parts are indented by `indent`."""
    write(sys.stdout, _wrapped(printable(text), sys.stdout, indent) + "\n")


def say_json(value: object) -> None:
    write(sys.stdout, json.dumps(value, indent=2) + "\n")


def write(stream: TextIO, data: str | bytes) -> None:
    """Writes and flushes. A closed pipe, as `head` leaves one, is not an error."""
    try:
        if isinstance(data, bytes) and hasattr(stream, "buffer"):
            stream.buffer.write(data)
        else:
            stream.write(data.decode() if isinstance(data, bytes) else data)
        stream.flush()
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _width(stream: TextIO) -> int:
    """Returns the columns to wrap at. Lines for a pipe stay whole, so that grep finds them."""
    fits = stream.isatty() or "COLUMNS" in os.environ
    return shutil.get_terminal_size().columns if fits else _UNLIMITED


def _wrapped(line: str, stream: TextIO, indent: int) -> str:
    wrapper = textwrap.TextWrapper(
        _width(stream),
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return line if len(line) <= wrapper.width else wrapper.fill(line)


def say_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # Importing rich's tables would take a tenth of a short command's time.
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = _column_widths([headings, *cells])
    dash = "─" if printable("─") == "─" else "-"
    lines = [*_row_lines(headings, widths), dash * (sum(widths) + _COLUMN_GAP * (len(widths) - 1))]
    lines += (line for row in cells for line in _row_lines(row, widths))
    write(sys.stdout, "\n".join(lines) + "\n")


def _row_lines(row: Sequence[str], widths: Sequence[int]) -> Iterator[str]:
    """Yields the lines of one row. A cell that is wider than its column is wrapped at spaces."""
    from rich.cells import cell_len, set_cell_size

    columns = []
    for cell, width in zip(row, widths, strict=True):
        first, *words = cell.split(" ")
        lines = [first]
        for word in words:
            if cell_len(joined := f"{lines[-1]} {word}") <= width:
                lines[-1] = joined
            else:
                lines.append(word)
        columns.append(lines)
    for parts in itertools.zip_longest(*columns, fillvalue=""):
        yield (" " * _COLUMN_GAP).join(map(set_cell_size, parts, widths)).rstrip()


def _column_widths(rows: Sequence[Sequence[str]]) -> list[int]:
    """Narrows the last columns first, and never below a word, so that names can be copied."""
    from rich.cells import cell_len

    columns = list(zip(*rows, strict=True))
    widths = [max(1, *map(cell_len, column)) for column in columns]
    excess = sum(widths) + _COLUMN_GAP * (len(widths) - 1) - _width(sys.stdout)
    narrowed = widths.copy()
    for index in range(len(widths) - 1, 0, -1):
        longest_word = max(map(cell_len, " ".join(columns[index]).split()), default=1)
        narrowed[index] = max(longest_word, widths[index] - max(0, excess))
        excess -= widths[index] - narrowed[index]
    # Where wrapping cannot make the rows fit, it would only add lines.
    return widths if excess > 0 else narrowed


def _with_flags_below(line: str) -> str:
    """Breaks a long indented line only before a flag, since its flags are there to be copied."""
    fits = len(line) <= _width(sys.stderr)
    return line if fits else re.sub(r"(:|, or) (?=--\w)", r"\1\n    ", line)


def complain(level: str, message: str) -> None:
    first, *rest = map(printable, f"{level}: {message}".split("\n"))
    text = "\n".join(
        _with_flags_below(line) if line.startswith(" ") else _wrapped(line, sys.stderr, 0)
        for line in (first, *rest)
    )
    if sys.stderr.isatty():
        text = f"\x1b[{_COLORS.get(level, 0)}m{level}:\x1b[0m{text[len(level) + 1 :]}"
    with contextlib.suppress(OSError):
        write(sys.stderr, text + "\n")


class _Complaints(logging.Handler):
    """Holds warnings back for a moment, so that a quick command shows them last, and condensed."""

    def __init__(self) -> None:
        super().__init__()
        self._held: list[Remark] = []

    def emit(self, record: logging.LogRecord) -> None:
        remark = getattr(record, "remark", None)
        if remark is None:
            complain(record.levelname.lower(), record.getMessage())
            return
        if not self._held:
            timer = threading.Timer(_HELD_SECONDS, self.flush)
            timer.daemon = True
            timer.start()
        self._held.append(remark)

    def flush(self) -> None:
        self.acquire()
        try:
            held, self._held = self._held, []
            for warning in condense(held):
                complain("warning", warning)
        finally:
            self.release()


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
        handler.flush()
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
