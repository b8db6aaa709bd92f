import struct
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest

from davsim import extract, verify
from support.cli import davsim, error_of
from support.dump_files import (
    C0_2,
    C0_4,
    C0_16,
    C0_32,
    NZ,
    Entry,
    core_bytes,
    kernel_json,
    noise,
    tcg,
    to_nz,
    write,
    write_call,
    write_dump,
    write_fault,
)

INPUTS, OUTPUTS = tcg(72, 40)
WEIGHT, OUT = INPUTS[0], OUTPUTS[0]
TRANS_DATA = ("TransData", [WEIGHT], [OUT])
TILING = struct.pack("<5q", 16, 1, 72, 20, 512)
KERNEL = "TransData_" + "0f" * 16


def only(path, **options):
    (call,) = verify(path, **options).calls
    return call


def flat(dtype, count, bits, seed=0):
    return Entry(noise(count * bits // 8, seed), dtype, (count,), address=0x100 * (seed + 1))


def tiled(entry, format, c0, strip_bytes):
    *batch, rows, columns = entry.shape
    matrices = np.frombuffer(entry.data, np.uint8).reshape(int(np.prod(batch)), -1)
    data = b"".join(to_nz(matrix.tobytes(), rows, strip_bytes) for matrix in matrices)
    return entry.but(
        data=data, format=format, shape=(*batch, -(-columns // c0), -(-rows // 16), 16, c0)
    )


def mx_scale(scale, n, groups):
    padded = np.pad(np.frombuffer(scale.data, np.uint8).reshape(n, -1), ((0, -n % 16), (0, 0)))
    blocks = padded.reshape(-1, 16, groups, 2).transpose(0, 2, 1, 3)
    return scale.but(data=blocks.tobytes(), shape=blocks.shape, format=C0_2)


F16, BIAS, E8M0 = (
    flat("FLOAT16", 40, 16, 1),
    flat("FLOAT", 40, 32, 2),
    flat("FLOAT8_E8M0", 72, 8, 3),
)
INT4, GROUPS = WEIGHT.but(dtype="INT4"), WEIGHT.but(shape=(2, 36, 40))
MX_SCALE = flat("FLOAT8_E8M0", 144, 8, 4)
FLOWS = {
    "T-CG": (INPUTS, OUTPUTS),
    "T-CG, flat, with offset and bias": ([flat("FLOAT4_E2M1", 640, 4), F16, F16, BIAS],) * 2,
    "MX": ([WEIGHT, MX_SCALE, BIAS], [OUT, mx_scale(MX_SCALE, 72, 1), BIAS]),
    "MX, older": ([WEIGHT, MX_SCALE], [OUT, MX_SCALE]),
    "MX, grouped": ([GROUPS, E8M0], [tiled(GROUPS, C0_32, 32, 16), E8M0]),
    "INT4 to NZ": ([INT4, F16, F16], [tiled(INT4, C0_16, 16, 8), F16, F16]),
    "INT4, per tensor": ([INT4, flat("FLOAT", 1, 32)],) * 2,
    "FP4 to C0_16": ([WEIGHT, F16, F16], [tiled(WEIGHT, C0_16, 16, 8), F16, F16]),
    "MXFP4 to C0_16": ([WEIGHT, E8M0], [tiled(WEIGHT, C0_16, 16, 8), E8M0]),
    "MXFP4, transposed": ([WEIGHT, E8M0],) * 2,
    "INT8 in NZ": ([Entry(noise(512), "INT8", (1, 1, 16, 32), NZ), F16],) * 2,
    "FP8": ([flat("FLOAT8_E4M3FN", 80, 8), F16, F16.but(data=noise(80, 9))],) * 2,
}


@pytest.mark.parametrize("flow", FLOWS)
def test_each_flow_matches_and_one_nibble_in_any_output_does_not(tmp_path, flow):
    inputs, outputs = FLOWS[flow]
    write_call(tmp_path, inputs, outputs)
    call = only(tmp_path)
    assert (call.verdict, [each.equal for each in call.tensors]) == ("match", [True] * len(outputs))
    for place, output in enumerate(outputs):
        write_call(tmp_path, inputs, [*outputs[:place], output.flipped(-1), *outputs[place + 1 :]])
        call = only(tmp_path)
        assert (call.verdict, call.tensors[place].first.byte) == ("mismatch", len(output.data) - 1)


def test_a_mismatch_is_located_and_its_trace_is_kept(tmp_path):
    write_call(tmp_path / "dump", INPUTS, [OUT.flipped(1297), OUTPUTS[1]], [TRANS_DATA])
    ran = davsim("verify", tmp_path / "dump", "-o", tmp_path / "traces", "--json")
    first = ran.object["tensors"][0]["first"]
    # Byte 1297 is byte 1 of row 1 in the second strip of 80 rows, in the third run of 512.
    assert (first["index"], first["kernel"], first["core"]) == ([1, 35], "TransData", 2)
    assert (ran.status, ran.object["soc_assumed"]) == (1, True)
    extract(ran.object["trace"], "outWeight", tmp_path / "right.bin")
    assert (tmp_path / "right.bin").read_bytes() == OUT.data
    text = davsim("verify", tmp_path / "dump").out
    assert text.splitlines()[0] == (
        "MISMATCH: aclnnWeightQuantPreprocess_0: wrong outWeight (isolated-bits); "
        "0 matched, 1 mismatched, 0 skipped"
    )
    assert "assume Ascend950PR_9599" in text
    assert "assume Ascend" not in davsim("verify", tmp_path / "dump", "--soc", "9579").out


def test_a_tree_with_devices_other_ops_and_repeated_numbers(tmp_path):
    for device in "01":
        write_call(tmp_path / device, *tcg(seed=int(device)))
        write_call(tmp_path / device, [F16], [F16], [("AddAiCore", [F16], [F16])], "aclnnAdd", 1)
    write_call(tmp_path / "1", INPUTS, OUTPUTS, [TRANS_DATA], time=50)
    write_call(tmp_path / "1", [F16], [F16], [TRANS_DATA], "aclnnMatmul", 10)
    write(tmp_path / "Add.cut.1.2.1790000000000000", b"")
    result = verify(tmp_path)
    assert [call.verdict for call in result.calls] == ["match"] * 4
    assert [call.op for call in result.calls].count("TransData") == 1
    assert (result.exit_status, result.other_files, len(result.warnings)) == (0, 11, 1)
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        assert verify(tmp_path, executor=pool) == result


def test_an_l0_output_that_differs_is_a_mismatch(tmp_path):
    write_call(tmp_path, INPUTS, OUTPUTS, [("TransData", [WEIGHT], [OUT.flipped()])])
    assert only(tmp_path).reason == "outWeight after TransData differs"


@pytest.mark.parametrize("keep", [0, 30, -1])
@pytest.mark.parametrize("file", range(4))
def test_a_damaged_file_stops_no_folder_and_is_no_match(tmp_path, file, keep):
    path = write_call(tmp_path, INPUTS, OUTPUTS, [TRANS_DATA])[file]
    path.write_bytes(path.read_bytes()[:keep])
    write_call(tmp_path, INPUTS, OUTPUTS, n=1)
    result = verify(tmp_path)
    (damaged,) = (call for call in result.calls if call.verdict != "match")
    assert (result.exit_status, result.calls[-1].verdict) == (2, "match")
    assert path.name in damaged.reason
    assert len(result.calls) == 2


@pytest.mark.parametrize(
    ("inputs", "outputs", "reason"),
    [
        ([], OUTPUTS, 'set "dump_mode" to "all"'),
        (INPUTS, [], "holds no outputs"),
        (INPUTS, OUTPUTS[:1], "2 inputs and 1 outputs"),
        ([WEIGHT.but(shape=(2880,)), INPUTS[1]], OUTPUTS, "--given weight.shape"),
        (INPUTS, [OUT.but(format=NZ, shape=(1, 5, 16, 64)), OUTPUTS[1]], "no modelled flow"),
        (INPUTS, [OUT.but(data=OUT.data[:-16]), OUTPUTS[1]], "only the raw bytes"),
    ],
)
def test_a_skip_gives_its_reason(tmp_path, inputs, outputs, reason):
    write_call(tmp_path, inputs, outputs)
    call = only(tmp_path)
    assert (call.verdict, reason in call.reason) == ("skipped", True), call.reason


def test_a_missing_shape_can_be_given(tmp_path):
    write_call(tmp_path, [WEIGHT.but(shape=(2880,)), INPUTS[1]], OUTPUTS)
    assert davsim("verify", tmp_path, "--given", "weight.shape=72x40").status == 0
    assert "did you mean 'weight.shape'" in error_of("verify", tmp_path, "--given", "weight.shap=1")


def test_equivalent_labels_and_padded_allocations_match(tmp_path):
    carriers = OUT.but(dtype="INT32", format=C0_4, shape=(2, 5, 16, 4))
    padded = [each.but(data=each.data + noise(24)) for each in (WEIGHT, OUTPUTS[1])]
    write_call(tmp_path, [padded[0], INPUTS[1]], [carriers, padded[1]])
    assert only(tmp_path).verdict == "match"


def test_the_offset_of_an_fp8_weight_is_never_written(tmp_path):
    weight, stale = flat("FLOAT8_E4M3FN", 80, 8), F16.but(data=noise(80, 7))
    write_call(tmp_path, [weight, F16, F16, BIAS], [weight, F16, stale, BIAS])
    call = only(tmp_path)
    assert (call.verdict, call.not_compared) == ("match", ("outWeightOffsetOptional",))
    write_call(tmp_path, [weight, F16, F16], [weight, F16, stale])
    assert "--given weightOffsetOptional.offset=0" in only(tmp_path).reason
    assert only(tmp_path, given={"weightOffsetOptional.offset": "0"}).verdict == "match"


def test_a_strided_scale_is_left_open_only_where_strides_can_explain_it(tmp_path):
    scale, before = INPUTS[1], OUTPUTS[1].but(data=noise(240, 5))
    merged = np.frombuffer(before.data, np.uint16).copy()
    merged[::2] = np.frombuffer(scale.data, np.uint16)[::2]
    after = before.but(data=merged.tobytes())
    view = {"weightScale.shape": "3x20", "weightScale.strides": "40,2"}
    for output, verdicts in ((after, "skipped match"), (after.flipped(), "mismatch mismatch")):
        kernels = [("TransData", INPUTS[:1], [OUT]), ("ViewCopyAiCore", [before, scale], [output])]
        write_call(tmp_path, INPUTS, [OUT, output], kernels)
        assert [only(tmp_path).verdict, only(tmp_path, given=view).verdict] == verdicts.split()


HALF = Entry(noise(960), "FLOAT16", (20, 24))
HALF_NZ = tiled(HALF, NZ, 16, 32)


@pytest.mark.parametrize("pair", [(HALF, HALF_NZ), (HALF_NZ, HALF), (WEIGHT, OUT)], ids=range(3))
def test_conversions_in_graph_mode_and_as_a_format_cast(tmp_path, pair):
    for target, verdict in ((pair[1], "match"), (pair[1].flipped(), "mismatch")):
        write_dump(tmp_path / "model/1/0", "TransData", "trans_1", pair[:1], [target])
        write_call(tmp_path, pair[:1], [target], op="aclnnNpuFormatCast")
        assert [call.verdict for call in verify(tmp_path).calls] == [verdict] * 2


def test_tensor_move(tmp_path):
    write_dump(tmp_path, "aclnnFoo_3_L0", "TensorMoveAiCore", [HALF], [HALF.flipped(5)])
    call = only(tmp_path)
    assert (call.op, call.verdict, call.tensors[0].first.byte) == ("TensorMove", "mismatch", 5)


def test_view_copy_needs_its_strides_dumped_or_given(tmp_path):
    before = HALF.but(data=noise(960, 1), shape=(24, 20))
    after = before.but(data=np.frombuffer(HALF.data, np.uint16).reshape(20, 24).T.tobytes())
    path = write_dump(tmp_path, "aclnnFoo_0_L0", "ViewCopyAiCore", [before, HALF], [after])
    assert "--given src.strides" in only(path).reason
    view = {"src.shape": "20x24", "src.strides": "24,1", "dst.strides": "1,20"}
    assert only(path, given=view).verdict == "match"
    assert only(path, given=view | {"dst.strides": "24,1"}).verdict == "mismatch"
    sizes, to, origin, zero = (
        Entry(struct.pack(f"<{len(n)}q", *n), "INT64", (len(n),))
        for n in ((20, 24), (1, 20), (24, 1), (0,))
    )
    inputs = [before, sizes, to, zero, HALF, sizes, origin, zero]
    assert only(write_dump(tmp_path, "ViewCopy", "copy", inputs, [after])).verdict == "match"


def test_a_brief_exception_dump_needs_its_kernel_named(tmp_path):
    write_fault(tmp_path, WEIGHT, OUT, TILING)
    assert "--op" in only(tmp_path).reason
    call = only(tmp_path, op="TransData")
    assert (call.verdict, [field.equal for field in call.tiling]) == ("match", [True] * 5)
    write(tmp_path / "k.json", kernel_json(KERNEL, [21000]))
    assert only(tmp_path).verdict == "match"
    write(tmp_path / "k.json", kernel_json(KERNEL, [21002]))
    assert only(tmp_path).reason == "tiling tiling_key differs"


def test_zeros_in_an_exception_dump_prove_nothing(tmp_path):
    write_fault(tmp_path, WEIGHT.but(data=bytes(1440)), OUT.but(data=bytes(2560)))
    assert "all zeros" in only(tmp_path, op="TransData").reason


@pytest.mark.parametrize(
    ("tiling", "unreadable", "verdict"),
    [(TILING, [], "match"), (bytes(40), [], "mismatch"), (TILING, [1], "skipped")],
    ids=range(3),
)
def test_a_core_dump(tmp_path, tiling, unreadable, verdict):
    regions = [WEIGHT.but(role=1), OUT.but(role=1), Entry(tiling + bytes(8), role=7)]
    write(tmp_path / "k.core", core_bytes(KERNEL, regions, unreadable=unreadable))
    assert only(tmp_path).verdict == verdict


def test_tiling_that_depends_on_the_cores_is_judged_only_with_a_soc(tmp_path):
    source = Entry(noise(1 << 20), "FLOAT16", (128, 4096), role=2)
    # With 72 cores, this copy has three rows to a tile. The dump says so too.
    tiling = struct.pack("<8x9q", 30720, 0, 0, 3, 1, 43, 1, 128, 43).ljust(648, b"\0")
    regions = [source, source, source.but(role=3), Entry(tiling, role=7)]
    write(tmp_path / "k.core", core_bytes("ViewCopy", regions))
    view = {"src.strides": "1,128", "dst.strides": "1,128"}
    fields = {each.name: each.equal for each in only(tmp_path, given=view).tiling}
    assert (fields["ubFactor"], fields["ubDimSize"]) == (None, True)
    assert only(tmp_path, given=view, soc="9599").verdict == "match"
    assert "tiling ubFactor" in only(tmp_path, given=view, soc="950z").reason


def test_a_link_out_of_the_folder_is_not_followed(tmp_path):
    inputs, outputs = write_call(tmp_path / "dump", INPUTS, OUTPUTS)
    outputs.symlink_to(outputs.rename(tmp_path / "outside"))
    assert "not followed" in only(inputs.parent).reason


def test_nothing_to_verify_is_not_fine(tmp_path):
    write_call(tmp_path, [F16], [F16], op="aclnnAdd")
    ran = davsim("verify", tmp_path)
    assert (ran.status, "dump_level" in ran.out) == (2, True)
    assert "No such file" in error_of("verify", tmp_path / "absent")


def test_a_tensor_under_other_strides_is_left_open(tmp_path):
    scale, before = INPUTS[1], OUTPUTS[1].but(data=noise(240, 5))
    after = before.but(data=np.frombuffer(scale.data, np.uint16).reshape(3, 40).T.tobytes())
    write_call(tmp_path, INPUTS, [OUT, after], [("ViewCopyAiCore", [before, scale], [after])])
    assert "--given weightScale.strides" in only(tmp_path).reason


def test_null_and_empty_entries_are_passed_over(tmp_path):
    null, empty = Entry(b"", "FLOAT16", (8,), address=0, size=16), Entry(b"", "FLOAT16", (0,))
    write_call(tmp_path, [*INPUTS, null, BIAS], [*OUTPUTS, empty, BIAS])
    assert [tensor.equal for tensor in only(tmp_path).tensors] == [True] * 3


def test_files_named_one_by_one_still_pair(tmp_path):
    assert only(write_call(tmp_path, INPUTS, OUTPUTS, [TRANS_DATA])).verdict == "match"
