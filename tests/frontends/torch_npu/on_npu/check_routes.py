"""Layers that are loaded and applied as serving frameworks do it, against a float64 product."""

from itertools import product

import pytest
import torch
import torch_npu
from torch_npu import npu_dynamic_mx_quant, npu_format_cast

from support.npu import E4M3, E8M0, FP4, FP4_VALUES, fails

M, K, N = 6, 128, 192
COUNTS = torch.tensor([2, 0, 4])
BF16 = torch.bfloat16


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(shape[0])).to(BF16)


def mx_rounded(values, dtype):
    """Return the MX elements and the scale codes of float values, by the plain formula."""
    blocks = values.double().unflatten(-1, (-1, 32))
    exponents = blocks.abs().amax(-1).log2().floor() - (8 if dtype is E4M3 else 2)
    scaled = (blocks / 2.0 ** exponents[..., None]).flatten(-2)
    if dtype is E4M3:
        elements = scaled.clamp(-448, 448).float().to(E4M3)
    else:  # Halves go away from zero.
        middles = (FP4_VALUES[:7] + FP4_VALUES[1:8]).double() / 2
        codes = torch.bucketize(scaled.abs(), middles, right=True) + 8 * scaled.signbit()
        elements = (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8)
    return elements, (exponents + 127).to(torch.uint8)


