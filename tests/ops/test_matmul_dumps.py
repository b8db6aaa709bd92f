"""What the dump of a matmul and its neighbours holds, and `verify` on such dumps."""

from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn

import davsim
from campaign.recording import DTYPE_CODES as CODES
from davsim import Descriptor, DType, Format
from davsim_ops.inplace_copy import inplace_copy
from davsim_ops.trans_quant_param import trans_quant_param
from support.dump_files import Entry, dump_bytes, varint, write_call
from support.layer import FORMS, Layer, overwrite_outputs

LEVELS = ["L2 and L0", "L2", "L0"]


@contextmanager
def dumping(folder, levels="L2 and L0"):
    yield davsim.Device(observers=[davsim.DumpWriter(folder)])
    for level in ("L2", "L0"):
        for path in list(folder.rglob(f"*_{level}.*")) if level not in levels else ():
            path.unlink()


def verified(folder, **given):
    (call,) = davsim.verify(folder, given={k.replace("_", "."): v for k, v in given.items()}).calls
    return call


def headers(folder, level):
    """The dtype, format, shape and original shape of each input, and then of the output."""
    files = sorted(folder.rglob(f"*_{level}.*"))
    return [
        (t.dtype.name, t.format.number, list(t.shape), list(t.original_shape or t.shape))
        for file in files
        for t in davsim.open_file(file).tensors
    ]


def nd(dtype, *shape):
    return (dtype, 2, list(shape), list(shape))


X1, OUT, FP4, E8M0 = nd("FLOAT8_E4M3FN", 4, 128), nd("BF16", 4, 72), "FLOAT4_E2M1", "FLOAT8_E8M0"
MX = [nd("BF16", 1, 72), nd(E8M0, 4, 2, 2), nd(E8M0, 72, 2, 2)]
L0_HEADERS = {
    "tcg-nz": [(FP4, 29, [3, 8, 16, 32], [128, 72]), nd("BF16", 4, 72), nd("UINT64", 72)],
    "tcg-nd": [nd(FP4, 72, 128), nd("BF16", 72, 4), nd("UINT64", 1, 72)],
    "mx-nz": [(FP4, 29, [4, 5, 16, 32], [72, 128]), *MX],
    "mx-nd": [nd(FP4, 72, 128), *MX],
}


@pytest.mark.parametrize("form", FORMS)
def test_l0_has_upstreams_order_and_views(tmp_path, form):
    with dumping(tmp_path) as device:
        Layer.random(form, k=128).call(device, flat=True)
    assert headers(tmp_path, "L0") == [X1, *L0_HEADERS[form], OUT]
    assert headers(tmp_path, "L2")[-1] == nd("BF16", 288)


@pytest.mark.parametrize(
    ("form", "storage", "dtype"),
    [("tcg-nz", (72,), "UINT64"), ("tcg-nd", (72,), "INT64"), ("tcg-nd", (1, 72), "UINT64")],
)
def test_l2_shows_an_int64_y_scale_as_the_call_leaves_it(tmp_path, form, storage, dtype):
    with dumping(tmp_path) as device:
        layer = Layer.random(form)
        words = layer.arguments(device)["yScale"]
        layer.call(
            device, yScale=words.view(Descriptor.of("INT64", (1, 72), None, 0, "ND", storage))
        )
    assert headers(tmp_path, "L2")[3] == nd(dtype, *storage)


@pytest.mark.parametrize("levels", LEVELS)
def test_a_weight_in_float_words(tmp_path, levels):
    with dumping(tmp_path, levels) as device:
        layer = Layer.random(k=128)
        carrier = Descriptor.of("FLOAT", (128, 9), None, 0, Format.FRACTAL_NZ_C0_4, (3, 8, 16, 4))
        layer.call(device, flat=True, x2=layer.arguments(device)["x2"].view(carrier))
    assert verified(tmp_path).verdict == "match"
    if "L2" in levels:
        x2, scale = headers(tmp_path, "L2")[1:3]
        assert (x2, scale) == (
            (FP4, 53, [3, 8, 16, 32], [3, 8, 16, 4]),
            ("BF16", 2, [4, 72], [288]),
        )


