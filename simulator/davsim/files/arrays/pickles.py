"""Reads a pickle as plain data. A global is only a name: nothing is imported or called."""

import pickletools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from davsim.model import InputError

_MAX_OPCODES = 20_000_000
_LITERALS = {
    *("BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINBYTES", "SHORT_BINBYTES"),
}
_CONSTANTS: dict[str, Callable[[], object]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_DICT": dict,
}
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2, "BUILD": 1}
"""How many items an opcode takes off the stack, where no mark tells."""


@dataclass(frozen=True)
class Global:
    name: str


@dataclass(frozen=True, eq=False, repr=False)
class PickledCall:
    """What the pickle asks to have called. A persistent id is a call of `persistent_id`."""

    function: str
    arguments: tuple[Any, ...]


def parse(data: bytes) -> Any:
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if count > _MAX_OPCODES:
                raise InputError(f"the pickle has more than {_MAX_OPCODES:,} opcodes")
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, DeprecationWarning):
        raise InputError("the pickle in it is damaged") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        push, pop = self.stack.append, self.stack.pop
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if opcode in _LITERALS:
                push(argument)
            case _ if opcode in _CONSTANTS:
                push(_CONSTANTS[opcode]())
            case "MARK":
                self.marks.append(len(self.stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = self.stack[-1]
            case "BINGET" | "LONG_BINGET":
                push(self.memo[argument])
            case "GLOBAL":
                push(Global(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                push(Global(".".join([pop(), pop()][::-1])))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                push(tuple(self._take(opcode)))
            case "APPEND" | "APPENDS":
                items = self._take(opcode)
                self.stack[-1].extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._take(opcode)
                # Hashing a tuple that shares its parts can take for ever.
                keys = (key if isinstance(key, str | int) else id(key) for key in items[::2])
                self.stack[-1].update(zip(keys, items[1::2], strict=True))
            case "BUILD":
                self._take(opcode)
            case "BINPERSID":
                push(PickledCall("persistent_id", tuple(pop())))
            case "REDUCE":
                arguments, function = tuple(pop()), pop().name
                push(
                    {}
                    if function == "collections.OrderedDict"
                    else PickledCall(function, arguments)
                )
            case _:
                raise InputError(
                    f"its pickle uses {opcode}, which no tensor needs; davsim runs no pickled "
                    "code, so save only tensors, or lists and dicts of them"
                )

    def _take(self, opcode: str) -> list[Any]:
        start = len(self.stack) - _OPERANDS[opcode] if opcode in _OPERANDS else self.marks.pop()
        if start < 0:
            raise IndexError(start)
        items = self.stack[start:]
        del self.stack[start:]
        return items
