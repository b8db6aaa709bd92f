"""The kinds that need a special tensor: scales, odd extents, views, casts and stale data."""

import tracemalloc
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from davsim.compare import Content, Expected, compare_tensor
from davsim.model import Descriptor, DType, Format, Ranges
from support import injected as inject
from support.injected import Weight, noise, packed, stored

RANDOM = np.random.default_rng(0)
VALUES = RANDOM.normal(size=(12, 40)).astype(np.float32)


def faults(dtype, expected, actual, name="out", label=None, **fields):
    data = np.ascontiguousarray(expected).reshape(-1).view(np.uint8)
    tensor = fields.pop("descriptor", None) or Descriptor.of(dtype, expected.shape)
    side = Expected(name=name, descriptor=tensor, load=lambda: data, **fields)
    labels = {"dtype": DType.parse(label), "format": Format.ND} if label else {}
    return compare_tensor(side, stored(actual, **labels)).faults


@pytest.mark.parametrize(("own", "label"), [("fp16", "bf16"), ("e4m3", "e5m2"), ("int4", "fp4")])
def test_equal_bytes_under_another_label_are_no_pass(own, label):
    x = Weight.random((8, 8), own, None)
    result = x.compare(x.e, dtype=DType.parse(label))
    assert (result.equal, result.faults) == (False, ("dtype-mislabelled",))


def test_a_wrong_label_shows_values_under_both():
    x = Weight(np.array([[0x3C00]], np.uint16), DType.FLOAT16, None)
    seen = x.compare(x.e, dtype=DType.BF16).findings[0].observation
    assert "0x3c00 is 1 as FLOAT16 and 0.0078125 as BF16" in seen


HALVES = VALUES.astype(np.float16)
BRAINS = HALVES.astype(np.float32).astype(ml_dtypes.bfloat16)
RANDOM_HALVES = noise("halves", 960).view(np.float16).reshape(12, 40)