@pytest.mark.parametrize("levels", LEVELS)
@pytest.mark.parametrize(("m", "k", "n"), [(4, 192, 72), (64, 64, 64)])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_judged_from_either_level(tmp_path, form, m, k, n, levels):
    layer = Layer.random(form, m, k, n, "FLOAT16")
    if m == n:
        layer = layer.but(bias=None)
    with dumping(tmp_path, levels) as device:
        layer.call(device, flat=True)
    assert verified(tmp_path).verdict == "match"
    overwrite_outputs(tmp_path, (layer.exact * (1 + 2**-12)).astype(np.float16))
    assert verified(tmp_path).verdict == "close"
    overwrite_outputs(tmp_path, layer.but(scales=np.roll(layer.scales, 1, 0)).exact.astype("f2"))
    call = verified(tmp_path)
    assert (call.verdict, call.tensors[-1].faults) == ("mismatch", ("scale-off-by-a-group",))


def view(device, array, shape, strides, offset=0):
    whole = device.tensor(array)
    return whole.view(whole.descriptor.replace(shape=shape, strides=strides, offset=offset))


LAYER = Layer.random(k=64, n=40)
VIEWS = {
    "rows of x1": ("x1", lambda d: view(d, np.tile(LAYER.x, (2, 1)), (4, 64), (64, 1), 256)),
    "columns of x1": ("x1", lambda d: view(d, np.tile(LAYER.x, 3), (4, 64), (192, 1), 64)),
    "rows of out": ("out", lambda d: view(d, np.ones((7, 40), bfloat16), (4, 40), (40, 1), 40)),
    "columns of out": ("out", lambda d: view(d, np.ones((4, 50), bfloat16), (4, 40), (50, 1), 5)),
    "out transposed": ("out", lambda d: view(d, np.ones(160, bfloat16), (4, 40), (1, 4))),
    "odd strides": ("out", lambda d: view(d, np.ones(701, bfloat16), (4, 40), (171, 3))),
}


@pytest.mark.parametrize("levels", LEVELS[:2])
@pytest.mark.parametrize("case", VIEWS)
def test_a_view_is_found_or_asked_for(tmp_path, case, levels):
    name, make = VIEWS[case]
    with dumping(tmp_path, levels) as device:
        tensor = make(device)
        LAYER.call(device, **{name: tensor})
    call = verified(tmp_path)
    if levels == "L2" or case == "odd strides":
        assert call.verdict == "skipped" and f"--given {name}.shape" in call.reason
    else:
        assert call.verdict == "match"
    known = tensor.descriptor
    given = {f"{name}_{key}": str(getattr(known, key)) for key in ("shape", "strides", "offset")}
    assert verified(tmp_path, **given).verdict == "match"
    overwrite_outputs(tmp_path, np.array([1000], bfloat16))
    assert verified(tmp_path, **given).verdict == "mismatch"
    if "L0" in levels:
        assert verified(tmp_path).verdict == "mismatch"


@pytest.mark.parametrize("kernel", ["Contiguous", "Slice"])
def test_a_gather_through_odd_strides_names_the_flag_that_settles_it(tmp_path, kernel):
    with dumping(tmp_path) as device:
        LAYER.call(device, x1=view(device, np.tile(LAYER.x.ravel(), 3), (4, 64), (171, 3)))
    for path in list(tmp_path.rglob("*.Contiguous*")):
        data = path.read_bytes().replace(b"Contiguous", kernel.rjust(10, "_").encode())
        path.with_name(path.name.replace("Contiguous", kernel)).write_bytes(data)
        if kernel != "Contiguous":
            path.unlink()
    call = verified(tmp_path)
    assert call.verdict == "skipped" and "--given x1.shape" in call.reason
    assert verified(tmp_path, x1_shape="4,64", x1_strides="171,3").verdict == "match"


