"""An assumption never convicts, and it excuses only what it can explain."""

import json
from math import prod

import pytest

from davsim import export_dump, parse_case, run_case, verify
from support.cpp import ROOT
from support.dump_files import C0_16, ND, NZ, Entry, noise, tcg, write_call

INPUTS, OUTPUTS = tcg(96, 72)
WEIGHT = {"dtype": "fp4", "shape": [64, 64], "strides": [1, 64]}
SCALE = {"dtype": "bf16", "shape": [2, 64], "strides": [1, 2]}
VIEW = {"weight.shape": "64x64", "weight.strides": "1,64"}


def only(path, **given):
    (call,) = verify(path, given=given).calls
    return call


def exported(folder, case):
    run_case(parse_case(case), folder / "trace")
    return export_dump(folder / "trace", folder / "dump").path


def preprocessed(folder, weight, out=None, scale=SCALE):
    tensors = {"weight": weight, "weightScale": scale}
    tensors |= {"outWeight": out or weight, "outWeightScale": scale}
    case = {"op": "WeightQuantPreprocess", "tensors": tensors, "attrs": {"xDtype": "e4m3"}}
    return exported(folder, case)


@pytest.mark.parametrize("offset", [0, 64])
def test_a_slice_is_skipped_until_its_view_is_given(tmp_path, offset):
    pool = WEIGHT | {"storage_shape": [4160]}
    dump = preprocessed(tmp_path, pool, pool | {"offset": offset})
    call = only(dump)
    assert (call.verdict, "--given weight.shape" in call.reason) == ("skipped", True)
    assert only(dump, **VIEW).verdict == "match"


def test_an_odd_k_is_named_as_the_quirk(tmp_path):
    dump = preprocessed(tmp_path, WEIGHT | {"shape": [63, 64], "strides": [1, 63]})
    assert (only(dump).verdict, "packed-dim-odd" in only(dump).reason) == ("skipped", True)
    call = only(dump, **{"weight.shape": "63x64", "weight.strides": "1,63"})
    assert (call.verdict, call.notes[0].split(":")[0]) == ("match", "packed-dim-odd")


@pytest.mark.parametrize(
    ("weights", "change", "verdict"),
    [
        (4096, "tail", "mismatch"),  # 32 weights to a scale leave no room for a slice.
        (3072, "tail", "skipped"),  # K = 48 fits, and so does a shorter K.
        (3072, "nibble", "mismatch"),
        (4162, "nibble", "skipped"),  # Nothing fits, so the last byte is likely past the view.
        (4162, "middle", "mismatch"),
        (4162, "all", "mismatch"),
    ],
)
def test_what_a_slice_can_explain(tmp_path, weights, change, verdict):
    weight = Entry(noise(weights // 2), "FLOAT4_E2M1", (weights,))
    scale = Entry(noise(256, 1), "FLOAT16", (128,), address=0x2000)
    other = bytes(byte ^ 0xFF for byte in weight.data)
    out = {
        "tail": weight.but(data=weight.data[:-64] + other[-64:]),
        "nibble": weight.flipped(-1),
        "middle": weight.but(data=weight.data[:64] + other[64:128] + weight.data[128:]),
        "all": weight.but(data=other),
    }[change]
    write_call(tmp_path, [weight, scale], [out, scale])
    assert only(tmp_path).verdict == verdict


@pytest.mark.parametrize(
    "label",
    [{"format": tag} for tag in (ND, NZ, C0_16, 77)] + [{"shape": (6, 3, 16, 32)}],
    ids=str,
)
def test_the_right_bytes_under_a_wrong_label_are_a_mismatch(tmp_path, label):
    write_call(tmp_path, INPUTS, [OUTPUTS[0].but(**label), OUTPUTS[1]])
    call = only(tmp_path)
    assert (call.verdict, call.tensors[0].faults) == ("mismatch", ("format-label-wrong",))


def cast(source, target):
    return {"op": "NpuFormatCast", "tensors": {"srcTensor": source, "dstTensor": target}}


PLAIN = {"dtype": "fp16", "shape": [20, 40]}
TILED = PLAIN | {"format": "NZ", "storage_shape": [3, 2, 16, 16]}


def test_a_cast_into_strides_needs_them_given(tmp_path):
    dump = exported(tmp_path, cast(TILED, PLAIN | {"strides": [1, 20]}))
    assert "--given dstTensor.strides" in only(dump).reason
    assert only(dump, **{"dstTensor.strides": "1,20"}).verdict == "match"


def test_a_cast_under_another_storage_shape_is_neither_a_match_nor_a_fault(tmp_path):
    call = only(exported(tmp_path, cast(PLAIN, TILED | {"storage_shape": [2, 3, 16, 16]})))
    assert (call.verdict, "nz-storage-mislabelled" in call.reason) == ("skipped", True)


def test_no_export_of_a_case_with_a_slice_or_a_quirk_is_a_mismatch(tmp_path):
    lines = (ROOT / "tests/conformance/weight_quant_preprocess.jsonl").read_text().splitlines()
    skipped = 0
    for case in map(json.loads, lines):
        weight = case["tensors"].get("weight") or {}
        is_slice = prod(weight.get("storage_shape", [0])) > prod(weight.get("shape", []))
        if (is_slice or case.get("quirks")) and case["expect"].get("sha256"):
            call = only(exported(tmp_path, case))
            assert call.verdict == "match" or "--given" in call.reason, case["id"]
            skipped += call.verdict == "skipped"
    assert skipped
