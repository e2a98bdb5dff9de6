"""`--flagfile`: flags from a file, one on each line.

Lines come in absl's form, where all that follows `=` is the value, or pasted from a shell. Neither
library reads both: absl keeps quotes, comments and a byte order mark, and shlex splits a path at
its spaces and takes an apostrophe for a quote.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from reshard import storage, text
from reshard.errors import RefusedError

_FLAG_FILE = re.compile(r"--?flagfile(?:=(.*))?", re.DOTALL)
_FLAG_AND_VALUE = re.compile(r"(--?[\w-]+)(?:\s*=\s*|\s+)(.*)")
_QUOTED = re.compile(r"""(?<![^\s=,])(["'])(.*?)\1(?![^\s=,])""")
# A last backslash is what remains of a command that was pasted from a shell script.
_IGNORED = re.compile(rf"{_QUOTED.pattern}|^\s*(?:#|//).*|\s+#(?:\s.*)?$|\s+\\\s*$")
_SECOND_ITEM = re.compile(r"\s(?:--\w|#|//)")


def expand(words: Iterable[str], inside: tuple[str, ...] = ()) -> Iterator[str]:
    """Yields the words, with each `--flagfile` replaced by what the file holds."""
    remaining = iter(words)
    for word in remaining:
        if word == "--":
            yield from (word, *remaining)
        elif match := _FLAG_FILE.fullmatch(word):
            path = storage.normalize(next(remaining, "") if match[1] is None else match[1])
            # A file that names itself adds nothing the second time.
            yield from () if path in inside else expand(_read(path), (*inside, path))
        else:
            yield word


def _read(path: str) -> Iterator[str]:
    try:
        lines = text.decode(Path(path).read_bytes(), path).rstrip("\x1a").splitlines()
    except OSError as error:
        raise RefusedError(f"--flagfile: cannot read {path}: {error.strerror}.") from error
    for number, typed in enumerate(lines, start=1):
        line = _IGNORED.sub(lambda match: match[0] if match[1] else "", typed).strip()
        if _SECOND_ITEM.search(_QUOTED.sub("", line)):
            raise RefusedError(
                f"--flagfile: line {number} of {path} has more than a flag and its value: "
                f"{line!r}. Give each flag or comment a line of its own, or quote the value."
            )
        if match := _FLAG_AND_VALUE.fullmatch(line):
            yield f"{match[1]}={_QUOTED.sub(lambda quoted: quoted[2], match[2])}"
        elif line:
            yield line
