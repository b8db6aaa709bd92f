"""A cut case is its call: `run`, `check` and `kit` take it, and it gives the same bytes."""

import hashlib
import inspect
import json
import random
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from campaign.programs import cases_by_op, of_op
from davsim import (
    Case,
    Descriptor,
    Device,
    DumpWriter,
    InputError,
    Tensor,
    TensorSpec,
    check_case,
    compare_files,
    cut,
    find_op,
    op_names,
    read_cases,
    run_case,
    verify,
)
from davsim import inspect as inspect_dump
from davsim.jobs.cases import attempt_case
from davsim_ops.frontends.acl import write_kit
from davsim_ops.trans_data.kernel import NdToNz
from support import models
from support.cli import davsim, error_of
from support.dump_files import tcg, write_call
from support.formulas import random_bytes
from support.layer import Layer


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def sha256(data):
    return hashlib.sha256(bytes(data)).hexdigest()


def digests(outcome):
    return {name: sha256(tensor.raw()) for name, tensor in outcome.outputs.items()}


def case_of(source="t", call=0, **options):
    (case,) = read_cases(cut(source, call, "c", **options).path)
    return case


def ran(case):
    result = run_case(case)
    assert result and result.unmet == ()
    return result


@pytest.mark.parametrize("op", sorted(op_names()))
def test_a_call_of_every_op_gives_the_same_bytes(op):
    has_cases = op in cases_by_op()
    examples = Path(davsim_file(op)).with_name("examples.jsonl")
    if not has_cases:  # An op that only ever refuses.
        programs = [lambda d, c=c: attempt_case(d, c) for c in read_cases(examples) if c.op == op]
    else:
        programs = [each.run for each in of_op(op, 3, random.Random(0))]
    with Device(trace="t", observers=[DumpWriter("d")]) as device:
        outcomes = [program(device) for program in programs[:3]]
    assert outcomes
    for number, outcome in enumerate(outcomes):
        case = case_of("t", number)
        result = run_case(case)
        assert (result.status, result.rule) == (outcome.plan.status, outcome.plan.rule)
        if outcome.plan.not_modelled:
            assert (result.exit_status, case.expect) == (2, None)
            continue
        assert (result.sha256 or {}) == digests(outcome) == case.expect.get("sha256", {})
        assert result and check_case(case)
        if find_op(op).c_api:
            assert write_kit([case], "k").cases == 1
    for call in verify("d").calls if has_cases else ():
        if call.verdict != "skipped":
            assert ran(case_of("d", call.call)).sha256


def davsim_file(op):
    return inspect.getfile(type(find_op(op)))


def test_a_dumped_call_expects_the_model_and_keeps_the_device(folder):
    inputs, (weight, scale) = tcg()
    wrong = np.frombuffer(weight.data, np.uint8)[::-1].tobytes()
    write_call(folder / "-it's a dump", inputs, [replace(weight, data=wrong), scale])
    report = davsim("verify", "./-it's a dump", "--soc", "950z", "--given", "kGroupSize=32").out
    (command,) = [line.split(": ", 1)[1] for line in report.splitlines() if "davsim cut" in line]
    assert "verify finds a mismatch: outWeight" in davsim(*shlex.split(command)[1:]).out
    (case,) = read_cases("call-0/case.json")
    assert ran(case).sha256["outWeight"] == sha256(weight.data)
    assert (case.soc.vector_cores, Path("call-0/dumped/outWeight.bin").read_bytes()) == (8, wrong)


