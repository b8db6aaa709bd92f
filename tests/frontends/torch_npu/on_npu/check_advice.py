"""What a script is told: of published releases, of the matmul to come, and of dtype arguments."""

import warnings

import pytest
import torch
import torch_npu

from davsim import QuirkWarning
from davsim_ops.frontends.torch_npu import releases
from support.npu import E4M3, E8M0, FP4, HALF, INT4, fails, noise, ones

preprocess = torch_npu.npu_weight_quant_preprocess
NATIVE_FP4 = torch.float4_e2m1fn_x2

CALLS = {
    "tcg": (lambda: preprocess(noise(64, 16), ones(2, 32), E4M3, FP4, HALF), "unpublished-flow"),
    "int8": (
        lambda: preprocess(noise(64, 32), ones(32), HALF, torch.int8, HALF),
        "unpublished-flow",
    ),
    "fp8": (lambda: preprocess(noise(64, 32), ones(32), HALF, E4M3, HALF), "unpublished-flow"),
    "s4": (lambda: preprocess(noise(64, 16), ones(32), HALF, INT4, HALF), None),
    "f4": (lambda: preprocess(noise(64, 16), ones(2, 32), HALF, FP4, HALF), None),
    "native-f4": (
        lambda: preprocess(noise(64, 16, dtype=NATIVE_FP4), ones(2, 32), HALF, FP4, HALF),
        "native-fp4-weight",
    ),
    "constant": (lambda: torch_npu.npu_dynamic_mx_quant(ones(1, 64), dst_type=FP4), None),
    "torch-dtype": (
        lambda: torch_npu.npu_dynamic_mx_quant(ones(1, 64), dst_type=NATIVE_FP4),
        "torch-fp4-dtype",
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_difference_from_published_releases_is_named_once(name):
    call, expected = CALLS[name]
    releases.given.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call()
        call()
    found = [(str(each.message).partition(":")[0], each.filename) for each in caught]
    assert found == ([(expected, __file__)] if expected else [])


def tcg_matmul(k, n, weight, scale, bias=None, **options):
    y_scale = torch_npu.npu_trans_quant_param(ones(1, n).float())
    options = {"x2_dtype": FP4, "output_dtype": HALF, "group_sizes": [0, 0, 32]} | options
    x = ones(1, k).to(E4M3)
    return torch_npu.npu_quant_matmul(x, weight, scale, bias=bias, y_scale=y_scale, **options)


@pytest.mark.parametrize(("k", "n", "has_bias"), [(48, 32, False), (64, 36, False), (64, 32, True)])
def test_preprocess_warns_of_the_rule_that_the_matmul_then_gives(k, n, has_bias):
    bias = ones(1, n) if has_bias else None
    with pytest.warns(QuirkWarning, match="aclnnQuantMatmulWeightNz will refuse") as caught:
        weight, scale, _, bias = preprocess(
            noise(k, n // 2), ones(2, n), E4M3, FP4, HALF, bias=bias
        )
    with fails("ERR00100") as error:
        tcg_matmul(k, n, weight, scale, bias)
    assert str(caught[0].message).startswith(f"{error.value.rule}: ")


@pytest.mark.parametrize("carrier", [torch.uint8, torch.int8])
def test_a_packed_weight_without_its_dtype_argument(carrier):
    weight = noise(32, 32, dtype=carrier).t()
    with fails("ERR01007", "container-dtype.*pass x2_dtype=torch_npu.float4_e2m1fn_x2\n"):
        tcg_matmul(64, 32, weight, ones(32, 2), x2_dtype=None)


def test_scale_bytes_without_their_dtype_argument():
    x, x_scale = torch_npu.npu_dynamic_mx_quant(ones(1, 64), dst_type=E4M3)
    operands = (x, noise(32, 32).t(), noise(32, 1, 2).transpose(0, 1))
    options = {"x2_dtype": FP4, "pertoken_scale_dtype": E8M0, "output_dtype": HALF}
    with pytest.raises(RuntimeError, match=r"pass scale_dtype=torch_npu\.float8_e8m0fnu\n"):
        torch_npu.npu_quant_matmul(*operands, pertoken_scale=x_scale, **options)


def test_a_cast_of_packed_bytes_without_their_dtype_argument():
    with fails("ERR00100", "cast-no-kernel.*pass input_dtype=torch_npu.float4_e2m1fn_x2\n"):
        torch_npu.npu_format_cast(noise(16, 32), 29, customize_dtype=E4M3)


def test_a_call_that_fits_no_flow_fails_in_upstreams_words():
    with fails("ERR01001", "Unsupported data flow combination.*x_dtype is INT8"):
        preprocess(noise(64, 16), ones(2, 32), torch.int8, FP4, HALF)
