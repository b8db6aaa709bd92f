"""What the A16 conformance data does not state: later violations, warnings and causes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import davsim
from support.a16 import C0_16, E4M3, E8M0, FP4, NZ, V2, V3, a16_case, fractal, turned
from support.logs import Thread
from support.matmul import check, rules, tensor

F16 = "FLOAT16"
TURNED = turned("INT8", 128, 160)


def test_every_violation_in_upstreams_order():
    case = a16_case(
        group=16,
        weight=tensor("INT4", 128, 159),
        scale=tensor("BF16", 8, 160),
        bias=tensor("FLOAT", 160),
    )
    assert rules(check(case).violations) == [
        *("scale-matches-x", "bias-dtype", "int4-even", "y-shape", "group-size"),
        *("scale-shape", "bias-shape"),
    ]


@pytest.mark.parametrize(
    ("case", "rule"),
    [
        (a16_case(x=None), "required-not-null"),
        (a16_case(x=tensor("FLOAT", 4, 128)), "x-dtype"),
        (a16_case(x=tensor(F16, 2, 2, 128)), "x-rank"),
        (a16_case(x=tensor(F16, 4, 128, strides=[256, 1])), "x-layout"),
        (a16_case(m=1, x=tensor(F16, 1, 128, strides=[1, 1])), "x-not-transposed"),
        (a16_case(scale=tensor("FLOAT", 160)), "scale-dtype"),
        (a16_case(offset=tensor("INT32", 160)), "offset-not-int32"),
        (a16_case(weight=tensor("INT32", 1, 128, 20)), "carrier-rank"),
        (a16_case(weight=fractal("INT8", 128, 160)), "weight-format"),
        (a16_case(NZ, weight=fractal("INT4", 128, 160, storage_shape=[5])), "tiling-nz-storage"),
    ],
)
def test_one_mistake_is_one_violation(case, rule):
    assert rules(check(case).violations) == [rule]


@pytest.mark.parametrize(
    ("case", "rule"),
    [
        (a16_case(NZ, weight=tensor("INT8", 128, 160, format=C0_16)), "private-format-read-as-nd"),
        (a16_case(NZ, weight=tensor("INT4", 128, 160, format="C0_2")), "private-format-read-as-nd"),
        (a16_case(x=tensor(F16, 4, 128, format=C0_16)), "private-format-read-as-nd"),
        (a16_case(bias=tensor(F16, 160, format=C0_16)), "private-format-read-as-nd"),
        (a16_case(y=tensor(F16, 4, 160, format="NZ")), "private-format-read-as-nd"),
        (
            a16_case(NZ, weight=fractal("INT4", 128, 160, storage_shape=[8, 10, 16, 16])),
            "nz-block-order",
        ),
        (
            a16_case(weight=TURNED, scale=tensor(F16, 160, strides=[0])),
            "scale-strides-ignored",
        ),
        (a16_case(weight=TURNED, scale=tensor(F16, 1, storage_shape=[160])), "scale-storage-read"),
        (
            a16_case(weight=tensor("INT32", 128, 20, offset=20, storage_shape=[129, 20])),
            "weight-offset-misread",
        ),
        (a16_case(weight=tensor("INT4", 128, 160, offset=1)), "weight-offset-misread"),
    ],
)
def test_accepted_but_wrong(case, rule):
    result = check(case)
    assert (result.status, result.exit_status) == (0, 1)
    assert [each.rule for each in result.warnings if each.hazard] == [rule]
    assert rules(davsim.check_case(davsim.parse_case(case), strict=True).violations) == [rule]


def test_too_few_blocks_leave_the_storage():
    result = check(a16_case(NZ, weight=fractal("INT8", 128, 160, storage_shape=[4, 8, 16, 32])))
    assert (result.status, result.exit_status) == (0, 1)
    assert "reads bytes [0, 20480) of weight" in result.fault


@pytest.mark.parametrize("case", [a16_case(V2), a16_case(V3, 32), a16_case(NZ, 64, n=16)])
def test_a_well_formed_call_has_no_warning(case):
    result = check(case)
    assert (result.launched, result.violations, result.warnings) == (True, (), ())


@pytest.mark.parametrize(
    ("dtype", "make", "group", "n", "warned"),
    [
        ("INT8", tensor, 32, 128, True),
        ("INT8", tensor, 32, 130, False),
        ("INT8", turned, 96, 128, False),
        ("INT4", turned, 96, 128, True),
        ("INT4", turned, 64, 128, False),
        ("INT4", turned, 32, 128, False),
    ],
)
def test_the_block_search_is_a_warning_and_no_finding(dtype, make, group, n, warned):
    scale = make(F16, 192 // group, n)
    result = check(a16_case(group=group, k=192, n=n, weight=make(dtype, 192, n), scale=scale))
    assert (result.exit_status, "tiling-search" in rules(result.warnings)) == (0, warned)


def test_the_callers_formats_are_rewritten_even_if_a_later_rule_refuses():
    def rewrites(**changed):
        case = davsim.parse_case(a16_case(x=tensor(F16, 4, 128, format="NCHW"), **changed))
        op = davsim.find_op(V2)
        plan = op.prepare(op.bind(case.descriptors, case.attrs), davsim.Soc.named())
        return {name: each.format for name, each in plan.rewrites.items()}

    assert rewrites() == rewrites(y=tensor(F16, 4, 8)) == {"x": "ND"}
    assert rewrites(y=tensor("BF16", 4, 160)) == {}


@pytest.mark.parametrize(
    "case",
    [
        a16_case(NZ, weight=tensor("INT8", 128, 160, strides=[320, 1], format=C0_16)),
        a16_case(scale=tensor(E8M0, 160, strides=[2], storage_shape=[320])),
        a16_case(NZ, weight=tensor("INT32", 128, 20, format="NZ", storage_shape=[])),
        a16_case(weight=TURNED, scale=tensor(F16, 160, strides=[0], storage_shape=[1])),
        a16_case(NZ, weight=fractal("INT8", 128, 160, storage_shape=[10, 8, 16, 16])),
        a16_case(m=2**31),
    ],
)
def test_not_modelled_unless_an_earlier_rule_refuses(case):
    result = check(case)
    assert (result.status, result.mode, result.exit_status) == (None, None, 2)
    case["tensors"]["quantScaleOptional"] = tensor("FLOAT", 0)
    assert check(case).rule == "quant-params-null"


@pytest.mark.parametrize(
    ("case", "cause", "advice"),
    [
        (a16_case(weight=tensor("UINT8", 128, 80)), "container-dtype", "INT4 [128, 160]"),
        (a16_case(weight=turned("INT8", 64, 160)), "container-dtype", "INT4 [128, 160]"),
        (
            a16_case(group=32, weight=tensor("UINT8", 128, 80), scale=tensor(E8M0, 4, 160)),
            "container-dtype",
            f"{FP4} [128, 160]",
        ),
        (a16_case(weight=tensor("INT8", 160, 128)), "transpose-mismatch", "[1, 128]"),
        (a16_case(group=32, scale=tensor(F16, 160, 4)), "transpose-mismatch", "[1, 4]"),
        (a16_case(group=64, k=160, scale=tensor(F16, 2, 160)), "group-count-floored", "allocate 3"),
        (a16_case(scale=tensor(F16, 2, 160)), "group-size-mismatch", "groups of 64"),
        (a16_case(group=16), "group-size-unsupported", "groups of 16"),
        (a16_case(NZ, 96, weight=fractal(FP4, 128, 160)), "group-size-unsupported", "128, 256"),
        (
            a16_case(group=32, k=96, weight=tensor(FP4, 96, 160), scale=tensor(E8M0, 4, 160)),
            "group-count-padded",
            "last row",
        ),
        (a16_case(NZ, weight=tensor("INT8", 128, 160, format="NZ")), "format-label-wrong", "flat"),
        (
            a16_case(NZ, 32, weight=fractal(FP4, 128, 160, format="C0_32")),
            "format-label-wrong",
            "FP8 activations",
        ),
    ],
)
def test_likely_causes(case, cause, advice):
    hints = " ".join(each.hint for each in check(case).violations)
    assert advice in hints.partition(f"likely cause {cause}: ")[2]


SHAPES = st.lists(st.sampled_from([0, 1, 2, 4, 128, 160]), max_size=4)


@st.composite
def odd_tensors(draw):
    shape = draw(SHAPES)
    strides = st.lists(st.integers(-1, 2) | st.sampled_from([128, 160]), min_size=4, max_size=4)
    dtypes = [FP4, E4M3, E8M0, F16, "INT4", "INT8", "INT32", "FLOAT", "UINT8", "UNDEFINED"]
    return tensor(
        draw(st.sampled_from(dtypes)),
        *shape,
        strides=draw(st.none() | strides.map(lambda each: each[: len(shape)])),
        format=draw(st.sampled_from(["ND", "ND", "NCL", "NZ", C0_16, "C0_2"])),
        storage_shape=draw(st.none() | SHAPES),
    )


@settings(max_examples=150)
@given(st.sampled_from([V2, NZ]), st.sampled_from([0, 32, 96, -32]), st.data())
def test_any_descriptors_get_a_verdict_and_fixes(op, group, data):
    names = st.sampled_from([*davsim.find_op(op).inputs, "y"])
    case = a16_case(op, abs(group)) | {"attrs": {"antiquantGroupSize": group}}
    case["tensors"] |= data.draw(st.dictionaries(names, st.none() | odd_tensors(), max_size=3))
    result = check(case)
    assert next(iter(rules(result.violations)), None) == result.rule
    assert all(each.message and each.hint for each in result.violations)


@pytest.mark.parametrize(
    ("case", "group"),
    [
        (a16_case(), 0),
        (a16_case(V3, 64), 64),
        (a16_case(NZ, 128, k=160, weight=fractal(FP4, 160, 160, format="NZ")), 128),
    ],
)
def test_a_log_lacks_the_group_size_and_the_scale_suggests_it(tmp_path, case, group):
    (tmp_path / "plog.log").write_text("".join(Thread().call(case)))
    (result,) = davsim.check_file(tmp_path / "plog.log")
    assert (result.status, result.violations) == (0, ())
    assert f"antiquantGroupSize is {group}:" in " ".join(each.message for each in result.warnings)
