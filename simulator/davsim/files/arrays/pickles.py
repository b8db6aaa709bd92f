"""Reads a pickle as plain data. A global is only a name: nothing is imported or called."""

import pickletools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from davsim.model import InputError

_MAX_OPCODES = 20_000_000
_MAX_KEY_PARTS = 8
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BINSTRING", "SHORT_BINSTRING"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS: dict[str, Callable[[], object]] = {
    "NONE": lambda: None,
    "NEWTRUE": lambda: True,
    "NEWFALSE": lambda: False,
    "EMPTY_TUPLE": tuple,
    "EMPTY_LIST": list,
    "EMPTY_SET": list,
    "EMPTY_DICT": dict,
    "LONG": object,  # An integer this long is of no use, and Python refuses to print it.
    "LONG4": object,
}
_OPERANDS = {
    **dict.fromkeys(("TUPLE1", "APPEND", "BUILD", "POP", "BINPERSID"), 1),
    **dict.fromkeys(("TUPLE2", "SETITEM", "REDUCE", "NEWOBJ", "STACK_GLOBAL"), 2),
    **dict.fromkeys(("TUPLE3", "NEWOBJ_EX"), 3),
}
"""How many items an opcode takes off the stack, where no mark tells."""


@dataclass(frozen=True)
class Global:
    """The name of a class, a function or a constant."""

    name: str


@dataclass(eq=False, repr=False)
class PickledCall:
    """An object, as the call that would make it. A persistent id is a call of `persistent_id`."""

    function: str
    arguments: tuple[Any, ...]
    items: dict[Any, Any] = field(default_factory=dict)
    """What is put into it afterwards, as into a list or a dict."""
    states: list[Any] = field(default_factory=list)
    """Its keyword arguments and its attributes."""

    def parts(self) -> Iterator[tuple[object, Any]]:
        """Everything that the object holds, each with its name or its position."""
        yield from enumerate(self.arguments)
        yield from self.items.items()
        for state in self.states:
            if isinstance(state, dict):
                yield from state.items()
            else:
                yield "state", state


def parse(data: bytes) -> Any:
    """The pickled value, as lists, tuples, dicts, literals, `Global`s and `PickledCall`s."""
    machine = _Machine()
    try:
        for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
            if count > _MAX_OPCODES:
                raise InputError(f"the pickle has more than {_MAX_OPCODES:,} opcodes")
            machine.step(opcode.name, argument)
        return machine.stack.pop()
    except InputError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, DeprecationWarning):
        raise InputError("the pickle in it is damaged") from None


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}

    def step(self, opcode: str, argument: Any) -> None:
        push = self.stack.append
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if opcode in _LITERALS:
                push(argument)
            case _ if opcode in _CONSTANTS:
                push(_CONSTANTS[opcode]())
            case "MARK":
                self.marks.append(len(self.stack))
            case "POP" | "POP_MARK":
                self._take(opcode)
            case "BINPUT" | "LONG_BINPUT":
                self.memo[argument] = self.stack[-1]
            case "MEMOIZE":
                self.memo[len(self.memo)] = self.stack[-1]
            case "BINGET" | "LONG_BINGET":
                push(self.memo[argument])
            case "GLOBAL":
                push(Global(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                push(Global(".".join(self._take(opcode))))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3" | "FROZENSET":
                push(tuple(self._take(opcode)))
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._take(opcode)
                _append(self.stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._take(opcode)
                _set_items(self.stack[-1], items)
            case "BUILD":
                states = self._take(opcode)
                if isinstance(self.stack[-1], PickledCall):
                    self.stack[-1].states += states
            case "BINPERSID":
                push(_called(Global("persistent_id"), *self._take(opcode)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                push(_called(*self._take(opcode)))
            case _:
                raise InputError(
                    f"its pickle uses {opcode}, which torch.save does not write by default; "
                    "save it again with torch.save(torch.load(FILE), FILE)"
                )

    def _take(self, opcode: str) -> list[Any]:
        start = len(self.stack) - _OPERANDS[opcode] if opcode in _OPERANDS else self.marks.pop()
        if start < 0:
            raise IndexError(start)
        items = self.stack[start:]
        del self.stack[start:]
        return items


def _called(callee: Global | PickledCall, arguments: object, *keywords: object) -> object:
    if not isinstance(arguments, tuple):
        raise TypeError(callee)
    function = callee.name if isinstance(callee, Global) else callee.function
    is_empty_dict = function == "collections.OrderedDict" and not arguments
    if is_empty_dict or function == "collections.defaultdict":
        return {}
    return PickledCall(function, arguments, states=list(keywords))


def _append(target: Any, items: list[Any]) -> None:
    if isinstance(target, PickledCall):
        target.items.update(enumerate(items, len(target.items)))
    else:
        target.extend(items)


def _set_items(target: Any, keys_and_values: list[Any]) -> None:
    items = target.items if isinstance(target, PickledCall) else target
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        items.update({_key(key, len(items)): value})


def _key(key: object, position: int) -> object:
    """A key that can name a tensor: itself if it is plain, or else its position in the dict.

    Hashing a tuple that shares its parts can take for ever, so only short, flat ones are plain.
    """
    parts = key if isinstance(key, tuple) else (key,)
    is_short = len(parts) <= _MAX_KEY_PARTS
    if is_short and all(isinstance(part, str | int | float | None) for part in parts):
        return key
    return f"#{position}"
