"""`davsim.testing`: what is right passes in every form, and nothing wrong or unjudged does."""

import ml_dtypes
import numpy as np
import pytest

import davsim
from davsim import Descriptor, InputError
from davsim.testing import assert_matches, compare
from davsim_ops.quant_batch_matmul_v4 import quant_matmul
from davsim_ops.weight_quant_preprocess import preprocess
from support.injected import Weight, noise, nz

X = Weight.random((64, 72))
FP4 = X.w.view(ml_dtypes.float4_e2m1fn)
HALVES = np.random.default_rng(0).normal(size=(6, 10)).astype(np.float16)
SQUARE = HALVES[:, :6].copy()
DEVICE = davsim.Device()


def tiled(storage=X.e, **fields):
    return DEVICE.tensor(storage, "fp4", X.w.shape, format="NZ_C0_32", **fields)


def changed(array, index=(1, 2)):
    codes = array.copy().view(f"u{array.itemsize}")
    codes[index] ^= 1
    return codes.view(array.dtype)


FORMS = {
    "tensor": lambda w: tiled(X.lay(w)),
    "bytes": lambda w: X.lay(w).tobytes(),
    "raw": X.lay,
    "storage shape": lambda w: X.lay(w).reshape(3, 4, 16, 16),
    "values": lambda w: w.view(ml_dtypes.float4_e2m1fn),
    "widened": lambda w: w.view(ml_dtypes.float4_e2m1fn).astype(np.float32),
    "codes": lambda w: w,
    "packed": lambda w: X.pack(w).reshape(64, 36),
    "column-major": lambda w: np.asfortranarray(w.view(ml_dtypes.float4_e2m1fn)),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_a_weight_passes_either_way_round_until_one_nibble_changes(form):
    right, wrong = FORMS[form](X.w), FORMS[form](changed(X.w, (29, 57)))
    assert_matches(tiled(), right)
    assert_matches(right, tiled())
    for sides, code in (((tiled(), wrong), X.w[29, 57]), ((wrong, tiled()), X.w[29, 57] ^ 1)):
        first = compare(*sides).tensors[0].first
        assert (first.index, first.expected_code) == ((29, 57), code)


def test_values_say_nothing_of_the_layout_and_the_result_says_so():
    garbage = tiled(X.unwritten_where(~X.data))
    assert [compare(*s).tensors[0].basis for s in ((FP4, garbage), (garbage, FP4))] == 2 * [
        "logical"
    ]
    assert compare(X.e, garbage).tensors[0].faults == ("padding-garbage",)


def test_the_failure_holds_the_diagnosis():
    swapped = X.pack(nz(X.w, 32).swapaxes(0, 1))
    for sides in ((tiled(), swapped), (X.e.tobytes(), tiled(swapped))):
        with pytest.raises(AssertionError, match=r"(?s)DIFFERENT.*blocks-swapped.*index \[16, 0\]"):
            assert_matches(*sides)
    with pytest.raises(AssertionError, match="blocks-swapped"):
        assert_matches(X.e, swapped, dtype="fp4", shape=(64, 72), format="NZ_C0_32")


BRAINS = HALVES.astype(ml_dtypes.bfloat16)
ZEROS = np.zeros((4, 4), np.float16)
NANS = np.full((4, 4), np.nan, np.float16)
WRONG = {
    "reshaped": (HALVES, HALVES.reshape(10, 6)),
    "flattened": (HALVES, HALVES.ravel()),
    "flattened bytes": (X.w, X.w.ravel()),
    "another rank": (HALVES, HALVES[None]),
    "broadcast": (ZEROS, ZEROS[:1]),
    "scalar": (ZEROS, np.float16(0)),
    "relabelled": (HALVES, HALVES.view(ml_dtypes.bfloat16)),
    "as integers": (BRAINS, BRAINS.view(np.uint16)),
    "widened": (HALVES, HALVES.astype(np.float32)),
    "widened BF16": (BRAINS, BRAINS.astype(np.float32)),
    "unsigned": (np.int8([-1, 2]), np.uint8([255, 2])),
    "booleans": (np.array([True, False]), np.uint8([1, 0])),
    "INT4 for FP4": (FP4, X.w.view(ml_dtypes.int4)),
    "minus zero": (ZEROS, -ZEROS),
    "another NaN": (NANS, changed(NANS)),
    "NaN for a number": (ZEROS, NANS),
    "longer": (HALVES.tobytes(), HALVES.tobytes() + bytes(8)),
    "longer than the array": (HALVES, HALVES.tobytes() + bytes(8)),
    "longer than the tensor": (DEVICE.tensor(HALVES), HALVES.tobytes() + bytes(8)),
    "empty": (HALVES, HALVES[:0]),
    "empty bytes": (DEVICE.tensor(HALVES), b""),
    "empty tensor": (DEVICE.tensor(HALVES[:0]), HALVES),
    "tensor reshaped": (DEVICE.tensor(HALVES), HALVES.reshape(10, 6)),
    "tensor widened": (DEVICE.tensor(HALVES), HALVES.astype(np.float32)),
    "BF16 tensor widened": (DEVICE.tensor(BRAINS), BRAINS.astype(np.float32)),
    "tensor relabelled": (DEVICE.tensor(HALVES), HALVES.view(ml_dtypes.bfloat16)),
    "the storage of a transpose": (DEVICE.tensor(HALVES).T, HALVES),
    "the storage of a square transpose": (DEVICE.tensor(SQUARE).T, SQUARE),
    "two views of one storage": (DEVICE.tensor(SQUARE).T, DEVICE.tensor(SQUARE)),
    "two shapes of one storage": (DEVICE.tensor(HALVES), DEVICE.tensor(HALVES.reshape(10, 6))),
    "container": (DEVICE.tensor(X.w, "e8m0"), DEVICE.tensor(X.w)),
    "ND tensor for NZ": (tiled(), DEVICE.tensor(FP4)),
    "ND bytes for NZ": (tiled(), X.pack(X.w)),
    "packed down the columns": (DEVICE.tensor(FP4), X.w[0::2] | X.w[1::2] << 4),
    "rounded": (tiled(), FP4.astype(np.float32) + np.float32(0.01)),
    "C0 along the other axis": [
        DEVICE.tensor(noise("w", 2048), "fp4", (64, 64), format="NZ_C0_32", c0_axis=axis)
        for axis in (-1, -2)
    ],
}


@pytest.mark.parametrize("name", WRONG)
def test_what_is_wrong_fails_either_way_round(name):
    one, other = WRONG[name]
    for sides in ((one, other), (other, one)):
        assert compare(*sides).verdict == "different"
        with pytest.raises(AssertionError, match=r"^DIFFERENT"):
            assert_matches(*sides)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        (NANS, NANS.copy()),
        (HALVES.T, HALVES.T.copy()),
        (HALVES, HALVES.astype(">f2")),
        (HALVES, HALVES.tobytes()),
        (HALVES, DEVICE.tensor(HALVES).raw()),
        (FP4, X.pack(X.w).tobytes()),
        (np.float32(2), np.array(2, np.float32)),
        (np.complex64([1j, 2]), np.complex64([1j, 2])),
        (np.int8([-8, -1, 7]).astype(ml_dtypes.int4), DEVICE.tensor(np.int8([-8, -1, 7]), "int4")),
        (DEVICE.tensor(SQUARE).T, SQUARE.T),
        (DEVICE.tensor(X.w, "hif8"), DEVICE.tensor(X.w, "hif8").numpy()),
        (
            DEVICE.tensor(HALVES.ravel(), shape=(5, 4), strides=(10, 2), offset=3),
            HALVES.ravel()[3:53].reshape(5, 10)[:, :8:2],
        ),
        (b"abc", bytearray(b"abc")),
    ],
)
def test_what_is_right_passes_either_way_round(one, other):
    assert_matches(one, other)
    assert_matches(other, one)


