"""Small inputs for the stand-in torch_npu, and plain formulas for its outputs."""

import numpy as np
import pytest
import torch
import torch_npu

from support.formulas import random_bytes

FP4, INT4, E8M0 = torch_npu.float4_e2m1fn_x2, torch_npu.int4, torch_npu.float8_e8m0fnu
E4M3, HALF = torch.float8_e4m3fn, torch.float16
FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def noise(*shape, dtype=torch.uint8):
    """Random bits on the npu."""
    data = torch.from_numpy(random_bytes(int(np.prod(shape)) * dtype.itemsize, seed=len(shape)))
    return data.view(dtype).reshape(shape).npu()


def ones(*shape, dtype=HALF):
    return torch.ones(shape, dtype=dtype, device="npu")


def tiled(tensor, c0):
    """The NZ bytes of a [..., R, C] tensor, with C0 counted in its own elements."""
    array = tensor.cpu().contiguous().view(torch.uint8).numpy()
    *batch, rows, columns = array.shape
    width = c0 * tensor.itemsize
    array = np.pad(array, [(0, 0)] * len(batch) + [(0, -rows % 16), (0, -columns % width)])
    return array.reshape(*batch, array.shape[-2], -1, width).swapaxes(-3, -2).tobytes()


def fails(code, text=""):
    return pytest.raises(RuntimeError, match=f"(?s){text}.*{code}$")
