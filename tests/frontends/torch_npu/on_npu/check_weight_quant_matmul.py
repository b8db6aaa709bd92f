import numpy as np
import pytest
import torch
import torch_npu
from torch_npu import npu_weight_quant_batchmatmul as matmul

from support.formulas import packed

M, K, N = 3, 128, 160
torch.manual_seed(0)
X = torch.randint(-2, 3, (M, K)).half()
VALUES = torch.randint(-8, 8, (K, N), dtype=torch.int8)
SCALE, OFFSET = (
    2.0 ** torch.randint(-3, 0, (K // 32, N)).half(),
    torch.randint(-2, 2, (4, N)).half(),
)
BIAS = torch.randint(-4, 4, (N,)).half()
V2, V3, NZ = (f"aclnnWeightQuantBatchMatmul{entry}" for entry in ("V2", "V3", "Nz"))

pytestmark = pytest.mark.filterwarnings("ignore:cann-version")


def formula(scale, offset, values=VALUES):
    scale, offset = (each.repeat_interleave(K // len(each), 0) for each in (scale, offset))
    return (X.float() @ ((values + offset) * scale).float() + BIAS).half()


def bytes_of(values):
    codes = values.numpy().view(np.uint8) & 15
    return torch.from_numpy(packed(codes)).reshape(len(values), -1).npu()


def like(turned, table):
    return table.t().contiguous().npu().t() if turned else table.npu()


@pytest.mark.parametrize(
    ("make", "precise", "entry"),
    [
        (lambda: VALUES.npu(), 0, V2),
        (lambda: like(True, VALUES), 1, V3),
        (lambda: torch_npu.npu_format_cast(VALUES.npu(), 29), 1, NZ),
        (lambda: torch_npu.npu_format_cast(VALUES.t().contiguous().npu(), 29).t(), 0, NZ),
    ],
)
def test_int8_per_channel(make, precise, entry, calls):
    vectors = (SCALE[0].npu(), OFFSET[0].npu())
    y = matmul(X.npu(), make(), *vectors, bias=BIAS.npu(), inner_precise=precise)
    assert torch.equal(y.cpu(), formula(SCALE[:1], OFFSET[:1]))
    assert calls[-1].op == entry


@pytest.mark.parametrize("turned", [False, True])
def test_the_preprocessors_int4_outputs_go_in_as_they_are(turned, calls):
    weight = bytes_of(VALUES.t().contiguous()).t() if turned else bytes_of(VALUES)
    dtypes = (torch.float16, torch_npu.int4, torch.float16)
    weight, scale, offset, bias = torch_npu.npu_weight_quant_preprocess(
        weight, like(turned, SCALE), *dtypes, like(turned, OFFSET), BIAS.npu(), None, 32
    )
    y = matmul(X.npu(), weight, scale, offset, None, None, bias, 32, weight_dtype=torch_npu.int4)
    assert torch.equal(y.cpu(), formula(SCALE, OFFSET))
    assert calls[-1].op == (V2 if turned else NZ)


@pytest.mark.parametrize("form", ["nd", "transposed", "nz"])
def test_int4_in_words(form):
    turned = form == "transposed"
    wide = (VALUES.t() if turned else VALUES).contiguous().int().npu()
    if form == "nz":
        wide = torch_npu.npu_format_cast(wide, 29, customize_dtype=torch.float16)
    words = torch_npu.npu_convert_weight_to_int4pack(wide)
    tables = (like(turned, SCALE), like(turned, OFFSET))
    y = matmul(X.npu(), words.t() if turned else words, *tables, None, None, BIAS.npu(), 32)
    assert torch.equal(y.cpu(), formula(SCALE, OFFSET))


def test_a_uint8_scale_is_mx_beside_fp4():
    codes = (torch.log2(SCALE.float()) + 127).to(torch.uint8).npu()
    twos = torch.full((K, N // 2), 0x44, dtype=torch.uint8).npu()
    options = {"antiquant_group_size": 32, "weight_dtype": torch_npu.float4_e2m1fn_x2}
    y = matmul(X.npu(), twos, codes, bias=BIAS.npu(), **options)
    assert torch.equal(y.cpu(), formula(SCALE, 0 * OFFSET, torch.full((K, N), 2.0)))


@pytest.mark.parametrize(
    ("changes", "text"),
    [
        (lambda: {"x": X[0].npu()}, "rank 2 or more(.|\n)*ERR01001"),
        (lambda: {"x": X[:, :64].npu()}, "K = 64 and weight has K = 128"),
        (lambda: {"antiquant_group_size": 128}, "K - 1 = 127"),
        (lambda: {"quant_offset": BIAS.npu()}, "needs a quant_scale"),
        (lambda: {"inner_precise": 2}, "0 or 1"),
        (lambda: {"weight_dtype": torch.float16}, "item size"),
        (lambda: {"quant_scale": torch.ones(N).npu()}, "161001"),
        (lambda: {"x": X[None].npu()}, "rule x-rank"),
        (
            lambda: {"weight": like(True, VALUES), "antiquant_scale": SCALE.npu()[1]},
            "rule tiling-scale-storage",
        ),
    ],
)
def test_refusals(changes, text):
    usual = {"x": X.npu(), "weight": VALUES.npu(), "antiquant_scale": SCALE[0].npu()}
    with pytest.raises(RuntimeError, match=text):
        matmul(**usual | changes())


def test_meta_counts_the_values_in_a_word():
    x, words = X.to("meta"), torch.empty(K, N // 8, dtype=torch.int32, device="meta")
    y = matmul(x, words, SCALE.to("meta"), antiquant_group_size=32)
    assert (y.shape, y.dtype) == ((M, N), torch.float16)
