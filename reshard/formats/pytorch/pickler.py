"""Writes records as a pickle, in the instructions that `weights_only=True` accepts.

Python's own pickler would have to import every name that it writes.
"""

from __future__ import annotations

import pickle
import struct
from typing import Any

from reshard.errors import RefusedError
from reshard.formats.pytorch.pickled import Call, Name, Stored

_CONSTANTS = {None: pickle.NONE, True: pickle.NEWTRUE, False: pickle.NEWFALSE}


class Pickle:
    def __init__(self, value: object) -> None:
        self.references: list[Stored] = []
        self._out = bytearray(pickle.PROTO + b"\x02")
        self._memo: dict[object, bytes] = {}
        try:
            self._save(value)
        except RecursionError:
            raise RefusedError("The checkpoint nests too deeply to be written again.") from None
        self.data = bytes(self._out + pickle.STOP)

    def _save(self, value: Any) -> None:
        # Strings and names go by value, so that the bytes never depend on what Python interned.
        key = value if isinstance(value, str | bytes | Name) else id(value)
        if value is None or isinstance(value, bool):
            self._out += _CONSTANTS[value]
        elif isinstance(value, int | float):
            self._out += _number(value)
        elif key in self._memo:
            self._out += pickle.LONG_BINGET + self._memo[key]
        else:
            self._create(value)
            self._memo[key] = self._memo.get(key) or struct.pack("<I", len(self._memo))
            self._out += pickle.LONG_BINPUT + self._memo[key]
            self._fill(value)

    def _create(self, value: Any) -> None:
        if isinstance(value, str):
            encoded = value.encode("utf-8", "surrogatepass")
            self._out += pickle.BINUNICODE + struct.pack("<I", len(encoded)) + encoded
        elif isinstance(value, bytes):
            self._out += pickle.BINBYTES + struct.pack("<I", len(value)) + value
        elif isinstance(value, Name):
            self._out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
        elif isinstance(value, tuple):
            self._group(value, pickle.TUPLE)
        elif isinstance(value, Call):
            self._save(value.maker)
            self._save(value.arguments)
            self._out += pickle.NEWOBJ if value.new else pickle.REDUCE
        elif isinstance(value, Stored):
            self.references.append(value)
            self._save(value.identity)
            self._out += pickle.BINPERSID
        else:
            self._out += pickle.EMPTY_LIST if isinstance(value, list) else pickle.EMPTY_DICT

    def _fill(self, value: Any) -> None:
        items = value.items if isinstance(value, Call) else value
        if isinstance(items, list) and items:
            self._group(items, pickle.APPENDS)
        elif isinstance(items, dict) and items:
            self._group([part for pair in items.items() for part in pair], pickle.SETITEMS)
        if isinstance(value, Call) and value.state is not None:
            self._save(value.state)
            self._out += pickle.BUILD

    def _group(self, items: tuple[Any, ...] | list[Any], code: bytes) -> None:
        self._out += pickle.MARK
        for item in items:
            self._save(item)
        self._out += code


def _number(value: float) -> bytes:
    if isinstance(value, float):
        return pickle.BINFLOAT + struct.pack(">d", value)
    if -(1 << 31) <= value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    digits = pickle.encode_long(value)
    if len(digits) < 256:
        return pickle.LONG1 + bytes([len(digits)]) + digits
    return pickle.LONG4 + struct.pack("<i", len(digits)) + digits
