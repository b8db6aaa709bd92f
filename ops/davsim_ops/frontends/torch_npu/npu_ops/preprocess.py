"""`npu_weight_quant_preprocess`: picks the outputs' formats, makes them, and calls aclnn."""

from typing import Any, NamedTuple

import torch

from davsim import DType, Format, Tensor, swap_last
from davsim_ops.quant.operands import HALVES
from davsim_ops.weight_quant_preprocess import WEIGHT_QUANT_PREPROCESS

from .. import releases
from ..aclnn import acl_input, acl_tensor, call, transposed, warn_scrambled
from ..dtypes import named_dtype
from ..errors import require
from ..memory import block_of, empty, empty_nz

_E4M3, _E8M0 = (DType.FLOAT8_E4M3FN,), (DType.FLOAT8_E8M0,)
_FP4, _INT4 = (DType.FLOAT4_E2M1,), (DType.INT4,)
_NONE, _ANY = (DType.UNDEFINED,), ()
_TENSOR, _CHANNEL, _GROUP = "per-tensor", "per-channel", "per-group"
_RANK_2 = "of rank 2"

_DTYPE_ARGUMENTS = ("x_dtype", "weight_dtype", "weight_scale_dtype", "x_scale_dtype")


class _Flow(NamedTuple):
    """One data flow, as `torch_npu` recognises it from the arguments. aclnn judges them again."""

    name: str
    dtypes: tuple[tuple[DType, ...], ...]
    """What each of `_DTYPE_ARGUMENTS` may be."""
    scales: tuple[str, ...] = ()
    """The kinds of scale that the flow takes; none means any."""
    tag: Format | None = None
    """The tag of the NZ output. Outside MX, a transposed weight stays ND instead."""
    rank: int = 2
    takes_transposed: bool = True
    published: bool = True
    """Whether a released `torch_npu` has the flow."""

    @property
    def mx(self) -> bool:
        return self.dtypes[-1] == _E8M0

    def misses(
        self, dtypes: tuple[DType, ...], weight: torch.Tensor, scale: torch.Tensor
    ) -> list[str]:
        """Return each reason why the call is not this flow."""
        wanted = zip(_DTYPE_ARGUMENTS, dtypes, self.dtypes, strict=True)
        missed = [
            f"{name} is {found}, and must be {' or '.join(allowed)}".replace("UNDEFINED", "None")
            for name, found, allowed in wanted
            if allowed and found not in allowed
        ]
        if weight.dim() != self.rank:
            missed.append(f"weight has rank {weight.dim()}, and must have rank {self.rank}")
        if self.scales and not _kinds_of(scale).intersection(self.scales):
            shape = list(scale.shape)
            missed.append(f"weight_scale is {shape}, and must be {' or '.join(self.scales)}")
        if not self.takes_transposed and transposed(weight, 0):
            missed.append("weight is transposed, and must not be")
        return missed


_BYTES_16, _BYTES_8 = Format.FRACTAL_NZ_C0_16, Format.FRACTAL_NZ_C0_8
_FLOWS = (
    _Flow("MM_MX_A8W4", (_E4M3, _FP4, _E8M0, _E8M0), (), _BYTES_16),
    _Flow("GMM_MX_A8W4", (_E4M3, _FP4, _E8M0, _E8M0), (), _BYTES_16, rank=3),
    _Flow("A16S4", (HALVES, _INT4, _ANY, _ANY), (_TENSOR,)),
    _Flow("A16S4", (HALVES, _INT4, _ANY, _ANY), (_CHANNEL,), _BYTES_8),
    _Flow("A16S4", (HALVES, _INT4, _ANY, _NONE), (_GROUP,), _BYTES_8),
    _Flow("A16F4", (HALVES, _FP4, HALVES, _NONE), (_GROUP,), _BYTES_8, takes_transposed=False),
    _Flow("A16MXF4", (HALVES, _FP4, _E8M0, _NONE), (_RANK_2,), _BYTES_8),
    _Flow(
        "A16INT8",
        (HALVES, (DType.INT8,), HALVES, _NONE),
        (_TENSOR, _CHANNEL, _GROUP),
        published=False,
    ),
    _Flow(
        "A16FP8HIF8",
        (HALVES, (*_E4M3, DType.HIFLOAT8), HALVES, _NONE),
        (_CHANNEL,),
        published=False,
    ),
    _Flow("A8F4 T-CG", (_E4M3, _FP4, HALVES, _NONE), (_GROUP,), _BYTES_16, published=False),
)


def _kinds_of(scale: torch.Tensor) -> set[str]:
    rank = scale.dim()
    kinds = {
        _TENSOR: scale.numel() == 1,
        _CHANNEL: scale.shape[:-1] in ((), (1,)) and scale.numel() > 1,
        _GROUP: rank == 2 and scale.size(0) > 1,
        _RANK_2: rank == 2,
    }
    return {kind for kind, holds in kinds.items() if holds}


def _flow_for(dtypes: tuple[DType, ...], weight: torch.Tensor, scale: torch.Tensor) -> _Flow:
    """Return the first flow that matches, or raise an error that names the nearest."""
    for_this_weight = [flow for flow in _FLOWS if dtypes[1] in flow.dtypes[1]]
    flow = min(for_this_weight or _FLOWS, key=lambda each: len(each.misses(dtypes, weight, scale)))
    missed = flow.misses(dtypes, weight, scale)
    require(
        not missed,
        "npu_weight_quant_preprocess: Unsupported data flow combination: no data flow matches. "
        f"The nearest is {flow.name}, for which {'; '.join(missed)}",
    )
    return flow


