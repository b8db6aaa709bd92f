import io
import struct
import zlib

import numpy as np
import pytest

from davsim import Descriptor, Device, compare_files
from support.cli import davsim
from support.dump_files import (
    C0_4,
    C0_16,
    C0_32,
    Entry,
    atb_bytes,
    kernel_object_bytes,
    noise,
    tcg,
    write,
    write_call,
    write_fault,
)
from support.pt_files import msprobe_item, pt_bytes, tensor_pickle, write_msprobe

INPUTS, OUTPUTS = tcg(72, 40)
WEIGHT, OUT = INPUTS[0], OUTPUTS[0]
AUTO = {"outWeight": "auto", "outWeightScale": "auto"}


def traced(path, *calls, **view):
    with Device(trace=path) as device:
        for weight, scale in calls or [INPUTS]:
            tensors = {
                "weight": device.tensor(
                    weight.data, weight.dtype, **{"shape": weight.shape} | view
                ),
                "weightScale": device.tensor(scale.data, scale.dtype, scale.shape),
            }
            device.call("WeightQuantPreprocess", tensors | AUTO, {"xDtype": "e4m3"})
    return path


@pytest.fixture
def trace(tmp_path):
    return traced(tmp_path / "trace")


@pytest.fixture
def dump(tmp_path):
    return tmp_path / "dump"


def verdicts(result):
    return {tensor.name: tensor.verdict for tensor in result.tensors}


def test_tensors_pair_by_themselves(trace, dump):
    write_call(dump / "0", INPUTS, OUTPUTS, [("TransData", [WEIGHT], [OUT])], n=7)
    write_call(dump / "0", INPUTS, INPUTS, op="aclnnAdd")
    result = compare_files(trace, dump)
    assert list(verdicts(result)) == ["weight", "weightScale", "outWeight", "outWeightScale"]
    assert (result.equal, result.calls[0].path[-2:]) == (True, "_7")
    assert (result.warnings, result.not_modelled) == ((), {"aclnnAdd": 1})
    write_call(dump / "0", *tcg(72, 40, seed=5), n=3)
    result = compare_files(trace, dump)
    assert (result.verdict, result.calls[0].path[-2:]) == ("not_compared", "_7")
    assert result.unjudged == (f"{dump}/0/aclnnWeightQuantPreprocess_3 has no partner",)


def test_other_data_is_told_from_another_kernel(trace, dump):
    write_call(dump, *tcg(72, 40, seed=5))
    ran = davsim("compare", trace, dump)
    assert (ran.status, "fed a wrong weight (other data)" in ran.out.split("\n")[0]) == (1, True)
    result = compare_files(trace, dump)
    assert "for its own inputs, its outputs are right" in result.calls[0].message
    assert not any(tensor.faults for tensor in result.tensors)


def test_the_same_data_points_to_the_kernel(trace, dump):
    write_call(
        dump, INPUTS, [OUT.flipped(), OUTPUTS[1]], [("TransData", [WEIGHT], [OUT.flipped()])]
    )
    (call,) = (result := compare_files(trace, dump)).calls
    assert (call.inputs_differ, call.first_divergent_kernel) == ((), "TransData")
    assert [name for name, verdict in verdicts(result).items() if verdict != "equal"] == [
        "outWeight"
    ]


def test_l0_files_find_the_first_of_several_kernels_that_diverged(tmp_path, dump):
    with Device(trace=tmp_path / "mx") as device:
        tensors = {
            "weight": device.tensor(noise(64 * 20), "fp4", (20, 128)).T,
            "weightScale": device.tensor(noise(80), "e8m0", (2, 20, 2), strides=(2, 4, 1)),
        }
        attrs = {"xDtype": "e4m3", "xScaleDtype": "e8m0", "kGroupSize": 32}
        device.call("WeightQuantPreprocess", tensors | AUTO, attrs)
    davsim("export", tmp_path / "mx", "-o", dump)
    assert compare_files(tmp_path / "mx", dump).equal
    for path in sorted(dump.rglob("aclnn*"), key=lambda path: path.suffix)[-4:]:
        path.write_bytes(path.read_bytes()[:-1] + b"\x01")
    (call,) = compare_files(tmp_path / "mx", dump).calls
    assert [kernel.kernel for kernel in call.kernels] == [
        "TransData",
        "Transpose",
        "Pad",
        "Transpose",
    ]
    assert call.first_divergent_kernel == "Pad"


def test_calls_pair_by_their_inputs_and_on_every_device(tmp_path, dump):
    first, second = tcg(seed=1), tcg(seed=3)
    trace = traced(tmp_path / "trace", first[0], second[0])
    write_call(dump / "0", *second)
    write_call(dump / "0", *first, n=1)
    assert compare_files(trace, dump).equal
    write_call(dump / "1", first[0], [first[1][0].flipped(), first[1][1]])
    (wrong,) = (tensor for tensor in compare_files(trace, dump).tensors if not tensor.equal)
    assert (wrong.name, str(dump / "1") in wrong.notes[-1]) == ("0:outWeight", True)


