"""The device, the interfaces that plugins implement, and plugin discovery."""

from .device import Argument, Device
from .kernel import Kernel, Mover, Operand, Provenance
from .launch import operand_bytes
from .op import AUTO, KernelOp, Op, Parameter, respell
from .outcome import Observer, Outcome
from .plan import AttributeValue, Call, Plan
from .plugins import MissingPlugin, find_op, op_names
from .recorder import Recorder
from .rule import (
    INNER_NULLPTR,
    PARAM_INVALID,
    PARAM_NULLPTR,
    RUNTIME_ERROR,
    SUCCESS,
    Rule,
    Violation,
    first_violation,
)
from .tensor import Tensor

__all__ = [
    "AUTO",
    "INNER_NULLPTR",
    "PARAM_INVALID",
    "PARAM_NULLPTR",
    "RUNTIME_ERROR",
    "SUCCESS",
    "Argument",
    "AttributeValue",
    "Call",
    "Device",
    "Kernel",
    "KernelOp",
    "MissingPlugin",
    "Mover",
    "Observer",
    "Op",
    "Operand",
    "Outcome",
    "Parameter",
    "Plan",
    "Provenance",
    "Recorder",
    "Rule",
    "Tensor",
    "Violation",
    "find_op",
    "first_violation",
    "op_names",
    "operand_bytes",
    "respell",
]