def test_another_mode_is_skipped_by_name(tmp_path):
    with dumping(tmp_path, "L2") as device:
        LAYER.call(device)
    path = min(tmp_path.rglob("*_L2.*"))
    data = path.read_bytes()
    path.write_bytes(data.replace(b"\x08\x23\x10\x02", b"\x08\x03\x10\x02", 1))  # x1 is INT8.
    call = verified(tmp_path)
    assert call.verdict == "skipped" and "the inputs are INT8, FLOAT4_E2M1" in call.reason


@pytest.mark.parametrize("name", ["quant_matmul", "quant_matmul_numeric"])
def test_no_conformance_case_is_a_mismatch_in_its_own_dump(tmp_path, name):
    verdicts = []
    for case in davsim.read_cases(Path(__file__).parents[1] / f"conformance/{name}.jsonl"):
        result = davsim.check_case(case)
        if result.launched and sum(each.nbytes for each in case.descriptors.values()) < 1 << 16:
            trace, dump = tmp_path / f"{len(verdicts)}.trace", tmp_path / str(len(verdicts))
            if davsim.run_case(case, trace).fault is None:
                davsim.export_dump(trace, dump)
                verdicts.append(verified(dump).verdict)
    assert set(verdicts) <= {"match", "skipped"} and verdicts.count("match") > 0.9 * len(verdicts)


def test_an_input_that_neither_the_call_had_nor_a_kernel_gathered_is_no_match(tmp_path):
    scale, offset = np.float32([0.5, 2, 3, 4]), np.float32([5, 6, 7, 8])
    with dumping(tmp_path) as device:
        passed = [device.tensor(scale), device.tensor(offset)]
        trans_quant_param(*passed)
    assert verified(tmp_path).verdict == "match"
    (path,) = (each for each in tmp_path.rglob("*_L2.*") if scale.tobytes() in each.read_bytes())
    data = path.read_bytes()
    header, payloads = data[:-32], data[-16:] + data[-32:-16]
    first, second = (varint(each.address) for each in davsim.open_file(path).tensors)
    header = second.join(part.replace(second, first) for part in header.split(first))
    path.write_bytes(header + payloads)
    call = verified(tmp_path)
    assert call.verdict == "skipped" and "no kernel wrote them" in call.reason


def test_the_copy_into_out_explains_no_other_input_of_the_kernel(tmp_path):
    with dumping(tmp_path) as device:
        LAYER.call(device, out=VIEWS["columns of out"][1](device))
    path = min(tmp_path.rglob("*_L0.QuantBatch*"))
    x1, *others = (
        Entry(
            t.payload().tobytes(), CODES[t.dtype.name], t.shape, t.format.number, t.original_shape
        )
        for t in davsim.open_file(path).tensors
    )
    origin = davsim.open_file(path).origin

    def verdict_with(x1):
        entries = [each.but(address=0) for each in (x1, *others)]
        path.write_bytes(dump_bytes(entries, (), origin.op_name, origin.time))
        return verified(tmp_path).verdict

    assert verdict_with(x1) == "match"
    assert verdict_with(x1.flipped()) != "match"


def test_a_dump_with_a_fractal_tag_on_a_plain_storage_equals_itself(tmp_path):
    write_call(
        tmp_path, *[[Entry(bytes(range(120)), "FLOAT8_E4M3FN", (3, 40), 50)]] * 2, op="aclnnAbs"
    )
    assert davsim.compare_files(tmp_path, tmp_path).verdict == "equal"


SCALES = np.random.default_rng(0).uniform(0.5, 2, (3, 8)).astype(np.float32)


@pytest.mark.parametrize("levels", LEVELS)
@pytest.mark.parametrize("mode", [0, 1])
@pytest.mark.parametrize("offset", [None, [[3.0] * 4 + [-7.0] * 4], [[2.0]]])
def test_trans_quant_param(tmp_path, offset, mode, levels):
    with dumping(tmp_path, levels) as device:
        offsets = offset and device.tensor(np.float32(offset))
        words = trans_quant_param(device.tensor(SCALES), offsets, mode).numpy().copy()
    call = verified(tmp_path)
    assert call.verdict == "match" and f"roundMode is {mode}" in call.assumptions[-1]
    assert verified(tmp_path, roundMode=str(1 - mode)).verdict == "mismatch"
    words[2, 5] += np.uint64(2 << 13)
    overwrite_outputs(tmp_path, words, "*TransQuant*")
    assert verified(tmp_path).verdict == "mismatch"


