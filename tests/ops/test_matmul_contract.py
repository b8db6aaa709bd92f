"""What the conformance data does not state: later violations, warnings, causes and names."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import davsim
from support.matmul import C0_32, NZ, V5, check, matmul_case, rules, tensor

FP4, E4M3, E8M0 = "FLOAT4_E2M1", "FLOAT8_E4M3FN", "FLOAT8_E8M0"


def nz_weight(rows=128, columns=40, storage=(2, 8, 16, 32), **fields):
    return tensor(FP4, rows, columns, format=C0_32, storage_shape=list(storage)) | fields


def test_every_violation_in_upstreams_order():
    case = matmul_case(k=72, n=36, attrs={"groupSize": 0}, bias=tensor("BF16", 1, 36), yScale=None)
    assert rules(check(case).violations) == [
        *("group-size-k", "tcg-bias-null", "tcg-yscale-required"),
        *("tcg-k-align", "nz-n-align"),
    ]


@pytest.mark.parametrize(
    ("case", "rule"),
    [
        (matmul_case(attrs={"transposeX2": True}), "x2-transposition"),
        (matmul_case(V5, attrs={"transposeX2": False}), "x2-transposition"),
        (matmul_case(attrs={"transposeX1": True}), "x1-not-transposed"),
        (matmul_case(x1=tensor(E4M3, 1, 4, 128)), "x1-rank"),
        (matmul_case(x1=None), "required-not-null"),
        (matmul_case(x2Scale=tensor("FLOAT", 4, 40)), "scale-mode"),
        (matmul_case(x2=tensor(FP4, 128, 40)), "nz-x2-format"),
    ],
)
def test_one_mistake_is_one_violation(case, rule):
    assert rules(check(case).violations) == [rule]


def test_a_tiling_refusal_keeps_status_0_and_is_a_finding():
    result = check(matmul_case(yScale=tensor("UINT64", 1, 40, storage_shape=[3, 40])))
    assert (result.status, result.launched, result.exit_status) == (0, False, 1)
    assert rules(result.violations) == ["tiling-yscale-storage"]


@pytest.mark.parametrize(
    ("case", "rule"),
    [
        (matmul_case(k=256, n=8, x2Scale=tensor("BF16", 8, 8, strides=[1, 8])), "scale-transposed"),
        (
            matmul_case(V5, True, n=2, x2Scale=tensor(E8M0, 2, 2, 2, strides=[2, 4, 1])),
            "scale-transposed",
        ),
        (matmul_case(V5, x2=tensor(FP4, 40, 128, format="C0_16")), "private-format-read-as-nd"),
        (matmul_case(x1=tensor(E4M3, 4, 128, format=C0_32)), "private-format-read-as-nd"),
        (matmul_case(x2=nz_weight(storage=(8, 2, 16, 32))), "nz-block-order"),
        (matmul_case(x2=nz_weight(storage=(1, 8, 16, 64))), "nz-block-order"),
        (
            matmul_case(yScale=tensor("UINT64", 1, 40, strides=[80, 2], storage_shape=[80])),
            "yscale-strides-ignored",
        ),
        (matmul_case(V5, x2=tensor(FP4, 40, 128, offset=1)), "x2-offset-misread"),
    ],
)
def test_accepted_but_wrong(case, rule):
    result = check(case)
    assert (result.exit_status, [(w.rule, w.hazard) for w in result.warnings]) == (
        1,
        [(rule, True)],
    )
    assert rules(davsim.check_case(davsim.parse_case(case), strict=True).violations) == [rule]


@pytest.mark.parametrize("op", [V5, NZ])
@pytest.mark.parametrize("mx", [False, True])
def test_a_well_formed_call_has_no_warning(op, mx):
    result = check(matmul_case(op, mx, k=256, n=8))
    assert (result.launched, result.violations, result.warnings) == (True, (), ())


def test_the_rewritten_descriptor_fails_a_second_call():
    x2 = nz_weight(storage=(4, 3, 16, 32), strides=[1, 128])
    case = davsim.parse_case(matmul_case(NZ, True, x2=x2, attrs={"transposeX2": False}))
    op, soc = davsim.find_op(NZ), davsim.Soc.named()
    first = op.prepare(op.bind(case.descriptors, case.attrs), soc)
    assert first.runs and rules(first.warnings) == ["x2-descriptor-rewritten"]
    second = op.prepare(op.bind(case.descriptors | first.rewrites, case.attrs), soc)
    assert second.rule == "x2-transposition"
    refused_early = op.bind(case.descriptors | {"x1": None}, case.attrs)
    assert op.prepare(refused_early, soc).rewrites == {}


def test_an_odd_packed_dim_is_called_by_its_name():
    tensors = {"weight": tensor(FP4, 64, 1), "weightScale": tensor("BF16", 2, 1)}
    tensors |= {"outWeight": "auto", "outWeightScale": "auto"}
    attrs = {"xDtype": E4M3, "kGroupSize": 32}
    result = check({"op": "aclnnWeightQuantPreprocess", "tensors": tensors, "attrs": attrs})
    assert (result.warnings[0].message[:12], result.warnings[0].hint) == (
        "N = 1 is odd",
        "pad N to 2",
    )


def test_bytes_cannot_be_cast_to_c0_32():
    target = tensor("UINT8", 32, 64, format=C0_32, storage_shape=[2, 2, 16, 32])
    tensors = {"srcTensor": tensor("UINT8", 32, 64), "dstTensor": target}
    (violation,) = check({"op": "aclnnNpuFormatCast", "tensors": tensors}).violations
    assert violation.hint.startswith("cast the FP8 tensor itself")


def test_an_int64_y_scale_depends_on_the_version():
    result = check(matmul_case(yScale=tensor("INT64", 1, 40, storage_shape=[3, 40])))
    assert (result.launched, rules(result.warnings)) == (True, ["cann-version"])


@pytest.mark.parametrize(
    ("case", "cause", "advice"),
    [
        (matmul_case(k=80, x2Scale=tensor("BF16", 2, 40)), "group-count-floored", "allocate 3"),
        (
            matmul_case(V5, True, k=96, x2Scale=tensor(E8M0, 40, 1, 2)),
            "group-count-floored",
            "allocate 2 pairs",
        ),
        (matmul_case(k=512, x2Scale=tensor("BF16", 4, 40)), "group-size-unsupported", "of 128"),
        (matmul_case(k=720), "shard-splits-group", "704 and 736"),
        (matmul_case(V5, x2=tensor("UINT8", 40, 64)), "container-dtype", f"{FP4} [40, 128]"),
        (matmul_case(V5, x2Scale=tensor("BF16", 4, 40)), "transpose-mismatch", "[1, 4]"),
        (matmul_case(x2=nz_weight(strides=[1, 128])), "transpose-mismatch", "[40, 1]"),
        (matmul_case(x2=tensor(FP4, 128, 40, format="NZ")), "format-label-wrong", "not happen"),
        (matmul_case(x2=nz_weight(storage=(8192,))), "format-label-wrong", "not happen"),
        (matmul_case(x2=nz_weight(format="C0_16")), "format-label-wrong", "[2, 8, 16, 32]"),
        (matmul_case(k=32, n=3), "extent-unsupported", "K = 64, N = 8"),
        (matmul_case(x2Scale=tensor("FLOAT", 4, 40)), "scale-dtype-wrong", "FLOAT16 or BF16"),
    ],
)
def test_likely_causes(case, cause, advice):
    result = check(case)
    hints = " ".join(each.hint for each in result.violations + result.warnings)
    assert advice in hints.partition(f"likely cause {cause}: ")[2]


@pytest.mark.parametrize(
    ("x", "x1_scale", "x2_scale", "group_size", "name"),
    [
        (E4M3, None, tensor("UINT64", 1), 0, "T-T static"),
        (E4M3, tensor("FLOAT", 1), tensor("FLOAT", 40), 0, "T-C dynamic"),
        ("INT4", tensor("FLOAT", 4), tensor("BF16", 40), 0, "K-C"),
        ("INT32", tensor("FLOAT", 4), tensor("BF16", 40), 0, "K-C"),
        (E4M3, tensor("FLOAT", 4, 1), tensor("FLOAT", 1, 1), 1 << 32 | 128 << 16 | 128, "G-B"),
        (E4M3, tensor("FLOAT", 1, 1), tensor("FLOAT", 1, 1), 128 << 32 | 128 << 16 | 128, "B-B"),
        ("INT4", tensor("FLOAT", 4, 1), tensor("FLOAT", 1, 40), 256, "K-G"),
    ],
)
def test_other_modes_are_named(x, x1_scale, x2_scale, group_size, name):
    tensors = {"x1": tensor(x, 4, 128), "x2": tensor(x, 128, 40), "x1Scale": x1_scale}
    result = check(matmul_case(V5, attrs={"groupSize": group_size}, x2Scale=x2_scale, **tensors))
    assert (result.mode, result.status, result.exit_status) == ("OTHER", None, 2)
    assert f" is {name};" in result.not_modelled


def test_two_rules_hold_in_other_modes_too():
    case = matmul_case(V5, x1=tensor("INT4", 4, 128), x2=tensor("INT4", 128, 40, format="NZ"))
    assert (check(case).mode, rules(check(case).violations)) == ("OTHER", ["v5-x2-not-nz"])


@pytest.mark.parametrize(
    "case",
    [
        matmul_case(NZ, True, x2Scale=tensor(E8M0, 2, 40, 2, format="C0_2")),
        matmul_case(V5, x2=tensor(FP4, 40, 128, strides=[256, 1], storage_shape=[40, 256])),
    ],
)
def test_not_modelled_within_the_family(case):
    result = check(case)
    assert (result.status, result.rule, result.exit_status) == (None, None, 2)
    assert result.mode.startswith("A8W4")


SHAPES = st.lists(st.sampled_from([0, 1, 2, 4, 40, 128]), max_size=4)


@st.composite
def odd_tensors(draw):
    shape = draw(SHAPES)
    strides = st.lists(st.integers(-1, 2) | st.sampled_from([40, 128]), min_size=4, max_size=4)
    return tensor(
        draw(st.sampled_from([FP4, E4M3, E8M0, "BF16", "FLOAT", "UINT8", "UINT64", "UNDEFINED"])),
        *shape,
        strides=draw(st.none() | strides.map(lambda each: each[: len(shape)])),
        format=draw(st.sampled_from(["ND", "ND", "NCL", "NZ", C0_32, "C0_2"])),
        storage_shape=draw(st.none() | SHAPES),
    )


@settings(max_examples=300)
@given(st.sampled_from([V5, NZ]), st.booleans(), st.data())
def test_any_descriptors_get_a_verdict_and_fixes(op, mx, data):
    names = st.sampled_from([*davsim.find_op(op).inputs, "out"])
    changed = data.draw(st.dictionaries(names, st.none() | odd_tensors(), max_size=3))
    result = check(matmul_case(op, mx, **changed))
    assert rules(result.violations[:1]) == [result.rule] * bool(result.rule)
    assert all(each.message and each.hint for each in result.violations)
