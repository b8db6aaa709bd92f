"""An A16 weight, followed from the preprocessor into its matmul. The A8W4 entries run here too."""

import json
from pathlib import Path

import numpy as np
import pytest

import davsim
from davsim import Descriptor, Device, DumpWriter, LinkWatcher, NpuArch
from davsim.report import explain
from davsim_ops.quant_batch_matmul_v4 import quant_matmul
from davsim_ops.weight_quant_batch_matmul_v2 import weight_quant_matmul
from davsim_ops.weight_quant_preprocess import (
    REGISTRY,
    QuantDataFlow,
    check_weight,
    entry_for,
    preprocess,
)
from davsim_ops.weight_quant_preprocess.consumers.a16 import SUCCESSORS
from support.a16 import (
    C0_16,
    E4M3,
    E8M0,
    FP4,
    NZ,
    V2,
    A16Layer,
    filled,
    fractal,
    is_rounding_of,
    turned,
)
from support.cli import davsim as command
from support.cli import error_of
from support.formulas import packed
from support.layer import Layer
from support.matmul import check, rules, tensor

F16 = "FLOAT16"
INPUTS = ("weight", "weightScale", "weightOffsetOptional", "biasOptional")
OUTPUTS = ("outWeight", "outWeightScale", "outWeightOffsetOptional", "outBiasOptional")
INT4, INT8, TURNED = tensor("INT4", 128, 160), tensor("INT8", 128, 160), turned("INT8", 128, 160)
CHANNEL, GROUPS = tensor(F16, 160), tensor(F16, 4, 160)


def case_of(weight, scale, offset=None, bias=None, out=(), group=0, x=F16):
    tensors = dict(zip(INPUTS, (weight, scale, offset, bias), strict=True))
    return {
        "op": "aclnnWeightQuantPreprocess",
        "tensors": tensors | dict.fromkeys(OUTPUTS, "auto") | dict(out),
        "attrs": {"xDtype": x, "kGroupSize": group},
    }


def strided(*shape, strides, size):
    return tensor(F16, *shape, strides=strides, storage_shape=[size])


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        (case_of(INT4, GROUPS, GROUPS, CHANNEL), ""),
        (case_of(INT4, tensor(F16, 2, 160), group=96), ""),
        (case_of(INT8, CHANNEL, group=32), ""),
        (case_of(fractal("INT8", 128, 160), CHANNEL), ""),
        (case_of(TURNED, turned(F16, 1, 160)), ""),
        (case_of(INT8, strided(160, strides=[2], size=320)), ""),
        (case_of(INT8, tensor(F16, 160, storage_shape=[1, 160])), ""),
        (case_of(INT8, tensor("BF16", 160), bias=tensor("FLOAT", 160), x="BF16"), ""),
        (case_of(INT4, tensor(F16)), "scale-rank"),
        (case_of(INT8, tensor(F16, 1, 1, 1)), "scale-rank"),
        (case_of(tensor(FP4, 128, 160), tensor(F16, 2, 160), group=96), "tiling-fp4-group-size"),
        (case_of(tensor(FP4, 32, 160), tensor(E8M0, 1, 160)), "group-size"),
        (case_of(tensor(FP4, 128, 160), tensor(E8M0, 2, 160)), "scale-shape"),
        (case_of(tensor(FP4, 128, 160), tensor(E8M0, 2, 160), group=64), "mx-group-size"),
        (case_of(fractal("INT8", 128, 160), GROUPS), "scale-mode"),
        (case_of(tensor(E4M3, 128, 160), CHANNEL, CHANNEL), "offset-absent"),
        (case_of(fractal(E4M3, 128, 160), CHANNEL), "nz-weight-dtype"),
        (case_of(TURNED, *[tensor(F16, 1, 160)] * 2), "scale-layout offset-layout"),
        (case_of(TURNED, GROUPS), "scale-layout"),
        (case_of(INT8, GROUPS, strided(4, 160, strides=[200, 1], size=800)), "offset-layout"),
        (case_of(TURNED, strided(160, strides=[1], size=320)), "tiling-scale-storage"),
        (
            case_of(TURNED, CHANNEL, tensor(F16, 160, storage_shape=[1, 160])),
            "tiling-offset-storage",
        ),
        (case_of(INT8, tensor("BF16", 160)), "scale-matches-x"),
        (case_of(INT4, tensor("FLOAT", 160)), "scale-dtype"),
        (case_of(INT4, tensor(E8M0, 4, 160)), "kernel-exists"),
        (case_of(INT8, tensor(F16, 159)), "scale-shape"),
        (case_of(INT4, tensor(F16, 8, 160), group=16), "group-size"),
        (case_of(INT4, tensor(F16, 2, 160), group=128), "group-size scale-shape"),
        (case_of(INT8, CHANNEL, bias=tensor("FLOAT", 160)), "bias-dtype"),
        (case_of(INT8, tensor("BF16", 160), bias=CHANNEL, x="BF16"), "bias-dtype"),
        (case_of(INT8, CHANNEL, bias=strided(160, strides=[2], size=320)), "bias-layout"),
        (case_of(INT8, CHANNEL, bias=tensor(F16, 1, 1, 160)), "bias-rank"),
        (case_of(INT8, CHANNEL, bias=tensor(F16, 160, 1)), "bias-shape"),
        (case_of(INT8, CHANNEL, tensor("INT8", 160)), "offset-dtype"),
        (case_of(INT8, CHANNEL, tensor(F16, 1, 160)), "offset-shape"),
        (case_of(INT8, CHANNEL | {"format": "NCL"}), "scale-format"),
        (case_of(turned("INT4", 128, 160, format="NCL"), CHANNEL), "weight-format"),
        (case_of(fractal("INT8", 128, 160, format="C0_32"), CHANNEL), "weight-format"),
        (
            case_of(INT8 | {"strides": [192, 1], "storage_shape": [128, 192]}, CHANNEL),
            "weight-layout",
        ),
        (case_of(turned("INT4", 1, 160), CHANNEL), "int4-even"),
        (
            case_of(INT4, CHANNEL, out={"outWeight": fractal("INT4", 128, 160, strides=[1, 128])}),
            "int4-nz-not-transposed",
        ),
    ],
)
def test_what_the_preprocessor_accepts_and_the_matmul_refuses(case, expected):
    result = check(case)
    assert (result.status, rules(result.violations)) == (0, expected.split())
    assert all(each.op == result.consumer.op for each in result.violations)
    assert not [each for each in result.warnings if each.hazard and each.op == result.consumer.op]


