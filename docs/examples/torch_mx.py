"""An MX linear layer, prepared as inference frameworks do it: a format cast, then a transpose.

Plain torch_npu code. Run it with `davsim python torch_mx.py`.
"""

import torch
import torch_npu

M, K, N = 4, 128, 40
FP4, E8M0 = torch_npu.float4_e2m1fn_x2, torch_npu.float8_e8m0fnu
MAGNITUDES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


class MxLinear(torch.nn.Module):
    def __init__(self, weight, scale):
        """As checkpoints have them: uint8 (N, K/2) and uint8 (N, K/32)."""
        super().__init__()
        self.weight = torch.nn.Parameter(weight, requires_grad=False)
        self.scale = torch.nn.Parameter(scale, requires_grad=False)

    def prepare(self):
        self.weight.data = torch_npu.npu_format_cast(
            self.weight.data, 29, customize_dtype=torch.float8_e4m3fn, input_dtype=FP4
        ).transpose(0, 1)
        self.scale.data = self.scale.data.reshape(N, K // 64, 2).transpose(0, 1)

    def forward(self, x, x_scale):
        return torch_npu.npu_quant_matmul(
            x,
            self.weight,
            self.scale,
            pertoken_scale=x_scale,
            x2_dtype=FP4,
            scale_dtype=E8M0,
            pertoken_scale_dtype=E8M0,
            output_dtype=torch.bfloat16,
            group_sizes=[0, 0, 32],
        )


torch.manual_seed(0)
codes = torch.randint(0, 16, (N, K), dtype=torch.uint8)
scale = torch.randint(125, 129, (N, K // 32), dtype=torch.uint8)
x = torch.randint(-2, 3, (M, K)).to(torch.float8_e4m3fn)

layer = MxLinear(codes[:, 0::2] | codes[:, 1::2] << 4, scale).npu()
layer.prepare()
y = layer(x.npu(), torch.full((M, K // 64, 2), 127, dtype=torch.uint8, device="npu"))

factors = 2.0 ** (scale.float() - 127).repeat_interleave(32, 1)
values = torch.cat([MAGNITUDES, -MAGNITUDES])[codes.long()] * factors
assert torch.equal(y.cpu(), (x.float() @ values.t()).bfloat16())
print(f"the weight is {torch_npu.get_npu_format(layer.weight)}, and the product is right")
