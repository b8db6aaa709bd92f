"""Every input and output of a call's own files, and the labels on them."""

import pytest

from campaign.programs import mx_matmul
from support.dump_files import C0_16, ND, NZ
from support.sides import Sides, edited, flipped, one_call, outputs_only, tcg_calls, without

L2_IN, L0_IN, L0_OUT, L2_OUT = range(4)
WEIGHT, SCALE = range(2)
NCHW = 0


@pytest.fixture
def tcg(tmp_path):
    return Sides(tmp_path, tcg_calls(0))


def with_file(files, place, file):
    return [*without(files, place), file]


def test_a_missing_output_file_leaves_the_call_open(tcg):
    assert tcg.everywhere(without(tcg.files, L2_OUT)) == {2}


@pytest.mark.parametrize("place", [L2_IN, L2_OUT])
def test_a_tensor_too_many_or_too_few_never_passes(tcg, place):
    file = tcg.files[place]
    scale = file.payloads[SCALE]
    for changed in (file.with_payload(SCALE), file.with_payload(SCALE, scale, scale)):
        assert 0 not in tcg.everywhere(with_file(tcg.files, place, changed))


def test_a_trace_supplies_a_missing_input_file_but_not_one_that_lists_nothing(tcg):
    assert tcg.by_trace(without(tcg.files, L2_IN)) == 0
    assert tcg.everywhere(with_file(tcg.files, L2_IN, tcg.files[L2_IN].but(payloads=()))) == {2}


def test_other_data_in_the_kernel_is_found_without_the_input_file(tcg):
    assert tcg.by_trace(without(flipped(tcg.files, L0_IN), L2_IN)) == 1
    assert tcg.last.calls[0].inputs_differ == ("weight",)


@pytest.mark.parametrize("keep", [0, 20, -1])
@pytest.mark.parametrize("place", range(4))
def test_a_cut_file_leaves_the_call_open(tcg, place, keep):
    cut = tcg.files[place].but(raw=tcg.files[place].bytes[:keep])
    assert tcg.everywhere(with_file(tcg.files, place, cut)) == {2}


def test_a_payload_that_is_shorter_than_its_shape_is_no_finding(tcg):
    short = edited(tcg.files, L2_OUT, SCALE, data=tcg.files[L2_OUT].payloads[SCALE].data[:-2])
    assert tcg.by_trace(short) == 2
    assert tcg.both_orders(tcg.files, short) == (2, 2)


@pytest.mark.parametrize(
    "payload, fields",
    [
        (WEIGHT, {"format": ND}),
        (WEIGHT, {"format": C0_16}),
        (WEIGHT, {"shape": (4, 2, 16, 32)}),
        (SCALE, {"format": NZ}),
        (SCALE, {"format": NCHW}),
        (SCALE, {"shape": (40, 2)}),
        (SCALE, {"shape": (160,)}),
        (SCALE, {"dtype": "BF16"}),
        (SCALE, {"dtype": 99}),
    ],
)
def test_a_wrong_label_on_the_right_bytes_is_a_finding(tcg, payload, fields):
    wrong = edited(tcg.files, L2_OUT, payload, **fields)
    assert (tcg.by_trace(wrong), tcg.by_digests(wrong)) == (1, 1)
    assert 0 not in tcg.both_orders(tcg.files, wrong)


def test_a_block_axis_of_one_may_not_change_places(tmp_path):
    source = {"dtype": "FLOAT16", "shape": [40, 16]}
    sides = Sides(tmp_path, one_call("TransData", src=source, dst="auto"))
    assert sides.files[1].payloads[0].shape == (1, 3, 16, 16)
    assert sides.by_trace(edited(sides.files, 1, shape=(3, 1, 16, 16))) == 1
    assert sides.by_trace(edited(sides.files, 1, shape=(1, 1, 3, 16, 16))) == 0


