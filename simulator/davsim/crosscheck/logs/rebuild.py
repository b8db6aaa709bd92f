"""A logged call's arguments, from its op's parameters and its `LogForm`."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from typing import Any

from davsim.files.logs.record import LoggedCall
from davsim.files.logs.values import (
    NULL,
    UNNAMED_DTYPE,
    UNNAMED_DTYPES,
    LoggedTensor,
    added_attribute,
    added_tensor,
    named_values,
    tensors_in,
)
from davsim.model import Descriptor, InputError, item_name, listed, name_key
from davsim.runtime import Call, KernelOp, MissingPlugin, Op, op_names

from ..names import op_named


@dataclass
class LoggedArguments:
    """A call as the log gives it, with what had to be assumed."""

    op: Op
    tensors: dict[str, Descriptor] = field(default_factory=dict)
    null_items: list[str] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    pointers: dict[str, str] = field(default_factory=dict)
    assumptions: list[str] = field(default_factory=list)
    inferred: list[str] = field(default_factory=list)
    """The attributes that the log lacks, and that follow from the tensors if the call is right."""
    unnamed: list[str] = field(default_factory=list)
    """The dtype attributes for which the log has no name."""

    def add(self, name: str, tensor: LoggedTensor | None) -> None:
        if tensor:
            self.tensors[name], self.pointers[name] = tensor

    def add_item(self, name: str, tensor: LoggedTensor | None) -> None:
        if tensor is None:
            self.null_items.append(name)
        self.add(name, tensor)

    @property
    def call(self) -> Call:
        """The call, with the attributes as they were printed."""
        return Call(self.op.name, self.tensors, self.attrs, tuple(self.null_items))

    @property
    def values(self) -> Mapping[str, Any]:
        """The attributes, each as a value of its own type."""
        return _parsed(self.op, tuple(self.attrs.items()))

    def having(self, attribute: str, value: object) -> "LoggedArguments":
        return replace(self, attrs={**self.attrs, attribute: value})

    def addresses(self) -> dict[str, int]:
        """Addresses for the tensors that begin at one byte, as in a copy onto itself."""
        if len(set(self.pointers.values())) == len(self.pointers):
            return {}
        counts = Counter(self.pointers.values())
        shared = [pointer for pointer, count in counts.items() if count > 1]
        return {
            name: (shared.index(pointer) << 64) - self.tensors[name].byte_offset
            for name, pointer in self.pointers.items()
            if pointer in shared and pointer.startswith("0x")
        }


@lru_cache(maxsize=256)
def _parsed(op: Op, attrs: tuple[tuple[str, Any], ...]) -> Mapping[str, Any]:
    return op.bind({}, dict(attrs)).attrs


@lru_cache(maxsize=4096)
def ops_called(name: str) -> tuple[Op | MissingPlugin, ...]:
    """The ops that a log may mean by a name: an entry's, or that of a generated entry's kernel."""
    every = [op_named(each) for each in op_names()] if not name.startswith("aclnn") else []
    if generated := [op for op in every if isinstance(op, Op) and op.log_form.kernel == name]:
        return tuple(generated)
    op = op_named(name) or op_named(f"aclnn{name}")
    return () if op is None or isinstance(op, KernelOp) else (op,)


@lru_cache(maxsize=4096)
def steps_of(name: str) -> Collection[str] | None:
    """What the reader is to keep of a call: see `StepsOf`."""
    ops = [op for op in ops_called(name) if isinstance(op, Op)]
    return [op.log_form.step for op in ops if op.log_form.step] if ops else None


def check_given(given: Mapping[str, object]) -> None:
    """Refuse a name that no log could lack."""
    ops = [op for name in op_names() if isinstance(op := op_named(name), Op)] if given else []
    lacking = {name for op in ops for name in _may_be_given(op)}
    for name in given:
        if name_key(name) not in map(name_key, lacking):
            raise InputError(f"--given takes {listed(sorted(lacking), 20)}, not {name!r:.80}")


@cache
def _may_be_given(op: Op) -> list[str]:
    return [
        name
        for name, each in op.attributes.items()
        if name in op.log_form.unlogged or each.kind == "dtype" or not each.in_aclnn
    ]


def read_arguments(
    logged: LoggedCall, ops: list[Op], given: Mapping[str, object]
) -> LoggedArguments:
    """Rebuild a call. Raises `InputError` with the reason if the log does not have it whole."""
    if logged.damage:
        raise InputError(logged.damage)
    if logged.added and not logged.pieces:
        reading = _from_added(logged, ops)
    else:
        reading = _from_lists(logged, ops[0])
    _complete(reading, logged, {name_key(name): value for name, value in given.items()})
    return reading


def _from_lists(logged: LoggedCall, op: Op) -> LoggedArguments:
    if not (logged.entered or logged.pieces or logged.lists_ended or logged.returned):
        raise InputError("the log has no arguments for it")
    if not logged.entered:
        raise InputError("its first lines are not in the log")
    if logged.lists_ended < 2:
        raise InputError("its arguments do not end in the log")
    values = named_values(logged.pieces)
    parameters = {each.name: each for each in op.parameters if each.in_aclnn}
    if unknown := [name for name in values if name not in parameters]:
        raise InputError(f"it lists {listed(unknown)}, which {op.name} does not take")
    present = values.keys() | op.log_form.unlogged.keys()
    if missing := [name for name in parameters if name not in present]:
        raise InputError(f"its arguments lack {listed(missing)}")
    reading = LoggedArguments(op)
    for name, text in values.items():
        if name in op.attributes:
            reading.attrs[name] = None if text == NULL else text
        if name in op.attributes or text == NULL:
            continue
        tensors = tensors_in(text)
        if parameters[name].kind.endswith("list"):
            for place, tensor in enumerate(tensors):
                reading.add_item(item_name(name, place), tensor)
        elif len(tensors) == 1:
            reading.add(name, tensors[0])
        else:
            raise InputError(f"{name} is {len(tensors)} tensors, and must be one")
    return reading


def _from_added(logged: LoggedCall, ops: list[Op]) -> LoggedArguments:
    """Several entries may share one kernel. Take the first that can pass these attributes."""
    values = [added_attribute(text) for text in _added(logged, "Attr")]
    fitting = [op for op in ops if _can_pass(op.log_form.kernel_attributes, values)]
    if not fitting:
        raise InputError(f"no modelled entry passes its attributes [{listed(values, 10)}]")
    op = fitting[0]
    pairs = zip(op.log_form.kernel_attributes, values, strict=True)
    reading = LoggedArguments(
        op, attrs={name: text for name, text in pairs if isinstance(name, str)}
    )
    for kind, names in (("Input", op.inputs), ("Output", op.outputs)):
        texts = _added(logged, kind)
        if len(texts) != len(names):
            raise InputError(f"it has {len(texts)} Add{kind} lines, and needs {len(names)}")
        for name, text in zip(names, texts, strict=True):
            reading.add(name, added_tensor(text))
    reading.assumptions.append("each storage holds its view: the log has no storage shapes")
    if len(fitting) > 1:
        entries = " from ".join(each.name for each in fitting)
        reading.assumptions.append(f"the entry is {op.name}: the log does not tell {entries}")
    return reading


def _added(logged: LoggedCall, kind: str) -> list[str]:
    numbers = sorted(number for each, number in logged.added if each == kind)
    if numbers != list(range(len(numbers))):
        raise InputError(f"some of its Add{kind} lines are lost")
    return [logged.added[kind, number] for number in numbers]


def _can_pass(places: Sequence[str | int], values: Sequence[str]) -> bool:
    pairs = zip(places, values, strict=False)
    fixed_agree = all(isinstance(place, str) or str(place) == text for place, text in pairs)
    return len(places) == len(values) and fixed_agree


def _complete(reading: LoggedArguments, logged: LoggedCall, given: Mapping[str, object]) -> None:
    """Fill in the attributes that the list lacks: from an inner step, the user, or the tensors."""
    op, attrs = reading.op, reading.attrs
    for name in _may_be_given(op):
        if name in attrs and attrs[name] != UNNAMED_DTYPE:
            continue
        if (shown := _in_step(logged, op, name)) is not None:
            attrs[name] = shown
        elif name_key(name) in given:
            attrs[name] = given[name_key(name)]
        elif name in attrs:
            attrs[name] = UNNAMED_DTYPES[0]
            reading.unnamed.append(name)
            reading.assumptions.append(f"{name} is {attrs[name]}: the log says {UNNAMED_DTYPE}")
        elif name in op.log_form.unlogged:
            reading.inferred.append(name)
    for name in reading.inferred:
        attrs[name] = op.log_form.unlogged[name](reading.call)
        reading.assumptions.append(
            f"{name} is {attrs[name]}: it is not logged; --given {name}=VALUE sets it"
        )


def _in_step(logged: LoggedCall, op: Op, name: str) -> str | None:
    if name not in op.log_form.unlogged:
        return None
    try:
        return named_values(logged.steps.get(op.log_form.step or "", [])).get(name)
    except InputError:  # Then it is inferred, and marked so.
        return None
