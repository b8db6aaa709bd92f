"""T-CG in PyTorch: preprocess an FP4 weight in both layouts, and multiply by it.

Plain torch_npu code. Run it with `davsim python torch_tcg.py`.
"""

import torch
import torch_npu

M, K, N = 4, 128, 72
FP4 = torch_npu.float4_e2m1fn_x2
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def packed(codes):
    """Two codes to a byte along the last axis, the even one in the low nibble."""
    return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous()


torch.manual_seed(0)
codes = torch.randint(0, 16, (K, N), dtype=torch.uint8)
scale = (2.0 ** torch.randint(-2, 2, (K // 32, N))).bfloat16()
x = torch.randint(-2, 3, (M, K)).to(torch.float8_e4m3fn)

values = torch.cat([MAGNITUDES, -MAGNITUDES])[codes.long()] * scale.repeat_interleave(32, 0)
expected = (x.float() @ values).bfloat16()

layouts = {
    "row-major": (packed(codes).npu(), scale.npu()),
    "transposed": (packed(codes.t()).npu().t(), scale.t().contiguous().npu().t()),
}
y_scale = torch_npu.npu_trans_quant_param(torch.ones(1, N, device="npu"))
for name, (weight, weight_scale) in layouts.items():
    weight, weight_scale, _, _ = torch_npu.npu_weight_quant_preprocess(
        weight, weight_scale, torch.float8_e4m3fn, FP4, torch.bfloat16, k_group_size=32
    )
    y = torch_npu.npu_quant_matmul(
        x.npu(),
        weight,
        weight_scale,
        y_scale=y_scale,
        x2_dtype=FP4,
        output_dtype=torch.bfloat16,
        group_sizes=[0, 0, 32],
    )
    assert torch.equal(y.cpu(), expected)
    print(f"{name}: the weight is {torch_npu.get_npu_format(weight)}, and the product is right")
