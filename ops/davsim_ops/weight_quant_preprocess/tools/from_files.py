"""Makes a case from tensor files, for `davsim preprocess`."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Literal

from davsim import (
    AUTO,
    Case,
    Descriptor,
    DType,
    Finding,
    InputError,
    Shape,
    StoredTensor,
    TensorSpec,
    ceil_div,
    open_tensor,
    parse_shape,
    storage_for,
    swap_last,
    transpose,
    unpack,
)
from davsim_ops.quant.operands import exchange_mx

from ..request import (
    BIAS,
    MX_GROUP_PAIR,
    NAME,
    OFFSET,
    SCALE,
    WEIGHT,
    Role,
    finding,
    usual_x_scale_dtype,
)
from .quantize import quantize
from .schemes import integer_claim

File = str | Path
Axes = Literal["kn", "nk"]
_AXES: tuple[Axes, ...] = ("kn", "nk")
_FLOATS = (DType.FLOAT, DType.FLOAT16, DType.BF16, DType.DOUBLE)


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The files of a call, and what they do not say. The defaults are T-CG's."""

    weight: File
    scale: File | None = None
    offset: File | None = None
    bias: File | None = None
    quantize: bool = False
    """The weight is a float one, and the scale is made from it."""
    axes: Axes | None = None
    """Whether the weight file has K or N first."""
    layout: Literal["nz", "nd"] | None = None
    """What T-CG should write: "nd" passes the weight transposed, and "nz" row-major."""
    shape: Iterable[int] | str | None = None
    """[K, N], in elements."""
    dtype: DType | str | None = None
    scale_dtype: DType | str | None = None
    scale_shape: Iterable[int] | str | None = None
    bias_dtype: DType | str | None = None
    x_dtype: DType | str = DType.FLOAT8_E4M3FN
    x_scale_dtype: DType | str | None = None
    group_size: int = 32
    nd_mx_scale: bool = False
    round_mode: str = "rint"
    """How `quantize` rounds an MX weight."""


def case_from_files(inputs: Inputs) -> Case:
    """Make the call that preprocesses these files into fresh outputs.

    Codes that their file declares as integers are taken for FP4 only if `dtype` says so.
    """
    if inputs.quantize and inputs.scale is not None:
        raise InputError("--quantize makes the scale: leave out SCALE")
    if inputs.round_mode != "rint" and not inputs.quantize:
        raise InputError("--round-mode needs --quantize")
    if inputs.group_size < 1 and inputs.quantize:
        raise InputError(f"--group-size must be positive, not {inputs.group_size}")
    specs = _quantized(inputs) if inputs.quantize else _as_given(inputs)
    scale, n = specs[SCALE].descriptor, specs[WEIGHT].descriptor.shape[-1]
    if inputs.bias is not None:
        stored = open_tensor(inputs.bias)
        like_scale = scale.dtype if scale.dtype in _FLOATS else DType.BF16
        dtype = inputs.bias_dtype or stored.dtype or like_scale
        specs[BIAS] = TensorSpec(Descriptor.of(dtype, stored.shape or (1, n)), stored)
    if inputs.offset is not None and OFFSET not in specs:
        stored = open_tensor(inputs.offset)
        specs[OFFSET] = TensorSpec(scale.replace(dtype=stored.dtype or scale.dtype), stored)
    tensors: dict[str, TensorSpec | Literal["auto"]] = {r.source: s for r, s in specs.items()}
    return Case(
        id="preprocess",
        op=NAME,
        tensors=tensors | {role.target: AUTO for role in specs},
        attrs={
            "xDtype": inputs.x_dtype,
            "xScaleDtype": inputs.x_scale_dtype or usual_x_scale_dtype(inputs.x_dtype, scale.dtype),
            "kGroupSize": inputs.group_size,
            "ndMxScale": inputs.nd_mx_scale,
        },
    )


def code_warnings(inputs: Inputs) -> tuple[Finding, ...]:
    """Warn where `dtype` takes codes for something other than their file says."""
    if inputs.quantize or inputs.dtype is None:
        return ()
    weight, dtype = open_tensor(inputs.weight), DType.parse(inputs.dtype)
    if dtype is DType.FLOAT4_E2M1 and integer_claim(weight):
        message = f"{weight.name} is read as FP4, but {integer_claim(weight)}"
        return (finding("codes-not-fp4", message, "quantise the float model to FP4"),)
    has_offset = weight.dtype is DType.INT32 and weight.name.endswith("weight_packed")
    if dtype is DType.INT4 and has_offset:
        message = f"compressed-tensors adds 8 to {weight.name}, and INT4 is two's complement"
        return (finding("codes-not-int4", message, "flip the top bit of each code"),)
    return ()


def _quantized(inputs: Inputs) -> dict[Role, TensorSpec]:
    stored = open_tensor(inputs.weight)
    if inputs.axes is None:
        raise InputError(
            f"say how {stored.label} is stored: --axes nk for [N, K], as a torch Linear has it, "
            "or --axes kn for [K, N]"
        )
    shape = None if inputs.shape is None else _in_file_order(parse_shape(inputs.shape), inputs.axes)
    tensor = stored.descriptor(inputs.dtype, shape)
    if tensor.dtype not in _FLOATS or tensor.format.private:
        raise InputError(f"--quantize takes a float weight in ND, and {stored.label} is {tensor}")
    codes = unpack(storage_for(stored, tensor), tensor.dtype)
    try:
        made = quantize(
            codes.reshape(tensor.shape),
            codes_of=tensor.dtype,
            axes=inputs.axes,
            layout=inputs.layout or "nz",
            group_size=inputs.group_size,
            scale_dtype=inputs.scale_dtype or DType.BF16,
            round_mode=inputs.round_mode,
        )
    except InputError as error:
        raise InputError(f"{stored.label}: {error}") from None
    return {
        WEIGHT: TensorSpec(made.weight, made.weight_bytes),
        SCALE: TensorSpec(made.scale, made.scale_bytes),
    }


