"""A weight, followed from the preprocessor into its consumer."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import davsim
from davsim_ops.quant_batch_matmul_v4 import quant_matmul
from davsim_ops.trans_quant_param import quant_words
from davsim_ops.weight_quant_preprocess import check_weight, preprocess
from support.formulas import packed
from support.matmul import C0_32, NZ, V5, cd, check, matmul_case, rules, tensor

FP4, E8M0 = "FLOAT4_E2M1", "FLOAT8_E8M0"
OUTPUTS = ("outWeight", "outWeightScale", "outWeightOffsetOptional", "outBiasOptional")


def case_of(weight, scale, offset=None, bias=None, out=(), **attrs):
    names = ("weight", "weightScale", "weightOffsetOptional", "biasOptional")
    tensors = dict(zip(names, (weight, scale, offset, bias), strict=True))
    return {
        "op": "aclnnWeightQuantPreprocess",
        "tensors": tensors | dict.fromkeys(OUTPUTS, "auto") | dict(out),
        "attrs": {"xDtype": "FLOAT8_E4M3FN", "kGroupSize": 32} | attrs,
    }


def turned(dtype, rows, columns):
    return tensor(dtype, rows, columns, strides=[1, rows])


def tcg(k=128, n=40, make=tensor, scale=None, **rest):
    return case_of(make(FP4, k, n), scale or make("BF16", cd(k, 32), n), **rest)


def mx(k=128, n=40, **rest):
    scale = tensor(E8M0, cd(k, 64), n, 2, strides=[2, 2 * cd(k, 64), 1])
    return case_of(turned(FP4, k, n), scale, xScaleDtype=E8M0, **{"ndMxScale": True} | rest)


def a16(weight, scale, **rest):
    return case_of(weight, scale, xDtype="FLOAT16", **rest)


def fractal(storage, **fields):
    return {"outWeight": tensor(FP4, 128, 64, format=C0_32, storage_shape=storage) | fields}


@pytest.mark.parametrize(
    ("case", "choices", "expected"),
    [
        (tcg(), {}, ""),
        (tcg(n=36), {}, "nz-n-align"),
        (tcg(n=35, make=turned), {}, ""),
        (tcg(k=80), {}, "tcg-k-align"),
        (tcg(k=65, make=turned), {}, "tcg-k-align"),
        (tcg(scale=tensor("BF16", 2, 40), kGroupSize=64), {}, "group-size-k x2scale-shape"),
        (tcg(scale=tensor("BF16", 2, 40)), {"matmul_group_size": 32}, "x2scale-shape"),
        (tcg(kGroupSize=0), {}, ""),
        (tcg(make=turned, scale=tensor("BF16", 40, 4)), {}, ""),
        (tcg(make=turned, scale=tensor("BF16", 4, 40)), {}, "x2scale-shape"),
        (tcg(scale=turned("BF16", 4, 40)), {}, "x2scale-shape"),
        (tcg(bias=tensor("BF16", 1, 40)), {}, "tcg-bias-null"),
        (tcg(offset=tensor("BF16", 4, 40)), {}, "x2offset-null"),
        (tcg(), {"out_dtype": "fp16"}, "tcg-x2scale-matches-out"),
        (tcg(), {"y_scale": "none"}, "tcg-yscale-required"),
        (tcg(), {"y_scale": (40,)}, "yscale-rank"),
        (tcg(), {"m": 0}, "m-positive"),
        (tcg(make=turned), {"transpose_x2": True}, "x2-transposition"),
        (tcg(n=64, out=fractal([2, 8, 16, 32], strides=[1, 128])), {}, "x2-transposition"),
        (mx(), {}, ""),
        (mx(100, 12), {}, "mx-k-align nz-n-align"),
        (mx(bias=tensor("FLOAT", 40)), {}, "bias-rank mx-bias-dtype"),
        (mx(bias=tensor("FLOAT16", 1, 40)), {}, ""),
        (mx(n=64, out=fractal([4, 4, 16, 32])), {}, "x2-transposition"),
    ],
)
def test_what_the_preprocessor_accepts_and_the_matmul_refuses(case, choices, expected):
    result = check(case, **choices)
    assert (result.status, rules(result.violations)) == (0, expected.split())
    assert result.exit_status == bool(expected)
    assert all(each.op == result.consumer.op for each in result.violations)


@pytest.mark.parametrize("op", [NZ, V5])
def test_tcg_needs_two_groups(op):
    assert "tcg-k-align" in rules(check(matmul_case(op, k=32)).violations)
    assert check(matmul_case(op, k=64))
    assert rules(check(tcg(k=32)).violations)[:2] == ["flow-supported", "tcg-k-align"]
    assert check(tcg(k=64))


def test_the_entry_suits_the_layout_unless_chosen():
    assert [check(tcg(make=make)).consumer.op for make in (tensor, turned)] == [NZ, V5]
    assert check(tcg(), entry="v5").violations[0].rule == "v5-x2-not-nz"
    assert check(tcg(make=turned), entry="nz").violations[0].rule == "nz-x2-format"


def test_a_square_scale_of_the_other_transposition_is_a_warning():
    result = check(tcg(256, 8, turned, tensor("BF16", 8, 8)))
    assert (result.violations, rules(result.warnings)) == ((), ["scale-transposed"])


def test_a_fractal_mx_scale_is_not_modelled_and_no_violation():
    result = check(mx(ndMxScale=False))
    assert (result.exit_status, rules(result.warnings)) == (0, ["chain-not-modelled"])


INT4 = tensor("INT4", 128, 40)


def test_a_refusal_lists_the_later_checks_and_the_matmuls_too():
    wrong = {"outWeight": tensor(FP4, 80, 35), "outBiasOptional": None}
    result = check(tcg(80, 35, bias=tensor("BF16", 1, 35), out=wrong))
    assert rules(result.violations) == [
        *("weight-packed-dim-even", "out-weight-nz-rank", "out-weight-nz-format"),
        *("out-bias-paired", "tcg-bias-null", "tcg-k-align", "nz-n-align"),
    ]
    assert f"{C0_32} storage [2, 5, 16, 32]" in result.violations[1].hint


def test_a_weight_is_followed_past_a_scale_that_matches_no_flow():
    result = check(tcg(80, 36, scale=tensor("FLOAT", 3, 36)))
    assert rules(result.violations) == ["flow-supported", "tcg-k-align", "nz-n-align"]


def test_the_fix_for_a_per_channel_scale_names_the_shape():
    (refusal,) = check(tcg(scale=tensor("BF16", 40))).violations
    assert "pass weightScale as [4, 40]" in refusal.hint


def test_strict_mode_refuses_what_the_matmul_would_get_wrong():
    case = davsim.parse_case(tcg(n=4, make=turned, scale=tensor("BF16", 4, 4)))
    lax, strict = (davsim.check_case(case, strict=strict) for strict in (False, True))
    assert (lax.exit_status, rules(lax.warnings)) == (1, ["scale-transposed"])
    assert (strict.exit_status, rules(strict.violations)) == (1, ["scale-transposed"])


def test_an_nd_mx_scale_is_refused_only_by_the_newest_cann():
    case = mx(ndMxScale=False)
    case["tensors"]["outWeightScale"] = case["tensors"]["weightScale"]
    result = check(case)
    assert (result.rule, result.warnings[0].rule) == ("out-scale-nz-format", "cann-version")
    case["tensors"]["outWeightScale"] = case["tensors"]["weightScale"] | {"dtype": "UINT8"}
    assert "cann-version" not in rules(check(case).warnings)


def with_scale(case, scale):
    return case | {"tensors": case["tensors"] | {"weightScale": scale}}


@pytest.mark.parametrize(
    ("case", "cause", "advice"),
    [
        (
            with_scale(mx(96, ndMxScale=False), tensor(E8M0, 1, 40, 2, strides=[2, 2, 1])),
            "group-count-floored",
            "allocate 2",
        ),
        (tcg(scale=tensor("BF16", 1, 40), kGroupSize=128), "group-size-unsupported", "of 128"),
        (tcg(384, scale=tensor("BF16", 4, 40)), "group-size-unsupported", "of 96"),
        (tcg(80, scale=tensor("BF16", 2, 40), kGroupSize=64), "group-size-unsupported", "of 64"),
        (tcg(80, scale=tensor("BF16", 2, 40)), "group-count-floored", "allocate 3"),
        (tcg(scale=tensor("BF16", 1, 40), kGroupSize=256), "group-size-unsupported", "of 256"),
        (
            a16(tensor("INT32", 128, 5), tensor("FLOAT16", 4, 40)),
            "container-dtype",
            "INT4 [128, 40]",
        ),
        (tcg(k=720), "shard-splits-group", "704 and 736"),
        (case_of(tensor("UINT8", 128, 20), tensor("BF16", 4, 40)), "container-dtype", "[128, 40]"),
        (case_of(turned("INT32", 16, 40), tensor("BF16", 4, 40)), "container-dtype", "[128, 40]"),
        (a16(turned(FP4, 128, 40), tensor("BF16", 4, 40)), "transpose-mismatch", "[40, 1]"),
        (
            with_scale(mx(ndMxScale=False), tensor(E8M0, 2, 40, 2)),
            "transpose-mismatch",
            "[2, 4, 1]",
        ),
        (tcg(n=64, out=fractal([2, 8, 16, 32], format="NZ")), "format-label-wrong", C0_32),
        (
            a16(INT4, tensor("FLOAT16", 4, 40), out={"outWeight": INT4}),
            "format-label-wrong",
            "C0_16",
        ),
        (tcg(n=35), "extent-unsupported", "N = 40"),
        (tcg(k=32), "extent-unsupported", "pad K to 64"),
        (tcg(scale=tensor("FLOAT", 4, 40)), "scale-dtype-wrong", "MM_A8F4_TCG"),
    ],
)
def test_likely_causes(case, cause, advice):
    hints = " ".join(each.hint for each in check(case).violations)
    assert advice in hints.partition(f"likely cause {cause}: ")[2]


SIZES = st.integers(1, 200) | st.integers(1, 10).map(lambda blocks: 32 * blocks)
WEIGHTS = {
    "k": SIZES.filter(lambda k: k > 1),
    "n": SIZES,
    "layout": st.sampled_from(["nz", "nd"]),
    "scale_dtype": st.sampled_from(["BF16", "FLOAT16"]),
    "group_size": st.sampled_from([32, 32, 32, 16, 128]),
    "m": st.integers(1, 9),
    "out_dtype": st.sampled_from([None, None, "BF16", "FLOAT16"]),
}


def edits_for(violation, weight):
    """Each alternative in a hint, as changed arguments of `check_weight`."""
    fix = violation.hint.split("; likely cause")[0]
    if found := re.search(r"pad (?:([KN]) )?to (\d+)", fix):
        yield {(found[1] or violation.message[0]).lower(): int(found[2])}
    if "transposed to V5" in fix:
        yield {"layout": "nd"}
    if found := re.search(r"set groupSize to (\d+)", fix):
        yield {"group_size": int(found[1])}
    if found := re.search(r"x2Scale as dense \[(\d+), (\d+)\]", fix):
        rows = int(found[1 if weight["layout"] == "nz" else 2])
        yield {"group_size": next(g for g in (32, 16, 128) if cd(weight["k"], g) == rows)}
    for name, dtype in re.findall(r"make (x2Scale|out) (\w+)", fix):
        yield {"out_dtype" if name == "out" else "scale_dtype": dtype}
    if violation.rule == "flow-supported":  # A scale of one row.
        yield {"k": max(weight["k"], 64), "group_size": 32}


def outputs_of(k, n, layout, scale_dtype, group_size, m, out_dtype):
    rng, device = np.random.default_rng(k * n), davsim.Device()
    codes = rng.integers(0, 16, (k, n), np.uint8)
    scales = rng.integers(1, 128, (cd(k, group_size), n)) / 64
    x1 = device.tensor(rng.integers(-8, 9, (m, k)) / 4, "e4m3")
    if layout == "nz":
        inputs = device.tensor(packed(codes), FP4, (k, n)), device.tensor(scales, scale_dtype)
    else:
        weight = device.tensor(packed(codes.T), FP4, (n, k))
        inputs = weight.T, device.tensor(scales.T.copy(), scale_dtype).T
    out = preprocess(*inputs, k_group_size=group_size)
    assert not out.warnings
    y_scale = device.tensor(quant_words(np.full((1, n), 0.75)))
    return quant_matmul(x1, out.weight, out.scale, y_scale=y_scale, out_dtype=out_dtype).raw()


@settings(max_examples=200)
@given(st.fixed_dictionaries(WEIGHTS))
def test_fixes_lead_to_a_chain_that_runs_alike_in_both_layouts(weight):
    for _ in range(8):
        violations = check_weight(**weight).violations
        if not violations:
            break
        for violation in violations:
            edits = list(edits_for(violation, weight))
            assert edits, violation
            for edit in edits:
                assert violation.rule not in rules(check_weight(**weight | edit).violations)
        weight |= next(edits_for(violations[0], weight))
    assert check_weight(**weight).exit_status == 0
    layouts = [weight | {"layout": layout} for layout in ("nz", "nd")]
    first, *other = (outputs_of(**each) for each in layouts if not check_weight(**each).violations)
    assert first.size == 2 * weight["m"] * weight["n"]
    assert len(other) == (weight["n"] % 8 == 0)
    assert all(np.array_equal(first, each) for each in other)
