import numpy as np
import pytest
import torch
import torch_npu
from torch_npu import get_npu_format, npu_convert_weight_to_int4pack, npu_format_cast

from davsim import QuirkWarning
from davsim_ops.frontends.torch_npu import PackingWarning, raw_bytes
from support.formulas import packed, tcg_nz
from support.npu import E4M3, E8M0, FP4, FP4_VALUES, HALF, fails, noise, ones, tiled

M, K, N = 3, 128, 40
torch.manual_seed(0)
CODES = torch.randint(0, 16, (K, N), dtype=torch.uint8)
EXPONENTS = torch.randint(-2, 2, (K // 32, N))
X = torch.randint(-2, 3, (M, K)).to(E4M3)
VALUES = FP4_VALUES[CODES.long()]
PRODUCT = X.float() @ (VALUES * 2.0 ** EXPONENTS.repeat_interleave(32, 0))


def bytes_of(codes):
    return torch.from_numpy(packed(codes.numpy())).reshape(len(codes), -1).npu()


def carried(values):
    cast = npu_format_cast(values.contiguous().npu(), 29, customize_dtype=E4M3)
    return npu_convert_weight_to_int4pack(cast)


def cast_fp4(weight):
    return npu_format_cast(weight, 29, customize_dtype=E4M3, input_dtype=FP4)


def tcg_scale():
    return (2.0**EXPONENTS).half().npu()


def mx_scale():
    return (
        (EXPONENTS.t() + 127).to(torch.uint8).reshape(N, -1, 2).contiguous().npu().transpose(0, 1)
    )


def tcg(x2, scale, **more):
    y_scale = torch_npu.npu_trans_quant_param(ones(1, N, dtype=torch.float32) / 2)
    options = {"y_scale": y_scale, "output_dtype": HALF, "group_sizes": [1, 1, 32]}
    options["x2_dtype"] = FP4 if x2.itemsize == 1 else None
    return torch_npu.npu_quant_matmul(X.npu(), x2, scale, **options | more)


def mx(x2, scale, **more):
    options = {"scale_dtype": E8M0, "pertoken_scale_dtype": E8M0, "output_dtype": HALF}
    options["pertoken_scale"] = 126 * ones(M, K // 64, 2, dtype=torch.uint8)
    options["x2_dtype"] = FP4 if x2.itemsize == 1 else None
    return torch_npu.npu_quant_matmul(X.npu(), x2, scale, group_sizes=[0, 0, 32], **options | more)


def mx_preprocessed():
    with pytest.warns(UserWarning, match="nd-mx-scale"):
        return torch_npu.npu_weight_quant_preprocess(
            bytes_of(CODES.t()).t(), mx_scale(), E4M3, FP4, E8M0, x_scale_dtype=E8M0
        )[:2]


ROUTES = {
    "tcg-nd": lambda: tcg(bytes_of(CODES.t()).t(), tcg_scale().t().contiguous()),
    "tcg-nd-turned-scale": lambda: tcg(bytes_of(CODES.t()).t(), tcg_scale().t().contiguous().t()),
    "tcg-nd-native": lambda: tcg(
        bytes_of(CODES.t()).view(torch.float4_e2m1fn_x2).t(),
        tcg_scale().t().contiguous(),
        x2_dtype=None,
    ),
    "tcg-nz-carrier": lambda: tcg(carried(VALUES), tcg_scale()),
    "tcg-nz-cast": lambda: tcg(cast_fp4(bytes_of(CODES)), tcg_scale()),
    "tcg-nz-preprocess": lambda: tcg(
        *torch_npu.npu_weight_quant_preprocess(bytes_of(CODES), tcg_scale(), E4M3, FP4, HALF)[:2]
    ),
    "mx-nd": lambda: mx(bytes_of(CODES.t()).t(), mx_scale()),
    "mx-nz-cast": lambda: mx(cast_fp4(bytes_of(CODES.t())).t(), mx_scale()),
    "mx-nz-carrier": lambda: mx(carried(VALUES.t()).t(), mx_scale()),
    "mx-nz-preprocess": lambda: mx(*mx_preprocessed()),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_gives_the_product(route, calls):
    assert torch.equal(ROUTES[route]().cpu(), (PRODUCT / 2).half())
    call = calls[-1]
    assert call.op == ("aclnnQuantMatmulV5" if "-nd" in route else "aclnnQuantMatmulWeightNz")
    assert call.tensors["x1Offset"].shape == call.tensors["yOffset"].shape == (0,)
    assert call.attrs["groupSize"] == (32 if "mx" in route else 4295032864)


def test_the_mx_bias_is_one_row_of_the_outputs_dtype():
    weight = cast_fp4(bytes_of(CODES.t())).t()
    assert torch.equal(mx(weight, mx_scale(), bias=ones(1, N)).cpu(), (PRODUCT / 2 + 1).half())
    for bias, rule in ((ones(N), "bias-rank"), (ones(1, N).float(), "mx-bias-dtype")):
        with fails("ERR00100", f"aclnnQuantMatmulWeightNz.*161002.*{rule}"):
            mx(weight, mx_scale(), bias=bias)


def test_a_result_that_a_card_may_not_give_is_named():
    weight, scale = bytes_of(CODES.t()).t(), tcg_scale().t().contiguous()
    with pytest.warns(QuirkWarning, match="fp8-overflow"):
        assert tcg(weight, scale * 200).cpu().isnan().any()
    with pytest.warns(QuirkWarning, match="reads-never-written"):
        tcg(torch.empty_like(weight), scale)


def test_matmul_refusals():
    weight, scale = bytes_of(CODES.t()).t(), tcg_scale().t().contiguous()
    with fails("ERR00100", "tcg-x2scale-matches-out"):
        tcg(weight, scale.bfloat16())
    with fails("ERR00100", "x2scale-shape"):
        tcg(weight, tcg_scale())
    with fails("ERR00100", "out-dtype"):
        tcg(weight, scale, output_dtype=None)
    for sizes in ([32], [0, 0, 65536], [-1, 0, 32]):
        with fails("ERR01001", "group_sizes"):
            tcg(weight, scale, group_sizes=sizes)
    with fails("ERR01001", "x2 and scale must both be transposed"):
        mx(weight, mx_scale().contiguous())
    with fails("ERR01003", "rank 0"):
        tcg(weight[0, 0], scale)
    with fails("ERR01003", "FRACTAL_NZ_C0_4"):
        tcg(carried(VALUES).view(torch.uint8), scale)
    with fails("ERR01007", "not modelled"):
        torch_npu.npu_quant_matmul(
            ones(M, K, dtype=torch.int8), ones(K, N, dtype=torch.int8), ones(N).float()
        )


@pytest.mark.parametrize(
    ("shape", "strides", "nibble_shape", "nibble_strides"),
    [
        ((5, 1), (1, 1), (5, 2), (2, 1)),
        ((1, 5), (1, 1), (2, 5), (1, 2)),
        ((3, 5), (1, 1), (3, 5), (1, 1)),
        ((2, 3, 5), (20, 6, 1), (2, 3, 10), (40, 12, 1)),
        ((2, 3, 5), (20, 1, 4), (2, 6, 5), (40, 1, 8)),
        ((2, 3, 2), (20, 6, 2), (2, 3, 2), (40, 6, 2)),
        ((5,), (1,), (10,), (1,)),
    ],
)
def test_bytes_become_nibbles(shape, strides, nibble_shape, nibble_strides, calls):
    with pytest.raises(RuntimeError, match="aclnnQuantMatmulV5"):
        tcg(noise(50).as_strided(shape, strides), tcg_scale())
    x2 = calls[-1].tensors["x2"]
    assert (x2.shape, x2.strides, x2.storage_shape) == (nibble_shape, nibble_strides, (100,))
    assert x2.format == ("NCL" if len(shape) == 3 else "ND")


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize(
    ("dtype", "options", "tag", "c0"),
    [
        (torch.uint8, {"customize_dtype": E4M3, "input_dtype": FP4}, 50, 16),
        (torch.float32, {"customize_dtype": E4M3}, 51, 32),
        (torch.float32, {}, 50, 16),
        (torch.int32, {"customize_dtype": torch.bfloat16}, 50, 16),
        (torch.int8, {}, 29, 32),
        (E4M3, {}, 29, 32),
        (torch.bfloat16, {}, 29, 16),
    ],
)
def test_format_cast_there_and_back(dtype, options, tag, c0, batch):
    plain = noise(*batch, 19, 40, dtype=dtype)
    cast = npu_format_cast(plain, 51, **options)
    assert (get_npu_format(cast), cast.shape, cast.is_contiguous()) == (tag, plain.shape, True)
    assert raw_bytes(cast).tobytes() == tiled(plain, c0)
    assert npu_format_cast(cast, tag) is cast
    back = npu_format_cast(cast, torch_npu.Format.ND, **options)
    assert get_npu_format(back) == 2
    for each in (back, cast.cpu().npu()):
        assert (raw_bytes(each) == raw_bytes(plain)).all()


def test_format_cast_edges():
    nz, four = npu_format_cast(ones(20, 20), 29), ones(1, 1, 2, 2)
    assert get_npu_format(npu_format_cast(ones(3, 3), nz)) == 29
    assert [str(get_npu_format(ones(*[1] * rank))) for rank in (3, 4, 5)] == ["ND", "NCHW", "NCDHW"]
    assert npu_format_cast(four, 2) is four and get_npu_format(four.view(4)) == 2
    with fails("ERR01007", "non-contiguous"):
        npu_format_cast(nz.t(), 2)
    with fails("ERR01003", "customize_dtype"):
        npu_format_cast(noise(16, 16), 29, input_dtype=FP4)
    with fails("ERR00100", "aclnnNpuFormatCastCalculateSizeAndFormat.*161002"):
        npu_format_cast(ones(4), 29)
    weight = noise(N, K // 2).t()
    with pytest.warns(PackingWarning, match="scrambled"):
        assert raw_bytes(cast_fp4(weight)).tobytes() == tiled(weight, 16)


def test_trans_quant_param():
    scale = torch.tensor([1.0, 1.0009]).npu()
    one = 0x40003F800000
    assert torch_npu.npu_trans_quant_param(scale).tolist() == [one, one]
    assert torch_npu.npu_trans_quant_param(scale, None, 1).tolist() == [one, one + 0x2000]
    words = torch_npu.npu_trans_quant_param(scale[:1], torch.tensor([-1.0, 300]).npu())
    assert (words.dtype, words.tolist()) == (torch.int64, [one | 511 << 37, one | 255 << 37])
    with fails("ERR01001", "round_mode"):
        torch_npu.npu_trans_quant_param(scale, None, 2)
    with fails("ERR00100", "aclnnTransQuantParamV3.*param-dtype"):
        torch_npu.npu_trans_quant_param(scale.half())


def test_int4pack():
    pack = npu_convert_weight_to_int4pack
    assert pack(torch.tensor([[1, 2, 3, -1, -8, 16, 7, 0]]).int().npu()).item() == 0x0708F321
    with pytest.warns(PackingWarning, match="2 of weight's values"):
        word = pack(torch.tensor([[0.5, 1.9, -6, 5.9, 8, 0.25, -0.0, 3]]).npu())
    assert word.view(torch.int32).item() == 0x58006F31
    words = carried(VALUES)
    assert (get_npu_format(words), words.shape, words.dtype) == (53, (K, N // 8), torch.float32)
    assert (raw_bytes(words) == tcg_nz(CODES.numpy())).all()
    assert np.array_equal(words.cpu().view(torch.uint8).reshape(-1), packed(CODES))
    assert get_npu_format(pack(npu_format_cast(CODES.int().npu(), 29))) == 52
    for bad in (
        ones(2, 8),
        ones(8).int(),
        ones(2, 4).int(),
        ones(8, 8).int().t(),
        ones(0, 8).int(),
    ):
        with fails("ERR01001"):
            pack(bad)
