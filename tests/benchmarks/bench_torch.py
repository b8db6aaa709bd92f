"""The torch op against the Python API, on one of DeepSeek-R1's dense layers: 126 MiB packed.

And a program that asks for `memory_allocated()` after each allocation, at two lengths.
"""

import sys
import warnings
from importlib.util import find_spec

import numpy as np
from harness import ratio

import davsim
from davsim_ops.frontends.torch_npu import install
from davsim_ops.weight_quant_preprocess import preprocess

K, N = 7168, 36864


def main():
    install()
    warnings.filterwarnings("ignore", "unpublished-flow")
    import torch
    import torch_npu

    packed = np.random.default_rng(0).integers(0, 256, (K, N // 2), dtype=np.uint8)
    scale = np.ones((K // 32, N), np.float16)
    dtypes = (torch.float8_e4m3fn, torch_npu.float4_e2m1fn_x2, torch.float16)
    device = davsim.Device()

    def torch_inputs():
        return torch.from_numpy(packed).npu(), torch.from_numpy(scale).npu()

    def api_inputs():
        return device.tensor(packed, "FLOAT4_E2M1", (K, N)), device.tensor(scale)

    def torch_op(*inputs):
        return torch_npu.npu_weight_quant_preprocess(*inputs, *dtypes, k_group_size=32)

    theirs, ours = torch_inputs(), api_inputs()
    ratio(
        "torch op / Python API, T-CG to NZ, 126 MiB",
        lambda: torch_op(*theirs),
        lambda: preprocess(*ours),
        at_most=1.5,
    )
    ratio(
        "the same, with the upload",
        lambda: torch_op(*torch_inputs()),
        lambda: preprocess(*api_inputs()),
        at_most=1.5,
    )

    def program(tensors):
        return [
            (torch.empty(8, device="npu"), torch.npu.memory_allocated()) for _ in range(tensors)
        ]

    ratio(
        "memory_allocated() after each of 10,000 tensors / of 1,000",
        lambda: program(10_000),
        lambda: program(1_000),
        at_most=15,
        repeat=3,
    )


if __name__ == "__main__":
    sys.exit(main() if find_spec("torch") else print("skipped: torch is not installed"))