def test_nothing_to_compare_is_no_pass():
    fresh = DEVICE.empty(Descriptor.of("fp16", (4, 4)))
    empty = DEVICE.tensor(HALVES[:0])
    for sides in (
        (b"", b""),
        (HALVES[:0], HALVES[:0]),
        (empty, empty),
        (HALVES[:0], empty),
        (fresh, fresh),
        (fresh, fresh.numpy()),
    ):
        with pytest.raises(AssertionError, match=r"^NOT COMPARED"):
            assert_matches(*sides)


def test_bytes_that_were_never_written_do_not_pass_for_their_fill():
    half = DEVICE.empty(Descriptor.of("uint8", (8, 8)))
    half.allocation.host_write(0, noise("half", 32))
    for expected in (half.numpy(), half.raw().tobytes(), DEVICE.tensor(half.numpy())):
        with pytest.raises(AssertionError, match="never written"):
            assert_matches(expected, half)
    other = np.append(noise("half", 32), noise("anything", 32))
    assert compare(half, other).tensors[0].compared_bytes == 32


@pytest.mark.parametrize("make", [np.array, DEVICE.tensor])
def test_a_tolerance_holds_for_every_element_and_is_no_wider_than_given(make):
    ones = np.ones((64, 64), np.float16)
    ones[0, :2] = np.nan, np.inf
    next_up = changed(ones)  # 1 + 2^-10
    for expected, actual in ((make(ones), next_up), (ones, make(next_up))):
        assert not compare(expected, actual)
        assert compare(expected, actual, rtol=1e-3).verdict == "close"
        assert compare(expected, actual, atol=9e-4).verdict == "different"
    for index, value in (((5, 5), np.nan), ((5, 5), np.inf), ((0, 0), 1), ((0, 1), -np.inf)):
        wrong = ones.copy()
        wrong[index] = value
        assert compare(make(ones), wrong, rtol=10, atol=10).verdict == "different"
    with pytest.raises(AssertionError, match="rtol and atol were not used"):
        assert_matches(make(np.int32([1, 2])), np.int32([1, 3]), atol=5)


