from hashlib import sha256

import pytest
import torch
import torch_npu

import davsim
from davsim_ops.frontends.torch_npu import PackingWarning, raw_bytes
from support.formulas import nibbles, tcg_case, tcg_nz
from support.npu import E4M3, E8M0, FP4, HALF, INT4, fails, noise, ones, tiled

preprocess = torch_npu.npu_weight_quant_preprocess
K, N, G = 96, 40, 3
BYTE = torch.uint8
only_the_preprocessor = pytest.mark.filterwarnings("ignore:.*will refuse the outputs")

# x, weight and scale dtypes, the scale's shape, and the tag for a row-major weight.
FLOWS = {
    "s4-tensor": (HALF, INT4, HALF, (1,), 2),
    "s4-channel": (HALF, INT4, HALF, (N,), 54),
    "s4-row": (torch.bfloat16, INT4, HALF, (1, N), 54),
    "s4-group": (HALF, INT4, HALF, (G, N), 54),
    "f4-group": (HALF, FP4, HALF, (G, N), 54),
    "mxf4": (HALF, FP4, E8M0, (G, N), 54),
    "int8-tensor": (HALF, torch.int8, HALF, (1, 1), 2),
    "int8-channel": (HALF, torch.int8, HALF, (N,), 2),
    "int8-group": (HALF, torch.int8, HALF, (G, N), 2),
    "fp8": (HALF, E4M3, HALF, (N,), 2),
    "hif8": (HALF, torch_npu.hifloat8, HALF, (1, N), 2),
    "tcg": (E4M3, FP4, HALF, (G, N), 50),
}


