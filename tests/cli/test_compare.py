import shutil
import zlib

import numpy as np
import pytest

from support import dump_files, pt_files
from support.cli import davsim, error_of
from support.formulas import nibbles, random_bytes, tcg_case, tcg_nz, write_cases

K, N = 64, 72
WEIGHT, SCALE = random_bytes(K * N // 2), random_bytes(2 * N * 2, 1)
GOOD = tcg_nz(nibbles(WEIGHT).reshape(K, N))
SWAPPED = GOOD.reshape(3, 4, 256).swapaxes(0, 1).ravel()
RAW = ("--dtype", "fp4", "--shape", f"{K}x{N}", "--format", "NZ_C0_32")


def record(trace, *flags, weight=WEIGHT, **tensors):
    case = tcg_case(K, N, **tensors)
    case["tensors"]["weight"]["hex"] = weight.tobytes().hex()
    case["tensors"]["weightScale"]["hex"] = SCALE.tobytes().hex()
    davsim("run", write_cases(trace.with_suffix(".json"), case), "-o", trace, *flags)
    return trace


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    record(tmp_path / "t")
    for name, data in (("good", GOOD), ("swapped", SWAPPED), ("scale", SCALE)):
        data.tofile(f"{name}.bin")
    return tmp_path


def compare(*args):
    ran = davsim("compare", *args, "--json")
    return ran.status, ran.object


def test_a_pass_lists_what_was_not_compared():
    status, result = compare("t", "outWeight=good.bin")
    assert (status, result["equal"], result["not_compared"]) == (0, True, ["outWeightScale"])
    (tensor,) = result["tensors"]
    keys = ("name", "equal", "basis", "differing_bytes", "first", "faults")
    assert [tensor[key] for key in keys] == ["outWeight", True, "bytes", 0, None, []]


def test_a_flipped_nibble_is_located_with_its_writer():
    codes = nibbles(WEIGHT).reshape(K, N)
    codes[29, 57] ^= 1
    tcg_nz(codes).tofile("flipped.bin")
    status, result = compare("t", "outWeight=flipped.bin", "out_weight_scale=scale.bin")
    first = result["tensors"][0]["first"]
    assert (status, result["equal"], result["tensors"][1]["equal"]) == (1, False, True)
    assert (first["byte"], first["index"], first["kernel"]) == (1500, [29, 57], "TransData")
    assert (
        first["core"] == davsim("locate", "t", "outWeight", "--byte", 1500, "--json").object["core"]
    )


def test_the_text_leads_with_the_verdict_and_fits():
    status, out, _ = davsim("compare", "t", "swapped.bin")
    assert (status, out.splitlines()[0]) == (1, "DIFFERENT: outWeight (blocks-swapped)")
    assert max(map(len, out.splitlines())) <= 100
    assert "could not see: wrong-pitch" in davsim("compare", "t", "good.bin").out


def test_the_kernels_own_split_names_a_missing_core():
    cores = [
        davsim("locate", "t", "outWeight", "--byte", byte, "--json").object["core"]
        for byte in range(0, GOOD.size, 256)
    ]
    np.where(np.repeat(cores, 256) == 1, 0, GOOD).astype(np.uint8).tofile("holed.bin")
    (tensor,) = compare("t", "holed.bin")[1]["tensors"]
    assert (tensor["faults"], tensor["findings"][0]["details"]) == (
        ["core-share-missing"],
        {"cores": [1]},
    )


def test_raw_files():
    assert compare("good.bin", "good.bin")[0] == 0
    assert compare("good.bin", "swapped.bin")[1]["tensors"][0]["first"]["byte"] == 256
    assert compare("good.bin", "swapped.bin", *RAW)[1]["tensors"][0]["faults"] == ["blocks-swapped"]


def test_logical_values_on_either_side():
    davsim("extract", "t", "outWeight", "-o", "values.npy")
    assert compare("t", "values.npy")[1]["tensors"][0]["basis"] == "logical"
    assert compare("values.npy", "good.bin", *RAW)[0] == 0
    assert compare("values.npy", "swapped.bin", *RAW)[0] == 1


def test_a_folder_pairs_by_name(folder):
    (folder / "out").mkdir()
    shutil.copy("good.bin", "out/outWeight.bin")
    shutil.copy("scale.bin", "out/outWeightScale.bin")
    status, result = compare("t", "out")
    assert (status, len(result["tensors"]), result["not_compared"]) == (0, 2, [])


def test_the_trace_may_come_second_or_name_its_tensor():
    assert compare("swapped.bin", "t")[1]["tensors"][0]["faults"] == ["blocks-swapped"]
    assert compare("t:outWeight", "good.bin")[1]["not_compared"] == []


def test_inputs_alone_prove_nothing():
    WEIGHT.tofile("w.bin")
    status, result = compare("t", "weight=w.bin")
    assert (status, result["equal"], result["tensors"][0]["equal"]) == (2, False, True)


@pytest.mark.parametrize("left", [(), ("--digest-only",)])
@pytest.mark.parametrize("right", [(), ("--digest-only",)])
def test_two_traces(folder, left, right):
    other = WEIGHT ^ (np.arange(WEIGHT.size) == 20)
    record(folder / "a", *left)
    assert compare("a", record(folder / "same", *right, "--vector-cores", 8))[0] == 0
    status, result = compare("a", record(folder / "other", *right, weight=other))
    assert (status, [tensor["equal"] for tensor in result["tensors"]]) == (1, [False, True])
    assert result["warnings"] == ["the input weight differs too"]


def test_a_call_that_ran_in_one_trace_only(folder):
    record(folder / "refused", outWeight={"dtype": "INT8", "shape": [K, N]})
    assert (compare("t", "refused")[0], compare("refused", "t")[0]) == (1, 1)
    assert compare("refused", "refused")[0] == 2


def test_a_digest_only_trace_holds_no_bytes_and_names_the_columns(folder):
    trace = record(folder / "d", "--digest-only")
    assert [path.name for path in trace.rglob("*") if path.is_file()] == ["trace.jsonl"]
    assert compare("d", "good.bin")[0] == 0
    (GOOD ^ (np.arange(GOOD.size) == 1500)).tofile("bad.bin")
    status, out, _ = davsim("compare", "d", "bad.bin")
    assert status == 1
    assert "fractal column 1, bytes 1,024 to 2,047, elements [0, 32] to [63, 63]" in out


def test_two_dump_folders_pair_by_call(folder):
    inputs, outputs, *_ = dump_files.tcg()
    dump_files.write_call(folder / "a", inputs, outputs)
    dump_files.write_call(folder / "b", inputs, outputs, n=7)
    dump_files.write_call(folder / "c", inputs, [outputs[0].flipped(9), *outputs[1:]], n=3)
    assert compare("a", "b")[0] == 0
    status, result = compare("a", "c")
    (wrong,) = (tensor for tensor in result["tensors"] if not tensor["equal"])
    assert (status, wrong["first"]["byte"]) == (1, 9)


def test_two_dumps_are_diagnosed_by_their_storage_shape(folder):
    inputs, (weight, *rest), *_ = dump_files.tcg()
    turned = np.frombuffer(weight.data, np.uint8).reshape(3, 4, 256).swapaxes(0, 1).tobytes()
    dump_files.write_call(folder / "a", inputs, [weight, *rest])
    dump_files.write_call(folder / "b", inputs, [weight.but(data=turned), *rest])
    (wrong,) = (tensor for tensor in compare("a", "b")[1]["tensors"] if not tensor["equal"])
    assert (wrong["faults"], wrong["first"]["index"]) == (["blocks-swapped"], None)


def test_a_dump_that_is_cut_short_is_no_match(folder):
    inputs, outputs, *_ = dump_files.tcg()
    dump_files.write_call(folder / "a", inputs, outputs)
    last = dump_files.write_call(folder / "b", inputs, outputs)[-1]
    last.write_bytes(last.read_bytes()[:-9])
    assert (compare("a", "b")[0], compare("b", "a")[0]) == (2, 2)


def test_checksums_on_the_expected_side(folder):
    def checksums(name, data):
        item = pt_files.msprobe_item("float16", (2, N), md5=f"{zlib.crc32(data):08x}")
        pt_files.write_msprobe(folder / name, {"copy.0.forward": ([], [item])})
        return name

    np.save("scale.npy", SCALE.view(np.float16).reshape(2, N))
    right, wrong = checksums("right", SCALE), checksums("wrong", ~SCALE)
    pairs = [(right, right), (right, wrong), (right, "scale.npy"), (wrong, "scale.npy")]
    assert [compare(*pair)[0] for pair in pairs] == [0, 1, 0, 1]


def test_what_msaccucmp_converted_equals_its_dump(shared):
    samples = shared / "samples/synthetic"
    converted = sorted((samples / "msaccucmp_out").iterdir())
    for file in converted:
        (dump,) = (samples / "graph").rglob(".".join(file.name.split(".")[:5]))
        assert (compare(dump, file)[0], compare(file, dump)[0]) == (0, 0), file.name
    assert len(converted) == 8


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("t", "missing.bin"), "missing.bin: No such file"),
        (("missing", "good.bin"), "missing: No such file"),
        (("t", "outWieght=good.bin"), "did you mean 'outWeight'"),
        (("good.bin", "good.bin", "--dtype", "fp5"), "unknown dtype 'fp5'"),
        (("good.bin", "good.bin", "--shape", "8x8"), "give --dtype"),
        (("good.bin", "good.bin", "--dtype", "fp4", "--format", "NZ"), "give --shape"),
        (("scale.bin", "good.bin", *RAW), "scale.bin: it holds 288 bytes"),
        (("t", "good.bin", "--html", "good.bin"), "it is left as it is"),
    ],
)
def test_bad_input_gets_one_message(args, message):
    assert message in error_of("compare", *args)


