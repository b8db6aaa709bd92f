"""Finds, for each tensor of an ACTUAL, the expected tensor that it goes with."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from davsim.compare import TensorComparison, not_compared
from davsim.crosscheck.history import History
from davsim.files import StoredTensor, open_file, split_spec
from davsim.model import InputError, listed, tensor_named
from davsim.trace import is_trace

from .compare_dump import pair_with_dump
from .references import tensors_in
from .sides import Match, Reference, Remarks

_ARGUMENT = re.compile(r"\.((?:in|out)put\.\d+)\b")


class Actual(NamedTuple):
    """One ACTUAL argument: `[PARTNER=]PATH[:NAME]`."""

    partner: str | None
    path: Path
    name: str | None

    @classmethod
    def parse(cls, spec: str | Path) -> "Actual":
        path, name = split_spec(spec)
        partner, equals, rest = str(spec).partition("=")
        if equals and not os.path.exists(path):  # noqa: PTH110 (it takes a name that is too long)
            return cls(partner, *split_spec(rest))
        return cls(None, path, name)


Paired = Iterable[Match | TensorComparison]
"""A `TensorComparison` is a verdict that the pairing itself has reached."""


def pair_up(reference: Reference, actual: Actual, remarks: Remarks) -> Paired:
    """By the first of `PAIRINGS` that applies. The last one always does."""
    attempts = (pairing(reference, actual, remarks) for pairing in PAIRINGS)
    return next(paired for paired in attempts if paired is not None)


def _with_trace(reference: Reference, actual: Actual, remarks: Remarks) -> Paired | None:
    if not is_trace(actual.path):
        return None
    other = History(actual.path)
    if name := actual.partner or actual.name:
        found = other.expected(other.find(actual.name or name))
        return [Match(reference.expected(name, None), found)]
    if reference.history is None:
        raise InputError(f"say which tensor of {actual.path} is meant: NAME={actual.path}:NAME")
    return _call_by_call(reference.history, other, remarks)


def _call_by_call(ours: History, theirs: History, remarks: Remarks) -> Paired:
    """The nth call of each op goes with the other trace's nth call of that op."""
    waiting = list(theirs.trace.calls)
    tensors = {(t.call.index, t.name, t.is_output): t for t in theirs.tensors}
    partners = {}
    for call in ours.trace.calls:
        if twin := next((c for c in waiting if c.record.op == call.record.op), None):
            partners[call.index] = twin
            waiting.remove(twin)
    if waiting:
        remarks.leave_open(f"{len(waiting)} calls of {theirs.trace.path} have no partner")
    if alone := len(ours.trace.calls) - len(partners):
        remarks.leave_open(f"{alone} calls of {ours.trace.path} have no partner")
    for tensor in ours.tensors:
        if (twin := partners.get(tensor.call.index)) is None:
            continue
        other = tensors.get((twin.index, tensor.name, tensor.is_output))
        if not tensor.is_output:
            if (
                other
                and tensor.call.result
                and twin.result
                and other.state.sha256 != tensor.state.sha256
            ):
                remarks.warnings.append(f"the input {tensor.label} differs too")
        elif bool(tensor.call.result) != bool(twin.result):
            note = f"its call ran only in the {'actual' if twin.result else 'expected'} trace"
            yield TensorComparison(name=tensor.label, verdict="different", notes=(note,))
        elif not twin.result:
            yield not_compared(tensor.label, "its call ran in neither trace")
        elif other:
            yield Match(ours.expected(tensor), theirs.expected(other))


def _with_own_pairing(reference: Reference, actual: Actual, remarks: Remarks) -> Paired | None:
    if reference.pair is None or actual.partner or actual.name:
        return None
    return reference.pair(actual.path, remarks)


def _with_dump(reference: Reference, actual: Actual, remarks: Remarks) -> Paired | None:
    if reference.history is None or actual.partner or actual.name:
        return None
    return pair_with_dump(reference.history, actual.path, remarks)


