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
        """Decide what a call does, from its descriptors alone: a refusal, or a list of launches.

        It must be a pure function. It may also raise `NotModelled` or `Fault`.
        """

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        """Return the descriptors that the outputs missing from `call` should have."""
        return {}

    def steer(self, call: Call, plan: Plan, storages: Mapping[str, Bytes]) -> Plan:
        """Complete a plan that runs, given the bytes of the `steering` inputs. It may fault."""
        return plan

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        """Work out the call that a dump shows. `verify` skips an op that does not override this."""
        raise CannotRebuild(f"{self.name} cannot be rebuilt from a dump")

    def rules(self) -> Iterable[Rule[Any]]:
        """List the op's rules, for the rule reference."""
        return ()

    def warnings(self) -> Mapping[str, str]:
        """Return the meaning of each warning that the op can give, by id."""
        return {}

    def fixes(self) -> Mapping[str, str]:
        """Return, by id, the fixes that no example in the package's `examples.jsonl` shows."""
        return {}

    def successors(self) -> Mapping[str, tuple[str, str]]:
        """Map each id that only an earlier release gave to its op and its id today."""
        return {}

    def violations(self, call: Call, plan: Plan, soc: Soc) -> tuple[Finding, ...]:
        """Return every rule that a refused call breaks, the refusal first, each with its fix.

        Override it to add what would make planning slow.
        """
        return (plan.refusal.finding, *plan.also_broken) if plan.refusal else ()

    def chain(self, call: Call, plan: Plan, soc: Soc, choices: Mapping[str, Any]) -> Chain | None:
        """Check the outputs against the call that would consume them, if the op knows of one.

        `choices` has what the user says of that call; the op defines its keys.
        """
        return None

    def parts(self, call: Call) -> Mapping[str, Part]:
        """Return, by parameter, the operands that other calls prepare or read.

        It is asked only of an accepted call. These parts are followed from writer to reader, in
        dumps, traces and running programs.
        """
        return {}

    def misread(self, call: Call, data: Mapping[str, Bytes]) -> Iterable[Link]:
        """Return what is wrong with the input `parts`, judged by their bytes alone.

        `data` has those bytes, by parameter.
        """
        return ()

    @cached_property
    def inputs(self) -> tuple[str, ...]:
        """The names of the tensors and tensor lists that the op reads."""
        return tuple(each.name for each in self.parameters if each.kind in ("input", "input_list"))

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        """The names of the tensors and tensor lists that the op writes."""
        return tuple(
            each.name for each in self.parameters if each.kind in ("output", "output_list")
        )

    @cached_property
    def attributes(self) -> Mapping[str, Parameter]:
        """The parameters that are no tensors, by name."""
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
        """Return the values `given` for tensors under their proper names, in a dump's order.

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
                named |= _name_items(name, kind.endswith("list"), grouped[name])
        return named

    def bind(
        self,
        tensors: Mapping[str, _Described | Sequence[_Described]],
        attrs: Mapping[str, object] | None = None,
    ) -> Call:
        """Make a call: check the names, fill in the defaults and resolve each `"auto"` output.

        Raises `InputError` for an unknown name, or for an attribute that is missing or malformed.
        """
        given = self.arguments(tensors)
        values = respell(attrs or {}, self.attributes, f"{self.name} attribute")
        settled = {
            name: _parse_attribute(each, values.get(name)) for name, each in self.attributes.items()
        }
        known = {name: each for name, each in given.items() if isinstance(each, Descriptor)}
        nulls = [name for name, each in given.items() if each is None and name not in self._kinds]
        call = Call(self.name, known, settled, tuple(nulls))
        auto = [name for name, each in given.items() if each == AUTO]
        if not auto:
            return call
        inputs = [name for name in auto if not self.writes(name)]
        if inputs:
            raise InputError(f'{min(inputs)} is an input, and only outputs can be "auto"')
        if type(self).auto_outputs is Op.auto_outputs:
            raise InputError(f'{self.name} cannot work out "auto" outputs: describe {auto[0]}')
        made = self.auto_outputs(call)
        return self.bind(given | {name: made.get(name) for name in auto}, settled)

    def prepare(
        self, call: Call, soc: Soc, strict: bool = False, addresses: Mapping[str, int] | None = None
    ) -> Plan:
        """Call `plan`, and add what holds for every op: the bounds check, and strict mode.

        `NotModelled` and `Fault` are returned in the plan, and not raised. Where `addresses` show a
        copy onto itself, it is left out as the host leaves it out.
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
    def plan_launch(self, src: Descriptor, dst: Descriptor, soc: Soc) -> Plan:
        """Plan the launch for two tensors that are not null."""

    def plan(self, call: Call, soc: Soc) -> Plan:
        """Refuse a null tensor, and leave the rest to `plan_launch`."""
        refusal = first_violation(self.name, [BOTH_PRESENT], call)
        if refusal:
            return Plan(refusal=refusal)
        return self.plan_launch(call.tensors["src"], call.tensors["dst"], soc)


BOTH_PRESENT = Rule[Call](
    "operands-not-null",
    "src and dst are not null",
    lambda call: len(call.tensors) == 2,
    lambda call: f"{'dst' if 'src' in call.tensors else 'src'} is null",
    PARAM_NULLPTR,
)


def _name_items(parameter: str, is_list: bool, values: Mapping[int | None, Any]) -> dict[str, Any]:
    """Return the values of one parameter by tensor name, such as `weight[0]`.

    `values` has them by their place in the list. The key None stands for the parameter as a whole.
    """
    if values.keys() == {None}:
        if is_list and values[None] is not None:
            return {item_name(parameter, 0): values[None]}
        return {parameter: values[None]}
    if not is_list:
        raise InputError(f"{parameter} is one tensor, and not a list")
    if None in values:
        raise InputError(f"{parameter} is given both as a whole and by its items")
    for place in range(len(values)):
        if place not in values:
            raise InputError(f"{item_name(parameter, place)} is missing; a null tensor is null")
    return {item_name(parameter, place): values[place] for place in range(len(values))}


def _parse_int(value: Any) -> int:
    number = whole_number(value)
    if not -(2**63) <= number < 2**63:
        raise ValueError(value)
    return number


def _parse_bool(value: Any) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[str(value).strip().lower()]


def _parse_str(value: Any) -> str:
    if not isinstance(value, str) or not value.isprintable():
        raise ValueError(value)
    return value


def _parse_float(value: Any) -> float:
    if isinstance(value, bool) or not isfinite(float(value)):
        raise ValueError(value)
    return float(value)


def _parse_int_list(value: Any) -> tuple[int, ...]:
    return tuple(map(_parse_int, parse_shape(value)))


_PARSERS: dict[str, tuple[Callable[[Any], AttributeValue], str]] = {
    "int": (_parse_int, "a whole number of at most 64 bits"),
    "bool": (_parse_bool, "true or false"),
    "dtype": (DType.parse, "a dtype"),
    "str": (_parse_str, "printable text"),
    "float": (_parse_float, "a finite number"),
    "int_list": (_parse_int_list, "a list of whole numbers"),
}


def _parse_attribute(parameter: Parameter, value: object) -> AttributeValue:
    """Return an attribute's value in its own type, or its default for None."""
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