@pytest.mark.parametrize(
    ("case", "rule", "status"),
    [
        (case_of(INT8 | {"format": C0_16}, CHANNEL), "private-format-read-as-nd", 1),
        (case_of(TURNED, tensor(F16, 1, storage_shape=[160])), "scale-storage-read", 1),
        (case_of(tensor("INT8", 96, 128), tensor(F16, 3, 128)), "tiling-search", 0),
        (case_of(INT8, CHANNEL, group=32), "group-size-unused", 0),
        (case_of(INT4, CHANNEL), "cann-version", 0),
    ],
)
def test_what_both_accept_with_a_warning(case, rule, status):
    result = check(case)
    assert (result.violations, result.exit_status) == ((), status)
    assert rule in rules(result.warnings)


def test_copying_the_padding_of_a_fractal_weight_is_no_quirk():
    padded = fractal("INT8", 120, 144)
    assert check(case_of(padded, tensor(F16, 144))).exit_status == 0
    oversized = padded | {"storage_shape": [6, 8, 16, 32]}
    assert "whole-storage-copy" in rules(check(case_of(oversized, tensor(F16, 144))).warnings)


def test_the_choices_reach_the_matmul():
    case = case_of(INT8, CHANNEL)
    assert (check(case).consumer.op, check(case_of(INT4, CHANNEL)).consumer.op) == (V2, NZ)
    assert rules(check(case, matmul_group_size=32).violations) == ["scale-shape"]
    assert rules(check(case, out_dtype="BF16").violations) == ["y-dtype"]
    assert rules(check(case, entry="nz").violations) == ["weight-format"]


def test_the_conformance_chains_are_the_derived_calls():
    """Each such case has a preprocess call's outputs. Copied ones are its inputs too."""
    lines = (Path(__file__).parents[1] / "conformance/weight_quant_matmul.jsonl").read_text()
    followed = 0
    for case in (json.loads(line) for line in lines.splitlines() if "-chain-" in line):
        given, group = case["tensors"], case["attrs"]["antiquantGroupSize"]
        names = ("weight", "antiquantScale", "antiquantOffsetOptional", "biasOptional")
        outputs = [given.get(name) for name in names]
        weight = outputs[0]
        if weight.get("format") == C0_16 and weight["dtype"] in ("INT4", FP4):
            weight = tensor(weight["dtype"], *weight["shape"])
        out = dict(zip(OUTPUTS, outputs, strict=True))
        result = check(case_of(weight, *outputs[1:], out, group, given["x"]["dtype"]))
        if result.status == 0:
            followed += 1
            assert next(iter(rules(result.violations)), None) == case["expect"]["rule"], case["id"]
    assert followed > 40


