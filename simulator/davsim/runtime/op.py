"""An op declares itself once. Case files, traces and the front doors work from that."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import isfinite
from typing import Any, Literal, NamedTuple

from davsim.model import (
    Bytes,
    Descriptor,
    DType,
    Fault,
    Finding,
    InputError,
    NotModelled,
    Soc,
    item_name,
    parse_shape,
    respell,
    split_item,
    whole_number,
)
from davsim.model.names import spread_lists

from .parts import Link, Part
from .plan import AttributeValue, Call, Chain, Plan
from .rebuild import CannotRebuild, Evidence, LogForm, Rebuilt
from .rule import PARAM_NULLPTR, Rule, first_violation

AUTO: Literal["auto"] = "auto"
"""In place of an output: fresh memory, with the descriptor that the op needs."""

_Described = Descriptor | Literal["auto"] | None
_TENSOR_KINDS = ("input", "input_list", "output", "output_list")


@dataclass(frozen=True)
class Parameter:
    """One parameter of an op: a tensor that it reads or writes, a list of them, or an attribute."""

    name: str
    kind: Literal[
        "input",
        "output",
        "input_list",
        "output_list",
        "int",
        "bool",
        "dtype",
        "str",
        "float",
        "int_list",
    ]
    default: AttributeValue | None = None
    """For an attribute; None makes it required."""
    in_aclnn: bool = True
    """False for an attribute that only davsim has."""


class CApi(NamedTuple):
    """What C needs to know of an op, beside its name and its parameters."""

    header: str
    """What a program includes, such as `aclnnop/aclnn_quant_matmul_v5.h`. Ops may share one."""
    null_status: int = PARAM_NULLPTR
    """What `GetWorkspaceSize` returns when `workspaceSize` or `executor` is null."""
    fault_core: Literal["vector", "cube"] = "vector"
    """The core that the kernels run on. It decides the status of a fault."""
    const_outputs: bool = False
    """Whether the outputs are declared `const aclTensor *`, as the inputs are."""
    libraries: tuple[str, ...] = ()
    """CANN's libraries that a kit links for it, beyond `opapi_math` and `opapi_nn`."""