def test_strides_and_an_offset_describe_a_view_in_raw_files():
    memory = random_bytes(700)
    memory.tofile("want.bin")
    view = ("--dtype", "int8", "--shape", "10x20", "--strides", "64,1", "--offset", 8)
    assert compare("want.bin", "want.bin", *view)[0] == 0
    (memory ^ (np.arange(700) == 8 + 3 * 64 + 5)).tofile("got.bin")
    assert compare("want.bin", "got.bin", *view)[1]["tensors"][0]["first"]["index"] == [3, 5]
    dense = memory.copy()
    dense[8:208] = memory[8:648].reshape(10, 64)[:, :20].ravel()
    dense.tofile("got.bin")
    status, result = compare("want.bin", "got.bin", *view)
    assert (status, result["tensors"][0]["faults"]) == (1, ["strides-ignored"])


@pytest.mark.parametrize(
    ("expected", "flags", "message"),
    [
        ("good.bin", "--dtype int8 --shape 10x20 --strides 900,1", "reaches elements 0 to 8,119"),
        ("good.bin", "--dtype int8 --shape 10x20 --offset -1", "reaches elements -1 to"),
        ("good.bin", "--dtype int8 --shape 10x20 --strides 1", "needs 2 strides"),
        ("good.bin", "--dtype int8 --offset 4", "need --shape"),
        ("good.bin", "--dtype fp4 --shape 64x72 --format NZ_C0_32 --offset 4", "an ND view"),
        ("t", "--strides 1,64", "are for raw files"),
    ],
)
def test_a_view_that_cannot_be_is_refused(expected, flags, message):
    assert message in error_of("compare", expected, "good.bin", *flags.split())
