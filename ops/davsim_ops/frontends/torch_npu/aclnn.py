"""From torch tensors to aclTensors, and the call into an aclnn op."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from davsim import (
    Descriptor,
    DType,
    Fault,
    Finding,
    Format,
    NotModelled,
    Op,
    Outcome,
    QuirkWarning,
    Refused,
    Shape,
    Soc,
    Tensor,
)
from davsim_ops.frontends.callers import with_nd_mx_scale

from . import session
from .dtypes import element_dtype
from .errors import AclnnError, Code, FaultError, PackingWarning, not_modelled, require, warn
from .memory import StorageBlock, block_of

FORMAT_OF_NIBBLES = {
    Format.FRACTAL_NZ: Format.FRACTAL_NZ,
    Format.FRACTAL_NZ_C0_16: Format.FRACTAL_NZ_C0_32,
    Format.FRACTAL_NZ_C0_8: Format.FRACTAL_NZ_C0_16,
}
"""A tag counts C0 in bytes, and aclnn counts it in 4-bit values."""

_FORMAT_OF_RANK = {3: Format.NCL, 4: Format.NCHW, 5: Format.NCDHW}
_ONLY_TRACED = ("x2-descriptor-rewritten", "yscale-truncated", "weights-flushed")
"""Warnings that a script does not get: it has no descriptors, and any model loses these bits."""

_FP4, _E8M0 = "torch_npu.float4_e2m1fn_x2", "torch_npu.float8_e8m0fnu"
_DTYPE_ARGUMENTS = {
    "x1": f"x1_dtype={_FP4}",
    "x2": f"x2_dtype={_FP4}",
    "x1Scale": f"pertoken_scale_dtype={_E8M0}",
    "x2Scale": f"scale_dtype={_E8M0}",
    "weight": f"weight_dtype={_FP4} or torch_npu.int4",
    "weight[0]": f"weight_dtype={_FP4}",
    "perTokenScaleOptional[0]": f"per_token_scale_dtype={_E8M0}",
    "srcTensor": f"input_dtype={_FP4}",
}
"""For each operand of the matmuls and the cast, the argument that says what its bytes hold."""
_WEIGHTS = ("x2", "weight", "weight[0]")
_CONTAINER = "container-dtype"
_FOLLOW_THE_INPUT = ("out-rank", "out-format", "y-rank")
"""Rules that only the input can mend: `torch_npu` makes the output, with the input's rank."""


@dataclass(frozen=True, eq=False)
class _AclTensor(Tensor):
    block: StorageBlock
    """Keeps the GM of a temporary torch tensor from being freed before the call."""


def transposed(tensor: torch.Tensor, dim: int) -> bool:
    """Whether `dim` and the next are swapped, by `torch_npu`'s test. aclnn's is stricter."""
    if not 0 <= dim < tensor.dim() - 1:
        return False
    return tensor.stride(dim + 1) == tensor.stride(dim) * tensor.size(dim)