class Op(ABC):
    """An operator: its signature, and how it plans a call.

    Subclass it, and name an instance in the entry-point group `davsim.ops`.
    """

    name: str
    parameters: tuple[Parameter, ...]
    """In the order of the C signature."""
    revision: int = 1
    """Raise it when the op's bytes change, so that replay can say "the model changed"."""
    exact: bool = True
    """False when the outputs are reference values, and not a prediction of every bit."""
    c_api: CApi | None = None
    """With this, the op can be called from C and goes into kits."""
    steering: tuple[str, ...] = ()
    """The inputs whose values decide which bytes the kernels touch, such as a list of sizes."""
    log_form: LogForm = LogForm()
    """What is particular to the op in CANN's log."""

    @abstractmethod
    def plan(self, call: Call, soc: Soc) -> Plan:
        """A pure function. It may also raise `NotModelled` or `Fault`."""

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        """The descriptors that the outputs missing from `call` should have."""
        return {}

    def steer(self, call: Call, plan: Plan, storages: Mapping[str, Bytes]) -> Plan:
        """A plan that runs, once the bytes of the `steering` inputs are known. It may fault."""
        return plan

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        """The call that a dump shows. `verify` passes over the ops that do not override this."""
        raise CannotRebuild(f"{self.name} cannot be rebuilt from a dump")

    def rules(self) -> Iterable[Rule[Any]]:
        """The op's contract, for the rule reference."""
        return ()

    def warnings(self) -> Mapping[str, str]:
        """The id and the meaning of each warning that the op can give, for the rule reference."""
        return {}

    def fixes(self) -> Mapping[str, str]:
        """By id, the fixes that no example in the package's `examples.jsonl` shows."""
        return {}

    def successors(self) -> Mapping[str, tuple[str, str]]:
        """For each id that only an earlier release gave: the op that has it now, and its new id."""
        return {}

    def violations(self, call: Call, plan: Plan, soc: Soc) -> tuple[Finding, ...]:
        """Every rule that a refused call breaks, the refusal first, each with its fix.

        Override it to add what would make planning slow.
        """
        return (plan.refusal.finding, *plan.also_broken) if plan.refusal else ()

    def chain(self, call: Call, plan: Plan, soc: Soc, choices: Mapping[str, Any]) -> Chain | None:
        """Hold the outputs against the call that would consume them, if the op knows of one.

        `choices` has what the user says of that call; the op defines its keys.
        """
        return None

    def parts(self, call: Call) -> Mapping[str, Part]:
        """The operands of an accepted call that other calls prepare or read, by parameter.

        They are followed from writer to reader, in dumps, traces and running programs.
        """
        return {}

    def misread(self, call: Call, data: Mapping[str, Bytes]) -> Iterable[Link]:
        """What the bytes of the input `parts` alone show to be wrong, by parameter."""
        return ()

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        return tuple(each.name for each in self.parameters if each.kind in ("input", "input_list"))

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        return tuple(
            each.name for each in self.parameters if each.kind in ("output", "output_list")
        )

    @cached_property
    def attributes(self) -> Mapping[str, Parameter]:
        return {each.name: each for each in self.parameters if each.kind in _PARSERS}

    @cached_property
    def version_flags(self) -> tuple[str, ...]:
        """The booleans that aclnn lacks. Each picks between two versions of CANN."""
        flags = (each for each in self.parameters if each.kind == "bool")
        return tuple(each.name for each in flags if not each.in_aclnn)

    @cached_property
    def _kinds(self) -> Mapping[str, str]:
        """The kind of each tensor parameter, in the order of a dump."""
        return {p.name: kind for kind in _TENSOR_KINDS for p in self.parameters if p.kind == kind}

    def writes(self, name: str) -> bool:
        """Whether a call's tensor is an output, or an item of one."""
        return split_item(name)[0] in self.outputs

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Some value for each tensor, under its proper name and in the order of a dump.

        A list is spread out into its items. One value in its place is a list of one.
        """
        grouped: dict[str, dict[int | None, Any]] = defaultdict(dict)
        for spelling, value in spread_lists(given).items():
            parameter, place = split_item(spelling)
            grouped[parameter][place] = value
        grouped = respell(grouped, self._kinds, f"{self.name} tensor")
        named: dict[str, Any] = {}
        for name, kind in self._kinds.items():
            if name in grouped:
                named |= _named(name, kind.endswith("list"), grouped[name])
        return named

    def bind(
        self,
        tensors: Mapping[str, _Described | Sequence[_Described]],
        attrs: Mapping[str, object] | None = None,
    ) -> Call:
        """A call with its names checked, its defaults filled in and its `"auto"` resolved."""
        given = self.arguments(tensors)
        values = respell(attrs or {}, self.attributes, f"{self.name} attribute")
        settled = {name: _value(each, values.get(name)) for name, each in self.attributes.items()}
        known = {name: each for name, each in given.items() if isinstance(each, Descriptor)}
        nulls = [name for name, each in given.items() if each is None and name not in self._kinds]
        call = Call(self.name, known, settled, tuple(nulls))
        if not (auto := [name for name, each in given.items() if each == AUTO]):
            return call
        if inputs := [name for name in auto if not self.writes(name)]:
            raise InputError(f'{min(inputs)} is an input, and only outputs can be "auto"')
        if type(self).auto_outputs is Op.auto_outputs:
            raise InputError(f'{self.name} cannot work out "auto" outputs: describe {auto[0]}')
        made = self.auto_outputs(call)
        return self.bind(given | {name: made.get(name) for name in auto}, settled)

    def prepare(
        self, call: Call, soc: Soc, strict: bool = False, addresses: Mapping[str, int] | None = None
    ) -> Plan:
        """`plan`, with what holds for every op: bounds, strict mode, and errors as values.

        Where `addresses` show a copy onto itself, it is left out as the host leaves it out.
        """
        try:
            plan = self.plan(call, soc).at(addresses or {}).bounded(call)
        except NotModelled as error:
            return Plan(not_modelled=str(error))
        except Fault as error:
            return Plan(fault=str(error))
        return plan.strictly() if strict else plan


class KernelOp(Op):
    """One launch from `src` to `dst`, with no host layer in front of it."""

    parameters = (Parameter("src", "input"), Parameter("dst", "output"))

    @abstractmethod
    def plan_launch(self, src: Descriptor, dst: Descriptor, soc: Soc) -> Plan: ...

    def plan(self, call: Call, soc: Soc) -> Plan:
        if refusal := first_violation(self.name, [BOTH_PRESENT], call):
            return Plan(refusal=refusal)
        return self.plan_launch(call.tensors["src"], call.tensors["dst"], soc)


BOTH_PRESENT = Rule[Call](
    "operands-not-null",
    "src and dst are not null",
    lambda call: len(call.tensors) == 2,
    lambda call: f"{'dst' if 'src' in call.tensors else 'src'} is null",
    PARAM_NULLPTR,
)


def _named(parameter: str, is_list: bool, values: Mapping[int | None, Any]) -> dict[str, Any]:
    """What is given for one parameter, by place, under the names of its tensors."""
    if values.keys() == {None}:
        is_item = is_list and values[None] is not None
        return {item_name(parameter, 0) if is_item else parameter: values[None]}
    if not is_list:
        raise InputError(f"{parameter} is one tensor, and not a list")
    if None in values:
        raise InputError(f"{parameter} is given both as a whole and by its items")
    for place in range(len(values)):
        if place not in values:
            raise InputError(f"{item_name(parameter, place)} is missing; a null tensor is null")
    return {item_name(parameter, place): values[place] for place in range(len(values))}


def _whole(value: Any) -> int:
    if not -(2**63) <= (number := whole_number(value)) < 2**63:
        raise ValueError(value)
    return number


def _truth(value: Any) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[str(value).strip().lower()]


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise ValueError(value)
    return value


def _real(value: Any) -> float:
    if isinstance(value, bool) or not isfinite(float(value)):
        raise ValueError(value)
    return float(value)


def _wholes(value: Any) -> tuple[int, ...]:
    return tuple(map(_whole, parse_shape(value)))


_PARSERS: dict[str, tuple[Callable[[Any], AttributeValue], str]] = {
    "int": (_whole, "a whole number of at most 64 bits"),
    "bool": (_truth, "true or false"),
    "dtype": (DType.parse, "a dtype"),
    "str": (_text, "printable text"),
    "float": (_real, "a finite number"),
    "int_list": (_wholes, "a list of whole numbers"),
}


def _value(parameter: Parameter, value: object) -> AttributeValue:
    parse, wanted = _PARSERS[parameter.kind]
    if value is None:
        if parameter.default is None:
            raise InputError(f"attribute {parameter.name} is missing: it must be {wanted}")
        return parameter.default
    try:
        return parse(value)
    except InputError as error:
        raise InputError(f"{parameter.name}: {error}") from None
    except (KeyError, OverflowError, TypeError, ValueError):
        raise InputError(f"{parameter.name} must be {wanted}, not {value!r:.80}") from None