@pytest.mark.parametrize(
    ("dtype", "expected", "actual", "label"),
    [
        ("fp16", HALVES, BRAINS, None),
        ("fp16", HALVES, BRAINS, "bf16"),
        ("fp16", HALVES, (HALVES.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16), None),
        ("fp16", HALVES, BRAINS.astype(np.float16), None),
        ("fp16", HALVES, HALVES.astype(np.float32), None),
        ("fp16", RANDOM_HALVES, RANDOM_HALVES.astype(np.float32), None),
        ("bf16", BRAINS, BRAINS.astype(np.float16), None),
        ("fp32", VALUES, HALVES, None),
        ("fp32", VALUES, HALVES.astype(np.float32), None),
        (
            "e4m3",
            VALUES.astype(ml_dtypes.float8_e4m3fn),
            VALUES.astype(ml_dtypes.float8_e4m3fn).astype(ml_dtypes.float8_e5m2),
            None,
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_casts(dtype, expected, actual, label):
    assert faults(dtype, expected, actual, label=label) == ("dtype-converted",)


def test_scales_cast_by_value():
    codes = RANDOM.integers(120, 134, (8, 40), np.uint8)
    assert faults("e8m0", codes, (2.0 ** (codes - 127.0)).astype(np.uint8)) == (
        "scale-cast-by-value",
    )


def test_signed_zeros_and_nans_differ_as_codes():
    x = Weight.random((40, 72))
    assert x.compare(x.lay(np.where(x.w == 8, 0, x.w))).faults == ("equal-values",)
    nans = np.array([0x7E00, 0x3C01, 0xFE01], np.uint16)
    assert faults("fp16", nans, nans[[0, 1, 0]]) == ("equal-values",)


@pytest.mark.parametrize(
    "actual",
    [HALVES[:-1], HALVES[np.arange(12) // 2], HALVES[::2], HALVES[[0, 1, 2, 2, *range(3, 11)]]],
    ids=["last absent", "repeated", "skipped", "displaced"],
)
def test_scale_groups(actual):
    assert "scale-groups-wrong" in faults("fp16", HALVES, actual, "outWeightScale")
    assert "scale-groups-wrong" not in faults("fp16", HALVES, actual, "outWeight")


def test_an_unwritten_last_group_ties_with_the_tail():
    actual = HALVES * (np.arange(12) < 11)[:, None] + np.float16(0)
    assert faults("fp16", HALVES, actual, "scale") == ("scale-groups-wrong", "tail-unwritten")


def test_transposed_scales():
    assert faults("fp16", HALVES, HALVES.T, "scale")[0] == "scale-transposed"
    assert faults("fp16", HALVES, HALVES.T, "weight") == ("source-transposed",)
    pairs = noise("pairs", 6 * 40 * 2).reshape(6, 40, 2)
    for actual in (pairs.transpose(0, 2, 1), pairs.transpose(1, 0, 2)):
        assert "scale-transposed" in faults("e8m0", pairs, actual)


def test_faults_in_the_mx_scale_layout():
    pairs = noise("pairs", 6 * 40 * 2).reshape(6, 40, 2)
    storage = np.pad(pairs, [(0, 0), (0, 8), (0, 0)]).reshape(6, 3, 16, 2).swapaxes(0, 1)
    tensor = Descriptor.of("e8m0", pairs.shape, format="NZ_C0_2", storage_shape=storage.shape)
    for actual, fault in [
        (pairs, "nd-not-converted"),
        (storage.swapaxes(0, 1), "blocks-swapped"),
        (storage.swapaxes(2, 3), "fractal-transposed"),
    ]:
        assert fault in faults("e8m0", storage, actual, descriptor=tensor)


@pytest.mark.parametrize("c0", [None, 32])
def test_odd_nibbles(c0):
    x = Weight.random((24, 37), "fp4", c0)
    lost = x.w * (np.arange(37) < 36)
    flat = x.w.reshape(-1)
    short_rows = np.stack([flat[row * 36 :][:37] for row in range(24)])
    for codes in (lost, np.append(flat[1:], flat[:1] * 0), short_rows):
        assert "odd-nibble-lost" in x.compare(x.holding(codes).e).faults


def test_half_a_byte_past_an_odd_tensor_is_not_compared():
    x = Weight.random((3, 3), "fp4", None)
    assert x.compare(x.e | np.uint8([0, 0, 0, 0, 0xF0])).equal


VIEW = Descriptor.of("int8", (10, 20), (64, 1), 8, storage_shape=(700,))
BEFORE, DATA = noise("before", 700), noise("data", 200).reshape(10, 20)


def written(pitch, offset, rows=DATA):
    storage = BEFORE.copy()
    for number, row in enumerate(rows):
        storage[offset + number * pitch :][: row.size] = row
    return storage


@pytest.mark.parametrize("prior", [None, lambda: BEFORE])
@pytest.mark.parametrize(("pitch", "offset"), [(20, 8), (20, 0), (64, 0)])
def test_a_view_written_without_its_strides(pitch, offset, prior):
    found = faults("int8", written(64, 8), written(pitch, offset), descriptor=VIEW, prior=prior)
    assert "strides-ignored" in found


def test_a_view_read_without_its_strides():
    source = Content("src", 1, 700, lambda: written(64, 8), descriptor=VIEW)
    actual = written(64, 8)[8:208]
    assert faults("int8", DATA, actual, others=[source]) == ("strides-ignored",)


def test_overruns():
    long_rows = np.pad(DATA, [(0, 0), (0, 12)], constant_values=7)
    assert faults("int8", written(64, 8), written(64, 8, long_rows), descriptor=VIEW) == (
        "write-overrun",
    )
    hit = DATA.copy()
    hit[1:, :12] = noise("overrun", 108).reshape(9, 12)
    assert faults("int8", DATA, hit) == ("write-overrun",)


def test_gaps_that_were_never_written_may_hold_anything():
    gaps = Ranges.from_mask(written(64, 8, DATA * 0) != written(64, 8, DATA * 0 + 1))
    never = Ranges.from_mask(~gaps.mask(700))
    actual = np.where(gaps.mask(700), written(64, 8), ~BEFORE)
    side = Expected(name="dst", descriptor=VIEW, load=lambda: written(64, 8), unwritten=never)
    result = compare_tensor(side, stored(actual))
    assert (result.equal, result.compared_bytes, result.counts.never_written) == (True, 200, 500)


def test_stale_data():
    x = Weight.random((40, 72))
    old = Weight.random((40, 72), seed="old").e
    side = x.expected(others=[Content("0:outWeight", 9, old.size, lambda: old)])
    (found,) = compare_tensor(side, stored(old)).findings
    assert (found.id, found.details) == ("stale-data", {"tensor": "0:outWeight", "step": 9})


def test_experts_and_halves_in_another_order():
    x = Weight.random((4, 32, 96))
    assert x.compare(x.lay(x.w[[1, 0, 2, 3]])).findings[0].details == {
        "unit": "matrix",
        "moves": [(1, 0), (0, 1)],
    }
    y = replace(x, c0=None)
    assert y.compare(y.lay(np.roll(y.w, 48, axis=-1))).faults == ("blocks-permuted",)


def test_unwritten_without_prior_contents():
    x = Weight.random((40, 72))
    side = x.expected(prior=None)
    actual = np.append(x.e[:1000], np.full(1304, 0xAB, np.uint8))
    (found,) = compare_tensor(side, stored(actual)).findings
    assert found.id == "tail-unwritten"
    assert "prior contents are unknown" in found.observation
    assert compare_tensor(side, stored(inject.tail_bytes(x, 900))).faults == ("unexplained",)


def test_unpacked_signed_values():
    x = Weight.random((40, 72), "int4", 64)
    signed = (inject.unpacked(x.e, 4).astype(np.int8) ^ 8) - 8
    assert x.compare(signed).faults == ("nibbles-unpacked",)
    assert x.compare(x.w).faults == ("nibbles-unpacked", "nd-not-converted")
    assert x.compare(packed(x.w, 4)).faults == ("nd-not-converted",)


GROUPS = noise("groups", 8 * 40).reshape(8, 40) | 1
SCALE_LAYOUTS = {
    "transposed": (lambda s: s.T, Descriptor.of("e8m0", (40, 8)).T),
    "paired": (lambda s: s.T, Descriptor.of("e8m0", (4, 40, 2), strides=(2, 8, 1))),
    "paired, row-major": (
        lambda s: s.reshape(-1, 2, 40).swapaxes(1, 2),
        Descriptor.of("e8m0", (4, 40, 2)),
    ),
}


@pytest.mark.parametrize("layout", SCALE_LAYOUTS)
@pytest.mark.parametrize(
    "wrong",
    [
        GROUPS[:-2],
        GROUPS[np.arange(8) // 2],
        GROUPS[::2],
        np.pad(GROUPS[::2], ((0, 4), (0, 0))),
        np.pad(GROUPS[:-1], ((0, 1), (0, 0))),
    ],
    ids=["absent", "repeated", "skipped", "skipped, then zeros", "last unwritten"],
)
def test_wrong_groups_are_found_in_every_scale_layout(layout, wrong):
    lay, tensor = SCALE_LAYOUTS[layout]
    assert "scale-groups-wrong" in faults("e8m0", lay(GROUPS), lay(wrong), descriptor=tensor)


def test_each_matrix_of_a_batch_may_be_converted_twice():
    x = Weight.random((3, 40, 72))
    twice = x.lay(inject.nz(x.w, 32).reshape(3, -1)[:, : 40 * 72].reshape(x.w.shape))
    assert x.compare(twice).faults == ("converted-twice",)


def test_a_first_chunk_is_not_taken_for_a_short_pitch():
    x = Weight.random((72, 104))
    chunks = np.concatenate([x.lay(x.w[:48]), x.lay(x.w[48:])])
    chunks[3424:] = 0
    assert x.compare(chunks).faults == ("converted-in-chunks", "tail-unwritten")
    overlapping = x.p.copy()
    for number, column in enumerate(x.e.reshape(4, -1)):
        overlapping[number * 64 * 16 :][: column.size] = column
    assert x.compare(overlapping).faults == ("wrong-pitch",)


def test_a_packing_fault_may_come_before_an_unwanted_conversion():
    x = Weight.random((40, 96), c0=None)
    actual = x.pack(inject.nz(inject.SOURCE_FAULTS["nibbles-split"](x).w, 16))
    assert x.compare(actual).faults == ("nibbles-split", "nz-not-converted")


@pytest.mark.parametrize(
    "read",
    [
        np.roll(np.arange(40 * 71), 1),
        np.roll(np.arange(40 * 71), -1),
        (np.arange(40) * 71 // 2 * 2)[:, None] + np.arange(71),
    ],
    ids=["later", "earlier", "row starts rounded down"],
)
def test_a_source_read_one_nibble_off_is_one_fault(read):
    x = Weight.random((40, 71))
    assert x.compare(x.holding(x.w.ravel()[read]).e).faults == ("odd-nibble-lost",)


def test_layout_faults_are_found_in_a_view_with_gaps():
    values, old = noise("values", 12 * 21).reshape(12, 21), noise("old", 808)
    tensor = Descriptor.of("int8", (12, 21), strides=(64, 1), offset=5, storage_shape=(808,))

    def written(rows, pitch=64):
        storage = old.copy()
        storage[5 + pitch * np.arange(12)[:, None] + np.arange(21)] = rows
        return storage

    def named(actual):
        return faults("int8", written(values), actual, descriptor=tensor, prior=lambda: old)

    assert named(written(values, 32)) == ("wrong-pitch",)
    assert "source-transposed" in named(written(values.T.reshape(12, 21)))


def test_a_large_padded_tensor_is_diagnosed_in_little_memory():
    x = Weight.random((4090, 4090))
    actual = x.unwritten_where(x.lay(np.uint8(15) * (np.indices(x.w.shape)[0] >= 4080)) | ~x.data)
    expected = x.expected(writers=None)
    tracemalloc.start()
    try:
        result = compare_tensor(expected, stored(actual))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.faults == ("tail-unwritten", "padding-garbage")
    assert peak < 3.5 * actual.size