def acl_tensor(name: str, tensor: torch.Tensor, named: DType = DType.UNDEFINED) -> Tensor:
    """Return what aclnn sees of a tensor. `named` is its dtype argument, if it has one."""
    dtype, block = element_dtype(name, tensor, named), block_of(tensor)
    if block.device is not session.device():
        raise RuntimeError(f"{name} was made on a davsim device that has since been closed")
    view = Descriptor.of(dtype, tensor.shape, tensor.stride(), int(tensor.storage_offset()))
    if block.tiles:
        turned = view.rank >= 2 and view.strides[-2] == 1 and view.strides[-1] != 1
        view = view.replace(
            format=block.tag, storage_shape=block.tiles.storage_shape, c0_axis=-2 if turned else -1
        )
    else:
        view = view.replace(
            format=_FORMAT_OF_RANK.get(view.rank, Format.ND),
            storage_shape=(block.allocation.size // tensor.itemsize,),
        )
    if dtype.bits == 4:
        view = _as_nibbles(name, view)
    return _AclTensor(block.device, block.allocation, 0, view, block)


def _doubled(sizes: Shape, axis: int = -1) -> Shape:
    doubled = list(sizes)
    doubled[axis] *= 2
    return tuple(doubled)


def _packed_axis(view: Descriptor) -> int | None:
    """Return the axis along which `torch_npu` takes two values to share a byte, if it finds one."""
    if view.rank == 1:
        return -1
    (rows, columns), (row_stride, column_stride) = view.shape[-2:], view.strides[-2:]
    if row_stride == column_stride == 1:
        along_rows, along_columns = columns == 1, rows == 1
    else:
        along_rows, along_columns = column_stride == 1, row_stride == 1
    if along_rows:
        return -1
    return -2 if along_columns else None


def _as_nibbles(name: str, view: Descriptor) -> Descriptor:
    """Recount a view of bytes in 4-bit values."""
    require(view.rank, f"{name} is {view.dtype} with rank 0; it needs an axis to pack", Code.VALUE)
    require(
        not view.format.is_nz or view.format in FORMAT_OF_NIBBLES,
        f"{name} is {view.dtype} in {view.format}; a 4-bit NZ tensor must be in one of "
        + ", ".join(FORMAT_OF_NIBBLES),
        Code.VALUE,
    )
    axis = _packed_axis(view)
    kept = (-1, -2) if axis is None else (axis,)
    strides = (s if at in kept else 2 * s for at, s in enumerate(view.strides, -view.rank))
    return view.replace(
        shape=view.shape if axis is None else _doubled(view.shape, axis),
        strides=tuple(strides),
        offset=2 * view.offset,
        format=FORMAT_OF_NIBBLES.get(view.format, view.format),
        storage_shape=_doubled(view.storage_shape),
        c0_axis=axis if view.c0_axis and axis else view.c0_axis,
    )


def acl_input(name: str, tensor: torch.Tensor, named: DType = DType.UNDEFINED) -> Tensor:
    """Return `acl_tensor`, and warn of each way in which packed values go wrong in silence."""
    converted = acl_tensor(name, tensor, named)
    if converted.dtype.bits != 4:
        return converted
    offset = tensor.storage_offset()
    if offset:
        warn(
            f"{name} is a 4-bit slice with a storage offset of {offset} bytes. davsim reads it "
            "from there, but some torch_npu versions read the wrong bytes, from half that offset; "
            "take a .clone() of the slice while it is ND",
            PackingWarning,
        )
    # Transposed back, the bytes have their old shape, and may well have been packed along K.
    if block_of(tensor).transposed_as_bytes and tensor.stride(-1) == 1:
        warn_scrambled(f"{name} is 4-bit, and its bytes were transposed")
    return converted


def warn_scrambled(sign: str) -> None:
    """Warn that a packed weight may have been transposed as bytes. `sign` says what shows it."""
    warn(
        f"{sign}: it may have been scrambled by .t().contiguous(), which moves whole bytes, each "
        "with two neighbours along the old axis. Pass the .t() view as it is, or unpack, "
        "transpose and pack again",
        PackingWarning,
    )


@contextmanager
def as_torch_errors(api: str, advice: Sequence[str] = ()) -> Iterator[None]:
    """Raise davsim's errors as `torch_npu` words them, with a line for each piece of advice."""
    lines = "".join(f"\n{line}" for line in advice)
    try:
        yield
    except Refused as error:
        failed = f"call {api} failed, error code is {error.status}"
        if not error.status:
            failed = f"call {api} failed in tiling: its status is 0, and nothing is scheduled"
        message = f"{failed}\n{error.message} (rule {error.rule}){lines}"
        raise AclnnError(error.status, error.rule, message) from None
    except Fault as error:
        raise FaultError(Code.ACLNN.ending(f"call {api} has no defined result: {error}")) from None
    except NotModelled as error:
        reason = str(error).removeprefix("not modelled: ")
        raise not_modelled(f"{api}: {reason}{lines}") from None


def _worded(found: Finding, lead: str = "") -> str:
    hint = f"; {found.hint}" if found.hint else ""
    return f"{found.rule}: {lead}{found.message}{hint}"


def _also_broken(outcome: Outcome) -> list[str]:
    """Word the rules that would refuse the call next, so that one edit can mend them all."""
    found = outcome.plan.also_broken
    return [f"Also {_worded(each)}" for each in found if each.rule not in _FOLLOW_THE_INPUT]


def _dtype_advice(outcome: Outcome) -> list[str]:
    """For a call that did not run, name the dtype arguments that the script probably left out."""
    if outcome.plan.runs:
        return []
    notes = [_worded(found) for found in outcome.plan.warnings if found.rule == _CONTAINER]
    missing = []
    for name, tensor in outcome.call.tensors.items():
        # No matmul takes UINT8. INT8 is a real type, unless the op has found the weight packed.
        is_packed_int8 = tensor.dtype is DType.INT8 and name in _WEIGHTS and bool(notes)
        if name in _DTYPE_ARGUMENTS and (tensor.dtype is DType.UINT8 or is_packed_int8):
            missing.append(_DTYPE_ARGUMENTS[name])
    if missing:
        notes.append(f"To say what a tensor of bytes holds, pass {', '.join(missing)}")
    return notes


def _warnings(outcome: Outcome, soc: Soc) -> Iterator[str]:
    """Yield what is wrong with a call that ran, and what its matmul will make of the outputs."""
    for found in outcome.plan.quirks + outcome.plan.warnings:
        if found.rule not in _ONLY_TRACED:
            yield _worded(found)
    chain = outcome.op.chain(outcome.call, outcome.plan, soc, {})
    if chain is not None:
        for found in chain.violations:
            yield _worded(found, f"{chain.consumer} will refuse the outputs: ")
        for found in chain.hazards:
            yield _worded(found, f"{chain.consumer} will give a wrong result: ")


def call(
    op: Op, arguments: Mapping[str, Tensor | Sequence[Tensor] | None], **attrs: object
) -> None:
    """Run an aclnn op on the card, with errors and warnings as a torch script expects them."""
    tensors: dict[str, Tensor | None] = op.arguments(arguments)
    views = {name: tensor.descriptor for name, tensor in tensors.items() if tensor}
    bound = with_nd_mx_scale(op.bind(views, attrs))
    with session.labelled_device() as device:
        outcome = device.attempt(op, tensors, bound.attrs)
        links = session.take_links()
    with as_torch_errors(op.name, _also_broken(outcome) + _dtype_advice(outcome)):
        outcome.raise_unless_run()
    for message in _warnings(outcome, device.soc):
        warn(message, QuirkWarning)
    for link in links:
        warn(f"{link.rule}: {link.message}; {link.hint}", QuirkWarning)
