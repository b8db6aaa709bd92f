import hashlib
import json

import numpy as np
import pytest

from support.cli import davsim, error_of
from support.formulas import nibbles, tcg_case, tcg_nz, write_cases

WEIGHT = np.frombuffer(hashlib.shake_128(b"tcg/weight").digest(1280), np.uint8)
OUT_SHA256 = hashlib.sha256(tcg_nz(nibbles(WEIGHT).reshape(64, 40))).hexdigest()


def out_weight_of(path):
    ran = davsim("run", path, "--json")
    assert ran.status == 0, ran
    return {result["sha256"]["outWeight"] for result in ran.objects}


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("indent", [None, 2])
def test_encodings_and_line_ends(tmp_path, encoding, indent):
    text = "\r\n" + (json.dumps(tcg_case(), indent=indent).replace("\n", "\r\n") + "\r\n\r\n") * 2
    path = tmp_path / "\u6743\u91cd cases.jsonl"
    path.write_bytes(text.encode(encoding))
    assert out_weight_of(path) == {OUT_SHA256}


def test_names_as_people_spell_them(tmp_path):
    case = {
        "ID": "tcg",
        "Op": "weight_quant_preprocess",
        "tensors": {
            "Weight": {"DType": "ACL_FLOAT4_E2M1", "shape": "64x40", "format": 2},
            "weight_scale": {"dtype": "torch.float16", "Shape": "2, 40", "strides": None},
            "biasOptional": None,
            "outweight": "AUTO",
            "out_weight_scale": "auto",
        },
        "attrs": {"x_dtype": "e4m3", "xScaleDtype": -1, "kgroupsize": "32", "SoC": "950z"},
    }
    assert out_weight_of(write_cases(tmp_path / "c.json", case)) == {OUT_SHA256}


def test_a_file_is_relative_to_its_case_and_can_describe_itself(tmp_path):
    (tmp_path / "in").mkdir()
    WEIGHT.tofile(tmp_path / "in/w.bin")
    np.save(tmp_path / "in/s.npy", np.ones((2, 40), np.float16))
    weight = {"dtype": "fp4", "shape": [64, 40], "file": "w.bin"}
    case = write_cases(
        tmp_path / "in/c.json", tcg_case(id="x", weight=weight, weightScale={"file": "s.npy"})
    )
    assert out_weight_of(case) == {OUT_SHA256}
    assert davsim("run", case, "--json").object["generated"] == []


def weight(**fields):
    return tcg_case(weight={"dtype": "fp4", "shape": [64, 40], **fields})


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (tcg_case() | {"atrs": {}}, "unknown key 'atrs'; did you mean 'attrs'"),
        (tcg_case() | {"op": "TransDta"}, "did you mean 'TransData'"),
        (tcg_case() | {"attrs": {}}, "attribute xDtype is missing"),
        (
            tcg_case() | {"attrs": {"xDtype": 36, "kGroupSize": 1.5}},
            "kGroupSize must be a whole number",
        ),
        (tcg_case() | {"attrs": {"xDtype": 36, "kGroupSise": 1}}, "did you mean 'kGroupSize'"),
        (tcg_case() | {"attrs": {"xDtype": 36, "soc": "910B"}}, "910B is not modelled"),
        (tcg_case() | {"expect": {"statsu": 0}}, "did you mean 'status'"),
        (tcg_case() | {"expect": {"sha256": {"outWieght": ""}}}, "did you mean 'outWeight'"),
        (tcg_case(wieght="auto"), "did you mean 'weight'"),
        (tcg_case(wieght=None), "did you mean 'weight'"),
        (tcg_case(weight="auto"), 'only outputs can be "auto"'),
        (tcg_case(weight={"shape": [1]}), "weight: dtype is missing"),
        (weight(stride=[1, 64]), "did you mean 'strides'"),
        (weight(offset="1"), 'weight.offset is "1"; it must be a whole number'),
        (weight(hex="00"), "hex holds 1 bytes, but FLOAT4_E2M1 [64, 40] needs 1280"),
        (weight(hex="zz"), "hexadecimal digits"),
        (weight(file="none.bin"), "none.bin: No such file"),
        (weight(file="c.jsonl", hex="00"), "not both"),
        ([[]], "a case is []; it must be an object"),
    ],
)
def test_a_bad_case_is_named_before_any_runs(tmp_path, case, message):
    path = write_cases(tmp_path / "c.jsonl", tcg_case(id="first"), case)
    error = error_of("run", path, "-o", tmp_path / "out")
    assert message in error
    assert f"{path}:2" in error
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "holds no cases"),
        (b'{"op": 1,\n "op": 2}', "the key 'op' is given twice"),
        (b'{"op":\n  nope}', ":2:3: this is not JSON"),
        (b"[" * 200_000, "nested too deeply"),
        (b'{"id": "\xb2\xe2"}', "save it as UTF-8"),
    ],
    ids=range(5),
)
def test_bad_text(tmp_path, text, message):
    (tmp_path / "c.json").write_bytes(text)
    assert message in error_of("run", tmp_path / "c.json")


def test_a_tensor_past_the_capacity_is_refused_at_once(tmp_path):
    case = write_cases(tmp_path / "c.json", tcg_case(1 << 20, 1 << 20))
    assert "out of GM" in error_of("run", case, "-o", tmp_path / "t")
    assert list(tmp_path.iterdir()) == [case]


def test_tensors_that_fit_only_one_by_one_are_refused_before_any_is_filled(tmp_path):
    case = write_cases(tmp_path / "c.json", tcg_case(1 << 18, 3 << 18))
    assert "out of GM: the call's tensors take" in error_of("run", case)


def test_a_folder_is_no_case_file(tmp_path):
    assert "davsim replay" in error_of("run", tmp_path)


REFUSED = tcg_case(n=41)
NOT_MODELLED = tcg_case(
    weightScale={"dtype": "BF16", "shape": [2, 40], "strides": [1, 2], "format": "NCHW"}
)


@pytest.mark.parametrize(
    ("cases", "status"),
    [
        ([tcg_case() | {"expect": {"sha256": {"outWeight": OUT_SHA256}}, "quirks": []}], 0),
        ([tcg_case() | {"expect": {"sha256": {"outWeight": "0" * 64}}}], 1),
        ([tcg_case() | {"expect": {"tiling": {"block_dim": 8}}}], 1),
        ([tcg_case() | {"expect": {"hex": "00"}}], 1),
        ([tcg_case() | {"quirks": ["packed-dim-odd"]}], 1),
        ([REFUSED], 1),
        ([REFUSED | {"expect": {"status": 161002}}], 0),
        ([REFUSED | {"expect": {"status": 161002, "rule": "flow-supported"}}], 1),
        ([REFUSED | {"expect": {"flow": "MM_A8F4_TCG"}}], 1),
        ([tcg_case(), NOT_MODELLED], 2),
        ([NOT_MODELLED, REFUSED], 1),
    ],
)
def test_exit_status(tmp_path, cases, status):
    assert davsim("run", write_cases(tmp_path / "c.jsonl", *cases)).status == status
