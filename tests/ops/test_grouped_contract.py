"""What the conformance data does not state of the grouped matmul, and the chain into it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import davsim
from davsim_ops.weight_quant_preprocess.consumers.gmm import SUCCESSORS
from support.cli import davsim as command
from support.cli import error_of
from support.experts import (
    BIAS,
    E4M3,
    E8M0,
    FP4,
    GROUP_LIST,
    NZ,
    SCALE,
    V5,
    X_SCALE,
    grouped_case,
    list_of,
    scale_of,
    weight_of,
)
from support.matmul import C0_32, check, rules, tensor

STACK, STACKED_SCALE = weight_of(128, 64, 3), scale_of(128, 64, 3)


@pytest.mark.parametrize("listed", [False, True])
def test_a_well_formed_call_has_no_warning(listed):
    result = check(grouped_case(listed=listed, out="auto"))
    assert (result.launched, result.violations, result.warnings) == (True, (), ())


def test_every_violation_in_upstreams_order_and_each_once():
    case = grouped_case(k=96, n=40, listed=True, attrs={"splitItem": 0})
    case["tensors"] |= {BIAS: [tensor("FLOAT", 1, 40)] * 3, GROUP_LIST: tensor("INT32", 3)}
    assert rules(check(case).violations) == [
        *("split-item", "bias-dtype", "x-scale-groups", "n-align", "bias-shape"),
        "group-list-dtype",
    ]


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({"x": None}, "required-not-null"),
        ({"op": V5}, "entry-weight-nz"),
        ({"k": 96}, "x-scale-groups"),
        ({"n": 40}, "n-align"),
        ({"weight": [STACK | {"strides": None}]}, "weight-transposed"),
        ({"weight": [STACK | {"format": "ND", "storage_shape": None}]}, "weight-format"),
        ({SCALE: [tensor(E8M0, 3, 64, 2, 2)]}, "weight-scale-shape"),
        ({GROUP_LIST: list_of(2, 4)}, "group-list-length"),
        ({"out": [tensor("FLOAT", 6, 64)], BIAS: [tensor("BF16", 3, 64)]}, "out-dtype"),
    ],
)
def test_one_mistake_is_one_violation(changes, rule):
    assert rules(check(grouped_case(**changes)).violations) == [rule]


@pytest.mark.parametrize(
    ("changes", "rule"),
    [
        ({SCALE: [tensor(E8M0, 3, 2, 64, 2)]}, "weight-scale-misread"),
        ({SCALE: [STACKED_SCALE | {"format": "C0_2"}]}, "weight-scale-misread"),
        (
            {"listed": True, SCALE: [scale_of(), tensor(E8M0, 2, 64, 2), scale_of()]},
            "weight-scale-misread",
        ),
        ({"weight": [STACK | {"storage_shape": [3, 2, 4, 16, 64]}]}, "nz-block-order"),
        ({"weight": [STACK | {"c0_axis": -1}]}, "nz-block-order"),
        ({"weight": [STACK | {"offset": 1}]}, "weight-offset-misread"),
        ({X_SCALE: [tensor(E8M0, 6, 2, 2, format="NZ")]}, "private-format-read-as-nd"),
    ],
)
def test_accepted_but_wrong(changes, rule):
    result = check(grouped_case(**changes))
    assert (result.status, result.exit_status) == (0, 1)
    assert [(each.rule, each.hazard) for each in result.warnings] == [(rule, True)]


def test_a_square_dense_scale_may_be_right():
    result = check(grouped_case(k=4096, **{SCALE: [tensor(E8M0, 3, 64, 64, 2)]}))
    assert (result.exit_status, rules(result.warnings)) == (0, ["weight-scale-square"])


def test_a_scale_without_pairs_is_read_past_its_end():
    assert (
        "whose storage has 384" in check(grouped_case(**{SCALE: tensor(E8M0, 3, 2, 64, 1)})).fault
    )


def test_group_list_type_2_is_not_modelled():
    result = check(grouped_case(attrs={"groupListType": 2}, **{GROUP_LIST: tensor("INT64", 3, 2)}))
    assert (result.status, result.exit_status) == (None, 2)
    assert "561103" in result.warnings[0].message


def test_a_carrier_is_rewritten_in_place():
    words = tensor("FLOAT", 3, 16, 64, strides=[1024, 1, 16], format="C0_4")
    case = davsim.parse_case(grouped_case(weight=words | {"storage_shape": [3, 4, 4, 16, 4]}))
    op = davsim.find_op(NZ)
    plan = op.prepare(op.bind(case.descriptors, case.attrs), davsim.Soc.named())
    assert plan.rewrites == {"weight[0]": davsim.Descriptor.of(**STACK | {"format": "NZ"})}


@pytest.mark.parametrize(
    ("changes", "cause", "advice"),
    [
        ({SCALE: None, "scaleOptional": STACKED_SCALE}, "scale-in-wrong-list", SCALE),
        ({SCALE: tensor(E8M0, 3, 64, 2, 2)}, "transpose-mismatch", "exchanged"),
        ({SCALE: tensor(E8M0, 3, 64, 4)}, "scale-not-paired", "[2, 2]"),
        ({"k": 512, SCALE: scale_of(128, 64, 3)}, "group-size-unsupported", "of 128"),
        ({"weight": STACK | {"shape": [3, 64, 128], "strides": None}}, "transpose-mismatch", "[N"),
        ({"weight": tensor("UINT8", 3, 64, 64)}, "container-dtype", FP4),
        ({"weight": STACK | {"format": "ND", "storage_shape": None}}, "format-label-wrong", "cast"),
        ({"weight": STACK | {"storage_shape": [8, 4, 4, 16, 32]}}, "stack-sliced", "while it is"),
        ({"k": 720}, "shard-splits-group", "704 and 768"),
        ({"k": 100, "n": 3}, "extent-unsupported", "K = 128, N = 64"),
    ],
)
def test_likely_causes(changes, cause, advice):
    result = check(grouped_case(**changes))
    hints = " ".join(each.hint for each in result.violations + result.warnings)
    assert advice in hints.partition(f"likely cause {cause}: ")[2]


SHAPES = st.lists(st.sampled_from([0, 1, 2, 3, 6, 32, 64, 128]), max_size=5)


@st.composite
def odd_tensors(draw):
    shape = draw(SHAPES)
    strides = st.lists(st.sampled_from([-1, 0, 1, 2, 64, 128]), min_size=5, max_size=5)
    return tensor(
        draw(st.sampled_from([FP4, E4M3, E8M0, "BF16", "FLOAT", "INT64", "UNDEFINED"])),
        *shape,
        strides=draw(st.none() | strides.map(lambda each: each[: len(shape)])),
        format=draw(st.sampled_from(["ND", "ND", "NCL", "NZ", C0_32, "C0_2"])),
        storage_shape=draw(st.none() | SHAPES),
    )


@settings(max_examples=100)
@given(st.sampled_from([NZ, NZ, V5]), st.booleans(), st.data())
def test_any_descriptors_get_a_verdict_and_fixes(op, listed, data):
    names = st.sampled_from(["x", "weight", BIAS, SCALE, X_SCALE, "out"])
    lists = st.lists(st.none() | odd_tensors(), max_size=3)
    changed = data.draw(st.dictionaries(names, odd_tensors() | lists, max_size=2))
    changed[GROUP_LIST] = data.draw(st.just(list_of(1, 2, 3)) | st.none() | odd_tensors())
    attrs = {name: data.draw(st.sampled_from([0, 0, 2])) for name in ("groupType", "groupListType")}
    result = check(grouped_case(op=op, listed=listed, attrs=attrs, **changed))
    assert rules(result.violations[:1]) == ([result.rule] if result.rule else [])
    assert all(each.message and each.hint for each in result.violations)


def preprocessing(k=128, n=64, e=2, **tensors):
    usual = {
        "weight": tensor(FP4, e, k, n, strides=[k * n, 1, k]),
        "weightScale": scale_of(k, n, e),
        "outWeight": "auto",
        "outWeightScale": "auto",
        "outBiasOptional": "auto" if BIAS in tensors else None,
    }
    attrs = {"xDtype": E4M3, "xScaleDtype": E8M0, "kGroupSize": 32}
    return {"op": "aclnnWeightQuantPreprocess", "tensors": usual | tensors, "attrs": attrs}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, ""),
        ({BIAS: tensor("FLOAT16", 2, 64)}, ""),
        ({"k": 96}, "x-scale-groups"),
        ({"n": 40}, "n-align"),
        ({"e": 1025}, "group-list-limit"),
        ({"weightScale": tensor(E8M0, 2, 64, 2, 2)}, "weight-scale-shape"),
        ({"k": 4096, "weightScale": tensor(E8M0, 2, 64, 64, 2)}, ""),
        ({"weightScale": tensor(E8M0, 2, 64, 4)}, "weight-scale-shape"),
        ({"weightScale": scale_of(128, 64, 3)}, "weight-scale-shape"),
        ({"weightScale": scale_of(64, 64, 2)}, "weight-scale-groups"),
        ({"weightScale": tensor(E8M0, 2, 2, 64, 2)}, "weight-scale-misread"),
        ({"weightScale": scale_of(128, 64, 2) | {"format": "NZ"}}, "weight-scale-misread"),
        ({"weightScale": tensor(E8M0, 2, 2, 64, 1)}, "weight-scale-misread chain-faults"),
        ({BIAS: tensor("BF16", 64)}, "bias-shape"),
        ({BIAS: tensor("BF16", 1, 64)}, "bias-shape"),
        ({BIAS: tensor("FLOAT", 2, 64)}, "bias-dtype"),
        ({"outWeight": weight_of(128, 64, 2) | {"strides": None}}, "weight-transposed"),
        (
            {"outWeight": weight_of(128, 64, 2) | {"storage_shape": [3, 4, 4, 16, 32]}},
            "tiling-group-count",
        ),
    ],
)
def test_the_chain_from_the_gmm_flow(changes, expected):
    result = check(preprocessing(**changes))
    assert (result.status, result.flow, result.consumer.op) == (0, "GMM_MX_A8W4", NZ)
    wrong = [*result.violations, *(each for each in result.warnings if each.hazard)]
    assert [each.rule for each in wrong if each.op == NZ] == expected.split()
    assert result.exit_status == bool(expected)


def test_each_documented_rule_has_a_successor():
    assert set(SUCCESSORS.values()) <= {rule.id for rule in davsim.find_op(NZ).rules()}


def test_check_takes_a_number_of_experts():
    good, bad = (command("check", "-k", 2880, "-n", n, "--experts", 32, "--json") for n in (64, 72))
    assert (good.status, good.object["flow"]) == (0, "GMM_MX_A8W4")
    assert [each["rule"] for each in bad.object["violations"]] == ["n-align"]
    assert "E8M0" in error_of("check", "-k", 64, "-n", 64, "--experts", 2, "--scale-dtype", "bf16")
