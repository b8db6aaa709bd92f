"""CANN's names, and the ways in which people spell them."""

import re
from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from functools import cache
from typing import Any, TypeVar

from .errors import InputError, listed, unknown

_Member = TypeVar("_Member", bound="CannEnum")
_LONGEST_NUMBER = len(str(2**64))
_ITEM = re.compile(r"(.+)\[(\d{1,9})\]", re.ASCII)
_SEPARATORS = re.compile(r"[-_.:\s\[\]]+")
_DOT_NOT_BETWEEN_DIGITS = re.compile(r"(?<!\d)\.|\.(?!\d)")
_PREFIXES = re.compile(
    r"^(?:(?:torch_npu|torch|numpy|np|ml_dtypes|en_dtypes|mindspore|format)\.|\w+::|acl_|dt_|format_)+"
)


def name_key(name: str) -> str:
    """What is left of a name when letter case and separators do not matter.

    `output.0`, `Output0` and `output[0]` have one key. Between two digits a separator counts:
    `w_1_0` is not `w_10`.
    """
    dotted = _SEPARATORS.sub(".", name.casefold())
    return _DOT_NOT_BETWEEN_DIGITS.sub("", dotted)


def _member_key(spelling: str) -> str:
    """`name_key` with no library's prefix, and with `C0_32` the same as `C032`."""
    return name_key(_PREFIXES.sub("", spelling.lower())).replace(".", "")


class CannEnum(str, Enum):
    """A member equals its name as a string, and has CANN's `number` for it."""

    number: int
    aliases: tuple[str, ...]

    def __str__(self) -> str:
        return self._name_

    __repr__ = __str__
    __hash__ = str.__hash__

    @classmethod
    def parse(cls: type[_Member], spelling: object) -> _Member:
        """The member for a name in any case, a NumPy or torch name, a short name or a number."""
        if isinstance(spelling, cls):
            return spelling
        spellings = _spellings(cls)
        text = str(spelling).strip()
        literal = text in spellings or not any(map(str.isalpha, text))
        member = spellings.get(text if literal else _member_key(text))
        if not isinstance(member, cls):
            raise unknown(cls.__name__.lower(), spelling, cls.__members__)
        return member


@cache
def _spellings(enum: type[CannEnum]) -> dict[str, CannEnum]:
    by_name = {
        _member_key(name): member for member in enum for name in (member.name, *member.aliases)
    }
    return by_name | {key: member for member in enum for key in (member.name, str(member.number))}


def natural_key(name: str) -> tuple[str, str]:
    """A key that sorts the numbers in names by value: layer 2 comes before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(_LONGEST_NUMBER), name), name


def item_name(parameter: str, place: int) -> str:
    """The name of one tensor of a list, such as `weight[0]`."""
    return f"{parameter}[{place}]"


def split_item(name: str) -> tuple[str, int | None]:
    """The parameter that a tensor's name belongs to, and its place if that is a list."""
    item = _ITEM.fullmatch(name)
    return (item[1], int(item[2])) if item else (name, None)


def spread_lists(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with each list replaced by its items. An empty list becomes None."""
    spread: dict[str, Any] = {}
    for name, value in arguments.items():
        items = {name: value}
        if isinstance(value, list | tuple):
            items = {item_name(name, at): each for at, each in enumerate(value)} or {name: None}
        repeated = items.keys() & spread.keys()
        if repeated:
            raise InputError(f"{min(repeated)} is given twice")
        spread |= items
    return spread


def respell(given: Mapping[str, Any], names: Collection[str], kind: str) -> dict[str, Any]:
    """`given` under the proper names. Letter case and separators do not matter."""
    respelled: dict[str, Any] = {}
    for spelling, value in given.items():
        name = _proper_name(spelling, names, kind)
        if name in respelled:
            raise InputError(f"{kind} {name} is given twice")
        respelled[name] = value
    return respelled


def tensor_named(name: str, names: Iterable[str], holder: object) -> str:
    """Which of the tensors in a file or trace a user means. An error names that `holder`.

    A list's name stands for its item, if it has only one.
    """
    known = dict.fromkeys(names)
    items = [each for each in known if name_key(split_item(each)[0]) == name_key(name)]
    if len(items) == 1 and name not in known and split_item(items[0])[1] is not None:
        return items[0]
    try:
        return _proper_name(name, known, "tensor")
    except InputError as error:
        raise InputError(f"{holder}: {error}") from None


def _proper_name(spelling: str, names: Collection[str], kind: str) -> str:
    if spelling in names:
        return spelling
    key = name_key(spelling)
    alike = [name for name in names if name_key(name) == key]
    if not alike:
        raise unknown(kind, spelling, names)
    if len(alike) > 1:
        raise InputError(f"{kind} {spelling!r} could be any of {listed(alike)}; spell it exactly")
    return alike[0]
