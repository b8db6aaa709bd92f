"""What a rebuilt call takes from the dump, it cannot confirm. Two dumps may differ and be right."""

import numpy as np
import pytest

import davsim
from campaign.programs import strided_matmul
from support.dump_files import NZ
from support.layer import Layer
from support.sides import (
    Sides,
    calls,
    edited,
    flipped,
    on_device,
    one_call,
    outputs_only,
    tcg_calls,
    without,
)

FP8 = "FLOAT8_E4M3FN"
TURNED = {"dtype": "BF16", "shape": [2, 192], "strides": [1, 2], "storage_shape": [192, 2]}
THREE_COPIES = one_call(
    "aclnnWeightQuantPreprocess",
    {"xDtype": FP8, "kGroupSize": 32},
    weight={"dtype": "FLOAT4_E2M1", "shape": [64, 192]},
    weightScale=TURNED,
    weightOffsetOptional=TURNED,
    outWeight="auto",
    outWeightScale=TURNED,
    outWeightOffsetOptional=TURNED,
)


def view_copies(files, side):
    return [at for at, each in enumerate(files) if "ViewCopy" in each.name and each.side == side]


@pytest.mark.parametrize("storage", [(3, 3, 1, 16, 16), (1, 3, 3, 16, 16), (9, 1, 1, 16, 16)])
def test_an_nz_storage_that_trans_data_does_not_write_never_passes(tmp_path, storage):
    source = {"dtype": "FLOAT16", "shape": [3, 33, 16]}
    sides = Sides(tmp_path, one_call("TransData", src=source, dst="auto"))
    assert sides.files[-1].payloads[0].shape == (3, 1, 3, 16, 16)
    assert sides.verify(edited(sides.files, -1, shape=storage)) == 2
    assert "[3, 1, 3, 16, 16] is written" in sides.last.calls[0].reason


def test_a_matmul_output_that_is_tagged_nz_never_passes(tmp_path):
    call = one_call(
        "aclnnWeightQuantBatchMatmulV2",
        x={"dtype": "FLOAT16", "shape": [4, 64]},
        weight={"dtype": "INT8", "shape": [64, 32]},
        antiquantScale={"dtype": "FLOAT16", "shape": [32]},
        y="auto",
    )
    sides = Sides(tmp_path, call)
    assert sides.verify(sides.files) == 0
    tagged = edited(sides.files, -1, format=NZ)
    assert sides.verify(tagged) == 2
    assert "y is tagged FRACTAL_NZ" in sides.last.calls[0].reason
    assert sides.by_trace(tagged) == 1


@pytest.mark.parametrize("op, target", [("aclnnInplaceCopy", "selfRef"), ("TensorMove", "dst")])
def test_a_copy_of_nd_bytes_that_is_tagged_nz_never_passes(tmp_path, op, target):
    plain = {"dtype": "BF16", "shape": [6, 20]}
    sides = Sides(tmp_path, one_call(op, src=plain, **{target: plain}))
    assert sides.verify(sides.files) == 0
    assert sides.verify(edited(sides.files, -1, format=NZ)) == 2


def test_a_copy_kernel_that_lists_its_source_twice_never_passes(tmp_path):
    sides = Sides(tmp_path, THREE_COPIES)
    assert sides.verify(sides.files) == 0
    files, place = list(sides.files), view_copies(sides.files, "input")[0]
    source = files[place].payloads[1]
    files[place] = files[place].with_payload(1, source, source)
    assert sides.everywhere(files) == {2}


def test_a_flat_shape_does_not_make_one_kernel_its_namesake(tmp_path):
    sides = Sides(tmp_path, THREE_COPIES)
    honest = outputs_only(sides.files)
    flat = edited(honest, view_copies(honest, "output")[0], shape=(384,))
    assert sides.both_orders(honest, flat) == (0, 0)


def with_result(files, change):
    """The files of one matmul, with another result in the kernel's file and in the call's."""
    codes = change(np.frombuffer(files[-1].payloads[0].data, np.uint16))
    return edited(edited(files, -1, data=codes.tobytes()), -2, data=codes.tobytes())


def test_two_dumps_that_differ_in_a_sums_last_place_are_close(tmp_path):
    sides = Sides(tmp_path, Layer.random().call)
    near = with_result(sides.files, lambda codes: codes ^ 1)
    for one, other in ((sides.files, near), (near, sides.files)):
        assert sides.two_dumps(one, other) == 0
        assert [each.verdict for each in sides.last.tensors if each.basis == "tolerance"] == [
            "close"
        ]
    far = with_result(sides.files, lambda codes: codes ^ 0x40)
    assert sides.both_orders(sides.files, far) == (1, 1)
    assert sides.both_orders(outputs_only(sides.files), outputs_only(near)) == (1, 1)


