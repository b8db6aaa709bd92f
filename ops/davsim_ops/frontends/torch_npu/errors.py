"""Errors as `torch_npu` raises them: a `RuntimeError` whose text ends in a code."""

import sys
import warnings
from enum import Enum
from types import FrameType

from davsim import Fault, NotModelled, Refused

_NOT_THE_USER = ("torch", "torch_npu", "davsim_ops")


class Code(Enum):
    PARAMETER = "OPS invalid parameter: ERR01001"
    VALUE = "OPS invalid value: ERR01003"
    UNSUPPORTED = "OPS feature not supported: ERR01007"
    ACLNN = "PTA call acl api failed: ERR00100"

    def ending(self, message: str) -> str:
        return f"{message}\n[ERROR] {self.value}"


def require(holds: object, message: str, code: Code = Code.PARAMETER) -> None:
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
    """So that `hasattr` says no, and a script that goes ahead learns why."""


def not_modelled(what: str, kind: type[NotModelledError] = NotModelledError) -> NotModelledError:
    return kind(Code.UNSUPPORTED.ending(f"not modelled by davsim: {what}"))


class PackingWarning(UserWarning):
    """Packed 4-bit values are handled in a way that gives, or can give, the wrong ones."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line of the user's script, however deep the dispatcher has gone."""
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
