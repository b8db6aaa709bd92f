import numpy as np
import pytest
import torch
import torch_npu

from davsim import QuirkWarning
from support.experts import Moe
from support.npu import E4M3, E8M0, FP4, FP4_VALUES

MOE = Moe.random(dtype="FLOAT16")


def npu(array):
    return torch.from_numpy(np.ascontiguousarray(array)).npu()


def cast(codes):
    packed = npu(codes[..., 0::2] | codes[..., 1::2] << 4)
    return torch_npu.npu_format_cast(packed, 29, customize_dtype=E4M3, input_dtype=FP4).mT


def paired(scales):
    return npu(scales).unflatten(-1, (-1, 2))


def moe(**changes):
    """The call as vllm-ascend makes it."""
    arguments = {
        "x": [npu(MOE.x.view(np.uint8)).view(E4M3)],
        "weight": [cast(MOE.codes)],
        "bias": [npu(MOE.bias)],
        "antiquant_scale": [paired(MOE.scales).transpose(1, 2)],
        "per_token_scale": [paired(MOE.x_scales)],
        "group_list": npu(np.cumsum(MOE.counts)),
        "split_item": 2,
        "group_type": 0,
        "x_dtype": E4M3,
        "weight_dtype": FP4,
        "per_token_scale_dtype": E8M0,
        "output_dtype": torch.float16,
    }
    (out,) = torch_npu.npu_grouped_matmul(**arguments | changes)
    return out.cpu().numpy()


def carrier():
    values = FP4_VALUES[torch.from_numpy(MOE.codes).long()].npu()
    tiled = torch_npu.npu_format_cast(values, 29, customize_dtype=E4M3)
    return {"weight": [torch_npu.npu_convert_weight_to_int4pack(tiled).mT], "weight_dtype": None}


def listed():
    return {
        "weight": [cast(each) for each in MOE.codes],
        "bias": [npu(each) for each in MOE.bias],
        "antiquant_scale": [paired(each).transpose(0, 1) for each in MOE.scales],
    }


def counted():
    return {"group_list": npu(MOE.counts), "group_list_type": 1, "tuning_config": [2]}


@pytest.mark.parametrize("changes", [dict, carrier, listed, counted])
def test_each_form_gives_the_formula(changes):
    np.testing.assert_allclose(moe(**changes()), MOE.formula(), rtol=2**-10)


def test_a_contiguous_scale_is_misread():
    with pytest.warns(QuirkWarning, match="weight-scale-misread"):
        moe(antiquant_scale=[paired(MOE.scales).transpose(1, 2).contiguous()])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        (lambda: {"group_type": None}, "group_type is None"),
        (lambda: {"split_item": 0}, "rule split-item"),
        (lambda: {"output_dtype": None}, "rule out-dtype"),
        (lambda: {"per_token_scale_dtype": None}, "rule x-scale-dtype"),
        (lambda: {"weight": [cast(MOE.codes).mT]}, "rule weight-transposed"),
        (lambda: {"weight": [cast(MOE.codes)[1:]]}, "rule bias-shape"),
        (lambda: {"weight": [npu(MOE.codes[..., ::2]).mT]}, "rule entry-weight-nz"),
        (lambda: {"group_list_type": 1}, "look like running totals"),
        (lambda: {"bias": [torch.from_numpy(MOE.bias)]}, "same device"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*4-bit slice")
def test_a_mistake_raises(changes, cause):
    with pytest.raises(RuntimeError, match=cause):
        moe(**changes())


def test_a_list_of_ints_is_not_modelled():
    with pytest.raises(NotImplementedError, match="int64 tensor"):
        torch_npu.npu_grouped_matmul([npu(MOE.bias)], [npu(MOE.bias)], group_list=[1])
