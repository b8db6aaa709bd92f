"""Phase one of an op: a plan, kept in an executor until phase two launches it."""

import struct
from dataclasses import dataclass
from functools import partial
from typing import Any

from davsim import (
    INNER_NULLPTR,
    PARAM_INVALID,
    PARAM_NULLPTR,
    Call,
    Device,
    InputError,
    Observer,
    Op,
    Parameter,
    find_op,
    item_name,
)
from davsim_ops.frontends.callers import with_nd_mx_scale
from davsim_ops.frontends.dumping import Dumping
from davsim_ops.npu_format_cast import calculate_size_and_format

from .diagnostics import ACLNN_INNER, Failure, Handlers, Log, null_argument
from .launcher import Launcher
from .streams import new_handle
from .tensors import AclTensor, Tensors

_FORMAT_LEFT_UNSET = -1


@dataclass
class Executor:
    """A planned call, between its two phases."""

    op: Op
    call: Call
    """As the program stated it, before any descriptor was rewritten."""
    tensors: dict[str, AclTensor]
    dump: Observer | None
    repeatable: bool = False

    def slots(self, side: str) -> list[str]:
        """The names of the inputs or the outputs, in the order of C. Each item of a list counts."""
        names: list[str] = []
        for name in getattr(self.op, side):
            names += [item_name(name, at) for at in range(len(self.call.items(name)))] or [name]
        return names


