"""The device, the interfaces that plugins implement, and plugin discovery."""

from .device import Argument, Device
from .dump_writer import DUMP_MODES, DumpWriter, Window, dumped_inputs
from .error_bound import ErrorBound, Variant
from .kernel import Kernel, Mover, Operand, Provenance
from .op import AUTO, CApi, KernelOp, Op, Parameter
from .outcome import Observer, Outcome
from .parts import Link, Part
from .plan import Call, Chain, Plan
from .plugins import MissingPlugin, find_op, op_names
from .rebuild import GIVEN_FIELDS, CannotRebuild, Doubt, Evidence, LogForm, Rebuilt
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
    "DUMP_MODES",
    "GIVEN_FIELDS",
    "INNER_NULLPTR",
    "PARAM_INVALID",
    "PARAM_NULLPTR",
    "RUNTIME_ERROR",
    "SUCCESS",
    "Argument",
    "CApi",
    "Call",
    "CannotRebuild",
    "Chain",
    "Device",
    "Doubt",
    "DumpWriter",
    "ErrorBound",
    "Evidence",
    "Kernel",
    "KernelOp",
    "Link",
    "LogForm",
    "MissingPlugin",
    "Mover",
    "Observer",
    "Op",
    "Operand",
    "Outcome",
    "Parameter",
    "Part",
    "Plan",
    "Provenance",
    "Rebuilt",
    "Recorder",
    "Rule",
    "Tensor",
    "Variant",
    "Violation",
    "Window",
    "dumped_inputs",
    "find_op",
    "first_violation",
    "op_names",
]