def test_a_trace_gives_a_matmuls_output_its_error_bound(tmp_path):
    random = np.random.default_rng(0)
    with davsim.Device(trace=tmp_path / "t") as device:
        scale = device.tensor(np.ones((2, 72), np.float16))
        out = preprocess(device.tensor(FP4), scale)
        x = device.tensor(random.normal(size=(4, 64)).astype(ml_dtypes.float8_e4m3fn))
        y_scale = device.tensor(np.full((1, 72), 0x3F800000, np.uint64))
        y = quant_matmul(x, out.weight, out.scale, y_scale=y_scale, out_dtype="fp16")
    near, far = changed(y.numpy()), y.numpy() * np.float16(1.5)
    named = f"{tmp_path / 't'}:1:out"
    verdicts = [compare(*sides).verdict for sides in ((named, near), (near, named), (named, y))]
    assert verdicts == ["close", "close", "equal"]
    assert not compare(y, near)
    with pytest.raises(AssertionError, match="constant-factor"):
        assert_matches(named, far)
    assert_matches(tmp_path / "t", out.weight)
    assert not compare(f"{tmp_path / 't'}:0:outWeight", changed(FP4), rtol=10)
    with pytest.raises(InputError, match="pick a tensor with"):
        compare(tmp_path / "t", b"abc")


def test_files_on_either_side(tmp_path):
    raw, values, reshaped = tmp_path / "w.bin", tmp_path / "w.npy", tmp_path / "other.npy"
    X.e.tofile(raw)
    np.save(values, FP4.astype(np.float32))
    np.save(reshaped, HALVES.reshape(10, 6))
    for path in (raw, str(raw), values):
        assert compare(path, tiled()) and compare(tiled(), path) and compare(path, path)
        wrong = tiled(X.lay(changed(X.w)))
        assert not compare(path, wrong) and not compare(wrong, path)
    assert compare(raw, X.e) and compare(raw, FP4, dtype="fp4", shape="64x72", format="NZ_C0_32")
    assert not compare(reshaped, HALVES) and not compare(HALVES, reshaped)


@pytest.mark.parametrize("value", [None, [1, 2], 3.0, np.array(["a"]), np.ma.masked_array([1])])
def test_other_objects_are_refused(value):
    with pytest.raises(InputError):
        assert_matches(value, value)


def test_a_tensor_is_not_described_again():
    with pytest.raises(InputError, match="only for bytes"):
        compare(tiled(), X.e, dtype="int4")


def test_torch_tensors():
    torch = pytest.importorskip("torch")
    values = torch.from_numpy(HALVES.astype(np.float32))
    assert_matches(BRAINS, values.bfloat16().requires_grad_())
    assert_matches(DEVICE.tensor(HALVES).T, values.half().t())
    assert_matches(values.to(torch.float8_e4m3fn), HALVES.astype(ml_dtypes.float8_e4m3fn))
    assert_matches(values[0, 0] > 9, np.False_)
    assert_matches(torch.tensor([1j]).conj(), np.complex64([complex(0, -1)]))
    pairs = torch.from_numpy(X.pack(X.w).reshape(64, 36)).view(torch.float4_e2m1fn_x2)
    for sides in (
        (tiled(), pairs),
        (pairs, tiled()),
        (pairs, FP4),
        (pairs.t(), FP4.T),
        (FP4.T, pairs.t()),
    ):
        assert_matches(*sides)
    for wrong in (values.half(), values.t(), values.reshape(10, 6), -values):
        assert not compare(values, wrong)
    with pytest.raises(InputError, match="sparse"):
        compare(values, values.to_sparse())