@pytest.mark.parametrize(
    "label", [("UINT8", C0_16, (2, 5, 16, 16)), ("INT32", C0_4, (2, 5, 16, 4)), (None, C0_32, ())]
)
def test_equivalent_descriptions_pair_up_even_without_inputs(trace, dump, label):
    dtype, format, shape = label
    write_call(dump, [], [OUT.but(dtype=dtype, format=format, shape=shape), OUTPUTS[1]])
    result = compare_files(trace, dump)
    assert (result.equal, "dump_mode" in result.warnings[0]) == (True, True)


def test_a_weight_inside_a_larger_storage_is_dumped_from_its_offset(tmp_path, dump):
    pool = WEIGHT.but(data=noise(8) + WEIGHT.data + noise(8))
    trace = traced(tmp_path / "trace", [pool, INPUTS[1]], offset=16, storage_shape=[2912])
    write_call(dump, INPUTS, OUTPUTS)
    assert compare_files(trace, dump).equal
    write_call(dump, [WEIGHT.flipped(-1), INPUTS[1]], OUTPUTS)
    assert compare_files(trace, dump).calls[0].inputs_differ == ("weight",)


def test_a_device_that_transposes_a_copy_does_not_pass_as_logical_values(tmp_path, dump):
    weight = Entry(noise(64 * 40), "INT8", (64, 40))
    with Device(trace=tmp_path / "trace") as device:
        tensors = {
            "weight": device.upload(
                Descriptor.of("int8", (64, 40), (1, 64)), np.frombuffer(weight.data, np.uint8)
            ),
            "weightScale": device.tensor(INPUTS[1].data, "fp16", (3, 40)),
        }
        device.call("WeightQuantPreprocess", tensors | AUTO, {"xDtype": "fp16"})
    rows = np.frombuffer(weight.data, np.uint8).reshape(40, 64).T.tobytes()
    write_call(dump, [weight, INPUTS[1]], [weight.but(data=rows), OUTPUTS[1]])
    assert verdicts(compare_files(tmp_path / "trace", dump))["outWeight"] == "different"


def test_damage_statistics_and_other_ops_are_no_match(trace, dump):
    write_call(dump, INPUTS, INPUTS, op="aclnnAdd")
    assert "the dump has no call of" in compare_files(trace, dump).reasons["outWeight"]
    _, outputs = write_call(dump, INPUTS, OUTPUTS)
    outputs.write_bytes(outputs.read_bytes()[:-1])
    result = compare_files(trace, dump)
    assert (result.exit_status, verdicts(result)["outWeight"]) == (2, "equal")
    outputs.unlink()
    rows = "Input/Output,Index,Data Size,Data Type,Format,Shape\nOutput,0,2560,-,-,2x5x16x32\n"
    write(outputs.with_name(outputs.name + ".csv"), rows.encode())
    ran = davsim("compare", trace, dump)
    assert (ran.status, "dump_data" in ran.out) == (2, True)


def test_tiling_data_is_compared_field_by_field(trace, dump):
    file = write_fault(dump, WEIGHT, OUT, struct.pack("<5q", 16, 1, 72, 20, 512))
    result = compare_files(trace, file)
    assert (result.equal, verdicts(result)) == (True, {"weight": "equal", "outWeight": "equal"})
    result = compare_files(trace, dump)  # A folder should have the whole call.
    assert (result.verdict, result.not_compared) == ("not_compared", ("outWeightScale",))
    write_fault(dump, WEIGHT, OUT, struct.pack("<5q", 16, 1, 72, 40, 512))
    ran = davsim("compare", trace, dump)
    assert (ran.status, "tiling c is 20 in the model, and the dump has 40" in ran.out) == (1, True)


@pytest.mark.parametrize(("key", "status"), [(21000, 0), (21002, 1)])
def test_a_kernel_object_must_have_the_simulated_key(trace, dump, key, status):
    write_call(dump, INPUTS, OUTPUTS)
    write(dump / "k.o", kernel_object_bytes({f"TransData_{'a' * 32}_{key}": []}))
    write(dump / "other.o", kernel_object_bytes({f"Add_{'a' * 32}_1": []}))
    result = compare_files(trace, dump)
    assert (result.exit_status, result.calls[-1].tiling[0].actual) == (status, [key])


def checksum(entry, dtype, shape):
    return msprobe_item(dtype, shape, md5=f"{zlib.crc32(entry.data):08x}")


