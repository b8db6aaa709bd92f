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
    """Strip a kernel's name of the prefix and the suffixes that CANN adds.

    `ViewCopyAiCore` and `ViewCopy_<hash>_high_performance` both give `ViewCopy`.
    """
    return _DECORATION.sub("", dumped)


def names_kernel(dumped: str | None, kernel: str) -> bool:
    """Whether a dump's name can mean this kernel: `PadV3AiCore` is a Pad. No name can mean any."""
    name, wanted = name_key(plain_name(dumped or kernel)), name_key(kernel)
    without_version = re.sub(r"v\d$", "", name)
    return name.endswith(wanted) or without_version.endswith(wanted)


@lru_cache(maxsize=4096)
def op_named(dumped: str | None) -> Op | MissingPlugin | None:
    """Return the op that a dump's name means, or None if it is not modelled.

    If its plugin does not load, the error is returned, and not raised.
    """
    key = name_key(plain_name(dumped or ""))
    name = next((name for name in op_names() if name_key(name) == key), None)
    try:
        return None if name is None else find_op(name)
    except MissingPlugin as error:
        return error


def installed_ops() -> list[Op]:
    """Return every op whose plugin loads."""
    return [op for op in map(op_named, op_names()) if isinstance(op, Op)]


def op_of(dumped: DumpedCall) -> str:
    """Return the name by which a dumped call is paired: its op's, or else its own plain name."""
    op = op_named(dumped.name)
    return op.name if isinstance(op, Op) else plain_name(dumped.name or "")


def kernel_op_like(dumped: str) -> KernelOp | None:
    """Return the kernel op that a binary's name resembles, if there is one."""
    alike = (op_named(name) for name in op_names() if names_kernel(dumped, name))
    return next((each for each in alike if isinstance(each, KernelOp)), None)


class CallId(NamedTuple):
    """Identifies a dumped call. The time is needed because a replayed graph repeats the label."""

    label: str
    time: int

    @classmethod
    def of(cls, dumped: DumpedCall) -> "CallId":
        """Return the id of a dumped call."""
        return cls(dumped.label, dumped.time)


def modelled_calls(dumped: DumpedCall) -> list[DumpedCall]:
    """Return the calls that get a number: a modelled call itself, or else its modelled kernels.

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

    def sort_key(call: CallId) -> tuple[object, ...]:
        path = PurePath(call.label)
        return natural_key(str(path.parent)), call.time, natural_key(path.name)

    return {call: number for number, call in enumerate(sorted(set(ids), key=sort_key))}


def numbers_in(dump: Iterable[DumpedCall]) -> dict[CallId, int]:
    """Return the number of each modelled call of a dump, as every command prints and takes it."""
    return number_calls(CallId.of(each) for call in dump for each in modelled_calls(call))