class Executors:
    """Answers the two phases of every op, and keeps the executors between them."""

    def __init__(
        self, device: Device, tensors: Tensors, launcher: Launcher, dumping: Dumping, log: Log
    ) -> None:
        self._device, self._tensors, self._launcher = device, tensors, launcher
        self._dumping, self._log = dumping, log
        self._live: dict[int, Executor] = {}

    def handlers(self) -> Handlers:
        return {
            "GetWorkspaceSize": self._plan,
            "launch": self._launch,
            "aclnnNpuFormatCastCalculateSizeAndFormat": self._size_and_format,
            "aclSetAclOpExecutorRepeatable": self._set_repeatable,
            "aclDestroyAclOpExecutor": self._destroy,
            "aclSetInputTensorAddr": partial(self._rebind, ("inputs",)),
            "aclSetOutputTensorAddr": partial(self._rebind, ("outputs",)),
            "aclSetTensorAddr": partial(self._rebind, ("inputs", "outputs")),
        }

    def _plan(self, name: str, *arguments: Any) -> int:
        self._log.function = f"{name}GetWorkspaceSize"
        op, soc = find_op(name), self._device.soc
        names = (parameter.name for parameter in op.parameters if parameter.in_aclnn)
        given = dict(zip(names, arguments, strict=True))
        attrs = {
            key: self._attribute(parameter, given.pop(key))
            for key, parameter in op.attributes.items()
            if key in given
        }
        for each in op.parameters:
            if each.kind in ("input_list", "output_list") and given.get(each.name):
                given[each.name] = self._tensors.tensor_lists.get(given[each.name], each.name)
        handles = op.arguments({key: value for key, value in given.items() if value})
        tensors = {key: self._tensors.get(handle, key) for key, handle in handles.items() if handle}
        described = {key: tensor.descriptor(key) for key, tensor in tensors.items()}
        try:
            call = op.bind(dict.fromkeys(handles) | described, attrs)
        except InputError as error:
            raise Failure(PARAM_INVALID, "attribute-invalid", str(error)) from None
        call = with_nd_mx_scale(call)
        plan = op.prepare(call, soc, self._device.strict)
        history = "".join(
            f"; note that an earlier {tensor.turned_by} transposed the aclTensor {key} in place, "
            "so create it again for each call"
            for key, tensor in tensors.items()
            if tensor.turned_by
        )
        for key, descriptor in plan.rewrites.items():
            tensors[key].rewrite(descriptor, self._log.function)
        if plan.status != 0:
            self._device.attempt(op, call.arguments, call.attrs)  # For the trace.
            if plan.status is None:
                raise Failure(ACLNN_INNER, "not-modelled", f"not modelled: {plan.not_modelled}")
            refusal = op.violations(call, plan, soc)[0]
            raise Failure(plan.status, refusal.rule, refusal.message + history, refusal.hint)
        handle = new_handle()
        self._live[handle] = Executor(op, call, tensors, self._dumping.writer)
        return handle

    def _attribute(self, parameter: Parameter, sent: Any) -> object:
        """An attribute's value, from what `encode` in the shim made of it. Null is None."""
        match parameter.kind:
            case "float":
                return struct.unpack("d", struct.pack("Q", sent))[0]
            case "str":
                return None if sent is None else bytes(sent).decode(errors="replace")
            case "int_list":
                return self._tensors.int_arrays.get(sent, parameter.name) if sent else ()
        return sent

    def _launch(self, name: str, workspace: int, size: int, handle: int, stream: int) -> None:
        self._log.function = name
        executor = self._get(handle, PARAM_NULLPTR)
        if not executor.repeatable:
            del self._live[handle]
        if size and not workspace:
            self._live.pop(handle, None)
            message = f"workspace is null, and workspaceSize is {size}"
            raise Failure(PARAM_NULLPTR, "null-argument", message)
        gone = [key for key, tensor in executor.tensors.items() if tensor.destroyed]
        if gone:
            message = f"stale executor: its tensor {gone[0]} was destroyed before this launch"
            hint = "destroy tensors only after their last launch"
            raise Failure(PARAM_INVALID, "stale-executor", message, hint)
        if name != executor.op.name:
            message = f"the executor is one of {executor.op.name}, and that is what runs"
            self._log.warn("foreign-executor", message)
        if self._dumping.writer and executor.dump is not self._dumping.writer:
            message = "the call is not dumped: the dump was switched on after its GetWorkspaceSize"
            self._log.warn("dump-too-late", message)
        dump = executor.dump if executor.dump is self._dumping.writer else None
        pointers = {key: tensor.data for key, tensor in executor.tensors.items()}
        self._launcher.launch(executor.op, executor.call, pointers, stream, dump)

    def _size_and_format(self, handle: int, format: int, activation: int) -> list[int]:
        """The storage shape, and then the format."""
        if not handle:
            raise null_argument("srcTensor", PARAM_INVALID)
        source = self._tensors.get(handle, "srcTensor").descriptor("srcTensor")
        try:
            shape, actual = calculate_size_and_format(source, format, activation)
        except InputError as error:
            raise Failure(PARAM_INVALID, "attribute-invalid", str(error)) from None
        if actual is None:
            message = "upstream returns 0 for this additionalDtype, and leaves actualFormat unset"
            self._log.warn("format-left-unset", message)
        return [*shape, _FORMAT_LEFT_UNSET if actual is None else actual.number]

    def _get(self, handle: int, status_for_null: int) -> Executor:
        if not handle:
            raise null_argument("executor", status_for_null)
        if handle not in self._live:
            raise Failure(
                PARAM_INVALID,
                "stale-executor",
                "stale executor: it was already launched or destroyed, so on a card this is a "
                "use after free",
                "call GetWorkspaceSize for each launch, or aclSetAclOpExecutorRepeatable before "
                "the first",
            )
        return self._live[handle]

    def _set_repeatable(self, handle: int) -> None:
        self._get(handle, INNER_NULLPTR).repeatable = True

    def _destroy(self, handle: int) -> None:
        self._get(handle, INNER_NULLPTR)
        del self._live[handle]

    def _rebind(
        self, sides: tuple[str, ...], handle: int, index: int, tensor: int, data: int
    ) -> None:
        """One of the executor's own tensors moves itself; any other stands for the index."""
        executor, given = self._get(handle, PARAM_NULLPTR), self._tensors.get(tensor)
        if not data:
            raise null_argument("addr", PARAM_NULLPTR)
        slots = [name for side in sides for name in executor.slots(side)]
        own = given in executor.tensors.values()
        count = len(executor.slots("inputs") + executor.slots("outputs")) if own else len(slots)
        if index >= count or not (own or slots[index] in executor.tensors):
            message = f"{executor.op.name} has no tensor at index {index} of its {'/'.join(sides)}"
            raise Failure(PARAM_INVALID, "tensor-index", message)
        given.data = data
        if not own:
            executor.tensors[slots[index]] = given
