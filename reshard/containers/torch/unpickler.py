"""Reads a pickle into inert records.

Python's own unpickler, even with `find_class` overridden, allocates whatever sizes a damaged file
claims. And records, unlike stand-in objects, can be written out again unchanged.
"""

from __future__ import annotations

import pickletools
import warnings
from typing import Any

from reshard.containers.parsing import expect, text
from reshard.containers.torch.pickled import SET, Call, Name, Stored

_LITERALS = {
    *("INT", "LONG", "BININT", "BININT1", "BININT2", "LONG1", "LONG4", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_MOST_KEY_PARTS = 1000


def unpickle(data: bytes) -> Any:
    """Returns the records that a pickle describes. Call it under `parsing`."""
    machine = _Machine()
    # Damage can look like an old text opcode, whose decoder warns.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for opcode, argument, _ in pickletools.genops(data):
            machine.step(opcode.name, argument)
    (result,) = machine.stack
    return result


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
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
        elif code in ("APPEND", "APPENDS", "ADDITEMS"):
            items = self._pop(1) if code == "APPEND" else self._marked()
            target = self.stack[-1]
            (target.appended if isinstance(target, Call) else expect(target, list)).extend(items)
        elif code == "POP":
            self._discard(stack.pop())
        elif code == "POP_MARK":
            self._marked()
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
            case "BYTEARRAY8":
                return bytearray(argument)
            case "EMPTY_SET":
                return Call(SET)
            case "FROZENSET":
                return Call(Name("builtins", "frozenset"), (self._marked(),))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                keywords = expect(self.stack.pop(), dict) if code == "NEWOBJ_EX" else None
                maker, arguments = self._pop(2)
                maker = maker if isinstance(maker, Call) else expect(maker, Name)
                new = code != "REDUCE"
                return Call(maker, expect(arguments, tuple), new=new, keywords=keywords)
            case "GLOBAL":
                return _name(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return _name(*self._pop(2))
            case "BINPERSID":
                return Stored(self.stack.pop())
        raise ValueError(f"its pickle has the unexpected instruction {code}")

    def _discard(self, value: object) -> None:
        """Drops a value. A call whose result is dropped has set its first argument's state."""
        owner = self.stack[-1] if self.stack else None
        if isinstance(value, Call) and isinstance(owner, Call) and value.arguments[:1] == (owner,):
            owner.setter = value

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _marked(self) -> list[Any]:
        items, self.stack = self.stack, self._outer.pop()
        return items

    def _set_items(self, items: list[Any]) -> None:
        target = self.stack[-1]
        entries = target.items if isinstance(target, Call) else expect(target, dict)
        for key, value in zip(items[::2], items[1::2], strict=True):
            if isinstance(key, tuple):
                _require_small(key)
            entries[key] = value


def _name(module: object, name: object) -> Name:
    found = Name(text(module), text(name))
    if "\n" in found.module + found.name:
        raise ValueError("it has a line break in the name of a class")
    return found


def _require_small(key: tuple[Any, ...]) -> None:
    """Raises for a key whose hashing could take exponential time, or overflow the C stack."""
    pending = [key]
    for _ in range(_MOST_KEY_PARTS):
        pending += [part for part in pending.pop() if isinstance(part, tuple)]
        if not pending:
            return
    raise TypeError(f"it has a dictionary key of over {_MOST_KEY_PARTS} tuples")