def test_a_dump_that_lacks_the_strides_is_not_cut_as_another_call(folder):
    view = Descriptor.of("INT8", [4, 5], [8, 1], storage_shape=[32])
    with Device(observers=[DumpWriter("d")]) as device:
        weight = device.upload(view, data := random_bytes(32))
        tensors = {"weight": weight, "weightScale": device.tensor(np.ones(5, np.float16))}
        outputs = {"outWeight": "auto", "outWeightScale": "auto"}
        device.call("aclnnWeightQuantPreprocess", tensors | outputs, {"xDtype": "FLOAT16"})
    assert "--given weight.strides" in error_of("cut", "d", "-o", "c")
    assert not (folder / "c").exists()
    case = case_of("d", given={"weight.shape": "4,5", "weight.strides": "8,1"})
    copied = np.where(np.arange(32) % 8 < 5, data, np.uint8(0xCD))
    assert ran(case).sha256["outWeight"] == sha256(copied)


def test_a_dump_with_half_an_output_is_cut_and_says_that_it_was_not_judged(folder):
    inputs, (weight, scale) = tcg()
    write_call(folder / "d", inputs, [replace(weight, data=weight.data[:100]), scale])
    assert "verify skips this call" in davsim("cut", "d", "-o", "c").out


def two_devices():
    """Call 1 is refused, so it has no dump. On device 1, the last matmul has a wrong weight."""
    for name, number in (("good", 0), ("bad", 1)):
        data = np.random.default_rng(0)
        writer = DumpWriter("d", device_id=number, clock=lambda: 1e9)
        with Device(trace=name, observers=[writer]) as device:
            device.call("TensorMove", {"src": device.tensor([1, 2]), "dst": "auto"})
            device.attempt("TransData", {})
            layer = models.prepared(device, data, "nz", 64, 64)
            if number:
                models.swap_nibbles(layer, None, None)
            device.label = "the matmul"
            models.multiplied(layer, data.normal(size=(4, 64)))
    return layer.weight.raw().tobytes()


def test_every_command_gives_a_call_one_number(folder):
    weight = two_devices()
    calls = verify("d").calls
    assert [call.call for call in calls] == list(range(8))
    assert [call.cut for call in calls if call.cut] == ["davsim cut d --call 7 -o call-7"]
    assert "mismatch: call 7, " in davsim("verify", "d").out
    (row,) = inspect_dump("d", verdict="mismatch").details["calls"]
    assert (row["call"], row["path"]) == (7, calls[7].path)
    assert "different: call 7 (call 4 of the expected side)" in davsim("compare", "good", "d").out
    (wrong,) = [call for call in compare_files("good", "bad").calls if call.inputs_differ]
    assert (wrong.actual_call, wrong.label) == (4, "the matmul")
    for source, number in (("d", 7), ("bad", 4)):
        assert case_of(source, number).tensors["x2"].given_storage().tobytes() == weight
        davsim("extract", source, f"{number}:x2", "-o", "x2.bin")
        assert Path("x2.bin").read_bytes() == weight
        found = davsim("locate", source, f"{number}:x2", "--byte", 9, "--json").object
        assert found["codes"] == [weight[9] & 15, weight[9] >> 4]
    assert "no modelled call 8; it has 8," in error_of("cut", "d", "--call", 8, "-o", "c")
    assert "bad has no call 99; it has " in error_of("cut", "bad", "--call", 99, "-o", "c")
    assert "pick one" in error_of("cut", "bad", "-o", "c")
    assert "use davsim replay" in " ".join(davsim("verify", "bad").out.split())


def test_after_many_paths_the_command_names_only_the_call(folder):
    two_devices()
    (wrong,) = [call for call in verify(sorted(folder.glob("d/*/*/*"))).calls if call.cut]
    words = shlex.split(wrong.cut)
    assert len(words) == 10 and davsim(*words[1:], "--json").object["op"] == wrong.op


def test_a_view_into_a_pool_keeps_its_gaps():
    with Device(trace="t", vector_cores=3) as device:
        pool = device.allocate(1 << 20)
        pool.host_write(4096, data := random_bytes(64))
        even, odd = (Descriptor.of("INT8", [32], [2], at, storage_shape=[64]) for at in (0, 1))
        tensors = {"src": Tensor(device, pool, 4096, even), "dst": Tensor(device, pool, 4096, odd)}
        device.call("ViewCopy", tensors)
    case = case_of()
    assert ran(case).sha256 == {"dst": sha256(data[::2].repeat(2))}
    assert case.soc.vector_cores == 3


