"""Saves asking an object store the same question twice, within one short stretch of work."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from reshard.storage.base import FileInfo


@dataclass
class Answers:
    files: dict[str, FileInfo | None] = field(default_factory=dict)
    folders: dict[str, dict[str, FileInfo | None]] = field(default_factory=dict)

    def siblings(self, path: str) -> tuple[dict[str, FileInfo | None] | None, str]:
        """The listing of the folder that holds `path`, if it is known, and the name in it."""
        folder, _, name = path.rpartition("/")
        return self.folders.get(folder), name

    def is_absent(self, path: str) -> bool:
        """Whether the listing of a folder above it has shown that there is nothing at `path`."""
        while "/" in path:
            listing, name = self.siblings(path)
            if listing is not None:
                return name not in listing
            path = path.rpartition("/")[0]
        return False

    def forget(self) -> None:
        self.files.clear()
        self.folders.clear()


_answers: ContextVar[Answers | None] = ContextVar("answers", default=None)


@contextlib.contextmanager
def remembering() -> Iterator[None]:
    """Inside, changes by other threads and processes may go unseen. Our own are seen."""
    token = _answers.set(answers())
    try:
        yield
    finally:
        _answers.reset(token)


def answers() -> Answers:
    """Outside `remembering`, nothing is known and nothing is kept."""
    return _answers.get() or Answers()
