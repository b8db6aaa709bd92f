"""MXFP8, MXFP4 and the integer modes, against plain formulas: values, causes, dumps, warnings."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float4_e2m1fn, float8_e4m3fn

import davsim
from davsim.compare import compare_tensor
from davsim_ops.dynamic_mx_quant import DYNAMIC_MX_QUANT
from davsim_ops.quant_batch_matmul_v4 import quant_matmul
from support.formulas import packed
from support.injected import stored
from support.layer import expected_of, overwrite_outputs
from support.matmul import ENTRIES, NZ, OPERANDS, V5, cd, check, mode_case, rules, tensor

GROUPS = {"MX_A8W8": 32, "MX_A4W4": 32, "INT8_GB": 128, "INT4_KG": 256}
FLOATS = {"MX_A8W8": float8_e4m3fn, "MX_A4W4": float4_e2m1fn}


def tiled(codes, c0):
    rows, columns = codes.shape
    padded = np.pad(codes, ((0, -rows % 16), (0, -columns % c0)))
    return padded.reshape(len(padded), -1, c0).swapaxes(0, 1)


@dataclass(frozen=True)
class Matmul:
    """Values as plain arrays: x [M, K], w [K, N], and scales as [M, groups] and [groups, N]."""

    mode: str
    op: str
    turned: tuple
    x: np.ndarray
    w: np.ndarray
    x_scales: np.ndarray
    scales: np.ndarray
    bias: np.ndarray
    offsets: np.ndarray | float = 0.0

    @classmethod
    def random(cls, mode, op=V5, turned=(False, True), m=6, k=330, n=140):
        rng = np.random.default_rng(0)
        k, n = (1024, 256) if mode == "INT4_KG" else (k, n)
        if mode in FLOATS:
            x, w = (
                rng.normal(0, 2, s).astype(FLOATS[mode]).astype(float) for s in ((m, k), (k, n))
            )
            groups = 2 * cd(k, 64)
            scales = [2.0 ** rng.integers(-3, 3, s) for s in ((m, groups), (groups, n))]
            return cls(mode, op, turned, x, w, *scales, rng.integers(-90, 90, n) * 1.0)
        top, groups = 8 if mode == "INT4_KG" else 128, cd(k, GROUPS.get(mode, k))
        x, w = (rng.integers(-top, top, s) * 1.0 for s in ((m, k), (k, n)))
        x_scales, scales = (rng.integers(9, 999, s) / 4096 for s in ((m, groups), (groups, n)))
        call = cls(mode, op, turned, x, w, x_scales, scales, rng.integers(-9999, 9999, n) * 1.0)
        return {
            "INT8_TC": call.but(x_scales=x_scales**0),
            "INT8_KC": call,
            "INT8_GB": call.but(scales=scales[:, np.arange(n) // 128 * 128]),
            "INT4_KG": call.but(
                x_scales=x_scales[:, [0] * groups],
                bias=0 * call.bias,
                offsets=rng.integers(-16, 16, (groups, n)) / 8,
            ),
        }[mode]

    def but(self, **fields):
        return replace(self, **fields)

    def result(self, dtype=np.float64):
        k = len(self.w)
        group, total = GROUPS.get(self.mode, k), dtype(0)
        has_integer_bias = self.mode in ("INT8_TC", "INT8_KC")
        offsets = np.broadcast_to(self.offsets, self.scales.shape)
        for g, at in enumerate(range(0, k, group)):
            sums = self.x[:, at : at + group] @ (self.w[at : at + group] - offsets[g])
            if has_integer_bias:
                sums = sums + self.bias
            total = total + dtype(sums) * dtype(self.scales[g]) * dtype(self.x_scales[:, [g]])
        return total if has_integer_bias else total + dtype(self.bias)

    @property
    def case(self):
        (m, k), n = self.x.shape, self.w.shape[1]
        more = {"bias": tensor("INT32", n)} if self.mode == "INT8_KC" else {}
        return mode_case(self.mode, self.op, m, k, n, *self.turned, **more)

    def operand(self, values, is_turned, c0=None):
        values = values.T if is_turned else values
        codes = values.astype(FLOATS.get(self.mode, np.int8)).view(np.uint8)
        codes = np.ascontiguousarray(tiled(codes, c0) if c0 else codes)
        return packed(codes & 15) if self.mode in ("MX_A4W4", "INT4_KG") else codes

    def arrays(self):
        (m, _), n = self.x.shape, self.w.shape[1]
        c0 = (64 if self.mode == "MX_A4W4" else 32) if self.op == NZ else None
        x_scales, scales, bias = map(np.float32, (self.x_scales, self.scales, self.bias))
        if self.mode in FLOATS:
            x_scales = np.uint8(np.log2(x_scales) + 127).reshape(m, -1, 2)
            scales = np.uint8(np.log2(scales) + 127).reshape(-1, 2, n).swapaxes(1, 2)
        elif self.mode == "INT8_GB":
            scales = scales[:, ::128]
        elif self.mode == "INT4_KG":
            x_scales = x_scales[:, 0]
        else:
            bias = np.int32(bias)
        if self.mode == "INT8_TC":
            scales = scales.view(np.uint32).astype(np.uint64) | np.uint64(1 << 46)
        turns = [each and self.mode in (*FLOATS, "INT8_GB") for each in self.turned]
        return {
            "x1": self.operand(self.x, self.turned[0]),
            "x2": self.operand(self.w, self.turned[1], c0),
            "x1Scale": x_scales.swapaxes(0, 1) if turns[0] else x_scales,
            "x2Scale": scales.swapaxes(0, 1) if turns[1] else scales,
            "x2Offset": np.float16(self.offsets),
            "bias": bias,
        }

    def tensors(self, device, flat=False):
        views, arrays, tensors = davsim.parse_case(self.case).descriptors, self.arrays(), {}
        for name, view in views.items():
            if view and flat and not view.format.is_nz:
                view = view.replace(storage_shape=(view.numel,))
            if view and name != "out":
                view = device.upload(view, np.ascontiguousarray(arrays[name]).view("u1").ravel())
            tensors[name] = view
        return tensors

    def call(self, device, flat=False):
        return device.attempt(self.op, self.tensors(device, flat), self.case["attrs"])

    def compare(self, values):
        return compare_tensor(expected_of(self.call(davsim.Device())), stored(bfloat16(values)))


FORMS = [
    (mode, op, (x1, x2))
    for mode, op in ENTRIES
    for x1 in (False, True)
    for x2 in (False, True)
    if not (x1 and (mode, op) == ("MX_A4W4", NZ)) and (mode != "INT4_KG" or (x2 and not x1))
]


@pytest.mark.parametrize(("mode", "op", "turned"), FORMS)
def test_each_layout_gives_the_formula(mode, op, turned):
    matmul = Matmul.random(mode, op, turned)
    outcome = matmul.call(davsim.Device())
    assert (outcome.plan.mode, outcome.plan.warnings) == (mode, ())
    found = outcome.outputs["out"].numpy().astype(float)
    assert np.all(np.abs(found - matmul.result()) <= 2**-8 * np.abs(matmul.result()))
    assert matmul.compare(matmul.result(np.float32)).verdict in ("equal", "close")


@pytest.mark.parametrize("mode", OPERANDS)
def test_the_python_function_knows_each_modes_group_size(mode):
    matmul, device = Matmul.random(mode), davsim.Device()
    t = matmul.tensors(device)
    options = {"x1_scale": t.get("x1Scale"), "x2_offset": t.get("x2Offset"), "bias": t.get("bias")}
    out = quant_matmul(t["x1"], t["x2"], t["x2Scale"], transpose_x2=True, **options)
    assert np.allclose(out.numpy().astype(float), matmul.result(), rtol=2**-8, atol=0)
    if mode not in FLOATS:
        with pytest.raises(davsim.Refused, match="groupSize 32"):
            quant_matmul(
                t["x1"], t["x2"], t["x2Scale"], transpose_x2=True, group_size=32, **options
            )


@pytest.mark.parametrize("mode", ["INT8_TC", "INT8_KC", "INT8_GB", "INT4_KG"])
def test_the_bound_of_an_integer_mode_does_not_grow_with_k(mode):
    matmul = Matmul.random(mode, k=4096)
    values, slack = expected_of(matmul.call(davsim.Device())).bound().estimate(np.arange(140))
    assert np.all(np.abs(matmul.result(np.float32)[:, :140] - values) <= slack)
    assert np.median(slack / np.abs(values)) < (
        2**-21 if mode in ("INT8_TC", "INT8_KC") else 2**-15
    )


def test_a_sum_that_float32_cannot_hold_is_exact():
    device, k = davsim.Device(), 4099
    x, w = (device.tensor(np.full(shape, 127, np.int8)) for shape in ((1, k), (k, 2)))
    bias = device.tensor(np.int32([1 - k * 127**2, 2**31 - 1]))
    scale = device.tensor(np.float32([1, 1]))
    outcome = device.attempt(V5, {"x1": x, "x2": w, "x2Scale": scale, "bias": bias, "out": "auto"})
    assert outcome.outputs["out"].numpy()[0, 0] == 1
    assert rules(outcome.plan.warnings) == ["accumulator-overflow"]


def first_terms(matmul, count):
    return matmul.but(x=matmul.x * (np.arange(matmul.x.shape[1]) < count))


SCALED, GROUPED = ["INT8_KC", "INT8_GB", "INT4_KG"], list(GROUPS)
BIASED = [mode for mode in OPERANDS if mode != "INT4_KG"]
MISTAKES = [
    ("bias-missing", BIASED, lambda c: c.but(bias=0 * c.bias).result()),
    ("bias-doubled", BIASED, lambda c: c.but(bias=2 * c.bias).result()),
    ("bias-misplaced", BIASED[2:4], lambda c: c.but(bias=0 * c.bias).result() + c.bias),
    ("x1scale-dropped", SCALED, lambda c: c.but(x_scales=c.x_scales**0).result()),
    ("x2scale-dropped", ["INT8_TC", *SCALED], lambda c: c.but(scales=c.scales**0).result()),
    ("offset-missing", ["INT4_KG"], lambda c: c.but(offsets=0.0).result()),
    ("offset-sign-wrong", ["INT4_KG"], lambda c: c.but(offsets=-c.offsets).result()),
    ("scale-off-by-a-group", GROUPED, lambda c: c.but(scales=np.roll(c.scales, 1, 0)).result()),
    ("weight-read-transposed", OPERANDS, lambda c: c.but(w=c.w.T.reshape(c.w.shape)).result()),
    ("k-tail-dropped", OPERANDS, lambda c: first_terms(c, 256).result()),
]


@pytest.mark.parametrize(
    ("cause", "mode", "make"), [(c, mode, make) for c, modes, make in MISTAKES for mode in modes]
)
def test_a_mistake_in_the_kernel_is_named(cause, mode, make):
    matmul = Matmul.random(mode)
    result = matmul.compare(make(matmul))
    assert result.verdict == "different"
    assert [id for id in result.faults if not id.endswith("-factors")] == [cause]


def test_fractals_that_are_read_with_the_c0_of_a8w4():
    matmul = Matmul.random("MX_A4W4", NZ, k=256, n=48)
    misread = tiled(matmul.w.T, 64).reshape(-1, 48, 32).swapaxes(0, 1).reshape(48, 256).T
    assert matmul.compare(matmul.but(w=misread).result()).faults == ("weight-c0-wrong",)


def dumped(folder, matmul, levels):
    matmul.call(davsim.Device(observers=[davsim.DumpWriter(folder)]), flat=True)
    for level in {"L2", "L0"} - set(levels.split()):
        for path in list(folder.rglob(f"*_{level}.*")):
            path.unlink()


def verdict(folder, **given):
    (call,) = davsim.verify(folder, given=given).calls
    return call.verdict


@pytest.mark.parametrize("levels", ["L2 L0", "L2", "L0"])
@pytest.mark.parametrize(("mode", "op", "turned"), FORMS[::3] + FORMS[-1:] + FORMS[20:21])
def test_a_dump_is_judged_from_either_level(tmp_path, mode, op, turned, levels):
    matmul = Matmul.random(mode, op, turned, k=130, n=70)
    dumped(tmp_path, matmul, levels)
    assert verdict(tmp_path) == "match"
    wrong = bfloat16(matmul.result())
    wrong[2, 3] = 2 * np.abs(wrong).max()
    overwrite_outputs(tmp_path, wrong, "*Quant*")
    assert verdict(tmp_path) == "mismatch"


@pytest.mark.parametrize(
    ("mode", "kernel", "dtypes"),
    [
        ("INT8_KC", "V3", "INT8 INT8 FLOAT INT32 FLOAT"),
        ("INT4_KG", "V4", "INT4 INT4 FLOAT FLOAT FLOAT16"),
    ],
)
def test_l0_has_upstreams_kernel_and_order(tmp_path, mode, kernel, dtypes):
    dumped(tmp_path, Matmul.random(mode), "L0")
    inputs = davsim.open_file(min(tmp_path.rglob(f"*.QuantBatchMatmul{kernel}.*"))).tensors
    assert [each.dtype.name for each in inputs] == dtypes.split()
    assert inputs[2].shape == {"V3": (140,), "V4": (6, 1)}[kernel]


@pytest.mark.parametrize("levels", ["L2 L0", "L2", "L0"])
def test_a_square_weight_leaves_its_flag_open_until_it_is_given(tmp_path, levels):
    dumped(tmp_path, Matmul.random("INT8_KC", turned=(False, False), k=48, n=48), levels)
    (call,) = davsim.verify(tmp_path).calls
    assert call.verdict == "match" and "x2 lies as [K, N]" in call.assumptions[-1]
    assert verdict(tmp_path, transposeX2="false") == "match"
    assert verdict(tmp_path, transposeX2="true") == "mismatch"


@pytest.mark.parametrize("name", ["mx", "int", "mx_numeric", "int_numeric"])
def test_no_conformance_case_is_a_mismatch_in_its_own_dump(tmp_path, name):
    cases = davsim.read_cases(Path(__file__).parents[1] / f"conformance/quant_matmul_{name}.jsonl")
    verdicts = []
    for case in cases if "numeric" in name else cases[::8]:
        result = davsim.check_case(case)
        if result.launched and not result.fault:
            trace, dump = tmp_path / f"{case.id}.trace", tmp_path / case.id
            davsim.run_case(case, trace)
            davsim.export_dump(trace, dump)
            verdicts.append(verdict(dump))
    assert set(verdicts) <= {"match", "skipped"} and verdicts.count("match") > 0.8 * len(verdicts)


E8M0, FP4 = "FLOAT8_E8M0", "FLOAT4_E2M1"
C0_32 = tensor(FP4, 256, 1024, format="FRACTAL_NZ", storage_shape=[32, 16, 16, 32])


@pytest.mark.parametrize(
    ("case", "rule", "has_result"),
    [
        (mode_case("MX_A8W8", x2Scale=tensor(E8M0, 256, 1, 2)), "x2scale-short", False),
        (mode_case("INT8_GB", attrs={"groupSize": 0}), "group-size-not-tiled", False),
        (mode_case("MX_A8W8", NZ, yScale=tensor("UINT64", 256)), "yscale-ignored", True),
        (mode_case("MX_A4W4", NZ, x2=C0_32), "nz-block-order", True),
        (mode_case("MX_A4W4", x1=tensor(FP4, 6, 1024, offset=1)), "x1-offset-misread", True),
        (
            mode_case("INT8_GB", m=8, x1Scale=tensor("FLOAT", 8, 8, strides=[1, 8])),
            "scale-transposed",
            True,
        ),
        (
            mode_case("INT8_KC", out=tensor("BF16", 6, 256, format="NZ")),
            "private-format-written-as-nd",
            True,
        ),
    ],
)
def test_accepted_but_wrong(case, rule, has_result):
    result = check(case)
    assert (result.status, result.launched, result.exit_status) == (0, True, 1)
    assert (rules(result.warnings), result.fault is None) == ([rule], has_result)


def test_a_square_activation_scale_that_is_transposed_alone_is_wrong_in_a8w4_too():
    def warnings(strides):
        tensors = {
            "x1": tensor("FLOAT8_E4M3FN", 2, 128),
            "x2": tensor(FP4, 192, 128, format="C0_32", storage_shape=[4, 12, 16, 32]),
            "x1Scale": tensor(E8M0, 2, 2, 2, strides=strides),
            "x2Scale": tensor(E8M0, 192, 2, 2),
            "out": tensor("FLOAT16", 2, 192),
        }
        result = check(
            {"op": NZ, "tensors": tensors, "attrs": {"transposeX2": True, "groupSize": 32}}
        )
        return result.status, result.exit_status, "scale-transposed" in rules(result.warnings)

    assert (warnings([4, 2, 1]), warnings([2, 4, 1])) == ((0, 0, False), (0, 1, True))


def test_a_waived_scale_with_all_its_codes_is_harmless():
    assert check(mode_case("MX_A8W8", k=64, x2Scale=tensor(E8M0, 1, 256, 2))).exit_status == 0


@pytest.mark.parametrize(
    ("case", "cause", "advice"),
    [
        (
            mode_case("MX_A4W4", k=4304, x2Scale=tensor(E8M0, 256, 67, 2)),
            "group-count-floored",
            "allocate 68",
        ),
        (mode_case("INT8_GB", k=300, x1Scale=tensor("FLOAT", 6, 2)), "group-count-floored", "te 3"),
        (mode_case("INT8_GB", x2Scale=tensor("FLOAT", 2, 16)), "group-size-unsupported", "of 64"),
        (mode_case("MX_A8W8", x2Scale=tensor(E8M0, 16, 256, 2)), "transpose-mismatch", "[2, 32"),
        (mode_case("MX_A4W4", NZ, x2=C0_32 | {"format": "C0_32"}), "format-label-wrong", "16, 64]"),
        (
            mode_case("INT8_KC", NZ, x2=tensor("INT8", 256, 1024, format="NZ")),
            "format-label-wrong",
            "the cast did not happen",
        ),
        (mode_case("INT4_KG", k=1280), "extent-unsupported", "K = 2048, N = 256"),
    ],
)
def test_likely_causes(case, cause, advice):
    result = check(case)
    (finding,) = result.violations + result.warnings
    assert advice in finding.hint.partition(f"likely cause {cause}: ")[2]


def test_an_a8w4_weight_is_cast_again_and_not_labelled_anew():
    (violation,) = check(mode_case("MX_A4W4", NZ, x2=C0_32 | {"format": "C0_32"})).violations
    assert violation.hint.startswith("cast again")


@pytest.mark.parametrize("x1_scale", [None, tensor("BF16", 6), tensor(E8M0, 6, 16, 2)])
def test_int4_by_int4_is_never_called_undocumented(x1_scale):
    reason = check(mode_case("INT4_KG", x1Scale=x1_scale)).not_modelled
    assert "undocumented" not in reason and "INT4_KG" in reason


@pytest.mark.parametrize("is_mixed_up", [False, True])
@pytest.mark.parametrize(("x1", "x2"), [("e4m3", "fp4"), ("e4m3", "e4m3"), ("fp4", "fp4")])
def test_x1_and_its_scale_come_from_one_call_and_the_weight_from_another(
    tmp_path, x1, x2, is_mixed_up
):
    def quantised(dtype, rows):
        tensors = {
            "x": device.tensor(
                bfloat16(rng.normal(size=(rows, 256)) * 2.0 ** rng.integers(-9, 9, (rows, 1)))
            )
        }
        tensors |= dict.fromkeys(DYNAMIC_MX_QUANT.outputs, "auto")
        attrs = {"dstType": davsim.DType.parse(dtype).number}
        return device.call(DYNAMIC_MX_QUANT, tensors, attrs).outputs.values()

    rng = np.random.default_rng(0)
    with davsim.Device(trace=tmp_path / "trace") as device:
        (x, own), (_, other), (w, scale) = quantised(x1, 16), quantised(x1, 16), quantised(x2, 16)
        quant_matmul(x, w, scale, x1_scale=other if is_mixed_up else own, transpose_x2=True)
    davsim.export_dump(tmp_path / "trace", tmp_path / "dump")
    wanted = ["parts-of-different-calls"] if is_mixed_up else []
    assert rules(list(davsim.check_file(tmp_path / "trace"))[-1].links) == wanted
    assert rules(davsim.verify(tmp_path / "dump").calls[-1].links) == wanted


def test_mx_a4w4_follows_its_weight_too(tmp_path):
    def quantised():
        tensors = {"x": device.tensor(bfloat16(rng.lognormal(0, 4, (16, 256))))}
        tensors |= dict.fromkeys(DYNAMIC_MX_QUANT.outputs, "auto")
        attrs = {"dstType": davsim.DType.FLOAT4_E2M1.number}
        return device.call(DYNAMIC_MX_QUANT, tensors, attrs).outputs.values()

    rng = np.random.default_rng(0)
    with davsim.Device(trace=tmp_path / "trace") as device:
        (x, x_scale), (w, _), (_, scale) = quantised(), quantised(), quantised()
        quant_matmul(x, w, scale, x1_scale=x_scale, transpose_x2=True)
    (link,) = list(davsim.check_file(tmp_path / "trace"))[-1].links
    assert link.message.startswith("x2 is the weight of") and "x2Scale is" in link.message
