"""The contract of both versions. V3 adds `roundMode`."""

from collections.abc import Iterable, Mapping
from typing import Any

from davsim import (
    AUTO,
    PARAM_NULLPTR,
    Call,
    CApi,
    Descriptor,
    DType,
    Evidence,
    Format,
    LogForm,
    Op,
    Parameter,
    Part,
    Plan,
    Rebuilt,
    Rule,
    Shape,
    Soc,
    Tensor,
    first_violation,
)
from davsim_ops.contiguous import VIEW_IN_BOUNDS, Dense
from davsim_ops.quant.links import Y_SCALE_PART

from .kernel import TRUNCATED, TRUNCATED_FIX, TransQuantParam
from .rebuild import rebuild

_DTYPES = {"scale": (DType.FLOAT,), "offset": (DType.FLOAT,), "out": (DType.UINT64, DType.INT64)}


def _mistyped(call: Call) -> list[str]:
    return [name for name, each in call.tensors.items() if each.dtype not in _DTYPES[name]]


def _mislabelled(call: Call) -> list[str]:
    return [name for name, each in call.tensors.items() if each.format is not Format.ND]


def _dtype_message(call: Call) -> str:
    return "; ".join(
        f"{name} is {call.tensors[name].dtype}, not {' or '.join(_DTYPES[name])}"
        for name in _mistyped(call)
    )


def _format_message(call: Call) -> str:
    wrong = _mislabelled(call)
    return "; ".join(f"{name} is {call.tensors[name].format}, not ND" for name in wrong)


def _shapes_fit(call: Call) -> bool:
    scale, offset = call.tensors["scale"], call.tensors.get("offset")
    if scale.empty or scale.rank not in (1, 2) or (offset and offset.empty):
        return False
    if offset is None:
        return True
    if offset.rank != 1:
        return offset.shape[:-1] == (1,)
    return offset.shape[0] == scale.shape[0] or 1 in (offset.shape[0], scale.shape[0])


def _shapes(call: Call) -> str:
    inputs = (name for name in ("scale", "offset") if name in call.tensors)
    return " and ".join(f"{name} is {list(call.tensors[name].shape)}" for name in inputs)


_RULES = (
    Rule[Call](
        "param-not-null",
        "scale and out are not null",
        lambda call: call.tensors.keys() >= {"scale", "out"},
        lambda call: f"{'out' if 'scale' in call.tensors else 'scale'} is null",
        PARAM_NULLPTR,
    ),
    Rule[Call](
        "param-dtype",
        "scale and offset are FLOAT; out is UINT64 or INT64",
        lambda call: not _mistyped(call),
        _dtype_message,
        hint=lambda call: " and ".join(f"make {n} {_DTYPES[n][0]}" for n in _mistyped(call)),
    ),
    Rule[Call](
        "param-format",
        "every tensor is ND",
        lambda call: not _mislabelled(call),
        _format_message,
        hint=lambda call: f"pass {' and '.join(_mislabelled(call))} in ND",
    ),
    Rule[Call](
        "param-shape",
        "scale is [N] or [G, N], and offset [L] or [1, L]; neither is empty; with an offset [L], "
        "L is scale's first size, or one of the two is 1",
        _shapes_fit,
        lambda call: f"{_shapes(call)}; scale must be [N] or [G, N], and an offset must fit it",
        hint=lambda call: "for a yScale, pass scale as [1, N] and no offset",
    ),
)
_ROUND_MODE = Rule[Call](
    "param-round-mode",
    "roundMode is 0 or 1",
    lambda call: call.attrs["roundMode"] in (0, 1),
    lambda call: f"roundMode is {call.attrs['roundMode']}; it must be 0 or 1",
    hint=lambda call: "set roundMode to 0 to truncate, or to 1 to round",
)


def _result_shape(call: Call) -> Shape:
    scale = call.tensors["scale"]
    offset = call.tensors.get("offset", scale)
    longer = offset.rank == scale.rank == 1 and offset.numel > scale.numel
    return offset.shape if offset.rank > scale.rank or longer else scale.shape