def test_each_documented_rule_resolves_to_its_successor():
    for old, new in SUCCESSORS.items():
        lines = list(explain(old))
        assert lines[0] == f"{old} is now {new}"
        assert lines[1].startswith(f"{new}, of aclnn")


@pytest.mark.parametrize("flow", QuantDataFlow, ids=lambda flow: flow.name)
def test_extents_reach_every_flow(flow):
    experts = 2 if flow.name.startswith("GMM") else None
    result = check_weight(256, 192, flow=flow.name.removeprefix("MM_").lower(), experts=experts)
    assert (result.flow, result.exit_status) == (flow.name, 0)


def test_check_takes_a_flow():
    flags = ("check", "-k", 128, "-n", 160, "--flow", "A16S4_PERGROUP")
    result = command(*flags, "--layout", "nd", "--scale-dtype", "fp16", "--json").object
    assert (result["exit_status"], result["consumer"]["op"]) == (0, V2)
    one_group = command(*flags, "--group-size", 128, "--json").object
    assert [each["rule"] for each in one_group["violations"]] == ["group-size"]
    assert "no FLOAT8_E8M0 scale" in error_of(*flags, "--scale-dtype", "e8m0")
    assert "no experts" in error_of(*flags, "--experts", 2)
    assert "unknown flow" in error_of(*flags[:-1], "A16")


def a16_chain(device, rng, dtype, layouts, scales):
    """Random inputs of the preprocessor, and the function that multiplies by its outputs."""
    if scales == "group":
        scales = int(rng.choice([16, 32, 32, 64, 96]))
    sizes = {
        "m": int(rng.integers(1, 6)),
        "k": 2 * int(rng.integers(10, 90)),
        "n": 2 * int(rng.integers(1, 30)),
    }
    layer = A16Layer.random(
        str(rng.choice(dtype.split())),
        str(rng.choice(layouts.split())),
        scales,
        str(rng.choice([F16, "BF16"])),
        extras=rng.choice(["", "offset", "bias", "offset bias"]),
        seed=rng.integers(1 << 30),
        **sizes,
    )
    x, *inputs = layer.tensors(device).values()
    group = layer.group if len(layer.scale) > 1 else 0  # One group is a scale per channel.

    def multiply(out):
        y = weight_quant_matmul(x, out.weight, out.scale, out.offset, out.bias, group_size=group)
        return y, layer.result()

    return inputs, {"x_dtype": x.dtype, "k_group_size": layer.group}, multiply


def a8w4_chain(device, rng, form):
    k, n = 32 * int(rng.integers(2, 6)), 4 * int(rng.integers(1, 12))
    layer = Layer.random(form, 3, k, n, str(rng.choice([F16, "BF16"])), rng.integers(1 << 30))
    given = layer.arguments(device)
    weight, scale = device.tensor(packed(layer.codes.T), FP4, (n, k)).T, given["x2Scale"]
    if form == "tcg-nz":
        weight = device.tensor(packed(layer.codes), FP4, (k, n))
    elif form == "tcg-nd":
        scale = scale.T
    else:
        pairs = scale.shape[1]
        scale = scale.view(scale.descriptor.replace(shape=(pairs, n, 2), strides=(2, 2 * pairs, 1)))

    def multiply(out):
        # A fractal MX scale is not modelled, and `check` says to pass the ND one.
        x2_scale = scale if out.scale.format.is_nz else out.scale
        options = {"x1_scale": given.get("x1Scale"), "y_scale": given.get("yScale")}
        return quant_matmul(
            given["x1"], out.weight, x2_scale, bias=out.bias, **options
        ), layer.exact

    return [weight, scale, None, given.get("bias")], {"x_dtype": E4M3, "k_group_size": 32}, multiply


ENTRIES = {
    1: (a8w4_chain, "mx-nz"),
    3: (a16_chain, "INT4", "nd nd-t", "tensor"),
    4: (a16_chain, "INT4", "nd-t", "channel"),
    5: (a16_chain, "INT4", "nd", "channel"),
    6: (a16_chain, "INT4", "nd-t", "group"),
    7: (a16_chain, "INT4", "nd", "group"),
    8: (a16_chain, FP4, "nd", "group"),
    9: (a16_chain, FP4, "nd-t", "mx"),
    10: (a16_chain, FP4, "nd", "mx"),
    11: (a16_chain, "INT8", "nd nd-t nz", "tensor"),
    12: (a16_chain, "INT8", "nd nd-t nz nz-t", "channel"),
    13: (a16_chain, "INT8", "nd nd-t nz", "group"),
    14: (a16_chain, f"{E4M3} HIFLOAT8", "nd nd-t", "channel"),
    15: (a8w4_chain, "tcg-nd"),
    16: (a8w4_chain, "tcg-nz"),
}


