"""Reads a logged call's arguments, by its op's parameters and its `LogForm`."""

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
from davsim.runtime import Call, KernelOp, MissingPlugin, Op

from ..names import installed_ops, op_named


@dataclass
class LoggedArguments:
    """The arguments of a call as the log gives them, with what had to be assumed."""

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
        """Add a tensor. None stands for a null pointer."""
        if tensor:
            self.tensors[name], self.pointers[name] = tensor

    def add_item(self, name: str, tensor: LoggedTensor | None) -> None:
        """Add an item of a tensor list. A null item keeps its place."""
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
        """Return a copy in which one attribute has another value."""
        return replace(self, attrs={**self.attrs, attribute: value})

    def addresses(self) -> dict[str, int]:
        """Make up addresses for the tensors that begin at one byte, as in a copy onto itself."""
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
    """Parse printed attributes into values of their own types."""
    return op.bind({}, dict(attrs)).attrs


@lru_cache(maxsize=4096)
def ops_called(name: str) -> tuple[Op | MissingPlugin, ...]:
    """Return the ops that a name in a log may mean.

    It names an aclnn entry, or a kernel that several generated entries may share.
    """
    if not name.startswith("aclnn"):
        generated = tuple(op for op in installed_ops() if op.log_form.kernel == name)
        if generated:
            return generated
    op = op_named(name) or op_named(f"aclnn{name}")
    if op is None or isinstance(op, KernelOp):
        return ()
    return (op,)


@lru_cache(maxsize=4096)
def steps_of(name: str) -> Collection[str] | None:
    """Return the inner steps of an op that the log reader must keep. None if not modelled."""
    ops = [op for op in ops_called(name) if isinstance(op, Op)]
    return [op.log_form.step for op in ops if op.log_form.step] if ops else None


def check_given(given: Mapping[str, object]) -> None:
    """Raise `InputError` for a `--given` name that is no attribute that a log may lack."""
    if not given:
        return
    lacking = {name for op in installed_ops() for name in _may_be_given(op)}
    for name in given:
        if name_key(name) not in map(name_key, lacking):
            raise InputError(f"--given takes {listed(sorted(lacking), 20)}, not {name!r:.80}")


@cache
def _may_be_given(op: Op) -> list[str]:
    """List the attributes that a log may lack: unlogged ones, dtypes, and davsim's own."""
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
        arguments = _from_added(logged, ops)
    else:
        arguments = _from_lists(logged, ops[0])
    _fill_missing_attributes(
        arguments, logged, {name_key(name): value for name, value in given.items()}
    )
    return arguments


def _from_lists(logged: LoggedCall, op: Op) -> LoggedArguments:
    """Read the arguments from the lists that an aclnn entry logs when it is entered."""
    if not (logged.entered or logged.pieces or logged.lists_ended or logged.returned):
        raise InputError("the log has no arguments for it")
    if not logged.entered:
        raise InputError("its first lines are not in the log")
    if logged.lists_ended < 2:
        raise InputError("its arguments do not end in the log")
    values = named_values(logged.pieces)
    parameters = {each.name: each for each in op.parameters if each.in_aclnn}
    unknown = [name for name in values if name not in parameters]
    if unknown:
        raise InputError(f"it lists {listed(unknown)}, which {op.name} does not take")
    present = values.keys() | op.log_form.unlogged.keys()
    missing = [name for name in parameters if name not in present]
    if missing:
        raise InputError(f"its arguments lack {listed(missing)}")
    arguments = LoggedArguments(op)
    for name, text in values.items():
        if name in op.attributes:
            arguments.attrs[name] = None if text == NULL else text
            continue
        if text == NULL:
            continue
        tensors = tensors_in(text)
        if parameters[name].kind.endswith("list"):
            for place, tensor in enumerate(tensors):
                arguments.add_item(item_name(name, place), tensor)
        elif len(tensors) == 1:
            arguments.add(name, tensors[0])
        else:
            raise InputError(f"{name} is {len(tensors)} tensors, and must be one")
    return arguments


def _from_added(logged: LoggedCall, ops: list[Op]) -> LoggedArguments:
    """Read the arguments from the `AddInput`, `AddOutput` and `AddAttr` lines of a kernel.

    Several entries may share one kernel. The first that can pass these attributes is taken.
    """
    values = [added_attribute(text) for text in _added_lines(logged, "Attr")]
    fitting = [op for op in ops if _can_pass(op.log_form.kernel_attributes, values)]
    if not fitting:
        raise InputError(f"no modelled entry passes its attributes [{listed(values, 10)}]")
    op = fitting[0]
    pairs = zip(op.log_form.kernel_attributes, values, strict=True)
    arguments = LoggedArguments(
        op, attrs={name: text for name, text in pairs if isinstance(name, str)}
    )
    for kind, names in (("Input", op.inputs), ("Output", op.outputs)):
        texts = _added_lines(logged, kind)
        if len(texts) != len(names):
            raise InputError(f"it has {len(texts)} Add{kind} lines, and needs {len(names)}")
        for name, text in zip(names, texts, strict=True):
            arguments.add(name, added_tensor(text))
    arguments.assumptions.append("each storage holds its view: the log has no storage shapes")
    if len(fitting) > 1:
        entries = " from ".join(each.name for each in fitting)
        arguments.assumptions.append(f"the entry is {op.name}: the log does not tell {entries}")
    return arguments


def _added_lines(logged: LoggedCall, kind: str) -> list[str]:
    """Return the texts of one kind of `Add` line, in order. Raises if some are lost."""
    numbers = sorted(number for each, number in logged.added if each == kind)
    if numbers != list(range(len(numbers))):
        raise InputError(f"some of its Add{kind} lines are lost")
    return [logged.added[kind, number] for number in numbers]


def _can_pass(attributes: Sequence[str | int], values: Sequence[str]) -> bool:
    """Whether an entry can pass these values: their count is right, and its constants agree."""
    if len(attributes) != len(values):
        return False
    pairs = zip(attributes, values, strict=True)
    return all(str(each) == text for each, text in pairs if not isinstance(each, str))


def _fill_missing_attributes(
    arguments: LoggedArguments, logged: LoggedCall, given: Mapping[str, object]
) -> None:
    """Fill in the attributes that the list lacks: from an inner step, the user, or the tensors."""
    op, attrs = arguments.op, arguments.attrs
    for name in _may_be_given(op):
        if name in attrs and attrs[name] != UNNAMED_DTYPE:
            continue
        shown = _value_in_step(logged, op, name)
        if shown is not None:
            attrs[name] = shown
        elif name_key(name) in given:
            attrs[name] = given[name_key(name)]
        elif name in attrs:
            attrs[name] = UNNAMED_DTYPES[0]
            arguments.unnamed.append(name)
            arguments.assumptions.append(f"{name} is {attrs[name]}: the log says {UNNAMED_DTYPE}")
        elif name in op.log_form.unlogged:
            arguments.inferred.append(name)
    for name in arguments.inferred:
        attrs[name] = op.log_form.unlogged[name](arguments.call)
        arguments.assumptions.append(
            f"{name} is {attrs[name]}: it is not logged; --given {name}=VALUE sets it"
        )


def _value_in_step(logged: LoggedCall, op: Op, name: str) -> str | None:
    """Return an unlogged attribute's value from the list of an inner step, if that has it."""
    if name not in op.log_form.unlogged:
        return None
    try:
        return named_values(logged.steps.get(op.log_form.step or "", [])).get(name)
    except InputError:  # Then it is inferred, and marked so.
        return None