def _check_mx(weight: torch.Tensor, scale: torch.Tensor) -> None:
    rank = weight.dim()
    require(
        scale.dim() == rank + 1,
        f"weight_scale has rank {scale.dim()}; with a weight of rank {rank} it must have rank "
        f"{rank + 1}",
    )
    for name, tensor in (("weight", weight), ("weight_scale", scale)):
        require(
            transposed(tensor, rank - 2),
            f"{name} must be transposed on dims {rank - 2} and {rank - 1}; it has the shape "
            f"{list(tensor.shape)} and the strides {list(tensor.stride())}",
        )


def _check_carrier(weight: torch.Tensor, dtype: DType) -> None:
    native = dtype in _FP4 and weight.dtype == torch.float4_e2m1fn_x2
    require(
        weight.dtype == torch.uint8 or native,
        f"a 4-bit weight ({dtype}) must be packed into a uint8 tensor, two values to a byte; "
        f"weight is {weight.dtype}",
    )


def _warn_if_unreleased(flow: _Flow, weight: torch.Tensor) -> None:
    if not flow.published:
        releases.warn_once(releases.UNPUBLISHED_FLOW)
    is_a16 = flow.dtypes[0] == HALVES
    if is_a16 and weight.dtype == torch.float4_e2m1fn_x2:
        releases.warn_once(releases.NATIVE_FP4_WEIGHT)


def _warn_if_scrambled(flow: _Flow, weight: torch.Tensor, scale: torch.Tensor) -> None:
    """Warn if the weight's N and the scale's differ by a factor of two.

    That is the only sign left when the bytes were transposed on the CPU, or transposed back.
    """
    if scale.dim() == 0:
        return
    columns = weight.size(-1)
    scale_n = scale.size(-2) if flow.mx else scale.size(-1)
    if transposed(weight, weight.dim() - 2):
        weight_n = columns
        suspect = scale_n == 2 * columns and columns not in scale.shape
    else:
        weight_n = 2 * columns
        has_own_warning = block_of(weight).transposed_as_bytes
        suspect = scale_n == columns and columns != 1 and not has_own_warning
    if suspect:
        warn_scrambled(f"weight is read as having N = {weight_n}, and weight_scale has {scale_n}")


def _outputs(
    flow: _Flow, weight: torch.Tensor, scale: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the output weight and scale: new where the layout changes, and else the inputs."""
    if flow.tag is None or (not flow.mx and transposed(weight, 0)):
        return weight, scale
    if not flow.mx:
        return empty_nz(tuple(weight.shape), weight.dtype, flow.tag), scale
    stored_scale = empty(tuple(scale.transpose(-3, -2).shape), scale.dtype)
    stored_weight = empty_nz(swap_last(tuple(weight.shape)), weight.dtype, flow.tag)
    return stored_weight.transpose(-2, -1), stored_scale.transpose(-3, -2)


def weight_quant_preprocess(
    weight: torch.Tensor,
    weight_scale: torch.Tensor,
    x_dtype: int,
    weight_dtype: int,
    weight_scale_dtype: int,
    weight_offset: torch.Tensor | None = None,
    bias: torch.Tensor | None = None,
    x_scale_dtype: int | None = None,
    k_group_size: int | None = 0,
) -> tuple[torch.Tensor | None, ...]:
    """Return the weight, the scale, the offset and the bias as their matmul takes them."""
    numbers = (x_dtype, weight_dtype, weight_scale_dtype, x_scale_dtype)
    dtypes = tuple(map(named_dtype, _DTYPE_ARGUMENTS, numbers))
    x, of_weight, of_scale, x_scale = dtypes
    flow = _flow_for(dtypes, weight, weight_scale)
    if flow.mx:
        _check_mx(weight, weight_scale)
    elif of_weight.bits == 4:
        _check_carrier(weight, of_weight)
    _warn_if_unreleased(flow, weight)
    if of_weight.bits == 4:
        _warn_if_scrambled(flow, weight, weight_scale)

    op = WEIGHT_QUANT_PREPROCESS
    names = ("weight", "weight_scale", "weight_offset", "bias")
    named = (of_weight, of_scale, DType.UNDEFINED, DType.UNDEFINED)
    inputs = (weight, weight_scale, weight_offset, bias)
    sources = [
        None if tensor is None else acl_input(name, tensor, dtype)
        for name, tensor, dtype in zip(names, inputs, named, strict=True)
    ]
    outputs = (*_outputs(flow, weight, weight_scale), weight_offset, bias)
    tensors: dict[str, Tensor | None] = {}
    for at, (source, output) in enumerate(zip(sources, outputs, strict=True)):
        if source is None or output is None:
            continue
        if output is inputs[at]:
            tensors[op.inputs[at]] = tensors[op.outputs[at]] = source
        else:
            tensors[op.inputs[at]] = source
            tensors[op.outputs[at]] = acl_tensor(names[at], output, named[at])
    call(op, tensors, xDtype=x, xScaleDtype=x_scale, kGroupSize=k_group_size or 0)
    return outputs


def weight_quant_preprocess_meta(
    weight: torch.Tensor, scale: torch.Tensor, *others: Any
) -> tuple[torch.Tensor, ...]:
    """Return the outputs' shapes and dtypes alone."""
    # The dispatcher passes arguments by position, and leaves out trailing defaults.
    _, _, _, offset, bias, *_ = (*others, None, None)
    return tuple(
        weight.new_empty(0) if tensor is None else torch.empty_like(tensor)
        for tensor in (weight, scale, offset, bias)
    )
