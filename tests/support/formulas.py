"""The slow, obvious twins of the kernels, and small inputs for them."""

import json

import numpy as np


def random_bytes(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count, dtype=np.uint8)


def nibbles(packed):
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(-1)


def packed(codes):
    flat = np.asarray(codes, np.uint8).reshape(-1)
    return flat[0::2] | flat[1::2] << 4


def tcg_nz(codes):
    """The FRACTAL_NZ_C0_32 bytes of [K, N] 4-bit codes."""
    k, n = np.indices(codes.shape)
    k_blocks, n_blocks = -(-codes.shape[0] // 16), -(-codes.shape[1] // 32)
    storage = np.zeros(n_blocks * k_blocks * 16 * 32, np.uint8)
    storage[((n // 32 * k_blocks + k // 16) * 16 + k % 16) * 32 + n % 32] = codes
    return packed(storage)


def tcg_case(k=64, n=40, id="tcg", **tensors):
    return {
        "id": id,
        "op": "aclnnWeightQuantPreprocess",
        "tensors": {
            "weight": {"dtype": "FLOAT4_E2M1", "shape": [k, n]},
            "weightScale": {"dtype": "FLOAT16", "shape": [-(-k // 32), n]},
            "outWeight": "auto",
            "outWeightScale": "auto",
            **tensors,
        },
        "attrs": {"xDtype": "FLOAT8_E4M3FN", "xScaleDtype": "UNDEFINED", "kGroupSize": 32},
    }


def write_cases(path, *cases):
    path.write_text("".join(json.dumps(case) + "\n" for case in cases))
    return path