def test_msprobe_checksums_are_compared_logically(trace, dump):
    def items(weight, scale):
        return [checksum(weight, "uint8", (72, 20)), checksum(scale, "float16", (3, 40))]

    other = {"Tensor.add.0.forward": ([], [msprobe_item("int64", [], md5="0" * 8)])}
    write_msprobe(dump, other | {"Module.prepare.0": (items(*INPUTS), items(*INPUTS))})
    result = compare_files(trace, dump)
    assert (result.equal, result.tensors[2].basis) == (True, "digest")
    assert "layout" in " ".join(result.tensors[2].notes)
    write_msprobe(dump, {"Module.prepare.0": (items(*INPUTS), items(WEIGHT.flipped(), INPUTS[1]))})
    assert verdicts(compare_files(trace, dump))["outWeight"] == "different"


def test_a_pt_file_that_a_matmul_took_is_compared_logically(trace, dump):
    weight = msprobe_item("float4_e2m1fn_x2", (72, 20), data_name="w.pt")
    path = write_msprobe(dump, {"NPU.npu_quant_matmul.0.forward": ([weight], [])})
    pickle = tensor_pickle("float4_e2m1fn_x2", (72, 20), (20, 1))
    write(path.parent / "dump_tensor_data" / "w.pt", pt_bytes(pickle, WEIGHT.data))
    (tensor,) = (result := compare_files(trace, dump)).tensors
    assert (tensor.name, tensor.equal, tensor.basis) == ("outWeight", True, "logical")
    assert "layout" in " ".join(tensor.notes)
    assert "inputs of NPU.npu_quant_matmul" in result.warnings[0]


def test_files_of_atb_and_of_msaccucmp_pair_by_their_names(trace, tmp_path):
    write(tmp_path / "atb/0_op/after/outtensor0.bin", atb_bytes(OUT.data, 40, C0_32, OUT.shape))
    write(tmp_path / "atb/0_op/before/intensor0.bin", atb_bytes(WEIGHT.data, 40, 2, WEIGHT.shape))
    assert verdicts(compare_files(trace, tmp_path / "atb")) == {
        "weight": "equal",
        "outWeight": "equal",
    }
    np.save(scale := io.BytesIO(), np.frombuffer(INPUTS[1].data, np.float16).reshape(3, 40))
    write(tmp_path / "npy/Op.op.1.2.1790000000000000.output.1.npy", scale.getvalue())
    assert verdicts(compare_files(trace, tmp_path / "npy")) == {"outWeightScale": "equal"}


def test_a_call_of_other_shapes_was_fed_other_data(trace, dump):
    inputs, outputs = tcg(64, 96)
    write_call(dump, [*inputs, inputs[1]], [*outputs, outputs[1]])
    result = compare_files(trace, dump)
    assert result.calls[0].inputs_differ == ("weight", "weightScale")
    assert "has 3 inputs, and call 0 of the trace has 2" in result.warnings[0]


def test_a_renamed_file_is_known_by_its_header(trace, dump):
    path = write_call(dump, INPUTS, OUTPUTS)[1].rename(dump / "outputs.bin")
    assert verdicts(compare_files(trace, path)) == {"outWeight": "equal", "outWeightScale": "equal"}


def emptied(paths):
    for path in paths:
        path.write_bytes(b"")


WRONG = [OUT.flipped(), OUTPUTS[1]]
UNJUDGED = {
    "no outputs": lambda folder: write_call(folder, INPUTS, [], n=1),
    "one output less": lambda folder: write_call(folder, INPUTS, OUTPUTS[1:], n=1),
    "no inputs": lambda folder: write_call(folder, [], WRONG, n=1),
    "damaged inputs": lambda folder: emptied(write_call(folder, INPUTS, WRONG, n=1)[:1]),
    "all damaged": lambda folder: emptied(write_call(folder, INPUTS, WRONG, n=1)),
}


@pytest.mark.parametrize("device", ["0", "1"])
@pytest.mark.parametrize("second", UNJUDGED)
def test_a_good_call_does_not_hide_one_that_cannot_be_judged(trace, dump, second, device):
    write_call(dump / "0", INPUTS, OUTPUTS)
    UNJUDGED[second](dump / device)
    # On a device of its own, a call with outputs is the trace's call, whatever its inputs were.
    has_partner = device == "1" and second in ("no inputs", "damaged inputs")
    assert compare_files(trace, dump).verdict == ("different" if has_partner else "not_compared")


def test_a_dump_that_stops_before_the_traces_last_call_is_no_match(tmp_path, dump):
    write_call(dump, INPUTS, OUTPUTS)
    trace = traced(tmp_path / "two", INPUTS, tcg(72, 40, seed=5)[0])
    assert compare_files(trace, dump).verdict == "not_compared"


