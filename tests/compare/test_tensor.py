"""What counts as a match, on each basis."""

import zlib
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from davsim.compare import Expected, compare_tensor
from davsim.files import Digest
from davsim.model import Descriptor, DType, Format, Ranges
from davsim.trace import BlockDigests
from support import injected as inject
from support.injected import Weight, nz, stored

X = Weight.random((40, 72))
VALUES = X.w.view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def array(values, **fields):
    return stored(values, dtype=DType.of_array(values.dtype), shape=values.shape, **fields)


def test_the_first_difference_is_located():
    w = X.w.copy()
    w[17, 35] ^= 9
    result = X.compare(X.lay(w))
    first, byte = result.first, ((35 // 32 * 48 + 17) * 32 + 35 % 32) // 2
    assert (result.equal, result.basis, result.differing_bytes) == (False, "bytes", 1)
    assert (first.byte, first.nibble, first.index) == (byte, "high", (17, 35))
    assert (first.storage_index, first.kernel) == ((1, 1, 1, 3), "TransData")
    assert first.core == byte // inject.CORE_CHUNK_BYTES % inject.CORES
    assert (first.expected_code, first.actual_code) == (X.w[17, 35], w[17, 35])
    assert float(first.expected_value) == VALUES[17, 35]


def test_data_padding_and_never_written_bytes_are_counted_apart():
    actual = X.e
    actual[[0, 1, 700, 2300]] ^= 1
    result = compare_tensor(X.expected(unwritten=Ranges.span(2290, 2304)), stored(actual))
    counts = result.counts
    assert (counts.data, counts.padding, counts.never_written) == (2, 1, 1)
    assert (result.differing_bytes, result.compared_bytes) == (3, 2290)


def test_nothing_written_is_no_match():
    result = compare_tensor(X.expected(unwritten=Ranges.span(0, 2304)), stored(X.e))
    assert (result.verdict, result.equal) == ("not_compared", False)


@pytest.mark.parametrize(
    ("dtype", "format", "c0"), [("fp4", "C0_32", 32), ("uint8", "C0_16", 16), ("int32", "C0_4", 4)]
)
def test_three_descriptions_of_the_same_bytes(dtype, format, c0):
    labels = {"dtype": DType.parse(dtype), "format": Format.parse(format), "shape": (3, 3, 16, c0)}
    result = X.compare(X.e, **labels)
    assert (result.equal, result.basis) == (True, "bytes")


FORMS = {
    "values": lambda w: array(w.view(ml_dtypes.float4_e2m1fn).astype(np.float32)),
    "codes": array,
    "packed": lambda w: array(X.pack(w).reshape(40, 36), logical=True),
    "stored codes": lambda w: array(np.ascontiguousarray(nz(w, 32))),
}


@pytest.mark.parametrize("form", FORMS)
def test_logical_files(form):
    result = compare_tensor(X.expected(), FORMS[form](X.w))
    assert (result.equal, result.basis) == (True, "logical")
    w = X.w.copy()
    w[39, 71] ^= 8
    result = compare_tensor(X.expected(), FORMS[form](w))
    assert (result.equal, result.first.index, result.first.kernel) == (False, (39, 71), "TransData")


def test_a_device_dump_is_never_taken_as_logical():
    result = X.compare(X.pack(X.w), dtype=X.dtype, format=Format.ND, shape=(40, 72))
    assert result.faults == ("nd-not-converted",)


def test_widened_values_are_never_rounded():
    values = VALUES.copy()
    values[3, 4] += 0.01
    result = compare_tensor(X.expected(), array(values))
    assert (result.equal, result.first.index) == (False, (3, 4))


def test_a_transposed_view_as_values_or_as_storage():
    x = Weight.random((16, 16), "fp16", None, transposed=True)
    halves = x.w.view(np.float16)
    assert compare_tensor(x.expected(), array(halves.T)).basis == "logical"
    assert compare_tensor(x.expected(), array(halves)).basis == "bytes"
    assert not compare_tensor(x.expected(), array(halves, logical=True)).equal


def test_a_dump_that_starts_at_the_views_offset():
    data = inject.noise("storage", 64)
    tensor = Descriptor.of("int8", (48,), offset=16, storage_shape=(64,))
    side = Expected(name="x", descriptor=tensor, load=lambda: data)
    dumped = np.append(data[16:], ~data[:16])
    assert compare_tensor(side, stored(dumped), start=16).compared_bytes == 48
    assert compare_tensor(side, stored(dumped), start=16).equal
    assert compare_tensor(side, stored(~dumped), start=16).first.byte == 16


def checksummed(kind, value, **fields):
    return replace(stored(X.e, **fields), load=None, digest=Digest(kind, int(value)))


def test_checksums_cover_the_logical_tensor():
    logical = X.pack(X.w)
    crc, xor = zlib.crc32(logical), np.bitwise_xor.reduce(logical.view("<u8"))
    verdicts = [
        compare_tensor(X.expected(), checksummed(*digest)).verdict
        for digest in [("crc32", crc), ("crc32", zlib.crc32(X.e)), ("xor", xor), ("xor", 1)]
    ]
    assert verdicts == ["equal", "different", "not_compared", "different"]


def test_a_checksum_of_widened_bf16():
    x = Weight.random((4, 6), "bf16", None)
    crc = zlib.crc32(x.w.astype(np.uint32) << 16)
    assert compare_tensor(x.expected(), checksummed("crc32", crc, dtype=DType.BF16)).equal
    assert not compare_tensor(x.expected(), checksummed("crc32", crc, dtype=DType.FLOAT16)).equal


def test_block_digests_name_the_fractal_columns():
    side = X.expected(load=None, blocks=BlockDigests.of(X.descriptor, X.e, Ranges()))
    assert compare_tensor(side, stored(X.e)).equal
    assert compare_tensor(side, array(VALUES)).equal
    w = X.w.copy()
    w[5, 70] ^= 1
    result = compare_tensor(side, stored(X.lay(w)))
    (block,) = result.blocks
    assert (result.verdict, result.basis) == ("different", "digest")
    assert (block.fractal_columns, block.first_index, block.last_index) == (
        (2, 2),
        (0, 64),
        (39, 71),
    )
    assert not compare_tensor(side, stored(X.e[:-1])).equal
    assert compare_tensor(side, stored(X.e, dtype=DType.INT4)).faults == ("dtype-mislabelled",)


def reference(actual, expected):
    tensor = Descriptor.of("fp16", expected.shape)
    side = Expected(name="y", descriptor=tensor, load=lambda: expected.view(np.uint8), exact=False)
    return compare_tensor(side, stored(actual))


def test_reference_outputs_are_held_to_upstreams_tolerance():
    golden = np.linspace(-8, 8, 2000).astype(np.float16)
    assert reference(golden, golden).equal
    result = reference(golden.view(np.uint16) + np.uint16(1), golden)
    assert (result.verdict, result.equal, result.basis) == ("close", False, "tolerance")
    assert (result.distance.max_ulp, result.distance.failing) == (1, 0)
    for wrong, verdict in (([0, 0], "close"), ([0, 0, 0], "different")):
        actual = np.concatenate([np.float16(wrong), golden[len(wrong) :]])
        assert reference(actual, golden).verdict == verdict


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_upstreams_tolerance_passes_nothing_that_is_not_a_number(value):
    golden = np.linspace(-8, 8, 2000).astype(np.float16)
    actual = golden.copy()
    actual[5] = value
    result = reference(actual, golden)
    assert (result.verdict, result.distance.not_finite) == ("different", 1)


@pytest.mark.parametrize(("steps", "verdict"), [(2, "close"), (3, "different")])
def test_the_value_of_upstreams_tolerance(steps, verdict):
    golden = np.ones(8, np.float16)  # 0.001 + 0.001 * 1 lies between 2 and 3 steps of 2^-10.
    assert reference(golden + np.float16(steps * 2**-10), golden).verdict == verdict


def test_upstreams_tolerance_cannot_judge_values_below_it():
    golden = np.full(8, 1e-4, np.float16)
    assert reference(golden * 0, golden).verdict == "not_compared"


@pytest.mark.parametrize("shape", [(48, 32), (16, 96), (40, 20), (64, 128), (40, 72)])
def test_a_pass_lists_the_kinds_that_its_shape_hides(shape):
    x = Weight.random(shape)
    listed = {fault for spot in x.compare(x.e).blind_spots for fault in spot.faults}
    random, faults = np.random.default_rng(0), inject.faults_for(x)
    faults["wrong-pitch"] = lambda x, _: inject.with_pitch(x, shape[0])
    kinds = (
        "nd-not-converted",
        "converted-twice",
        "blocks-swapped",
        "wrong-pitch",
        "padding-garbage",
    )
    hidden = {kind for kind in kinds if np.array_equal(faults[kind](x, random), x.e)}
    assert listed & set(kinds) == hidden


def test_a_pass_on_constant_or_periodic_data_says_so():
    for w, word in ((X.w * 0 + 3, "constant"), (np.tile(X.w[:, :32], 3), "periodic")):
        x = replace(X, w=w)
        assert word in x.compare(x.e).blind_spots[-1].reason
