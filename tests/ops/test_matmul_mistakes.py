"""One thing is changed in a good call of each mode. That is one violation, and its fix mends it."""

import copy

import pytest

from support.matmul import (
    BLOCKS,
    C0_32,
    ENTRIES,
    NZ,
    V5,
    check,
    fixed,
    matmul_case,
    mode_case,
    rules,
    tensor,
)

DTYPES = ["FLOAT", "FLOAT16", "BF16", "INT8", "INT32", "UINT64", "FLOAT8_E5M2", "FLOAT8_E8M0"]
OPTIONAL = ["x1Scale", "yScale", "x1Offset", "x2Offset", "yOffset", "bias"]
GOOD = {
    **{f"A8W4_TCG {op}": matmul_case(op, k=256) for op in (V5, NZ)},
    **{
        f"A8W4_MX {op}": matmul_case(op, True, k=256, bias=tensor("BF16", 1, 40)) for op in (V5, NZ)
    },
    **{f"{mode} {op}": mode_case(mode, op) for mode, op in ENTRIES},
    **{f"{mode} {op} [K, N]": mode_case(mode, op, x2_turned=False) for mode, op in ENTRIES[:5]},
    "MX_A4W4 NZ [K, N]": mode_case("MX_A4W4", NZ, x2_turned=False),
    "MX_A8W8 [K, M]": mode_case("MX_A8W8", x1_turned=True),
    "INT8_KC in BF16": mode_case("INT8_KC", x2Scale=tensor("BF16", 256), bias=tensor("BF16", 256)),
    "INT8_TC in FLOAT": mode_case("INT8_TC", x2Scale=tensor("FLOAT", 1), bias=tensor("FLOAT", 256)),
}


def changes_of(given):
    shape = given["shape"]
    yield None
    yield from (given | {"dtype": dtype} for dtype in DTYPES)
    yield from (given | {"format": format} for format in ("ND", "FRACTAL_NZ", C0_32))
    for axis, size in enumerate(shape):
        for other in (size + 1, size - 1 or 3, 2 * size, size // 2 or 2, 1):
            yield given | {"shape": [*shape[:axis], other, *shape[axis + 1 :]]}
    yield from (given | {"shape": other} for other in ([1, *shape], [*shape, 1], shape[1:]))
    if len(shape) > 1:
        rows, columns, *pair = shape
        yield given | {"shape": [columns, rows, *pair]}
        yield given | {"strides": [2, 2 * rows, 1] if pair else [1, rows]}


def single_mistakes(good):
    def changed(part, name, value):
        case = copy.deepcopy(good)
        case[part][name] = value
        return f"{name} {value}", case

    yield "the other entry", good | {"op": V5 if good["op"] == NZ else NZ}
    for flag in ("transposeX1", "transposeX2"):
        yield changed("attrs", flag, not good["attrs"][flag])
    for size in (0, 32, 64, 128, BLOCKS, 2 << 32 | 1 << 16 | 32):
        yield changed("attrs", "groupSize", size)
    present = {name: each for name, each in good["tensors"].items() if each}
    for name, given in present.items():
        yield from (changed("tensors", name, each) for each in changes_of(given))
    n = present["out"]["shape"][1]
    for name in (each for each in OPTIONAL if each not in present):
        for extra in (tensor("FLOAT", n), tensor("BF16", 1, n), tensor("UINT64", 1, n)):
            yield changed("tensors", name, extra)


@pytest.mark.parametrize("name", GOOD)
def test_one_mistake_is_one_violation_with_one_fix(name):
    good = check(GOOD[name])
    assert (good.mode, good.exit_status) == (name.split()[0], 0)
    refused = 0
    for what, case in single_mistakes(GOOD[name]):
        result = check(case)
        # Another dtype of x1 or x2 can ask for another mode, whose rules then all count.
        if not result.violations or (
            what.startswith(("x1 ", "x2 ")) and result.mode not in (good.mode, None)
        ):
            continue
        assert len(result.violations) == 1, (what, rules(result.violations))
        (violation,) = result.violations
        after = [rules(check(each).violations) for each in fixed(case, violation.hint)]
        assert not any(violation.rule in each for each in after), (what, violation)
        if "also mends" in violation.hint or not what.startswith(("x1 ", "x2", "x1Scale None")):
            assert [] in after or violation.rule == "required-not-null", (what, violation)
        refused += 1
    assert refused > 50


def test_two_mistakes_stay_two():
    case = mode_case("INT8_KC", attrs={"transposeX2": False}, x1Scale=tensor("BF16", 6))
    first, second = check(case).violations
    assert (first.rule, second.rule) == ("x1scale-dtype", "k-match")
    assert second.hint.startswith("set transposeX2 to true, which also mends x2scale-shape")
