"""aclnnInplaceCopy: Contiguous, Cast and BroadcastTo where needed, and then `l0op::ViewCopy`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from davsim import (
    INNER_NULLPTR,
    PARAM_NULLPTR,
    Call,
    CApi,
    Descriptor,
    DType,
    Evidence,
    Finding,
    Format,
    Op,
    Operand,
    Parameter,
    Plan,
    Rebuilt,
    Rule,
    Soc,
    Tensor,
    first_violation,
    row_major,
)
from davsim_ops.contiguous import VIEW_IN_BOUNDS, Dense
from davsim_ops.view_copy import AI_CPU_DTYPES, VECTOR_DTYPES, route_copy

from .kernel import OP, OUT_OF_RANGE, BroadcastTo, Cast, Contiguous
from .rebuild import rebuild

_DTYPES = VECTOR_DTYPES | AI_CPU_DTYPES | {DType.FLOAT8_E8M0}
_MAX_RANK = 8
_UNCONVERTED = "nd-bytes-into-nz"

_Tensors = Mapping[str, Descriptor]


def _broadcasts(t: _Tensors) -> bool:
    src, dst = t["src"].shape, t["selfRef"].shape
    pairs = zip(reversed(src), reversed(dst), strict=False)
    return len(src) <= len(dst) <= _MAX_RANK and all(have in (1, need) for have, need in pairs)


def _dtype_message(t: _Tensors) -> str:
    found = f"selfRef is {t['selfRef'].dtype} and src is {t['src'].dtype}"
    return f"{found}; each must be one of {', '.join(sorted(_DTYPES))}"


def _shape_message(t: _Tensors) -> str:
    found = f"src is {list(t['src'].shape)} and selfRef is {list(t['selfRef'].shape)}"
    return f"{found}; src must broadcast to selfRef, in at most {_MAX_RANK} dims"


_RULES = (
    Rule[_Tensors](
        "inplace-not-null",
        "selfRef and src are not null",
        lambda t: len(t) == 2,
        lambda t: f"{'src' if 'selfRef' in t else 'selfRef'} is null",
        PARAM_NULLPTR,
    ),
    Rule[_Tensors](
        "inplace-dtype",
        "both dtypes are whole bytes wide, and neither is COMPLEX32",
        lambda t: all(each.dtype in _DTYPES for each in t.values()),
        _dtype_message,
        hint=lambda t: "relabel 4-bit data as UINT8, with half as many columns",
    ),
    Rule[_Tensors](
        "inplace-shape",
        f"the ranks are at most {_MAX_RANK}, and src broadcasts to selfRef's shape",
        _broadcasts,
        _shape_message,
    ),
)
_FORMAT = Rule[tuple[Format, Format]](
    "inplace-format",
    "src is ND, or has selfRef's format",
    lambda formats: formats[0] in (Format.ND, formats[1]),
    lambda formats: f"src is {formats[0]} and selfRef {formats[1]}; src must be ND, or the same",
    INNER_NULLPTR,
    lambda formats: "convert layouts with aclnnNpuFormatCast",
)


def _staged(src: Descriptor, dst: Descriptor) -> Dense:
    """Plan the steps that give the source selfRef's dtype and shape."""
    name, tensor, plan = Dense.of(OP, "src", src)
    gathers = (Contiguous(inputs=each.inputs, output=each.output) for each in plan.launches)
    plan = plan.replace(launches=tuple(gathers))
    if tensor.dtype is not dst.dtype:
        cast = Dense("src.cast", Descriptor.of(dst.dtype, tensor.shape))
        kernel = Cast(inputs=(Operand.flat(name, tensor),), output=cast.operand)
        plan = plan.then(Plan(launches=(kernel,), workspace={cast.name: cast.tensor}))
        name, tensor, _ = cast
    if tensor.shape != dst.shape:
        padded = (1,) * (dst.rank - tensor.rank) + tensor.shape
        axes = zip(padded, row_major(padded), strict=True)
        strides = tuple(stride if size > 1 else 0 for size, stride in axes)
        view = Operand.strided(name, tensor.replace(shape=dst.shape, strides=strides))
        name, tensor = "src.broadcast", Descriptor.of(dst.dtype, dst.shape)
        spread = BroadcastTo(inputs=(view,), output=Operand.flat(name, tensor))
        plan = plan.then(Plan(launches=(spread,), workspace={name: tensor}))
    return Dense(name, tensor, plan)


class InplaceCopy(Op):
    """The op aclnnInplaceCopy, which copies `src` into the view `selfRef`."""

    name = OP
    parameters = (Parameter("selfRef", "output"), Parameter("src", "input"))
    c_api = CApi("aclnnop/aclnn_copy.h")

    def plan(self, call: Call, soc: Soc) -> Plan:
        refusal = first_violation(OP, _RULES, call.tensors)
        if refusal:
            return Plan(refusal=refusal)
        dst, src = call.tensors["selfRef"], call.tensors["src"]
        if dst.empty or src.empty:
            return Plan()
        name, staged, plan = _staged(src, dst)
        plan = plan.then(Plan(refusal=first_violation(OP, [_FORMAT], (src.format, dst.format))))
        if plan.refusal:
            return plan
        if plan.launches and src.format.private:
            return Plan(not_modelled=f"a Cast or a BroadcastTo of src in {src.format}")
        if dst.format.private and not src.format.private:
            message = f"selfRef is {dst.format}, and src's ND bytes are copied in unconverted"
            warning = Finding(OP, _UNCONVERTED, message, "use aclnnNpuFormatCast", hazard=True)
            plan = plan.replace(warnings=(warning,))
        if plan.launches and dst.contiguous:  # The last step writes selfRef itself.
            last = replace(plan.launches[-1], output=Operand.flat("selfRef", dst))
            rest = {key: each for key, each in plan.workspace.items() if key != name}
            return plan.replace(launches=(*plan.launches[:-1], last), workspace=rest)
        if not src.format.private:  # Contiguous leaves a view whose storage is its own size.
            staged = staged.as_dense()
            if dst.contiguous:
                dst = dst.as_dense()
        elif src.c0_axis:
            plan = plan.replace(c0_axes={"selfRef": src.c0_axis})
        return plan.then(route_copy(name, staged, "selfRef", dst, soc))

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        src = call.tensors.get("src")
        if src is None:
            return {}
        return {"selfRef": src if src.format.private else Descriptor.of(src.dtype, src.shape)}

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        return rebuild(evidence)

    def rules(self) -> Iterable[Rule[Any]]:
        return (*_RULES, VIEW_IN_BOUNDS, _FORMAT)

    def fixes(self) -> Mapping[str, str]:
        return {OUT_OF_RANGE: "clamp src to the range of selfRef's dtype first"}

    def warnings(self) -> Mapping[str, str]:
        return {
            _UNCONVERTED: "ND bytes are copied into a tiled selfRef as they are",
            OUT_OF_RANGE: "values do not fit selfRef's dtype",
        }


INPLACE_COPY = InplaceCopy()
"""The op aclnnInplaceCopy."""


def inplace_copy(self_ref: Tensor, src: Tensor) -> Tensor:
    """Copy `src` into `self_ref`, casting and broadcasting as needed, and return `self_ref`."""
    return src.device.call(INPLACE_COPY, {"selfRef": self_ref, "src": src}).outputs["selfRef"]