def try_a_chain(number, seed, folder):
    """Whether `check` passes a random chain of this entry. Either way, running it must agree."""
    make, *kind = ENTRIES[number]
    with Device(trace=folder / "trace") as device:
        inputs, options, multiply = make(device, np.random.default_rng([number, seed]), *kind)
        specs = {
            n: davsim.TensorSpec(e.descriptor) for n, e in zip(INPUTS, inputs, strict=True) if e
        }
        attrs = {"xDtype": options["x_dtype"], "kGroupSize": options["k_group_size"]}
        attrs["xScaleDtype"] = E8M0 if number == 1 else "UNDEFINED"
        op = davsim.find_op("aclnnWeightQuantPreprocess")
        case = davsim.Case(
            id="c", op=op.name, tensors=specs | dict.fromkeys(OUTPUTS, "auto"), attrs=attrs
        )
        checked = davsim.check_case(case)
        if checked.quirks:  # The copy of a padded fractal weight is one.
            return False
        if not checked:
            with pytest.raises(davsim.Refused):
                multiply(preprocess(*inputs, **options))
            return False
        y, exact = multiply(preprocess(*inputs, **options))
        assert is_rounding_of(y.numpy(), exact)
    davsim.export_dump(folder / "trace", folder / "dump")
    verified = davsim.verify(folder / "dump")
    assert verified and len(verified.calls) == 2, [each.reason for each in verified.calls]
    return entry_for(op.bind(case.descriptors, attrs)) is REGISTRY[NpuArch.DAV_3510][number - 1]


@pytest.mark.filterwarnings("ignore::davsim.QuirkWarning")
@pytest.mark.parametrize("number", ENTRIES)
def test_a_chain_that_check_passes_runs_and_verifies(number, tmp_path):
    passed = 0
    for seed in range(30):
        folder = tmp_path / str(seed)
        folder.mkdir()
        passed += try_a_chain(number, seed, folder)
        if passed == 2:
            break
    assert passed == 2


def relabelled(tensor, **fields):
    return tensor.view(Descriptor.of(tensor.dtype, tensor.shape, **fields))


def changed(tensor, change):
    return filled(tensor.device, tensor.descriptor, change(tensor.raw()))


BUGS = {
    "none": (lambda out, other: {}, []),
    "weight": (lambda out, other: {"weight": other.weight}, ["parts-of-different-calls"] * 2),
    "offset": (lambda out, other: {"offset": other.offset}, ["parts-of-different-calls"] * 2),
    "as ND": (lambda out, other: {"weight": relabelled(out.weight)}, ["part-read-otherwise"]),
    "nibbles": (
        lambda out, other: {"weight": changed(out.weight, lambda raw: raw << 4 | raw >> 4)},
        ["part-damaged"],
    ),
    "scale transposed": (
        lambda out, other: {
            "scale": changed(out.scale, lambda raw: raw.view("u2").reshape(5, -1).T)
        },
        ["part-damaged"],
    ),
}


@pytest.mark.parametrize("bug", BUGS)
def test_links_name_a_wrong_operand_in_a_program_a_trace_and_a_dump(tmp_path, bug):
    change, expected = BUGS[bug]
    live, dump, trace = [], tmp_path / "dump", tmp_path / "trace"
    with Device(trace=trace, observers=[DumpWriter(dump), LinkWatcher(live.append)]) as device:
        outputs = []
        for seed in range(2):
            layer = A16Layer.random("INT4", "nd", 32, extras="offset", seed=seed)
            x, *inputs = layer.tensors(device).values()
            outputs.append(preprocess(*inputs, x_dtype=F16))
        usual = {name: getattr(outputs[0], name) for name in ("weight", "scale", "offset")}
        weight_quant_matmul(x, **usual | change(*outputs), group_size=32)
    verified = davsim.verify(dump).calls[-1]
    checked = [list(davsim.check_file(each))[-1].links for each in (dump, trace)]
    assert [rules(each) for each in (live, verified.links, *checked)] == [expected] * 4
    assert verified.verdict == ("mismatch" if expected else "match")
