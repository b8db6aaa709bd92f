"""A report on a run leads with its first cause, and folds what follows from it."""

import re
import shutil

import numpy as np
import pytest

from davsim import Device, DumpWriter, Link, compare_files
from davsim.jobs import Verification, VerifiedCall
from davsim.report import verification_lines, verification_page
from support import models
from support.cli import davsim


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def record(name, *changes, layout="nz", tokens=1, **options):
    """Five layers. Calls 0 to 9 prepare them, and the matmuls follow. A change is (layer, bug)."""
    random, other = np.random.default_rng(0), np.random.default_rng(1)
    with Device(trace=f"{name}.trace", observers=[DumpWriter(name)], **options) as device:
        model = [models.prepared(device, random, layout, 128, 128) for _ in range(5)]
        for where, change in changes:
            change(model[where], model[where - 1], other)
        for _ in range(tokens):
            values = random.normal(size=(4, 128))
            for layer in model:
                values = models.multiplied(layer, values)


def files_of(dump, pattern):
    return sorted(dump.rglob(pattern), key=lambda path: int(path.name.rsplit(".", 1)[1]))


def edit_output(dump, call, change):
    for level in ("L0", "L2"):
        path = files_of(dump, f"*_{call}_{level}.*")[-1]
        data = path.read_bytes()
        values = np.frombuffer(data[-1024:], np.uint16).reshape(4, 128).copy()
        change(values)
        path.write_bytes(data[:-1024] + values.tobytes())


def zero(values):
    values[:] = 0


@pytest.mark.parametrize("actual", ["bad", "bad.trace"])
@pytest.mark.parametrize(
    ("bug", "cause"),
    [
        (models.transpose_scale, "x2Scale (scale-transposed)"),
        (models.swap_nibbles, "x2 (nibbles-swapped)"),
        (models.take_another_weight, "x2 (the bytes of 2:outWeight)"),
        (models.load_an_unknown_weight, "x2 (other data)"),
    ],
)
def test_compare_names_the_fault_in_the_first_wrong_input(bug, cause, actual):
    record("good")
    record("bad", (2, bug))
    ran = davsim("compare", "good.trace", actual)
    call = "call 12" if actual == "bad.trace" else "aclnnQuantMatmulWeightNz_12 on device 0"
    counts = "15 calls: 12 equal, 1 different, 2 downstream"
    assert ran.status == 1
    assert ran.out.splitlines()[0] == f"DIFFERENT: {call}: fed a wrong {cause}; {counts}"
    assert not re.search(r"\b(0:outWeight|12:out|14:x1)\b", ran.out)
    every = davsim("compare", "good.trace", actual, "--all").out
    assert all(f"{name}: " in every for name in ("0:outWeight", "12:out", "14:x1"))
    result = compare_files("good.trace", actual)
    assert [call.follows for call in result.calls[12:]] == [{}, {"13:x1": 12}, {"14:x1": 12}]
    assert not any(each.faults for each in result.tensors if each.name.endswith(("out", "x1")))


@pytest.mark.parametrize("expected", ["good.trace", "good"])
@pytest.mark.parametrize(
    "later", [models.transpose_scale, models.load_an_unknown_weight, models.pass_plain_ones]
)
def test_a_later_cause_is_not_folded(later, expected):
    record("good")
    record("bad", (1, models.swap_nibbles), (3, later))
    headline, *rest = davsim("compare", expected, "bad").out.splitlines()
    assert "WeightNz_11 on device 0" in headline
    assert headline.endswith("15 calls: 11 equal, 2 different, 2 downstream")
    assert [line[-3:] for line in rest if line.startswith("  different: ")] == ["_11", "_13"]


def test_a_downstream_call_that_is_wrong_itself_is_not_folded(folder):
    record("good")
    record("bad", (1, models.swap_nibbles))
    edit_output(folder / "bad", 14, zero)
    text = davsim("compare", "good.trace", "bad").out
    assert "2 different, 2 downstream" in text and "wrong for its own inputs too" in text


def test_a_digest_only_trace_still_names_a_fault_that_can_be_undone():
    record("good", digest_only=True)
    record("bad", (2, models.swap_nibbles))
    headline = davsim("compare", "good.trace", "bad").out.splitlines()[0]
    assert "x2 (nibbles-swapped)" in headline and "2 downstream" in headline


def test_l0_files_alone_show_the_fault(folder):
    record("good")
    record("bad", (2, models.transpose_scale))
    for path in files_of(folder, "*Matmul*_L2.*"):
        path.unlink()
    assert davsim("compare", "good.trace", "good").status == 0
    assert "x2Scale (scale-transposed)" in davsim("compare", "good.trace", "bad").out


def test_an_input_is_drawn(folder):
    record("good")
    record("bad", (2, models.swap_nibbles))
    davsim("compare", "good.trace", "bad", "--html", "r.html")
    page = (folder / "r.html").read_text()
    assert (page.count("<canvas"), page.count('<a class="downstream" title')) == (2, 2)