def _with_files(reference: Reference, actual: Actual, remarks: Remarks) -> Paired:
    tensors = tensors_in(actual.path, remarks)
    if actual.name is not None:
        if actual.path.is_dir():
            tensors = {actual.name: tensors[tensor_named(actual.name, tensors, actual.path)]}
        else:
            tensors = {actual.name: open_file(actual.path).tensor(actual.name)}
    if actual.partner is not None:
        stored = _the_one(reference, actual.partner, tensors, actual.path)
        return [Match(reference.expected(actual.partner, stored), stored)]
    if by_name := list(_by_name(reference, tensors)):
        _note_spare(reference, tensors, {id(stored) for _, stored in by_name}, remarks)
        return (Match(reference.expected(name, stored), stored) for name, stored in by_name)
    if len(tensors) > 1 and len(reference.sizes) == 1:
        (name,) = reference.sizes
        stored = _the_one(reference, name, tensors, actual.path)
        return [Match(reference.expected(name, stored), stored)]
    if len(tensors) > 1:
        raise InputError(
            f"no tensor of {actual.path} ({listed(tensors)}) has the name of one in "
            f"{reference.path} ({listed(reference.sizes)}); pair them with NAME=FILE:NAME"
        )
    (stored,) = tensors.values()
    return [Match(reference.expected(_by_size(reference, stored), stored), stored)]


def _note_spare(
    reference: Reference, tensors: dict[str, StoredTensor], paired: set[int], remarks: Remarks
) -> None:
    """An actual output with no partner leaves the verdict open; any other tensor is only named."""
    if spare := [name for name, stored in tensors.items() if id(stored) not in paired]:
        remarks.warnings.append(f"{reference.path} has no partner for {listed(spare)}")
        remarks.incomplete |= bool(reference.inputs) and any(
            tensors[name].role == "output" for name in spare
        )


def _the_one(
    reference: Reference, partner: str, tensors: dict[str, StoredTensor], path: Path
) -> StoredTensor:
    """The tensor of a file that `NAME=FILE` means."""
    size = reference.expected(partner, None).descriptor.nbytes if len(tensors) > 1 else 0
    outputs = [tensor for tensor in tensors.values() if tensor.role == "output"]
    for among in (
        list(tensors.values()),
        [tensor for name, tensor in tensors.items() if _key(name) in _keys(partner)],
        outputs,
        [tensor for tensor in outputs if tensor.size == size],
    ):
        if len(among) == 1:
            return among[0]
    raise InputError(f"{path} holds {listed(tensors)}; pick one with {partner}={path}:NAME")


def _key(name: str) -> str:
    return "".join(char for char in name.casefold() if char not in "_- ").replace(":", ".")


def _keys(name: str) -> list[str]:
    """A name, that without its folder, and the `output.0` in a file that msaccucmp converted."""
    return list(map(_key, (name, name.rpartition("/")[2], *_ARGUMENT.findall(name))))


def _by_name(
    reference: Reference, tensors: dict[str, StoredTensor]
) -> Iterator[tuple[str, StoredTensor]]:
    names = {_key(name): name for name in reference.sizes}
    for name, stored in tensors.items():
        if name in reference.sizes:
            yield name, stored
        elif found := next(filter(None, map(names.get, _keys(name))), None):
            yield found, stored


def _by_size(reference: Reference, stored: StoredTensor) -> str:
    """The partner of a file that names none: the only tensor of about its size."""
    sizes, size = reference.sizes, stored.size
    if not sizes:
        raise InputError(f"{reference.path} holds no outputs: none of its calls ran")
    if len(stored.shape or ()) > 1 and len(sizes) > 1 and reference.history:
        tensors = (reference.expected(name, None) for name in sizes)
        alike = [t.name for t in tensors if stored.element_shape == t.descriptor.shape]
        sizes = {name: sizes[name] for name in alike} or sizes
    exact = [name for name, own in sizes.items() if own == size]
    similar = [name for name, own in sizes.items() if max(own, size) <= 2.5 * min(own, size)]
    if len(near := exact or similar or list(sizes)) == 1:
        return near[0]
    raise InputError(
        f"{stored.label} could be any of {listed(near)}; say which with NAME={stored.path}"
    )


PAIRINGS: list[Callable[[Reference, Actual, Remarks], Paired | None]] = [
    _with_trace,
    _with_own_pairing,
    _with_dump,
    _with_files,
]
"""The ways to pair an ACTUAL with the expected tensors. Each gives None where it does not apply."""
