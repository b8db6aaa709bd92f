"""The op aclnnNpuFormatCast: its rules are checked, and then TransData writes the destination."""

from collections.abc import Iterable, Mapping
from typing import Any

from davsim import (
    Call,
    CApi,
    Descriptor,
    DType,
    Evidence,
    Finding,
    Format,
    NotModelled,
    Op,
    Parameter,
    Part,
    Plan,
    Rebuilt,
    Refused,
    Rule,
    Soc,
    Tensor,
    first_violation,
)
from davsim_ops.quant.links import WEIGHT_PART
from davsim_ops.trans_data import plan_trans_data
from davsim_ops.view_copy import route_copy

from .rebuild import STORAGE_MISLABELLED, rebuild
from .rules import INNER, NOT_NULL, OTHERWISE, TO_ND, TO_NZ, Cast
from .sizing import OP, PLAIN, SIZING_RULES, calculate_size_and_format

_SRC, _DST = "srcTensor", "dstTensor"
_STRIDES_IGNORED = "strides-ignored"


def _rules_for(cast: Cast) -> tuple[Rule[Cast], ...]:
    if cast.to_nz:
        return TO_NZ
    return TO_ND if cast.to_nd else OTHERWISE


def _own_storage(tensor: Descriptor) -> Descriptor:
    """Return the tensor as the cast rewrites it: an ND side's storage shape becomes its shape."""
    return tensor if tensor.format.private else tensor.replace(storage_shape=tensor.shape)


def _to_nz(src: Descriptor, dst: Descriptor, soc: Soc) -> Plan:
    """Plan the cast to NZ. TransData works out the storage itself, and ignores dst's."""
    written = src.as_dense().as_nz(dst.format).replace(offset=dst.offset)
    warnings = []
    if not src.dense:
        message = f"src has the strides {list(src.strides)}, and is read as row-major"
        hint = "make src contiguous first"
        warnings.append(Finding(OP, _STRIDES_IGNORED, message, hint, hazard=True))
    if dst.storage_shape != written.storage_shape:
        message = (
            f"dst's storage is stated as {list(dst.storage_shape)}, and written as "
            f"{list(written.storage_shape)}"
        )
        hint = "take dst's storage from aclnnNpuFormatCastCalculateSizeAndFormat"
        warnings.append(Finding(OP, STORAGE_MISLABELLED, message, hint, hazard=True))
    return Plan(warnings=tuple(warnings)).then(plan_trans_data(_SRC, src, _DST, written, soc))


def _to_nd(src: Descriptor, dst: Descriptor, soc: Soc) -> Plan:
    if dst.dense:
        return plan_trans_data(_SRC, src, _DST, dst.as_dense(), soc)
    result = Descriptor.of(dst.dtype, dst.shape)
    plan = plan_trans_data(_SRC, src, "result", result, soc).replace(workspace={"result": result})
    return plan.then(route_copy("result", result, _DST, dst, soc))


class NpuFormatCast(Op):
    """Converts a tensor between ND and the NZ formats."""

    name = OP
    parameters = (Parameter(_SRC, "input"), Parameter(_DST, "output"))
    c_api = CApi("aclnnop/aclnn_npu_format_cast.h")

    def plan(self, call: Call, soc: Soc) -> Plan:
        refusal = first_violation(OP, [NOT_NULL], call)
        if refusal:
            return Plan(refusal=refusal)
        cast = Cast(call.tensors[_SRC], call.tensors[_DST])
        rules = _rules_for(cast)
        refusal = first_violation(OP, rules, cast)
        if refusal:
            return Plan(refusal=refusal)
        if rules is not OTHERWISE:  # The public label of the plain side moves no data.
            cast = Cast(*(t.replace(format=Format.ND) if t.format in PLAIN else t for t in cast))
        src, dst = map(_own_storage, cast)
        changed = {_SRC: src, _DST: dst}
        plan = Plan(
            refusal=first_violation(OP, INNER, cast),
            rewrites={name: each for name, each in changed.items() if each != call.tensors[name]},
        )
        if plan.refusal:
            return plan
        if src.format is dst.format:
            plan = plan.replace(c0_axes={_DST: src.c0_axis} if src.c0_axis else {})
            return plan.then(route_copy(_SRC, src, _DST, dst, soc))
        return plan.then(_to_nd(src, cast.dst, soc) if cast.to_nd else _to_nz(src, dst, soc))

    def auto_outputs(self, call: Call) -> Mapping[str, Descriptor]:
        """Describe dst: ND for an NZ source, and else NZ. FP4 gets an FP8 matmul's NZ format."""
        src = call.tensors.get(_SRC)
        if src is None:
            return {}
        activation = {DType.FLOAT4_E2M1: DType.FLOAT8_E4M3FN, DType.INT32: DType.FLOAT16}
        format = Format.ND if src.format.is_nz else Format.FRACTAL_NZ
        try:
            return {_DST: _destination(src, format, activation.get(src.dtype, src.dtype))}
        except Refused:  # The cast itself then says what is wrong.
            return {_DST: src.replace(format=format)}

    def rebuild(self, evidence: Evidence) -> Rebuilt:
        return rebuild(evidence, _SRC, _DST)

    def parts(self, call: Call) -> Mapping[str, Part]:
        """Name an NZ dst as a weight, with no layout: the cast does not know which axis is K."""
        return {_DST: Part(WEIGHT_PART)} if call.tensors[_DST].format.is_nz else {}

    def rules(self) -> Iterable[Rule[Any]]:
        return (NOT_NULL, *TO_NZ, *TO_ND[1:], *OTHERWISE, *INNER, *SIZING_RULES)

    def fixes(self) -> Mapping[str, str]:
        return {
            "cast-pair": "store src in the NZ format that the cast to NZ gives its dtype",
            "size-dtype": "convert src, or label its bytes with a listed dtype of the same width",
            "size-direction": "ask for FRACTAL_NZ (29): additionalDtype then picks the C0",
            "size-source": "pass src in ND, with no size of 0",
            "size-rank": "view src as a matrix, or as one batch of matrices",
            "size-additional-dtype": "pass the dtype of the matmul's activations",
            "size-single-row": "keep a single row in ND",
            "size-nz-storage": "give src the storage shape that the cast to NZ stated",
        }

    def warnings(self) -> Mapping[str, str]:
        return {
            _STRIDES_IGNORED: "a strided src on its way to FRACTAL_NZ is read as row-major",
            STORAGE_MISLABELLED: "dst's storage shape is not the one that is written",
        }


NPU_FORMAT_CAST = NpuFormatCast()
"""The op aclnnNpuFormatCast."""


def _destination(src: Descriptor, format: Format | str, activation: DType | str) -> Descriptor:
    storage, actual = calculate_size_and_format(src, format, activation)
    if actual is None:
        raise NotModelled(f"upstream names no format for {src.dtype} with {activation} activations")
    return Descriptor.of(src.dtype, src.shape, format=actual, storage_shape=storage)


def npu_format_cast(
    src: Tensor,
    format: Format | str = Format.FRACTAL_NZ,
    additional_dtype: DType | str = DType.UNDEFINED,
) -> Tensor:
    """Return a copy of `src` in FRACTAL_NZ or ND.

    `additional_dtype` is the dtype of the matmul's activations, and picks C0.
    """
    dst = _destination(src.descriptor, format, additional_dtype)
    return src.device.call(NPU_FORMAT_CAST, {_SRC: src, _DST: dst}).outputs[_DST]