def test_a_link_to_a_folder_that_is_not_read_is_no_match(tmp_path, trace, dump):
    write_call(dump / "0", INPUTS, OUTPUTS)
    (dump / "latest").symlink_to("0")
    assert (davsim("verify", dump).status, davsim("compare", trace, dump).status) == (0, 0)
    write_call(tmp_path / "elsewhere", INPUTS, WRONG)
    (dump / "1").symlink_to(tmp_path / "elsewhere")
    assert (davsim("verify", dump).status, davsim("compare", trace, dump).status) == (2, 2)


def test_a_container_dtype_must_fit_the_dumped_shape(trace, dump):
    write_call(dump, INPUTS, [OUT.but(dtype="INT8"), OUTPUTS[1]])
    assert compare_files(trace, dump).tensors[2].faults == ("dtype-mislabelled",)


def test_two_dumps_agree_only_by_outputs_and_in_every_call(tmp_path, dump):
    write_call(tmp_path / "good/0", INPUTS, OUTPUTS)
    write_call(dump / "0", INPUTS, [])
    assert compare_files(tmp_path / "good", dump).verdict == "not_compared"
    write_call(dump / "0", INPUTS, OUTPUTS)
    assert compare_files(tmp_path / "good", dump).equal
    write_call(dump / "1", INPUTS, OUTPUTS)
    assert compare_files(tmp_path / "good", dump).verdict == "not_compared"
    write_call(dump / "1", INPUTS, WRONG)
    assert compare_files(tmp_path / "good", dump).verdict == "different"


def test_folders_lose_no_tensor_to_a_shared_name_or_to_damage(tmp_path):
    for side in "ab":
        for process in ("proc1", "proc2"):
            (tmp_path / side / process).mkdir(parents=True)
            np.save(tmp_path / side / process / "x.npy", np.arange(9, dtype=np.int8))
    first, sides = tmp_path / "b/proc1/x.npy", (tmp_path / "a", tmp_path / "b")
    assert compare_files(*sides).equal
    np.save(first, np.arange(9, dtype=np.uint8))
    assert compare_files(*sides).tensors[0].faults == ("dtype-mislabelled",)
    first.write_bytes(first.read_bytes()[:-3])
    assert compare_files(*sides).verdict == "not_compared"


def test_two_traces_agree_only_if_every_call_has_a_partner(tmp_path, trace):
    longer = traced(tmp_path / "two", INPUTS, INPUTS)
    assert compare_files(trace, longer).verdict == "not_compared"
    assert compare_files(longer, trace).verdict == "not_compared"


@pytest.mark.parametrize(("label", "faults"), [(10, ()), ("INT64", ("dtype-mislabelled",))])
def test_a_dump_has_the_dtype_that_phase_one_gives_a_tensor(tmp_path, dump, label, faults):
    """PyTorch passes INT64 for these words, and the op makes that UINT64, which dumps as 10."""
    scale = Entry(struct.pack("<f", 1), "FLOAT", (1,))
    words = Entry(struct.pack("<Q", 0x40003F800000), label, (1,))
    with Device(trace=tmp_path / "t") as device:
        tensors = {"scale": device.tensor(np.float32([1])), "out": Descriptor.of("INT64", [1])}
        device.call("TransQuantParamV3", tensors)
    kernel = ("TransQuantParamV2", [scale], [words])
    write_call(dump, [scale], [words], [kernel], "aclnnTransQuantParamV3")
    result = compare_files(tmp_path / "t", dump)
    assert (result.equal, result.tensors[-1].faults, result.warnings) == (not faults, faults, ())
    assert [each.outputs[0].faults for each in result.calls[0].kernels] == [faults]


def test_a_matmul_with_empty_offsets_is_compared_down_to_its_kernel(tmp_path, dump):
    with Device(trace=tmp_path / "t") as device:
        tensors = {
            "x1": device.tensor(np.ones((2, 64)), "e4m3"),
            "x2": device.tensor(noise(8 * 32), "fp4", (8, 64)),
            "x2Scale": device.tensor(np.ones((8, 2), np.float16)),
            "yScale": device.tensor(np.full((1, 8), 0x40003F800000, np.uint64)),
            "x1Offset": device.empty(Descriptor.of("FLOAT", [0])),
            "out": "auto",
        }
        device.call("QuantMatmulV5", tensors, {"groupSize": 32, "transposeX2": True})
    davsim("export", tmp_path / "t", "-o", dump)
    result = compare_files(tmp_path / "t", dump)
    assert (result.equal, result.warnings) == (True, ())
    last = max(dump.rglob("*_L0.*"), key=lambda path: path.suffix)
    last.write_bytes(last.read_bytes()[:-2] + np.float16(9999).tobytes())
    (call,) = compare_files(tmp_path / "t", dump).calls
    assert call.first_divergent_kernel == "QuantBatchMatmulV4"