@pytest.mark.parametrize(("levels", "verdict"), [("L2 and L0", "match"), ("L2", "skipped")])
@pytest.mark.parametrize(("shape", "strides"), [((8, 3), (1, 8)), ((1, 8), (8, 1))])
def test_trans_quant_param_of_a_view(tmp_path, shape, strides, levels, verdict):
    with dumping(tmp_path, levels) as device:
        scale = view(device, SCALES, shape, strides)
        device.call("aclnnTransQuantParamV2", {"scale": scale, "out": "auto"})
    call = verified(tmp_path)
    assert call.verdict == verdict
    assert verdict == "match" or "--given scale.shape" in call.reason


VALUES = np.random.default_rng(1).normal(size=48).astype(np.float32)
# The views of src and selfRef, each as (storage, shape, strides), and the verdict from L2 alone.
DENSE = (48, (6, 8), (8, 1))
COPIES = {
    "dense": (DENSE, DENSE, "match"),
    "from rows": ((48, (4, 8), (8, 1)), (32, (4, 8), (8, 1)), "match"),
    "from a transpose": ((48, (6, 8), (1, 6)), DENSE, "skipped"),
    "from columns": ((48, (6, 5), (8, 1)), (30, (6, 5), (5, 1)), "skipped"),
    "into a transpose": (DENSE, (48, (6, 8), (1, 6)), "skipped"),
    "into columns": (DENSE, (60, (6, 8), (10, 1)), "skipped"),
    "a broadcast": ((8, (1, 8), (8, 1)), DENSE, "skipped"),
    "odd strides": ((48, (3, 4), (13, 3)), (12, (3, 4), (4, 1)), "skipped"),
}


def copy(device, source, target, dtype):
    src = view(device, VALUES[: source[0]], *source[1:])
    return inplace_copy(view(device, np.ones(target[0], dtype), *target[1:]), src)


@pytest.mark.parametrize("levels", LEVELS[:2])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("case", COPIES)
def test_inplace_copy(tmp_path, case, dtype, levels):
    source, target, from_l2 = COPIES[case]
    with dumping(tmp_path, levels) as device:
        written = copy(device, source, target, dtype).raw().copy()
    call = verified(tmp_path)
    assert call.verdict == (from_l2 if levels == "L2" or case == "odd strides" else "match")
    given = {"src_shape": source[1], "src_strides": source[2]}
    given |= {"selfRef_shape": target[1], "selfRef_strides": target[2]}
    given = {key: str(value) for key, value in given.items()}
    assert verified(tmp_path, **given).verdict == "match"
    written[0] ^= 1
    overwrite_outputs(tmp_path, written, "*_L2.*")
    assert verified(tmp_path, **given).verdict == "mismatch"
    if "L0" in levels:
        assert verified(tmp_path).verdict == "mismatch"


def test_one_wrong_element_of_a_dense_copy_is_a_mismatch(tmp_path):
    with dumping(tmp_path, "L2") as device:
        written = copy(device, DENSE, DENSE, np.float32).raw().copy()
    written[-1] ^= 1
    overwrite_outputs(tmp_path, written, "*_L2.*")
    assert verified(tmp_path).verdict == "mismatch"


def test_only_values_that_do_not_fit_may_be_cast_otherwise(tmp_path):
    values = np.float32([1, 2, 1000, 4])
    with dumping(tmp_path) as device:
        inplace_copy(device.empty(Descriptor.of(DType.FLOAT8_E4M3FN, (4,))), device.tensor(values))
    assert verified(tmp_path).verdict == "match"
    for found, verdict in (([1, 2, 448, 4], "skipped"), ([1, 2, 448, 5], "mismatch")):
        overwrite_outputs(tmp_path, np.float32(found).astype(float8_e4m3fn), "*Copy*")
        assert verified(tmp_path).verdict == verdict