def unpacked(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def as_seen(values, dtype):
    """Return what a matmul multiplies, once the values have gone through MX."""
    elements, scale = mx_rounded(values, dtype)
    if dtype is not E4M3:
        elements = FP4_VALUES[unpacked(elements).long()]
    return elements.double() * 2.0 ** (scale.double() - 127).repeat_interleave(32, -1)


def assert_product(result, x, weight):
    """Allow half a unit of BF16, and FP32 summation in any order."""
    expected = x @ weight.T
    bound = expected.abs() * 2**-8 + K * 2**-24 * (x.abs() @ weight.abs().T)
    assert (result.dtype, result.shape) == (BF16, expected.shape)
    assert ((result.cpu().double() - expected).abs() <= bound).all()


def from_checkpoint(values, dtype):
    weight, scale = mx_rounded(values, dtype)
    return weight.npu(), scale.npu().unflatten(-1, (-1, 2))


def quantised_on_load(values, dtype):
    mode = "rint" if dtype is E4M3 else "round"
    return npu_dynamic_mx_quant(values.npu(), dst_type=dtype, round_mode=mode)


def fp4_nz(weight):
    return npu_format_cast(weight, 29, customize_dtype=E4M3, input_dtype=FP4)


def fp8_nz(weight):
    return npu_format_cast(weight.t().contiguous(), 29, customize_dtype=E4M3)


def repacked_along_n(weight):
    codes = unpacked(weight).t().contiguous()
    return codes[:, 0::2] | codes[:, 1::2] << 4


def mx_linear(x, weight, scale, x_dtype, weight_dtype, e8m0=E8M0, bias=None):
    x, x_scale = quantised_on_load(x, x_dtype)
    return torch.ops.npu.npu_quant_matmul(
        x,
        weight,
        scale,
        pertoken_scale=x_scale,
        bias=bias,
        scale_dtype=e8m0,
        pertoken_scale_dtype=e8m0,
        x1_dtype=None if x_dtype is E4M3 else FP4,
        x2_dtype=None if weight_dtype is E4M3 else FP4,
        output_dtype=BF16,
        group_sizes=[1, 1, 32] if x_dtype == weight_dtype else [0, 0, 32],
    )


# The types of x and the weight, and how the loader lays the [N, K] weight out.
DENSE = {
    "w4a8": (E4M3, FP4, lambda weight: fp4_nz(weight).t()),
    "mxfp8-nz": (E4M3, E4M3, fp8_nz),
    "mxfp8-view": (E4M3, E4M3, torch.t),
    "mxfp4-view": (FP4, FP4, torch.t),
    "mxfp4-repacked": (FP4, FP4, repacked_along_n),
}
SPELLINGS = [(from_checkpoint, E8M0), (quantised_on_load, torch.float8_e8m0fnu)]


@pytest.mark.parametrize(("route", "spelling"), list(product(DENSE, SPELLINGS)))
def test_a_dense_mx_layer(route, spelling):
    (x_dtype, weight_dtype, lay_out), (source, e8m0) = DENSE[route], spelling
    x, values = random(M, K), random(N, K)
    layer = torch.nn.Module()
    weight, scale = source(values, weight_dtype)
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    layer.weight.data = lay_out(layer.weight.data)
    scale = scale.transpose(0, 1)
    if layer.weight.is_contiguous():
        scale = scale.contiguous()
    result = mx_linear(x, layer.weight, scale, x_dtype, weight_dtype, e8m0)
    assert_product(result, as_seen(x, x_dtype), as_seen(values, weight_dtype))


def test_a_w4a8_layer_refuses_the_bias_that_frameworks_pass():
    weight, scale = from_checkpoint(random(N, K), FP4)
    operands = (random(M, K), fp4_nz(weight).t(), scale.transpose(0, 1), E4M3, FP4)
    with fails("ERR00100", "rule bias-rank.*Also mx-bias-dtype"):
        mx_linear(*operands, bias=random(N).float().npu())


def test_a_w4a8_layer_says_which_inputs_of_rank_3_to_flatten():
    weight, scale = from_checkpoint(random(N, K), FP4)
    with fails("ERR00100", r"view x1 as \[6, 128\].*Also x1scale-rank") as error:
        mx_linear(random(2, 3, K), fp4_nz(weight).t(), scale.transpose(0, 1), E4M3, FP4)
    assert "Also out-" not in str(error.value)


def test_a_scale_of_one_pair_of_groups_stays_transposed_until_it_is_cloned():
    x, values = random(M, 64), random(N, 64)
    weight, scale = from_checkpoint(values, E4M3)
    scale = scale.transpose(0, 1).contiguous()
    with fails("ERR01001", r"only scale is.*\.clone\(memory_format"):
        mx_linear(x, fp8_nz(weight), scale, E4M3, E4M3)
    scale = scale.clone(memory_format=torch.contiguous_format)
    result = mx_linear(x, fp8_nz(weight), scale, E4M3, E4M3)
    assert_product(result, as_seen(x, E4M3), as_seen(values, E4M3))


def test_a_dense_w8a16_layer():
    x, weight = random(M, K), (random(N, K) * 20).to(torch.int8)
    scale, offset = 2.0 ** random(N, 1).round(), random(N, 1).round()
    result = torch_npu.npu_weight_quant_batchmatmul(
        x=x.npu(),
        weight=npu_format_cast(weight.npu().t().contiguous(), 29),
        antiquant_scale=scale.npu().flatten(),
        antiquant_offset=offset.npu().flatten(),
    )
    assert_product(result, x.double(), (weight.double() + offset) * scale)


def test_new_values_are_copied_into_a_weight_that_stays_nz():
    x, values = random(M, K), random(N, K).flip(0)
    kept = fp8_nz(from_checkpoint(random(N, K), E4M3)[0])
    address = kept.data_ptr()
    weight, scale = from_checkpoint(values, E4M3)
    kept.copy_(fp8_nz(weight))
    result = mx_linear(x, kept, scale.transpose(0, 1).contiguous(), E4M3, E4M3)
    assert_product(result, as_seen(x, E4M3), as_seen(values, E4M3))
    assert kept.data_ptr() == address


def stacked(weight, scale):
    return [fp4_nz(weight).transpose(1, 2)], [scale.transpose(1, 2)]


def stacked_with_e8m0_scales(weight, scale):
    return stacked(weight, scale.view(torch.float8_e8m0fnu))


def one_by_one(weight, scale):
    weights = [fp4_nz(each.clone()).t() for each in weight]
    return weights, [each.clone().transpose(0, 1) for each in scale]


@pytest.mark.parametrize("lay_out", [stacked, stacked_with_e8m0_scales, one_by_one])
@pytest.mark.parametrize(
    "options", [{"split_item": 2, "x_dtype": E4M3}, {"split_item": 3, "tuning_config": [0]}]
)
def test_w4a8_experts(lay_out, options):
    x, values = random(M, K), random(len(COUNTS), N, K)
    weights, scales = lay_out(*from_checkpoint(values, FP4))
    rows, row_scales = npu_dynamic_mx_quant(x.npu(), axis=1, dst_type=E4M3, scale_alg=None)
    (result,) = torch.ops.npu.npu_grouped_matmul(
        [rows],
        weights,
        antiquant_scale=scales,
        per_token_scale=[row_scales],
        group_list=COUNTS.npu(),
        group_list_type=1,
        group_type=0,
        weight_dtype=FP4,
        per_token_scale_dtype=E8M0,
        output_dtype=BF16,
        **options,
    )
    sizes = COUNTS.tolist()
    groups = zip(result.split(sizes), as_seen(x, E4M3).split(sizes), values, strict=True)
    for found, tokens, expert in groups:
        assert_product(found, tokens, as_seen(expert, FP4))
