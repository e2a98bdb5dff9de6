"""A remark, the kinds that the catalogue defines, and the list that a run collects them in."""

from __future__ import annotations

import importlib
import logging
import pkgutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from reshard.errors import listing

Level = Literal["change", "assumption", "warning"]
_BRIEF_NAMES = 4
_LONGEST_BRIEF_NAME = 120


@dataclass(frozen=True)
class Remark:
    """One thing that a report says. Its code never changes between releases; its message may."""

    level: Level
    code: str
    message: str
    tables: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()
    brief: str = field(default="", repr=False, compare=False)
    """The message with long lists and names cut short, for a screen."""
    group: str = field(default="", repr=False, compare=False)
    """Equal for remarks that differ only in their tables, tensors and numbers."""


class Listed:
    """Names for a sentence to list. A message shows `most` of them, or all if that is None."""

    def __init__(self, names: Iterable[str], most: int | None = 8) -> None:
        self.names, self._most = tuple(names), most

    def __str__(self) -> str:
        return listing(self.names, self._most or len(self.names))

    def brief(self) -> str:
        # "And 1 more" would take as much room as the name.
        most = _BRIEF_NAMES + (len(self.names) == _BRIEF_NAMES + 1)
        return listing((shorten(name, _LONGEST_BRIEF_NAME) for name in self.names), most)


def shorten(name: str, longest: int) -> str:
    """Cuts the middle out of a long name, since numbered names differ only at the end."""
    end = (longest - 3) // 2
    return name if len(name) <= longest else f"{name[: longest - 3 - end]}...{name[-end:]}"


@dataclass(frozen=True)
class Kind:
    """An entry of the catalogue. Calling it with the facts that its sentence names gives a remark.

    The facts `table`, `tables`, `tensor` and `tensors` also say what the remark is about, whether
    or not the sentence names them. The sentence gets them quoted, and the plural ones as a list.
    """

    level: Level
    code: str
    sentence: str

    def __call__(
        self,
        *,
        table: str | None = None,
        tables: Iterable[str] | Listed = (),
        tensor: str | None = None,
        tensors: Iterable[str] | Listed = (),
        **facts: object,
    ) -> Remark:
        about = {"table": table, "tables": tables, "tensor": tensor, "tensors": tensors}
        names = {role: _as_listed(value) for role, value in about.items()}
        whole = {**facts, **names}
        brief = {name: v.brief() if isinstance(v, Listed) else v for name, v in whole.items()}
        return Remark(
            self.level,
            self.code,
            self.sentence.format_map(whole),
            tables=names["table"].names + names["tables"].names,
            tensors=names["tensor"].names + names["tensors"].names,
            brief=self.sentence.format_map(brief),
            group=f"{self.sentence} {facts.get('slot', '')}",
        )


def _as_listed(value: str | Iterable[str] | Listed | None) -> Listed:
    if isinstance(value, Listed):
        return value
    return Listed([value] if isinstance(value, str) else value or ())


def change(code: str, sentence: str) -> Kind:
    """Something that the run drops, adds or alters."""
    return Kind("change", code, sentence)


def assumption(code: str, sentence: str) -> Kind:
    """Something that the files do not show. The sentence names the flag that settles it."""
    return Kind("assumption", code, sentence)


def warning(code: str, sentence: str) -> Kind:
    """Something that may make the result wrong for the user. It fails a run under `--strict`."""
    return Kind("warning", code, sentence)


def catalogue() -> list[Kind]:
    """Returns every kind of remark, sorted by code."""
    package = importlib.import_module("reshard.remarks")
    topics = [topic.name for topic in pkgutil.iter_modules(package.__path__)]
    modules = [importlib.import_module(f"{package.__name__}.{topic}") for topic in topics]
    kinds = {kind for module in modules for kind in vars(module).values() if isinstance(kind, Kind)}
    return sorted(kinds, key=lambda kind: (kind.code, kind.sentence))


class Remarks:
    """Collects the remarks of one run in order, each once."""

    def __init__(self, remarks: Iterable[Remark] = ()) -> None:
        self._remarks = dict.fromkeys(remarks)

    def add(self, remark: Remark) -> None:
        self._remarks[remark] = None

    def extend(self, remarks: Iterable[Remark]) -> None:
        self._remarks.update(dict.fromkeys(remarks))

    def __iter__(self) -> Iterator[Remark]:
        return iter(list(self._remarks))


def log_warnings(remarks: Iterable[Remark]) -> None:
    """Logs the warnings among the remarks. Each record has its remark as `record.remark`."""
    for remark in Remarks(remarks):
        if remark.level == "warning":
            logging.getLogger("reshard").warning("%s", remark.message, extra={"remark": remark})
