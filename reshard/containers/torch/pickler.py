"""Writes records as a pickle, in the instructions that `weights_only=True` accepts.

Python's own pickler would have to import every name that it writes.
"""

from __future__ import annotations

import pickle
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from reshard.containers.torch.pickled import SET, Call, Name, Stored
from reshard.errors import RefusedError

_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}


_BLANK = object()


@dataclass(frozen=True, eq=False)
class Repeated:
    """Many entries of one form, which are written with no record for each."""

    form: Callable[..., Sequence[Any]]
    """Makes an item, or a key and a value. It uses its arguments once each, in their order."""
    arguments: Iterable[Sequence[int | str]]


@dataclass(frozen=True, eq=False)
class Extended:
    """A list or a dict, followed by runs of further entries."""

    start: list[Any] | dict[Any, Any]
    runs: Sequence[Repeated]


class Pickle:
    def __init__(self, value: object) -> None:
        self.references: list[Stored] = []
        self._out, self._protocol = bytearray(), 2
        self._unfinished: set[Call] = set()
        self._memo: dict[object, bytes] = {}
        self._blanks: list[int] = []
        self._forms: list[object] = []  # Kept alive, since the memo goes by their ids.
        try:
            self._save(value)
        except RecursionError:
            raise RefusedError("The checkpoint nests too deeply to be written again.") from None
        self.data = pickle.PROTO + bytes([self._protocol]) + self._out + pickle.STOP

    def _save(self, value: Any) -> None:
        # Strings and names go by value, so that the bytes never depend on what Python interned.
        key = value if isinstance(value, str | bytes | Name) else id(value)
        if value is None or isinstance(value, bool):
            self._out += _CONSTANTS[value]
        elif isinstance(value, int | float):
            self._out += _number(value)
        elif value is _BLANK:
            self._blanks.append(len(self._out))
        elif isinstance(value, Extended):
            self._save(value.start)
            for run in value.runs:
                self._run(run, pickle.APPENDS if isinstance(value.start, list) else pickle.SETITEMS)
        elif key in self._memo:
            self._out += pickle.LONG_BINGET + self._memo[key]
        else:
            self._create(value)
            if key in self._memo:
                # A tuple that contains itself was made on the way, and that one is to be used.
                self._out += pickle.POP + pickle.LONG_BINGET + self._memo[key]
                return
            self._memo[key] = struct.pack("<I", len(self._memo))
            self._out += pickle.LONG_BINPUT + self._memo[key]
            self._fill(value)

    def _run(self, run: Repeated, code: bytes) -> None:
        """Saves the first entry as usual, and the others by filling in the bytes of a blank one."""
        self._out += pickle.MARK
        template = b""
        for number, values in enumerate(run.arguments):
            if not number:
                self._save_form(run.form(*values))
                continue
            template = template or self._template(run.form(*[_BLANK] * len(values)))
            self._out += template % tuple(
                _string(value) if isinstance(value, str) else _number(value) for value in values
            )
        self._out += code

    def _save_form(self, form: Sequence[Any]) -> None:
        self._forms.append(form)
        for record in form:
            self._save(record)

    def _template(self, form: Sequence[Any]) -> bytes:
        """Returns the instructions for a form, with %b for each blank, and writes none of them."""
        cuts = self._blanks = [len(self._out)]
        self._save_form(form)
        pieces = [self._out[a:b] for a, b in zip(cuts, [*cuts[1:], None], strict=True)]
        del self._out[cuts[0] :]
        return b"%b".join(piece.replace(b"%", b"%%") for piece in pieces)

    def _create(self, value: Any) -> None:
        if isinstance(value, str):
            self._out += _string(value)
        elif isinstance(value, bytes):
            self._out += pickle.BINBYTES + struct.pack("<I", len(value)) + value
        elif isinstance(value, bytearray):
            self._out += pickle.BYTEARRAY8 + struct.pack("<Q", len(value)) + value
        elif isinstance(value, Name):
            if "." in value.name:
                self._protocol = 4  # Older ones cannot name a class inside a class.
            self._out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
        elif isinstance(value, tuple):
            self._group(value, pickle.TUPLE)
        elif isinstance(value, Call):
            self._call(value)
        elif isinstance(value, Stored):
            self.references.append(value)
            self._save(value.identity)
            self._out += pickle.BINPERSID
        else:
            self._out += pickle.EMPTY_LIST if isinstance(value, list) else pickle.EMPTY_DICT

    def _call(self, call: Call) -> None:
        if call in self._unfinished:
            raise RefusedError(
                f"The checkpoint holds a {call.maker.name or 'value'} that is made from itself, "
                "and so cannot be written again. Choose another --format, which takes just the "
                "tables."
            )
        self._unfinished.add(call)
        self._save(call.maker)
        self._save(call.arguments)
        if call.keywords is None:
            self._out += pickle.NEWOBJ if call.new else pickle.REDUCE
        else:
            self._save(call.keywords)
            self._out += pickle.NEWOBJ_EX
        self._unfinished.remove(call)

    def _fill(self, value: Any) -> None:
        if isinstance(value, list) and value:
            self._group(value, pickle.APPENDS)
        elif isinstance(value, dict) and value:
            self._group([part for pair in value.items() for part in pair], pickle.SETITEMS)
        elif isinstance(value, Call):
            if value.appended:
                code = pickle.ADDITEMS if value.maker == SET else pickle.APPENDS
                self._group(value.appended, code)
            self._fill(value.items)
            if value.state is not None:
                self._save(value.state)
                self._out += pickle.BUILD
            if value.setter:
                self._save(value.setter)
                self._out += pickle.POP

    def _group(self, items: tuple[Any, ...] | list[Any], code: bytes) -> None:
        self._out += pickle.MARK
        for item in items:
            self._save(item)
        self._out += code


def _string(value: str) -> bytes:
    encoded = value.encode("utf-8", "surrogatepass")
    return pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded


def _number(value: float) -> bytes:
    if isinstance(value, float):
        return pickle.BINFLOAT + struct.pack(">d", value)
    if -(1 << 31) <= value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    digits = value.to_bytes(max(value, ~value).bit_length() // 8 + 1, "little", signed=True)
    if len(digits) < 256:
        return pickle.LONG1 + bytes([len(digits)]) + digits
    return pickle.LONG4 + struct.pack("<i", len(digits)) + digits