def test_what_was_not_judged_is_in_the_headline_and_said_once(folder):
    record("good")
    shutil.copytree("good", "my dump")
    files_of(folder / "my dump", "*_12_L2.*")[-1].unlink()
    for command in (("compare", "good.trace"), ("verify",)):
        ran = davsim(*command, folder / "my dump")
        headline, text = ran.out.splitlines()[0], " ".join(ran.out.split())
        assert ran.status == 2 and "WeightNz_12 on device 0" in headline and "/" not in headline
        assert text.count("dump_mode") == 1 and str(folder / "my dump") in text


def test_verify_says_each_cause_and_each_assumption_once(folder):
    record("bad", (1, models.transpose_scale), tokens=12)
    edit_output(folder / "bad", 68, zero)
    ran = davsim("verify", "bad", "--html", "r.html")
    headline, *rest = ran.out.splitlines()
    assert headline == (
        "MISMATCH: aclnnQuantMatmulWeightNz_11 on device 0: x2Scale is outWeightScale of "
        "aclnnWeightQuantPreprocess_2, but scale-transposed; 57 matched, 13 mismatched, 0 skipped"
    )
    assert [line[-3:] for line in rest if "match: " in line] == ["_11", "_68"]
    assert "likewise 11 more calls" in ran.out and "output-zero" in ran.out
    page = (folder / "r.html").read_text()
    assert ran.out.count("run as MM_A8F4_TCG") == page.count("run as MM_A8F4_TCG") == 1
    assert "part-damaged" in page and "Error over its tolerance" in page
    assert davsim("verify", "bad", "--all").out.count("match: ") == 70


def run_of(devices, calls, wrong):
    def call(device, number):
        link = Link("part-changed", f"x2 changed in layer {number}. More.", "look")
        is_wrong = wrong(device, number)
        return VerifiedCall(
            op="aclnnQuantMatmulWeightNz",
            path=f"dump/20010909014640/{device}/aclnnQuantMatmulWeightNz_{number}",
            verdict="mismatch" if is_wrong else "match",
            links=(link,) if is_wrong else (),
            time=number,
        )

    return Verification(calls=tuple(call(d, n) for d in range(devices) for n in range(calls)))


def test_the_first_call_in_time_may_be_on_any_device():
    result = run_of(2, 50, lambda device, number: (device, number) in {(0, 40), (1, 7)})
    assert next(verification_lines(result)).startswith(
        "MISMATCH: aclnnQuantMatmulWeightNz_7 on device 1: x2 changed in layer 7; 98 matched"
    )


@pytest.mark.parametrize("devices", [1, 8, 500])
def test_one_wrong_call_shows_in_the_strip_of_a_long_run(devices):
    result = run_of(devices, 10_000 // devices, lambda *at: at == (devices - 1, 13))
    page = verification_page(result)
    (target,) = re.findall(r'<a class="wrong" title="[^"]*_13: [^"]*" href="#([^"]*)">\S<', page)
    assert f'id="{target}"' in page and len(page.encode()) < 200_000


def test_a_page_of_only_wrong_calls_keeps_its_limit():
    result = run_of(4, 2500, lambda *_: True)
    assert len(verification_page(result).encode()) < 600_000
    assert len(list(verification_lines(result))) < 600


def copies(name, *calls):
    """A trace of some calls, each an op with a value to copy and its attributes."""
    with Device(trace=name) as device:
        for line, (op, value, attrs) in enumerate(calls):
            device.label = f"{name}.py:{line}"
            data = device.tensor(np.full((1, 16), value, np.float32))
            names = ("src", "dst") if op == "TensorMove" else ("scale", "out")
            device.call(op, {names[0]: data, names[1]: "auto"}, attrs)


MOVE, PACK = ("TensorMove", 1.0, {}), ("aclnnTransQuantParamV3", 1.0007, {"roundMode": 0})


def test_two_traces_lead_with_the_attribute_that_explains_the_bytes():
    copies("a", MOVE, PACK)
    copies("b", MOVE, (*PACK[:2], {"roundMode": 1}))
    headline = davsim("compare", "a", "b").out.splitlines()[0]
    assert headline.startswith("DIFFERENT: call 1 (b.py:1): roundMode is 1, and 0 was expected")


def test_a_call_that_one_trace_lacks_is_named():
    copies("a", MOVE, MOVE)
    copies("b", MOVE, PACK, MOVE)
    ran = davsim("compare", "a", "b")
    assert ran.status == 2
    assert ran.out.startswith(f"NOT COMPARED: call 1 of b ({PACK[0]}, b.py:1) has no partner")
    copies("b", MOVE, PACK, ("TensorMove", 2.0, {}))
    assert "different: call 2 (call 1 of the expected side)" in davsim("compare", "a", "b").out