class TransQuantParamOp(Op):
    """One version of aclnnTransQuantParam: V2, or V3 with the attribute `roundMode`."""

    def __init__(self, name: str, header: str, *attributes: Parameter) -> None:
        self.name = name
        self.c_api = CApi(header, const_outputs=True)
        round_mode = attributes[0].name if attributes else 0
        self.log_form = LogForm(kernel="TransQuantParamV2", kernel_attributes=(round_mode,))
        inputs = (Parameter("scale", "input"), Parameter("offset", "input"))
        self.parameters = (*inputs, *attributes, Parameter("out", "output"))
        self._rules = (*_RULES, _ROUND_MODE) if attributes else _RULES

    def plan(self, call: Call, soc: Soc) -> Plan:
        refusal = first_violation(self.name, self._rules, call)
        if refusal:
            return Plan(refusal=refusal)
        out, shape = call.tensors["out"], _result_shape(call)
        result = Descriptor.of(DType.UINT64, shape)
        inputs = [
            Dense.of(self.name, name, call.tensors[name])
            for name in self.inputs
            if name in call.tensors
        ]
        words = out.replace(dtype=DType.UINT64)
        plan = Plan(rewrites={"out": words})
        for each in inputs:
            plan = plan.then(each.plan)
        if any(each.tensor.shape[-1] not in (1, shape[-1]) for each in inputs):
            return plan.then(Plan(not_modelled=f"{_shapes(call)}, which do not broadcast"))
        if out.numel != result.numel or not out.dense:
            return plan.then(Plan(not_modelled=f"out is {out}, and the result is {result}"))
        kernel = TransQuantParam(
            inputs=tuple(each.operand for each in inputs),
            output=Dense("out", words).operand,
            op=self.name,
            round_mode=call.attrs.get("roundMode") == 1,
        )
        return plan.then(Plan(launches=(kernel,)))

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        shape = _result_shape(call) if "scale" in call.tensors else (0,)
        return {"out": Descriptor.of(DType.UINT64, shape)}

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        return rebuild(evidence, has_round_mode="roundMode" in self.attributes)

    def parts(self, call: Call) -> Mapping[str, Part]:
        return {"out": Part(Y_SCALE_PART)}

    def rules(self) -> Iterable[Rule[Any]]:
        return (*self._rules, VIEW_IN_BOUNDS)

    def fixes(self) -> Mapping[str, str]:
        return {TRUNCATED: TRUNCATED_FIX}

    def warnings(self) -> Mapping[str, str]:
        return {TRUNCATED: "scales lose the bits below their first 10 fraction bits"}


TRANS_QUANT_PARAM_V2 = TransQuantParamOp(
    "aclnnTransQuantParamV2", "aclnnop/aclnn_trans_quant_param_v2.h"
)
"""The op aclnnTransQuantParamV2, which truncates the scale."""
TRANS_QUANT_PARAM_V3 = TransQuantParamOp(
    "aclnnTransQuantParamV3",
    "aclnnop/aclnn_trans_quant_param_v3.h",
    Parameter("roundMode", "int", 0),
)
"""The op aclnnTransQuantParamV3, which rounds the scale when `roundMode` is 1."""


def trans_quant_param(scale: Tensor, offset: Tensor | None = None, round_mode: int = 0) -> Tensor:
    """Pack FLOAT factors into a matmul's UINT64 words, as aclnnTransQuantParamV3 does.

    For a matmul's yScale, pass `scale` as [1, N]. `round_mode` 0 truncates each factor to 10
    fraction bits, and 1 rounds it. Raises `Refused` where upstream refuses.
    """
    outcome = scale.device.call(
        TRANS_QUANT_PARAM_V3,
        {"scale": scale, "offset": offset, "out": AUTO},
        {"roundMode": round_mode},
    )
    return outcome.outputs["out"]
