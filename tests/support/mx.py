"""MX quantisation, slowly and in float64. gfloat does the rounding."""

from dataclasses import replace

import gfloat
import numpy as np
from gfloat import formats

FORMATS = {
    "FLOAT8_E4M3FN": formats.format_info_ocp_e4m3,
    "FLOAT8_E5M2": formats.format_info_ocp_e5m2,
    "FLOAT4_E2M1": formats.format_info_ocp_e2m1,
    "FLOAT4_E1M2": replace(formats.format_info_ocp_e2m1, name="e1m2", precision=3),
}
EMAX = {"FLOAT8_E4M3FN": 8, "FLOAT8_E5M2": 15, "FLOAT4_E2M1": 2, "FLOAT4_E1M2": 0}
MODES = {
    "rint": gfloat.RoundMode.TiesToEven,
    "round": gfloat.RoundMode.TiesToAway,
    "floor": gfloat.RoundMode.TowardNegative,
}


def plain_scales(largest, dtype, scale_alg):
    if scale_alg == 0:
        codes = np.maximum(0, np.frexp(largest)[1] - 1 - EMAX[dtype] + 127)
    else:
        bits = (largest.astype(np.float32) * np.float32(1 / FORMATS[dtype].max)).view(np.int32)
        field, fraction = bits >> 23, bits & 0x7FFFFF
        codes = field + np.where(field == 0, fraction > 2**22, fraction != 0)
    return np.select([~np.isfinite(largest), largest == 0], [255, 0], codes)


def plain_mx(x, dtype, round_mode="rint", scale_alg=0):
    """The codes [rows, K] and the scale codes [rows, ceil(K / 32)] of a float matrix."""
    form, k = FORMATS[dtype], x.shape[1]
    with np.errstate(all="ignore"):
        x = x.astype(np.float64)
        largest = np.stack([np.abs(x[:, at : at + 32]).max(1) for at in range(0, k, 32)], 1)
        scales = plain_scales(largest, dtype, scale_alg)
        own = scales[:, np.arange(k) // 32]
        factors = np.where((own == 0) & (scale_alg == 0), 0, 2.0 ** (127 - own))
        scaled = np.where(own == 255, 0, x * factors)
    rounded = gfloat.round_ndarray(form, scaled, MODES[round_mode], sat=True)
    grid = gfloat.decode_ndarray(form, np.arange(2 ** (form.k - 1)))
    codes = np.searchsorted(grid, np.abs(rounded)) + np.signbit(scaled) * 2 ** (form.k - 1)
    return codes.astype(np.uint8), scales.astype(np.uint8)


def dequantized(codes, scales, dtype):
    factors = (2.0 ** (scales - 127.0)).repeat(32, 1)[:, : codes.shape[1]]
    return gfloat.decode_ndarray(FORMATS[dtype], codes.astype(int)) * factors


def in_pairs(scales):
    return np.pad(scales, ((0, 0), (0, scales.shape[1] % 2))).reshape(len(scales), -1, 2)