def test_never_written_bytes_are_those_of_the_trace():
    with Device(trace="t") as device:
        src = device.empty(Descriptor.of("INT8", [4]))
        src.allocation.host_write(0, np.ones(3, np.uint8))
        device.call("ViewCopy", {"src": src, "dst": Descriptor.of("INT8", [4], [2], 0, "ND", [8])})
    assert ran(case_of()).sha256 == {"dst": sha256(b"\x01\xcd" * 3 + b"\xcd\xcd")}
    assert "1 bytes of src were never written" in davsim("cut", "t", "-o", "c").out


def test_a_reused_output_does_not_bring_its_result_along():
    with Device(trace="t") as device:
        src = device.tensor(np.ones((16, 16), np.float16))
        dst = device.call("TransData", {"src": src, "dst": "auto"}).outputs["dst"]
        device.call("TransData", {"src": src, "dst": dst})
    assert case_of("t", 1).tensors["dst"].content is None


def test_nor_does_a_reused_output_with_gaps():
    view = Descriptor.of("INT8", [3], [2], storage_shape=[6])
    with Device(trace="t") as device:
        dst = device.upload(view, np.array([1, 7, 2, 8, 3, 9], np.uint8))
        device.call("ViewCopy", {"src": device.tensor(np.array([1, 2, 4], np.int8)), "dst": dst})
    case = case_of()
    assert case.tensors["dst"].given_storage().tolist() == [254, 7, 253, 8, 3, 9]
    assert ran(case).sha256 == {"dst": sha256([1, 7, 2, 8, 4, 9])}


def test_an_output_in_place():
    attrs = {"xDtype": "FLOAT8_E4M3FN", "kGroupSize": 32}
    with Device(trace="t") as device:
        weight = device.tensor(random_bytes(64 * 32), "fp4", (64, 64))
        scale = device.tensor(np.ones((2, 64), np.float16))
        tensors = {"weight": weight, "weightScale": scale, "outWeight": "auto"}
        call = "aclnnWeightQuantPreprocess"
        wanted = digests(device.call(call, tensors | {"outWeightScale": scale}, attrs))
    assert ran(case_of()).sha256 == wanted


def test_outputs_that_lie_in_one_storage():
    case = of_op("aclnnDynamicMxQuant", 1, random.Random(0))[0].case
    with Device(trace="t") as device:
        first = attempt_case(device, case)
        size = sum(each.descriptor.nbytes for each in first.outputs.values())
        both, tensors, start = device.allocate(size), dict(first.tensors), 0
        for name, each in first.outputs.items():
            per_byte = 8 // each.dtype.bits
            view = each.descriptor.replace(
                offset=start * per_byte, storage_shape=(size * per_byte,)
            )
            tensors[name] = Tensor(device, both, 0, view)
            start += each.descriptor.nbytes
        device.call(first.op, tensors, first.call.attrs)
    joined = sha256(b"".join(each.raw().tobytes() for each in first.outputs.values()))
    assert list(ran(case_of("t", 1)).sha256.values()) == [joined, joined]


def test_a_fault_that_needs_the_memory_layout_is_not_cut(folder):
    with Device(trace="t") as device:
        src = device.tensor(np.ones((2, 4), np.int8))
        device.free(src)
        device.attempt("TransData", {"src": src, "dst": "auto"})
    assert "where its tensors lay" in error_of("cut", "t", "-o", "c")
    assert not (folder / "c").exists()


def test_a_fault_in_steering_data_is_cut_with_that_data():
    op = "aclnnGroupedMatmulWeightNz"
    (name,) = find_op(op).steering
    case = of_op(op, 1, random.Random(0))[0].case
    sizes = case.descriptors[name]
    too_many = TensorSpec(sizes, np.full(sizes.shape, 1 << 20, np.int64).view(np.uint8).ravel())
    fault = run_case(replace(case, tensors={**case.tensors, name: too_many}), "t").fault
    assert fault and run_case(case_of()).fault == fault