def test_two_dumps_that_differ_in_never_written_bytes_agree(tmp_path):
    sides = Sides(tmp_path, strided_matmul)
    out, other = sides.files[-1].payloads[0], list(sides.files)
    for place, file in enumerate(other):
        for index, each in enumerate(file.payloads):
            if each.address == out.address:
                other = edited(other, place, index, data=each.with_byte(out.idle[0], 7).data)
    assert sides.both_orders(sides.files, other) == (0, 0)
    assert sides.both_orders(sides.files, flipped(other, -1)) == (1, 1)


def test_two_dumps_that_are_each_right_for_another_reading_differ(tmp_path):
    """With K = N and no L0 files, nothing shows whether the weight is transposed."""

    def files(name, **view):
        call = one_call(
            "aclnnWeightQuantBatchMatmulV2",
            x={"dtype": "FLOAT16", "shape": [4, 64], "hex": "003c" * 256},
            weight={"dtype": "INT8", "shape": [64, 64], **view},
            antiquantScale={"dtype": "FLOAT16", "shape": [64], "hex": "003c" * 64},
            y="auto",
        )
        return without(Sides(tmp_path / name, call).files, 1, 2)

    plain, turned = files("plain"), files("turned", strides=[1, 64])
    sides = Sides(tmp_path, lambda device: None)
    assert plain[0].payloads[1].data == turned[0].payloads[1].data
    assert (sides.verify(plain), sides.verify(turned)) == (0, 0)
    assert sides.both_orders(plain, turned) == (1, 1)


def test_a_file_whose_name_fits_two_tensors_is_not_paired_by_chance(tmp_path):
    for name, value in (("a/out_y", 1), ("a/OutY", 2), ("b/outy", 1)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, np.full(4, value))
    with pytest.raises(davsim.InputError, match="could be any of"):
        davsim.compare_files(tmp_path / "a", tmp_path / "b")


def two_conversions(device):
    for value in (1, 2):
        device.call(
            "TransData", {"src": device.tensor(np.full((4, 8), value, "f2")), "dst": "auto"}
        )


@pytest.mark.parametrize("program", [tcg_calls(0, 1), two_conversions])
def test_a_second_copy_of_an_output_file_is_not_another_ranks_call(tmp_path, program):
    sides = Sides(tmp_path, program)
    ranks = calls(sides.files, 0) + on_device(1, calls(sides.files, 1))
    assert sides.by_trace(ranks) == 0
    assert sides.by_trace([*ranks, ranks[-1].but(time=ranks[-1].time + 1)]) == 2


def test_an_allocators_padding_does_not_turn_a_doubt_into_a_mismatch(tmp_path):
    spaced = {"dtype": "BF16", "shape": [1, 16], "strides": [16, 2], "storage_shape": [31]}
    call = one_call(
        "aclnnWeightQuantPreprocess",
        {"xDtype": "BF16", "kGroupSize": 0},
        weight={"dtype": "INT4", "shape": [32, 16]},
        weightScale=spaced,
        outWeight="auto",
        outWeightScale=spaced,
    )
    sides = Sides(tmp_path, call)
    padded = edited(sides.files, -1, 1, data=sides.files[-1].payloads[1].data + bytes(32))
    assert (sides.verify(sides.files), sides.verify(padded)) == (2, 2)


def test_a_scale_that_is_listed_twice_is_not_taken_for_a_dropped_y_scale(tmp_path):
    call = one_call(
        "aclnnQuantMatmulWeightNz",
        {"transposeX2": True, "groupSize": 1 << 32 | 1 << 16 | 32},
        x1={"dtype": FP8, "shape": [4, 64]},
        x2={
            "dtype": FP8,
            "shape": [16, 64],
            "format": "FRACTAL_NZ",
            "storage_shape": [2, 1, 16, 32],
        },
        x1Scale={"dtype": "FLOAT8_E8M0", "shape": [4, 1, 2]},
        x2Scale={"dtype": "FLOAT8_E8M0", "shape": [16, 1, 2]},
        out={"dtype": "BF16", "shape": [4, 16]},
    )
    sides = Sides(tmp_path, call)
    first, *rest = sides.files
    scale = first.payloads[3]
    assert sides.verify(sides.files) == 0
    assert sides.verify([first.with_payload(3, scale, scale), *rest]) == 2


def test_an_allocators_padding_in_a_copy_kernel_is_not_held_against_the_calls_input(tmp_path):
    sides = Sides(tmp_path, THREE_COPIES)
    place = view_copies(sides.files, "input")[0]
    data = sides.files[place].payloads[1].data
    padded = edited(sides.files, place, 1, data=data + bytes(32))
    assert sides.verify(edited(padded, 0, 1, data=data + b"\1" * 32)) == 0
