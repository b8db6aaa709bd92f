"""Finds a call of a dump by its number, and a tensor by its name."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from davsim.files import DumpedCall, StoredTensor, read_tree
from davsim.model import (
    DavsimError,
    InputError,
    Soc,
    item_name,
    listed,
    respell,
    split_item,
    tensor_named,
)
from davsim.runtime import GIVEN_FIELDS, Op, find_op

from ..history import split_number
from ..launches import ModelRun
from ..names import CallId, installed_ops, modelled_calls, numbers_in, op_named
from ..own_inputs import check_by_own_inputs
from ..rebuilt import Options, RebuiltCall, from_dump
from ..verdict import CheckedCall

_LIST_KINDS = ("input_list", "output_list")


def existing_paths(paths: Path | str | Iterable[Path | str]) -> list[Path]:
    """Return one path or several as a list. Raises `InputError` if one is missing."""
    named = [Path(paths)] if isinstance(paths, str | Path) else [Path(each) for each in paths]
    for path in named:
        if not path.exists():
            raise InputError(f"{path}: No such file or directory")
    return named


def dump_options(soc: Soc | str | None, op: str | None, given: Mapping[str, str] | None) -> Options:
    """Make the options from `--soc`, `--op` and `--given`, with every name checked."""
    return Options(
        soc=None if soc is None else Soc.named(soc),
        op=None if op is None else find_op(op).name,
        given=_respelled(given) if given else {},
    )


def _respelled(given: Mapping[str, str]) -> dict[str, str]:
    """Return the `--given` values under the names that the ops declare. Raises for any other."""
    ops = installed_ops()
    tensors = [name for op in ops for name in op.inputs + op.outputs]
    lists = {each.name for op in ops for each in op.parameters if each.kind in _LIST_KINDS}
    places = {split_item(key.rpartition(".")[0])[1] for key in given}
    tensors += [item_name(name, at) for name in lists for at in places if at is not None]
    keys = [f"{name}.{field}" for name in tensors for field in GIVEN_FIELDS]
    keys += [name for op in ops for name in op.attributes]
    return {key: str(value) for key, value in respell(given, keys, "--given name").items()}


def in_order(dump: Sequence[DumpedCall]) -> list[DumpedCall]:
    """Return the modelled calls of a dump. The index of each is its number."""
    by_id = {CallId.of(each): each for call in dump for each in modelled_calls(call)}
    return [by_id[id] for id in numbers_in(dump)]


class NumberedCall(NamedTuple):
    """One modelled call of a dump."""

    number: int
    dumped: DumpedCall

    def rerun(self, options: Options) -> tuple[RebuiltCall, ModelRun, CheckedCall]:
        """Return the call as `verify` reads it, the model's run of it, and what `verify` finds.

        If the call cannot be rebuilt, `verify` still reports a kernel of it that is wrong, and this
        returns that kernel. Raises `InputError` if there is neither.
        """
        judged = check_by_own_inputs(self.dumped, options)
        for result in judged:
            if result.rebuilt and result.run:
                return result.rebuilt, result.run, result.checked
        reasons = [reason for result in judged for reason in result.checked.obstacles]
        reason = reasons[0] if reasons else f"{self.dumped.name} is not modelled; add --op NAME"
        raise InputError(f"call {self.number} cannot be rebuilt: {reason}")

    def tensor(self, name: str) -> StoredTensor:
        """Find a tensor by its name in the files, such as `output.0`, or by the op's name."""
        tensors = {each.name: each for file in self.dumped.files for each in file.tensors}
        op = op_named(self.dumped.name)
        if isinstance(op, Op):
            with suppress(DavsimError):  # The names in the files still serve.
                tensors = by_parameter(next(from_dump(op, self.dumped, Options()))) | tensors
        return tensors[tensor_named(name, tensors, f"call {self.number}")]


def by_parameter(call: RebuiltCall) -> dict[str, StoredTensor]:
    """Return the dumped tensors by the op's names. One that is read and written is the output."""
    outputs = call.dumped.sides(len(call.op.outputs))[1]
    return call.sources | dict(zip(call.rebuilt.outputs, outputs, strict=False))


def call_in(paths: Sequence[Path], number: int | None) -> NumberedCall:
    """Return the modelled call with this number. A dump of one call needs no number."""
    calls, where = in_order(read_tree(*paths).calls), listed(paths, 3)
    if not calls:
        raise InputError(f"{where} is not a trace, and holds no dumped call of a modelled op")
    if number is None and len(calls) > 1:
        raise InputError(
            f"{where} has {len(calls)} modelled calls: pick one, as inspect numbers them"
        )
    number = number or 0
    if not 0 <= number < len(calls):
        raise InputError(
            f"{where} has no modelled call {number}; it has {len(calls)}, numbered from 0"
        )
    return NumberedCall(number, calls[number])


def named_in(folder: Path, name: str | None) -> tuple[NumberedCall, str]:
    """Return the call that `N:name` means in a dump, and the bare name."""
    number, bare = split_number(name or "")
    try:
        return call_in([folder], number), bare
    except InputError as error:
        raise InputError(f"{error}; a tensor is named N:NAME") from None