def test_a_refusal_is_expected_also_from_a_digest_only_trace():
    with Device(trace="t", digest_only=True) as device:
        device.attempt("TransData", {"src": device.tensor([1.0])})
        device.call("TensorMove", {"src": device.tensor([1, 2]), "dst": "auto"})
    assert ran(case_of()).rule == "operands-not-null"
    assert "--no-data" in error_of("cut", "t", "--call", 1, "-o", "c")
    case = case_of("t", 1, data=False)
    assert ("sha256" in case.expect, ran(case).generated) == (False, ("src",))


def test_a_strict_refusal_comes_with_its_flag():
    examples = Path(davsim_file("aclnnWeightQuantPreprocess")).with_name("examples.jsonl")
    case = next(each for each in read_cases(examples) if check_case(each).quirks)
    rule = run_case(case, "t", strict=True).rule
    command = shlex.split(cut("t", 0, "c").command)
    assert rule and davsim(*command[1:], "--json").object["rule"] == rule


@pytest.mark.parametrize(("error", "status"), [(0, 0), (1, 0), (2, 1)])
def test_a_reference_output_may_be_one_unit_off_on_another_machine(error, status):
    with Device(trace="t") as device:
        values = Layer.random(k=64, n=40).call(device).outputs["out"].raw().view(np.uint16)
    made = cut("t", 0, "c")
    assert "holds a card to its error bound" in made.notes[-1]
    case = json.loads(Path(made.path).read_text())
    assert case["expect"]["sha256"] == {"out": sha256(values)}
    theirs = (values + error).tobytes()
    case["expect"] |= {"hex": theirs.hex(), "sha256": {"out": sha256(theirs)}}
    Path("c/case.json").write_text(json.dumps(case))
    assert davsim("run", "c/case.json").status == status


@pytest.mark.parametrize("start", [b"\x93NUMPY", b"PK\x03\x04", b'{"a": 1}', b"\x7fELF\x02\x01"])
def test_bytes_that_begin_like_a_file_type_stay_bytes(start):
    data = start.ljust(64)
    with Device(trace="t") as device:
        device.call("TensorMove", {"src": device.tensor(data, "UINT8", (64,)), "dst": "auto"})
    assert ran(case_of()).sha256 == {"dst": sha256(data)}
    view = Descriptor.of("UINT8", [64])
    tensors = {"selfRef": TensorSpec(view), "src": case_of().tensors["src"]}
    write_kit([Case(id="", op="aclnnInplaceCopy", tensors=tensors, attrs={})], "k")
    assert run_case(*read_cases("k/kit.jsonl")).sha256 == {"selfRef": sha256(data)}


def test_a_changed_model_fails_the_case_and_cut_says_so(monkeypatch):
    with Device(trace="t") as device:
        device.call("TransData", {"src": device.tensor(np.ones((2, 2), "f2")), "dst": "auto"})
    monkeypatch.setattr(NdToNz, "run", lambda self, inputs, output: output.fill(1))
    assert "this davsim fails the case: sha256.dst" in davsim("cut", "t", "-o", "c").out
    assert davsim("run", "c/case.json").status == 1


@pytest.mark.parametrize("theirs", ["c/notes.txt", "c/inputs/mine.bin", "c/case.json"])
def test_only_an_earlier_cut_is_replaced(theirs):
    with Device(trace="t") as device:
        device.call("TensorMove", {"src": device.tensor([1, 2]), "dst": "auto"})
    assert cut("t", None, "c") == cut("t/trace.jsonl", 0, "c")
    Path(theirs).write_text("mine")
    with pytest.raises(InputError, match="left as it is"):
        cut("t", 0, "c")
    assert Path(theirs).read_text() == "mine"
    assert "would change" in error_of("cut", "t", "-o", "t/c")
