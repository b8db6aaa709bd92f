"""Errors as `torch_npu` raises them: a `RuntimeError` whose text ends in a code."""

import sys
import warnings
from dataclasses import dataclass
from enum import Enum
from pathlib import Path
from types import FrameType
from typing import NoReturn

from davsim import Fault, NotModelled, Refused

_NOT_THE_USER = ("torch", "torch_npu", "davsim_ops", "contextlib")


class Code(Enum):
    """The error codes of `torch_npu`."""

    PARAMETER = "OPS invalid parameter: ERR01001"
    VALUE = "OPS invalid value: ERR01003"
    UNSUPPORTED = "OPS feature not supported: ERR01007"
    ACLNN = "PTA call acl api failed: ERR00100"

    def ending(self, message: str) -> str:
        """Return the message with this code as its last line."""
        return f"{message}\n[ERROR] {self.value}"


def require(holds: object, message: str, code: Code = Code.PARAMETER) -> None:
    """Raise the error that `torch_npu` raises, unless the condition holds."""
    if not holds:
        raise RuntimeError(code.ending(message))


class AclnnError(Refused, RuntimeError):
    """An aclnn op refused the call that `torch_npu` made. It has the `status` and the `rule`."""

    def __str__(self) -> str:
        return Code.ACLNN.ending(self.message)


class FaultError(Fault, RuntimeError):
    """The call has no defined result."""


class NotModelledError(NotModelled, NotImplementedError):
    """davsim lacks the op, or this use of it."""


class MissingAttribute(NotModelledError, AttributeError):
    """An attribute is not modelled. It is an `AttributeError`, so `hasattr` gives False."""


def not_modelled(what: str, kind: type[NotModelledError] = NotModelledError) -> NotModelledError:
    """Return the error that says that davsim does not model `what`."""
    return kind(Code.UNSUPPORTED.ending(f"not modelled by davsim: {what}"))


@dataclass(frozen=True)
class UnmodelledOp:
    """An op that davsim lacks. It can be imported and stored, and it raises when it is called."""

    qualified_name: str

    @classmethod
    def member(cls, owner: str, name: str) -> "UnmodelledOp":
        """Return the op `owner.name`. Private names, which Python's tools probe for, are no ops."""
        if name.startswith("_") and not name.startswith("_npu_"):
            raise not_modelled(f"{owner}.{name}", MissingAttribute)
        return cls(f"{owner}.{name}")

    @property
    def __name__(self) -> str:
        return self.qualified_name.rpartition(".")[2]

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise not_modelled(self.qualified_name)

    def __getattr__(self, overload: str) -> "UnmodelledOp":
        if overload.startswith("__"):  # Asked for while unpickling, before there is a name.
            raise AttributeError(overload)
        return self.member(self.qualified_name, overload)


class PackingWarning(UserWarning):
    """Packed 4-bit values are handled in a way that gives, or can give, the wrong ones."""


def _users_frame() -> tuple[FrameType | None, int]:
    """Return the innermost frame of the user's code, and its stack level for our caller."""
    frame: FrameType | None = sys._getframe(1)
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    return frame, level


def users_line() -> str | None:
    """Return `FILE:LINE` of the user's code that is running. The file has no folder."""
    frame, _ = _users_frame()
    if frame is None:
        return None
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line of the user's script, however deep the dispatcher has gone."""
    _, level = _users_frame()
    warnings.warn(message, category, stacklevel=level)
