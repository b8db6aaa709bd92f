"""Faults as deployments have them: foreign packings, tensors left ND, wrong experts, lost views."""

from dataclasses import replace

import numpy as np
import pytest

from davsim.compare import Content, Expected, compare_tensor
from davsim.compare.diagnosis.undo import undone
from davsim.model import Descriptor
from support import injected as inject
from support.injected import Weight, noise, stored

AWQ = [0, 2, 4, 6, 1, 3, 5, 7]
SIGN, SWAPPED, ORDER = "sign-bit-flipped", "nibbles-swapped", "nibbles-interleaved"


def in_order(w, order):
    return w.reshape(-1, len(order))[:, order].reshape(w.shape)


def gptq(w):
    """`[K/8, N]` words, each of which holds eight rows."""
    return w.reshape(-1, 8, w.shape[1]).swapaxes(1, 2).reshape(w.shape)


def halves(w, run):
    return w.reshape(-1, 2, run // 2).swapaxes(1, 2).reshape(w.shape)


def compared(tensor, expected, actual, name="out", **fields):
    data = np.ascontiguousarray(expected).reshape(-1).view(np.uint8)
    side = Expected(name=name, descriptor=tensor, load=lambda: data, **fields)
    return compare_tensor(side, stored(actual))


PACKINGS = {
    "AWQ": (lambda w: in_order(w, AWQ) ^ 8, (ORDER, SIGN)),
    "GPTQ": (lambda w: gptq(w) ^ 8, ("packed-axis-wrong", SIGN)),
    "compressed-tensors": (lambda w: w.T.reshape(w.shape) ^ 8, (SIGN, "source-transposed")),
    "GGML": (lambda w: halves(w, 32) ^ 8, ("nibbles-split", SIGN)),
    "high first, plus 8": (lambda w: in_order(w, [1, 0]) ^ 8, (SWAPPED, SIGN)),
    "AWQ, high first": (lambda w: in_order(in_order(w, AWQ), [1, 0]), (SWAPPED, ORDER)),
    "big-endian words": (lambda w: in_order(w, [6, 7, 4, 5, 2, 3, 0, 1]), (ORDER,)),
    "reversed, plus 8": (lambda w: in_order(w, range(7, -1, -1)) ^ 8, (ORDER, SIGN)),
    "halves of rows": (lambda w: halves(w, 104), ("nibbles-split",)),
}


@pytest.mark.parametrize("c0", [None, 64])
@pytest.mark.parametrize("name", PACKINGS)
def test_a_foreign_packing(name, c0):
    change, faults = PACKINGS[name]
    x = Weight.random((40, 104), "int4", c0)
    result = x.compare(x.lay(change(x.w)))
    assert result.faults == faults
    assert not any(each.ties or each.remaining_bytes for each in result.findings)


def test_a_checkpoint_that_was_neither_repacked_nor_converted():
    x = Weight.random((40, 104), "int4", 64)
    assert x.compare(x.pack(in_order(x.w, AWQ) ^ 8)).faults == (ORDER, SIGN, "nd-not-converted")
    plain = replace(x, c0=None)
    assert plain.compare(x.w ^ 8).faults == ("nibbles-unpacked", SIGN)


def test_gptq_comes_before_the_fractal_form_that_it_ties_with():
    x = Weight.random((64, 128), "int4", None)
    findings = x.compare(x.pack(gptq(x.w) ^ 8)).findings
    assert [(each.id, each.ties) for each in findings] == [
        ("packed-axis-wrong", ("nz-not-converted",)),
        ("nz-not-converted", ("packed-axis-wrong",)),
        (SIGN, ()),
    ]


def test_two_packing_faults_can_be_undone():
    x = Weight.random((40, 104), "int4", None)
    mended = undone("weight", x.descriptor, x.pack(in_order(x.w, AWQ) ^ 8))
    assert any(np.array_equal(each, x.e) for each in mended)


SCALE = noise("scale", 3 * 40 * 2).reshape(3, 40, 2)
TILES = np.pad(SCALE, [(0, 0), (0, 8), (0, 0)]).reshape(3, 3, 16, 2).swapaxes(0, 1)


@pytest.mark.parametrize("left", [SCALE, SCALE.swapaxes(0, 1)], ids=["by group", "by column"])
def test_an_mx_scale_left_nd(left):
    tensor = Descriptor.of("e8m0", SCALE.shape, format="NZ_C0_2", storage_shape=TILES.shape)
    source = Content("weightScale", 1, left.size, left.ravel)
    (finding,) = compared(tensor, TILES, left, "outWeightScale", others=[source]).findings
    assert finding.id == "nd-not-converted"
    assert "Older CANN keeps this scale ND" in finding.observation


def test_an_mx_scale_in_fractals_where_nd_is_expected():
    assert compared(Descriptor.of("e8m0", SCALE.shape), SCALE, TILES).faults == (
        "nz-not-converted",
    )


def test_a_weight_left_as_its_strided_source_holds_it():
    x = Weight.random((40, 72), "int8")
    assert x.compare(x.w.T).faults == ("nd-not-converted",)
    memory = noise("memory", 40 * 100).reshape(40, 100).copy()
    memory[:, 4:76] = x.w
    view = Descriptor.of("int8", (40, 72), (100, 1), 4, storage_shape=(4000,))
    side = x.expected(others=[Content("src", 1, 4000, memory.ravel, descriptor=view)])
    assert compare_tensor(side, stored(memory)).faults == ("nd-not-converted",)


@pytest.mark.parametrize("name", ["outWeightScale", "want"])
def test_a_transposed_scale_is_not_first_called_nz(name):
    scale = noise("scale", 2 * 16 * 40).view(np.float16).reshape(16, 40)
    faults = compared(Descriptor.of("fp16", scale.shape), scale, scale.T, name).faults
    assert faults == ("scale-transposed", "source-transposed", "nz-not-converted")


EXPERTS = {
    "NZ weight": Weight.random((5, 40, 72)),
    "transposed weight": Weight.random((5, 24, 40), c0=None, transposed=True),
    "scale": Weight.random((5, 6, 24), "bf16", None, name="scale"),
    "MX scale": Weight(
        noise("mx", 1920).reshape(5, 48, 4, 2) % 3, Descriptor.of("e8m0", ()).dtype, None
    ),
}


@pytest.mark.parametrize("form", EXPERTS)
def test_wrong_experts_are_named_with_what_they_hold(form):
    x = EXPERTS[form]
    w = x.w.copy()
    w[0], w[1], w[3] = (
        x.w[4],
        0,
        np.random.default_rng(0).permutation(x.w[3].ravel()).reshape(w[3].shape),
    )
    (finding,) = x.compare(x.lay(w)).findings
    assert finding.id == "batches-wrong"
    holds = ["another-batch", "unwritten", "other-data"]
    assert finding.details == {"wrong": [0, 1, 3], "right": [2, 4], "holds": holds}
    for origins in ([4, 1, 2, 3, 4], [0, 3, 2, 3, 4], [0, 1, 2, 3, 0]):  # Not a shift, nor groups.
        assert x.compare(x.lay(x.w[origins])).faults == ("batches-wrong",)


def test_an_expert_may_be_stale_unwritten_or_faulty():
    x, old = EXPERTS["NZ weight"], Weight.random((5, 40, 72), seed="old")
    w = x.w.copy()
    w[2] = old.w[2]
    side = x.expected(others=[Content("0:weight", 3, old.e.size, lambda: old.e)])
    assert "2 in 0:weight" in compare_tensor(side, stored(x.lay(w))).findings[0].observation
    w[2] = in_order(x.w[2], [1, 0])
    assert x.compare(x.lay(w)).faults == ("batches-wrong", SWAPPED)
    last = x.compare(inject.tail_bytes(x, x.e.size // 5))
    assert last.faults == ("tail-unwritten", "batches-wrong")


def test_experts_of_one_row_are_not_taken_for_a_pitch():
    x = Weight.random((3, 1, 128), "fp16", None)
    assert x.compare(x.w[[0, 1, 1]]).faults == ("batches-wrong",)


def test_a_batch_that_is_only_partly_wrong_is_not_named():
    x = Weight.random((4, 32, 32), "int8", None)
    for start, stop, step in ((1024, 1700, 1), (1024, 2048, 9), (1024, 2100, 1)):
        actual = x.e
        actual[start:stop:step] ^= noise("damage", actual[start:stop:step].size) | 1
        assert x.compare(actual).faults == ("unexplained",)


@pytest.mark.parametrize(
    ("dtype", "c0", "shape", "strides", "offset"),
    [
        ("fp16", None, (6, 10), (1, 8), 0),
        ("int4", None, (24, 40), (1, 32), 0),
        ("int8", None, (24, 40), (80, 1), 40),
        ("fp32", None, (24, 40), (80, 2), 7),
        ("bf16", None, (3, 12, 20), (320, 1, 16), 5),
        ("fp4", 32, (40, 72), (96, 1), 0),
    ],
)
def test_the_strides_of_a_view_that_was_read_as_dense_are_found(dtype, c0, shape, strides, offset):
    memory = Weight.random((1, 8000), dtype, c0)
    x = replace(memory, w=memory.w[0, offset + np.tensordot(strides, np.indices(shape), 1)])
    (finding,) = x.compare(x.holding(memory.w).e).findings
    assert finding.id == "strides-ignored"
    assert finding.details == {"strides": list(strides), "offset": offset}


def test_strides_are_found_in_scales_that_often_agree_by_chance():
    memory = np.rint(np.random.default_rng(0).normal(124, 0.7, (74, 43))).astype(np.uint8)
    tensor = Descriptor.of("e8m0", (29, 74))
    result = compared(tensor, memory[:, :29].T, memory.ravel()[: tensor.numel])
    assert result.faults == ("strides-ignored",)


def test_two_rows_at_some_distance_are_no_stride():
    x = Weight.random((16, 40), "fp32", None)
    actual = Weight.random((16, 40), "fp32", None, seed="other").w.copy()
    actual[[0, 9]] = x.w[:2]
    assert x.compare(actual).faults == ("unexplained",)


@pytest.mark.parametrize(("length", "pitch"), [(9, 10), (37, 64)])
def test_an_odd_row_within_a_longer_pitch(length, pitch):
    x = Weight.random((24, pitch), "int4", None)
    x = x.holding(x.w * (np.arange(pitch) < length))
    finding = x.compare(x.pack(x.w * (np.arange(pitch) < length - 1))).findings[0]
    assert (finding.id, finding.details) == ("odd-nibble-lost", {"extent": length})
