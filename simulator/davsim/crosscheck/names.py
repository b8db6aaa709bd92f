"""Which op or kernel of the model a name in a dump means, and which number its call has."""

import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import PurePath
from typing import NamedTuple

from davsim.files import DumpedCall
from davsim.model import name_key, natural_key
from davsim.runtime import KernelOp, MissingPlugin, Op, find_op, op_names

_DECORATION = re.compile(r"^te_|(AiCore)?(_[0-9a-f]{16,}.*)?$")


def plain_name(dumped: str) -> str:
    """`ViewCopy` for `ViewCopyAiCore`, and for a binary's `ViewCopy_<hash>_high_performance`."""
    return _DECORATION.sub("", dumped)


def names_kernel(dumped: str | None, kernel: str) -> bool:
    """Whether a dump's name can mean this kernel: `PadV3AiCore` is a Pad."""
    name = name_key(plain_name(dumped or kernel))
    return any(each.endswith(name_key(kernel)) for each in (name, re.sub(r"v\d$", "", name)))


@lru_cache(maxsize=4096)
def op_named(dumped: str | None) -> Op | MissingPlugin | None:
    """The op that a dump's name means, or why its plugin does not load. None if not modelled."""
    key = name_key(plain_name(dumped or ""))
    name = next((name for name in op_names() if name_key(name) == key), None)
    try:
        return None if name is None else find_op(name)
    except MissingPlugin as error:
        return error


def op_of(dumped: DumpedCall) -> str:
    """The name by which a dumped call is paired: that of its op, where that is modelled."""
    op = op_named(dumped.name)
    return op.name if isinstance(op, Op) else plain_name(dumped.name or "")


def kernel_op_like(dumped: str) -> KernelOp | None:
    """The kernel op that a binary's name resembles."""
    alike = (op_named(name) for name in op_names() if names_kernel(dumped, name))
    return next((each for each in alike if isinstance(each, KernelOp)), None)


class CallId(NamedTuple):
    """What tells a dumped call from all others. A replayed graph repeats the label."""

    label: str
    time: int

    @classmethod
    def of(cls, dumped: DumpedCall) -> "CallId":
        return cls(dumped.label, dumped.time)


def modelled_calls(dumped: DumpedCall) -> list[DumpedCall]:
    """The calls that get a number: a modelled call itself, or else its modelled kernels.

    A kernel that `--op` may name counts too, so that no flag changes a number.
    """
    op = op_named(dumped.name)
    if dumped.is_aclnn and (op is None or isinstance(op, KernelOp)):
        return [each for kernel in dumped.kernels for each in modelled_calls(kernel)]
    may_be_named = dumped.name is None or dumped.origin.after_fault
    if op is not None or (dumped.files and may_be_named):
        return [dumped]
    return []


def number_calls(ids: Iterable[CallId]) -> dict[CallId, int]:
    """Number modelled calls from 0: device by device, and on each device in time."""

    def place(call: CallId) -> tuple[object, ...]:
        path = PurePath(call.label)
        return natural_key(str(path.parent)), call.time, natural_key(path.name)

    return {call: number for number, call in enumerate(sorted(set(ids), key=place))}


def numbers_in(dump: Iterable[DumpedCall]) -> dict[CallId, int]:
    """The number of each modelled call of a dump, as every command prints and takes it."""
    return number_calls(CallId.of(each) for call in dump for each in modelled_calls(call))