def _as_given(inputs: Inputs) -> dict[Role, TensorSpec]:
    weight = open_tensor(inputs.weight)
    if inputs.scale is None:
        raise InputError("give a SCALE file, or --quantize to start from a float weight")
    scale = open_tensor(inputs.scale)
    dtype = _weight_dtype(inputs, weight)
    scale_dtype = _scale_dtype(inputs, scale)
    mx = usual_x_scale_dtype(inputs.x_dtype, scale_dtype) is DType.FLOAT8_E8M0
    shape, axes = _orientation(
        inputs, weight, scale, dtype, "nk" if mx or inputs.layout == "nd" else "kn"
    )
    transposed = mx or (inputs.layout == "nd" if inputs.layout else axes == "nk")
    turn = transposed != (axes == "nk")
    specs = {WEIGHT: _matrix(weight, dtype, shape, axes, turn)}
    *batch, k, n = shape
    if mx and inputs.scale_shape is None:
        pairs = Descriptor.of(scale_dtype, (*batch, n, ceil_div(k, MX_GROUP_PAIR), 2))
        view = pairs.replace(shape=exchange_mx(pairs.shape), strides=exchange_mx(pairs.strides))
        specs[SCALE] = TensorSpec(view, scale)
        return specs
    groups = (*batch, _groups(inputs, k), n)
    wanted = groups if inputs.scale_shape is None else parse_shape(inputs.scale_shape)
    offset = {} if inputs.offset is None else {OFFSET: open_tensor(inputs.offset)}
    for role, stored in ({SCALE: scale} | offset).items():
        kind = scale_dtype if role is SCALE else stored.dtype or scale_dtype
        fits = [each for each in (axes, *_AXES) if stored.shape == _in_file_order(wanted, each)]
        # N values in one row may be a scale for each channel, so they stay as they are.
        is_flat = stored.shape is None or (stored.shape == (prod(wanted),) and prod(wanted) != n)
        if len(wanted) >= 2 and (fits or is_flat):
            specs[role] = _matrix(stored, kind, wanted, fits[0] if fits else axes, turn)
        elif inputs.scale_shape is None and stored.shape is not None:
            # The op and the matmul judge a scale of any other shape.
            specs[role] = TensorSpec(Descriptor.of(kind, stored.shape), stored)
        else:
            specs[role] = TensorSpec(Descriptor.of(kind, wanted), stored)
    return specs


def _groups(inputs: Inputs, k: int) -> int:
    return ceil_div(k, inputs.group_size) if inputs.group_size > 0 else 1


def _weight_dtype(inputs: Inputs, stored: StoredTensor) -> DType:
    """Bytes are packed FP4, unless 16-bit activations make an 8-bit weight possible."""
    if inputs.dtype is not None:
        return DType.parse(inputs.dtype)
    own = stored.dtype or DType.UINT8
    widths = (4, 8) if DType.parse(inputs.x_dtype).bits == 16 else (4,)
    if own.bits in widths and own is not DType.UINT8:
        return own
    claim = integer_claim(stored)
    if claim:
        raise InputError(
            f"{stored.label} holds integer codes, such as INT4, and not FP4: {claim}; "
            "--dtype says how to read them all the same"
        )
    return DType.FLOAT4_E2M1


def _scale_dtype(inputs: Inputs, stored: StoredTensor) -> DType:
    own = stored.widened_from or stored.dtype or DType.BF16
    if inputs.scale_dtype is None and own in (DType.UINT8, DType.UINT16, DType.INT16):
        raise InputError(f"{stored.label} holds {own}: say with --scale-dtype what its bits mean")
    return DType.parse(inputs.scale_dtype or own)


def _orientation(
    inputs: Inputs, weight: StoredTensor, scale: StoredTensor, dtype: DType, usual: Axes
) -> tuple[Shape, Axes]:
    """Find [K, N], and which comes first in the file: as told, as shapes prove, or as usual."""
    candidates = (inputs.axes,) if inputs.axes else (usual, *_AXES)
    if inputs.shape is not None:
        shape = parse_shape(inputs.shape)
        options = [(shape, axes) for axes in candidates]
        rows = (weight.shape or ())[-2:-1]
        proven = [each for each in options if _in_file_order(*each)[-2:-1] == rows]
    else:
        shape = weight.descriptor(dtype).shape
        options = [(_in_file_order(shape, axes), axes) for axes in candidates]
        found = sorted(scale.shape or ())
        proven = [
            (kn, axes)
            for kn, axes in options
            if len(kn) == 2 and sorted((_groups(inputs, kn[0]), kn[1])) == found
        ]
    if len(shape) < 2:
        raise InputError(f"{weight.label} has shape {list(shape)}: give K and N with --shape KxN")
    return (proven or options)[0]


def _in_file_order(shape: Shape, axes: Axes) -> Shape:
    return swap_last(shape) if axes == "nk" and len(shape) >= 2 else shape


def _matrix(stored: StoredTensor, dtype: DType, shape: Shape, axes: Axes, turn: bool) -> TensorSpec:
    """A view of `shape` on the file's own order, or with `turn`, on a copy in the other order."""
    as_filed = Descriptor.of(dtype, _in_file_order(shape, axes))
    storage = storage_for(stored, as_filed)
    if turn:
        as_filed, storage = as_filed.T.as_dense(), transpose(storage, as_filed.shape, dtype)
    return TensorSpec(as_filed.T if (axes == "nk") != turn else as_filed, storage)
