import numpy as np
import pytest
import torch
import torch_npu

from davsim import NotModelled
from support.mx import dequantized, in_pairs, plain_mx

FP4, E8M0 = torch_npu.float4_e2m1fn_x2, torch_npu.float8_e8m0fnu


def floats(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).bfloat16()


@pytest.mark.parametrize("shape", [(6, 96), (2, 3, 70), (4, 2), (64,)])
def test_the_default_is_fp4_in_bytes(shape):
    x = floats(*shape)
    y, scale = torch_npu.npu_dynamic_mx_quant(x.npu(), scale_alg=None)
    codes, scales = plain_mx(x.float().numpy().reshape(-1, shape[-1]), "FLOAT4_E2M1")
    assert (y.dtype, scale.dtype) == (torch.uint8, torch.uint8)
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    assert np.array_equal(y.cpu(), packed.reshape(*shape[:-1], -1))
    assert np.array_equal(scale.cpu(), in_pairs(scales).reshape(*shape[:-1], -1, 2))


def test_fp8_of_a_transposed_view():
    x = floats(70, 5)
    options = {"axis": 1, "dst_type": torch.float8_e5m2, "scale_alg": 1}
    y, _ = torch.ops.npu.npu_dynamic_mx_quant(x.npu().t(), **options)
    codes, _ = plain_mx(x.t().float().numpy(), "FLOAT8_E5M2", scale_alg=1)
    assert y.dtype == torch.float8_e5m2 and np.array_equal(y.cpu().view(torch.uint8), codes)


@pytest.mark.parametrize(
    ("k", "options", "error", "words"),
    [
        (64, {"axis": 2}, RuntimeError, "axis is 2"),
        (64, {"block_size": 48}, RuntimeError, "block_size is 48"),
        (63, {}, RuntimeError, "must be even"),
        (64, {"dst_type": torch.int8}, RuntimeError, "y-dtype"),
        (64, {"dst_type": torch.float8_e4m3fn, "round_mode": "floor"}, RuntimeError, "round-mode"),
        (64, {"axis": 0}, NotModelled, "axis 0"),
        (64, {"max_low_bound": 1.0}, NotModelled, "maxLowBound"),
    ],
)
def test_errors(k, options, error, words):
    with pytest.raises(error, match=words):
        torch_npu.npu_dynamic_mx_quant(floats(4, k).npu(), **options)


@pytest.mark.filterwarnings("error")
def test_a_layer_that_is_quantised_as_it_loads():
    x, w = floats(4, 128), floats(40, 128)
    weight, scale = torch_npu.npu_dynamic_mx_quant(w.npu(), dst_type=FP4, round_mode="round")
    cast = {"customize_dtype": torch.float8_e4m3fn, "input_dtype": FP4}
    weight = torch_npu.npu_format_cast(weight, 29, **cast).transpose(0, 1)
    x1, x1_scale = torch_npu.npu_dynamic_mx_quant(x.npu(), dst_type=torch.float8_e4m3fn)
    out = torch_npu.npu_quant_matmul(
        x1,
        weight,
        scale.transpose(0, 1),
        pertoken_scale=x1_scale,
        x2_dtype=FP4,
        scale_dtype=E8M0,
        pertoken_scale_dtype=E8M0,
        output_dtype=torch.bfloat16,
        group_sizes=[0, 0, 32],
    )
    left = dequantized(*plain_mx(x.float().numpy(), "FLOAT8_E4M3FN"), "FLOAT8_E4M3FN")
    right = dequantized(*plain_mx(w.float().numpy(), "FLOAT4_E2M1", "round"), "FLOAT4_E2M1")
    assert torch.equal(out.cpu(), torch.from_numpy(left @ right.T).float().bfloat16())