@pytest.mark.parametrize(
    "payload, fields",
    [
        (WEIGHT, {"dtype": "UINT8", "format": C0_16, "shape": (2, 4, 16, 16)}),
        (SCALE, {"shape": (80,)}),
        (SCALE, {"dtype": None}),
        (SCALE, {"address": 0x40, "original": (3, 5)}),
    ],
)
def test_an_equivalent_description_passes_on_either_side(tcg, payload, fields):
    same = edited(tcg.files, L2_OUT, payload, **fields)
    assert (tcg.by_trace(same), tcg.by_digests(same)) == (0, 0)
    assert tcg.both_orders(tcg.files, same) == (0, 0)


@pytest.mark.parametrize("place", range(4))
def test_an_allocators_padding_is_no_difference_to_a_digest(tcg, place):
    padded = edited(tcg.files, place, data=tcg.files[place].payloads[0].data + bytes(32))
    assert tcg.by_digests(padded) == 0
    assert tcg.by_digests(flipped(padded, place)) == 1


def test_a_mislabelled_input_leaves_the_call_open(tcg, tmp_path):
    assert tcg.by_trace(edited(tcg.files, L2_IN, SCALE, format=NZ)) == 2
    tensor = {"dtype": "INT8", "shape": [77]}
    move = Sides(tmp_path / "move", one_call("TensorMove", src=tensor, dst=tensor))
    assert move.by_trace(edited(move.files, 0, format=NZ)) == 2
    twice = move.files[0].but(payloads=move.files[0].payloads * 2)
    assert move.by_trace([twice, move.files[1]]) == 2


def test_bytes_that_nobody_wrote_are_no_finding(tmp_path):
    source = {"dtype": "FLOAT", "shape": [6, 20]}
    target = source | {"strides": [24, 1], "storage_shape": [6, 24]}
    sides = Sides(tmp_path, one_call("ViewCopy", src=source, dst=target))
    out = sides.files[1].payloads[0]
    other = edited(sides.files, 1, data=out.with_byte(80, out.data[80] ^ 1).data)
    assert sides.by_trace(other) == 0
    assert sides.by_trace(flipped(other, 1)) == 1


def test_a_dump_of_outputs_agrees_with_a_whole_one(tcg):
    assert tcg.both_orders(tcg.files, outputs_only(tcg.files)) == (0, 0)


def test_verify_does_not_pass_an_input_that_does_not_fill_its_shape(tmp_path):
    sides = Sides(tmp_path, mx_matmul)
    assert sides.verify(sides.files) == 0
    assert sides.verify(edited(sides.files, L2_IN, 4, shape=(2, 40))) == 2


def test_a_payload_that_is_cut_to_the_size_of_its_view_is_not_compared(tmp_path):
    source = {"dtype": "FLOAT", "shape": [6, 20]}
    target = source | {"strides": [24, 1], "storage_shape": [6, 24]}
    sides = Sides(tmp_path, one_call("InplaceCopy", src=target, selfRef=source))
    data = sides.files[L2_IN].payloads[0].data
    assert sides.by_trace(edited(sides.files, L2_IN, data=data[: 6 * 20 * 4])) == 2
    assert "cut short" in sides.last.reasons["src"]


def test_the_dtype_of_an_input_counts_where_a_digest_cannot_judge_its_bytes(tmp_path):
    target = {"dtype": "FLOAT16", "shape": [6, 20]}
    source = target | {"offset": 20, "storage_shape": [7, 20]}
    sides = Sides(tmp_path, one_call("ViewCopy", src=source, dst=target))
    assert sides.by_digests(sides.files) == 0
    assert sides.by_digests(edited(sides.files, 0, 1, dtype="BF16")) == 2


def test_an_unknown_dtype_number_agrees_only_with_itself(tmp_path):
    tensor = {"dtype": "UINT8", "shape": [77]}
    sides = Sides(tmp_path, one_call("TensorMove", src=tensor, dst=tensor))
    unknown = edited(sides.files, 1, dtype=99)
    assert 0 not in sides.everywhere(unknown)
    assert sides.two_dumps(unknown, unknown) == 0
