"""The yScale that T-CG's matmul needs, and that the preprocessor does not make."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from davsim import Array, Case, DType, Finding, Layout, TensorSpec, decode, encode
from davsim_ops.quant_batch_matmul_v4 import weight_table
from davsim_ops.trans_quant_param import quant_words

from ..request import SCALE, finding
from .quantize import FP4_MAX

_FP8_MAX = 448.0
_FLOAT_EXPONENTS = (-126, 127)


def with_y_scale(case: Case, fit_fp8: bool = False) -> tuple[Case, Array]:
    """Give a T-CG preprocess case, and the UINT64 [1, N] that goes with its outputs.

    The factors are 1, unless `fit_fp8` moves a power of two out of each column's scales, so that
    the scaled weights fill the range of FP8, to which the matmul rounds them.
    """
    spec = _scale_of(case)
    scale = spec.descriptor
    storage = spec.given_storage() if fit_fp8 else None
    if storage is None:
        return case, quant_words(np.ones((1, scale.shape[-1])))
    layout = Layout.of(scale)
    codes, factors = fitted_to_fp8(layout.read(storage, scale.dtype), scale.dtype, group_axis=0)
    moved = layout.write(codes, scale.dtype, scale.storage_numel)
    tensors = {**case.tensors, SCALE.source: TensorSpec(scale, moved)}
    return replace(case, tensors=tensors), quant_words(factors)


def fitted_to_fp8(scales: Array, dtype: DType, group_axis: int) -> tuple[Array, Array]:
    """Move a power of two out of each column's scale codes. Gives the new codes, and the powers."""
    values = decode(scales, dtype).astype(np.float64)
    _, exponents = np.frexp(np.abs(values).max(group_axis, keepdims=True) * FP4_MAX / _FP8_MAX)
    factors = 2.0 ** np.clip(exponents, *_FLOAT_EXPONENTS)
    return encode(values / factors, dtype), factors


def fp8_risks(case: Case) -> Iterator[Finding]:
    """Warn of the groups in which the matmul will lose weights, as it rounds them to FP8."""
    spec = _scale_of(case)
    storage = spec.given_storage()
    if storage is None:
        return
    dtype = spec.descriptor.dtype
    counts = np.bincount(storage.view(dtype.code_type))
    used = np.flatnonzero(counts)
    table = weight_table(used, dtype)
    for rule, lost, effect in (
        ("fp8-overflow", table.overflows, "large weights overflow"),
        ("weights-flushed", table.flushed, "small weights become 0"),
    ):
        groups = counts[used[lost.any(axis=1)]].sum()
        if groups:
            message = f"in {groups} of {counts.sum()} groups, {effect} in the matmul's FP8"
            yield finding(rule, message, "move a power of two into yScale, as --fit-fp8 does")


def _scale_of(case: Case) -> TensorSpec:
    spec = case.tensors[SCALE.source]
    assert isinstance(spec, TensorSpec)
    return spec
