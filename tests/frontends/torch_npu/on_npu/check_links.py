import pytest
import torch
import torch_npu

from davsim import QuirkWarning
from support.npu import E4M3, FP4, HALF


def layer(seed):
    random = torch.Generator().manual_seed(seed)
    weight = torch.randint(0, 256, (64, 16), dtype=torch.uint8, generator=random)
    scale = (1 + torch.rand(2, 32, generator=random)).half()
    return torch_npu.npu_weight_quant_preprocess(
        weight.npu(), scale.npu(), E4M3, FP4, HALF, k_group_size=32
    )[:2]


def multiply(weight, scale):
    y_scale = torch_npu.npu_trans_quant_param(torch.ones(1, 32).npu())
    options = {"x2_dtype": FP4, "output_dtype": HALF, "group_sizes": [0, 0, 32]}
    x = torch.ones(1, 64).to(E4M3).npu()
    torch_npu.npu_quant_matmul(x, weight, scale, y_scale=y_scale, **options)


def test_a_script_is_told_of_a_weight_and_a_scale_of_different_layers():
    first, second = layer(1), layer(2)
    multiply(*first)
    with pytest.warns(QuirkWarning, match="parts-of-different-calls"):
        multiply(first[0], second[1])
    multiply(*second)
