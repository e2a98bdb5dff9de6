"""Reads a pickle into inert records.

Python's own unpickler, even with `find_class` overridden, allocates whatever sizes a damaged file
claims. And records, unlike stand-in objects, can be written out again unchanged.
"""

from __future__ import annotations

import pickletools
import warnings
from typing import Any

from reshard.errors import RefusedError
from reshard.formats.keyed.parsing import expect, text
from reshard.formats.pytorch.pickled import ALLOWED, Call, Name, Stored

_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}


def unpickle(data: bytes, path: str) -> Any:
    """Call it under `parsing`."""
    machine = _Machine(path)
    # Damage can look like an old text opcode, whose decoder warns.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for opcode, argument, _ in pickletools.genops(data):
            machine.step(opcode.name, argument)
    (result,) = machine.stack
    return result


class _Machine:
    def __init__(self, path: str) -> None:
        self.stack: list[Any] = []
        self._path = path
        self._outer: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def step(self, code: str, argument: Any) -> None:
        stack = self.stack
        if code == "MEMOIZE":
            self._memo[len(self._memo)] = stack[-1]
        elif code in ("BINPUT", "LONG_BINPUT"):
            self._memo[argument] = stack[-1]
        elif code in ("BINGET", "LONG_BINGET"):
            stack.append(self._memo[argument])
        elif code in _LITERALS:
            stack.append(argument)
        elif code == "MARK":
            self._outer.append(stack)
            self.stack = []
        elif code in ("SETITEM", "SETITEMS"):
            self._set_items(self._pop(2) if code == "SETITEM" else self._marked())
        elif code in ("APPEND", "APPENDS"):
            items = self._pop(1) if code == "APPEND" else self._marked()
            expect(self.stack[-1], list).extend(items)
        elif code == "ADDITEMS":
            items = self._marked()
            expect(expect(self.stack[-1], Call).arguments[0], list).extend(items)
        elif code == "BUILD":
            state = stack.pop()
            expect(stack[-1], Call).state = state
        elif code not in ("PROTO", "FRAME", "STOP"):
            value = self._make(code, argument)
            self.stack.append(value)

    def _make(self, code: str, argument: Any) -> Any:
        if code in _CONSTANTS:
            return _CONSTANTS[code]
        if code in _TUPLE_SIZES:
            return tuple(self._pop(_TUPLE_SIZES[code]))
        match code:
            case "TUPLE":
                return tuple(self._marked())
            case "EMPTY_DICT":
                return {}
            case "EMPTY_LIST":
                return []
            case "EMPTY_SET":
                return Call(Name("builtins", "set"), ([],))
            case "REDUCE" | "NEWOBJ":
                maker, arguments = self._pop(2)
                return Call(expect(maker, Name), expect(arguments, tuple), new=code == "NEWOBJ")
            case "GLOBAL":
                return self._allowed(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return self._allowed(*self._pop(2))
            case "BINPERSID":
                return Stored(self.stack.pop())
        raise ValueError(f"its pickle has the unexpected instruction {code}")

    def _allowed(self, module: object, name: object) -> Name:
        found = Name(text(module), text(name))
        if found not in ALLOWED:
            raise RefusedError(
                f"{self._path} names {f'{module}.{name}'[:200]!r}, which is not on the allow-list: "
                "loading it could run code. Save only tensors and plain containers, as "
                "model.state_dict() has them."
            )
        return found

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        items, self.stack = self.stack, self._outer.pop()
        return items

    def _set_items(self, items: list[Any]) -> None:
        target = self.stack[-1]
        entries = target.items if isinstance(target, Call) else expect(target, dict)
        for key, value in zip(items[::2], items[1::2], strict=True):
            # Hashing tuples of tuples can take exponential time, or overflow the C stack.
            if isinstance(key, tuple) and any(isinstance(part, tuple) for part in key):
                raise TypeError("it has a dictionary key of nested tuples")
            entries[key] = value
