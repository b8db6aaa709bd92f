"""CANN's names, and the ways in which people spell them."""

import re
from collections.abc import Collection, Iterable, Mapping
from enum import Enum
from functools import cache
from typing import Any, TypeVar

from .errors import InputError, unknown

_Member = TypeVar("_Member", bound="CannEnum")
_LONGEST_NUMBER = len(str(2**64))
_PREFIXES = re.compile(
    r"^(?:(?:torch_npu|torch|numpy|np|ml_dtypes|en_dtypes|mindspore|format)\.|\w+::|acl_|dt_|format_)+"
)


def _key(spelling: str) -> str:
    return re.sub(r"[-_ ]", "", _PREFIXES.sub("", spelling.strip().lower()))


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
        literal = text in spellings or text.lstrip("-").isdigit()
        member = spellings.get(text if literal else _key(text))
        if not isinstance(member, cls):
            raise unknown(cls.__name__.lower(), spelling, cls.__members__)
        return member


@cache
def _spellings(enum: type[CannEnum]) -> dict[str, CannEnum]:
    by_name = {_key(name): member for member in enum for name in (member.name, *member.aliases)}
    return by_name | {key: member for member in enum for key in (member.name, str(member.number))}


def name_key(name: str) -> str:
    """What is left of a name when letter case and underscores do not matter."""
    return name.casefold().replace("_", "")


def natural_key(name: str) -> tuple[str, str]:
    """A key that sorts the numbers in names by value: layer 2 comes before layer 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(_LONGEST_NUMBER), name), name


def respell(given: Mapping[str, Any], names: Collection[str], kind: str) -> dict[str, Any]:
    """`given` under the proper names. Letter case and underscores do not matter."""
    if all(map(names.__contains__, given)):
        return dict(given)
    proper = {name_key(name): name for name in names}
    respelled: dict[str, Any] = {}
    for key, value in given.items():
        if (name := proper.get(name_key(key.strip()))) is None:
            raise unknown(kind, key, names)
        if name in respelled:
            raise InputError(f"{kind} {name} is given twice")
        respelled[name] = value
    return respelled


def tensor_named(name: str, names: Iterable[str], holder: object) -> str:
    """Which of the tensors in a file or trace a user means. An error names that `holder`."""
    try:
        (proper,) = respell({name: None}, dict.fromkeys(names), "tensor")
    except InputError as error:
        raise InputError(f"{holder}: {error}") from None
    return proper