def tcg(weight=None, scale=None, **more):
    weight = noise(K, N // 2) if weight is None else weight
    return preprocess(weight, ones(G, N) if scale is None else scale, E4M3, FP4, HALF, **more)


def mx(weight, scale, **more):
    return preprocess(weight, scale, E4M3, FP4, E8M0, x_scale_dtype=E8M0, k_group_size=32, **more)


@only_the_preprocessor
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("flow", FLOWS)
def test_every_flow_in_both_layouts(flow, turned):
    x, of_weight, of_scale, shape, tag = FLOWS[flow]
    per_byte = 2 if of_weight in (FP4, INT4) else 1
    weight = noise(N, K // per_byte).t() if turned else noise(K, N // per_byte)
    scale = noise(*shape[:: -1 if turned else 1], dtype=BYTE if of_scale == E8M0 else HALF)
    scale = scale.t() if turned else scale
    before, bias = weight.cpu(), ones(N)
    if turned and flow == "f4-group":
        with fails("ERR01001", "A16F4, for which weight is transposed"):
            preprocess(weight, scale, x, of_weight, of_scale)
        return
    out, out_scale, offset, out_bias = preprocess(weight, scale, x, of_weight, of_scale, bias=bias)
    assert (out_scale is scale, offset, out_bias is bias) == (True, None, True)
    assert (out.shape, out.stride(), out.dtype) == (weight.shape, weight.stride(), BYTE)
    assert torch.equal(out.cpu(), before)
    if turned or tag == 2:
        assert out is weight
    else:
        assert torch_npu.get_npu_format(out) == tag
        assert raw_bytes(out).tobytes() == tiled(weight, {50: 16, 54: 8}[tag])


@pytest.mark.parametrize("turned", [False, True])
def test_tcg_gives_the_digests_of_a_case_file(turned):
    weight = noise(N, K // 2).t() if turned else noise(K, N // 2)
    scale = noise(N, G, dtype=HALF).t() if turned else noise(G, N, dtype=HALF)
    case = tcg_case(K, N)
    for name, tensor, rows in (("weight", weight, K), ("weightScale", scale, G)):
        case["tensors"][name]["hex"] = raw_bytes(tensor).tobytes().hex()
        case["tensors"][name]["strides"] = [1, rows] if turned else [N, 1]
    out = tcg(weight, scale, k_group_size=32)
    digests = [sha256(raw_bytes(tensor)).hexdigest() for tensor in out[:2]]
    assert digests == list(davsim.run_case(davsim.parse_case(case)).sha256.values())
    if not turned:
        assert (raw_bytes(out[0]) == tcg_nz(nibbles(raw_bytes(weight)).reshape(K, N))).all()


@pytest.mark.parametrize("experts", [(), (3,)])
def test_mx_gets_a_transposed_nz_weight_and_a_new_scale(experts, calls, recwarn):
    stored, stored_scale = noise(*experts, N, K // 2), noise(*experts, N, 2, 2)
    weight, scale = stored.transpose(-2, -1), stored_scale.transpose(-3, -2)
    out, out_scale, _, _ = mx(weight, scale)
    assert (torch_npu.get_npu_format(out), out.stride()) == (50, weight.stride())
    assert raw_bytes(out).tobytes() == tiled(stored, 16)
    assert torch.equal(out.cpu(), weight.cpu())
    assert out_scale.data_ptr() != scale.data_ptr() and out_scale.stride() == scale.stride()
    assert torch.equal(out_scale, scale)
    assert calls[0].tensors["outWeight"].format == "FRACTAL_NZ_C0_32"
    assert calls[0].attrs["ndMxScale"] == (not experts)
    rules = [str(each.message).partition(":")[0] for each in recwarn]
    assert rules == (["x-scale-groups", "n-align"] if experts else ["nd-mx-scale"])


def test_the_newest_cann_refuses_the_nd_mx_scale(monkeypatch):
    monkeypatch.setenv("DAVSIM_ND_MX_SCALE", "0")
    with fails("ERR00100", "aclnnWeightQuantPreprocess.*161002") as error:
        mx(noise(N, K // 2).t(), noise(N, 2, 2).transpose(0, 1))
    assert (error.value.status, error.value.rule) == (161002, "out-scale-nz-format")


@pytest.mark.parametrize(
    ("weight", "scale", "text"),
    [
        (lambda: noise(N, K // 2).t(), lambda: noise(N, G).t(), "must have rank 3"),
        (lambda: noise(K, N // 2), lambda: noise(N, 2, 2).transpose(0, 1), "weight must be trans"),
        (lambda: noise(N, K // 2).t(), lambda: noise(2, N, 2), "weight_scale must be transposed"),
    ],
)
def test_mx_checks(weight, scale, text):
    with fails("ERR01001", text):
        mx(weight(), scale())


@pytest.mark.parametrize("spelling", [(24, 45, 5), (292, 296, 257), (E4M3, FP4, HALF)])
@pytest.mark.parametrize("carrier", [BYTE, torch.float4_e2m1fn_x2])
def test_dtype_spellings_and_carriers(spelling, carrier, calls):
    out = preprocess(noise(K, N // 2, dtype=carrier), ones(G, N), *spelling, k_group_size=None)[0]
    assert (out.dtype, torch_npu.get_npu_format(out)) == (carrier, 50)
    assert str(calls[0].tensors["weight"]) == "FLOAT4_E2M1 [96, 40] storage [3840]"
    assert (calls[0].attrs["xDtype"], calls[0].attrs["kGroupSize"]) == ("FLOAT8_E4M3FN", 0)


def test_refusals_of_this_layer_make_no_call(calls):
    for dtype in (torch.int8, torch.int32):
        with fails("ERR01001", "must be packed into a uint8 tensor"):
            tcg(noise(K, N // 2, dtype=dtype))
    with fails("ERR01001", "must be packed into a uint8 tensor"):
        preprocess(noise(K, N // 2, dtype=torch.float4_e2m1fn_x2), ones(N), HALF, INT4, HALF)
    with fails("ERR01001", "item size"):
        tcg(scale=ones(G, N, dtype=torch.float32))
    with fails("ERR01001", r"T-CG, for which weight_scale is \[1, 40\], and must be per-group"):
        tcg(scale=ones(1, N))
    with fails("ERR01001", "torch_npu.int4"):
        preprocess(noise(K, N // 2), ones(N), HALF, torch.int4, HALF)
    with pytest.raises(RuntimeError, match="same device"):
        tcg(scale=ones(G, N).cpu())
    with pytest.raises(NotImplementedError):
        tcg(noise(K, N // 2).cpu(), ones(G, N).cpu())
    assert calls == []


def test_what_this_layer_lets_pass_is_left_to_aclnn():
    with fails("ERR00100", "161002.*flow-supported"):
        preprocess(noise(K, N // 2), ones(N), HALF, INT4, HALF, x_scale_dtype=E8M0)
    with fails("ERR00100", "161002.*offset-absent"):
        preprocess(noise(K, N // 2), ones(G, N), HALF, FP4, HALF, weight_offset=ones(G, N))


def test_an_experts_slice_is_read_from_its_own_bytes():
    weights, scales = noise(3, K, N // 2), ones(3, G, N)
    with pytest.warns(PackingWarning, match="offset of 3840 bytes") as caught:
        out, scale, _, _ = tcg(weights[2], scales[2])
    assert [each.filename for each in caught] == [__file__]
    assert raw_bytes(out).tobytes() == tiled(weights[2], 16)
    assert scale.data_ptr() == scales[2].data_ptr()
    rows = noise(2 * N, K // 2)[N:].t()
    with pytest.warns(PackingWarning, match="offset of 1920 bytes"):
        assert tcg(rows, ones(N, G).t())[0] is rows


@only_the_preprocessor
def test_a_scrambled_weight_is_named_wherever_it_was_transposed():
    stored = noise(N, K // 2)
    on_cpu, there_and_back = stored.cpu().t().contiguous(), noise(K, N // 2).t().contiguous().t()
    for scrambled in (stored.t().contiguous().clone(), on_cpu.npu(), there_and_back):
        with pytest.warns(PackingWarning, match=r"\.t\(\)\.contiguous\(\)") as caught:
            tcg(scrambled)
        assert [each.category for each in caught].count(PackingWarning) == 1
    tcg(stored.t().contiguous().t().contiguous().t())
    tcg(stored.cpu().t().npu())
    tcg(noise(K // 2, N).t().contiguous().t())


@only_the_preprocessor
def test_a_parameter_that_is_passed_through_stays_a_leaf():
    bias = torch.nn.Parameter(ones(N))
    assert tcg(bias=bias)[3].is_leaf


def test_meta():
    weight, scale = noise(K, N // 2).to("meta"), ones(G, N).to("meta")
    found = [(each.shape, each.dtype) for each in tcg(weight, scale, k_group_size=32)]
    assert found == [(weight.shape, BYTE), (scale.shape, HALF), ((0,), BYTE), ((0,), BYTE)]
    assert [each.shape for each in tcg(weight, scale, bias=scale[0])[2:]] == [(0,), (N,)]
