import pytest
import torch
import torch_npu
from torch_npu import npu_format_cast, npu_quant_matmul

from support.formulas import packed
from support.npu import E4M3, E8M0, FP4, FP4_VALUES, fails

M, K, N = 4, 128, 40
torch.manual_seed(0)
X, W = (torch.randint(0, 16, shape, dtype=torch.uint8) for shape in ((M, K), (K, N)))
EXPONENTS = torch.randint(-2, 2, (K // 64, N, 2))
FACTORS = 2.0 ** EXPONENTS.transpose(1, 2).reshape(-1, N).repeat_interleave(32, 0)


def mx_operand(codes, is_fp4):
    if not is_fp4:
        return FP4_VALUES[codes.long()].to(E4M3).contiguous().npu()
    return torch.from_numpy(packed(codes.numpy())).reshape(len(codes), -1).npu()


def mx(x2, scale, is_fp4):
    ones = torch.full((M, K // 64, 2), 127, dtype=torch.uint8).npu()
    options = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "group_sizes": [1, 1, 32]}
    if is_fp4:
        options |= {"x1_dtype": FP4, "x2_dtype": FP4}
    x1 = mx_operand(X, is_fp4)
    return npu_quant_matmul(
        x1, x2, scale, pertoken_scale=ones, output_dtype=torch.float32, **options
    )


@pytest.mark.parametrize("is_fp4", [False, True])
@pytest.mark.parametrize("is_nz", [False, True])
@pytest.mark.parametrize("is_turned", [False, True])
def test_full_mx(is_fp4, is_nz, is_turned, calls):
    x2, scale = mx_operand(W.t() if is_turned else W, is_fp4), (EXPONENTS + 127).to(torch.uint8)
    if is_nz:
        x2 = npu_format_cast(x2, 29)
    if is_turned:
        x2, scale = x2.t(), scale.transpose(0, 1).contiguous().npu().transpose(0, 1)
    wanted = FP4_VALUES[X.long()] @ (FP4_VALUES[W.long()] * FACTORS)
    assert torch.equal(mx(x2, scale.npu(), is_fp4).cpu(), wanted)
    assert calls[-1].op == ("aclnnQuantMatmulWeightNz" if is_nz else "aclnnQuantMatmulV5")


def test_mx_refusals():
    scale = (EXPONENTS + 127).to(torch.uint8).npu()
    with fails("ERR01001", "x2 and scale must both be transposed"):
        mx(mx_operand(W.t(), True).t(), scale, True)
    for_fp8 = npu_format_cast(mx_operand(W, True), 29, customize_dtype=E4M3, input_dtype=FP4)
    with fails("ERR00100", "cast again.*nz-x2-format"):
        mx(for_fp8, scale, True)


A, B = X.to(torch.int8) - 8, W.to(torch.int8) - 8
SUMS = A.float() @ B.float()


@pytest.mark.parametrize(("dtype", "is_packed"), [(torch.float16, True), (torch.bfloat16, False)])
def test_a_static_float_scale_is_packed_unless_the_output_is_bf16(dtype, is_packed, calls):
    out = npu_quant_matmul(A.npu(), B.npu(), torch.full((N,), 0.25).npu(), output_dtype=dtype)
    assert torch.equal(out.cpu(), (SUMS / 4).to(dtype))
    assert ("aclnnTransQuantParamV3" in [each.op for each in calls]) == is_packed


def test_int8_by_token_and_in_blocks():
    rows, half = torch.tensor([1.0, 2, 4, 8]), torch.full((1, 1), 0.5).npu()
    wanted, options = (SUMS * rows[:, None] / 2).bfloat16(), {"output_dtype": torch.bfloat16}
    weight = torch_npu.npu_format_cast(B.npu(), 29)
    out = npu_quant_matmul(A.npu(), weight, half[0], pertoken_scale=rows.npu(), **options)
    assert torch.equal(out.cpu(), wanted)
    options |= {"pertoken_scale": rows[:, None].npu(), "group_sizes": [1, 128, 128]}
    assert torch.equal(npu_quant_matmul(A.npu(), B.npu(), half, **options).cpu(), wanted)
