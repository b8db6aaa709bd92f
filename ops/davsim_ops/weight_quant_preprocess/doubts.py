"""Why a copied output may differ from its input although the device is right.

A dump has storages, and no views. A 4-bit weight and an E8M0 scale are copied only as far as their
views go, and a strided tensor only where its strides lead. The rest of the output is arbitrary.
"""

from functools import partial
from math import gcd, isqrt

import numpy as np

from davsim import (
    NEVER_WRITTEN,
    Bytes,
    Descriptor,
    Doubt,
    DType,
    Evidence,
    StoredTensor,
    ceil_div,
)
from davsim_ops.quant.operands import GROUP

from .request import MX_GROUP_PAIR, SCALE, WEIGHT, Role

_SHORT_TAIL_BYTES = 4
"""A tail this short can resemble the input by chance."""


def strided_copy(evidence: Evidence, role: Role, output: StoredTensor) -> Doubt | None:
    """A ViewCopy kernel shows that a view is not contiguous, so it may skip part of its storage."""
    for kernel in evidence.kernels:
        if kernel.name.startswith("ViewCopy") and kernel.inputs:
            before = kernel.inputs[0]
            if (before.address, before.used_size) == (output.address, output.used_size):
                reason = (
                    "a ViewCopy wrote it, and a dump has no strides or offset (with an offset, "
                    "upstream has the quirk strided-source-offset); add --given "
                    f"{role.source}.shape=... --given {role.source}.strides=..."
                )
                return Doubt(reason, before)
    return None


def partial_copy(role: Role, weight: Descriptor, scale: Descriptor) -> Doubt | None:
    """The sizes of the two storages may leave room for a view that is only the start of one."""
    weights, scales = weight.storage_numel, scale.storage_numel
    is_grouped = weight.dtype is DType.FLOAT4_E2M1  # INT4 has scales of any granularity.
    if is_grouped and weights == scales * GROUP:
        return None
    fits = _fit_in_groups(weights, scales) if is_grouped else weights % scales == 0
    reason = "its view may be a slice of the storage, and only the view is copied"
    if role is SCALE and scale.dtype is DType.FLOAT8_E8M0:
        is_likely = not fits and scales * GROUP > weights
    elif role is WEIGHT and weight.dtype.bits == 4:
        is_flat = len(weight.storage_shape) == 1
        has_odd_size = any(size % 2 for size in weight.storage_shape)
        is_likely = (is_flat and not fits) or has_odd_size
        if is_grouped and (is_flat or has_odd_size):
            reason += ", or less if K is odd (the quirk packed-dim-odd)"
    else:
        return None
    flags = f"add --given {role.source}.shape=... --given {role.source}.strides=..."
    return Doubt(f"{reason}; {flags}", explanation=partial(_differs_in_tail, is_likely))


def _fit_in_groups(weights: int, scales: int) -> bool:
    """Whether some N, with an even K, gives just so many weights and scales in groups of 32."""
    common = gcd(weights, scales)
    small = [n for n in range(1, isqrt(common) + 1) if common % n == 0]
    for n in {*small, *(common // n for n in small)} - {1}:
        k = weights // n
        if k % 2 == 0 and scales // n in (ceil_div(k, GROUP), 2 * ceil_div(k, MX_GROUP_PAIR)):
            return True
    return False


def _differs_in_tail(is_likely: bool, expected: Bytes, actual: Bytes) -> bool:
    """Whether the two sides start alike, and are unrelated from some point on.

    Unless the sizes make a shorter view likely, one changed nibble at the end is not enough.
    """
    flips = expected ^ actual
    first = int(np.argmax(flips != 0))
    # Past the end of a storage, a simulated dump has the same pattern on both sides.
    end = np.flatnonzero(flips | (expected != NEVER_WRITTEN))[-1] + 1
    tail = flips[first:end]
    differing_nibbles = np.count_nonzero(tail & 0x0F) + np.count_nonzero(tail & 0xF0)
    is_unrelated = differing_nibbles > tail.size or (is_likely and tail.size <= _SHORT_TAIL_BYTES)
    return first > 0 and bool(is_unrelated)
