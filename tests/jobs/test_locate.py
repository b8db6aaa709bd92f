from pathlib import Path

import numpy as np
import pytest

from davsim import Descriptor, Device, locate, read_trace
from support.cli import davsim, error_of
from support.formulas import tcg_case, write_cases

GOLDEN = Path(__file__).parents[2] / "traces"


@pytest.fixture
def trace(tmp_path):
    davsim("run", write_cases(tmp_path / "c.json", tcg_case()), "-o", tmp_path / "t")
    return tmp_path / "t"


def test_byte_index_and_address_name_one_place(trace):
    found = davsim("locate", trace, "outWeight", "--index", "17,35", "--json").object
    assert (found["byte"], found["nibble"], found["elements"]) == (1297, 1, [[17, 34], [17, 35]])
    assert (found["kernel"], found["core"], found["thread"]) == ("TransData", 2, 1297 - 1024)
    assert (found["origin"]["tensor"], found["origin"]["byte"]) == ("weight", 17 * 20 + 17)
    for other in (("outWeight", "--byte", "0x511"), ("--address", hex(found["address"]))):
        assert davsim("locate", trace, *other, "--json").object == found | {"nibble": None}


def test_padding_has_a_writer_and_no_source(trace):
    found = locate(trace, "outWeight", byte=1024 + 4)
    assert (found.elements, found.kernel, found.origin) == ((None, None), "TransData", None)


@pytest.mark.parametrize(
    ("id", "name", "index", "byte", "kernels"),
    [
        ("01-mx", "outWeight", (37, 20), (32 + 20) * 16 + 2, ["TransData", "host"]),
        ("02-gmm-mx", "outWeight", (1, 37, 20), 1024 + (32 + 20) * 16 + 2, ["TransData", "host"]),
        (
            "01-mx",
            "outWeightScale",
            (0, 19, 1),
            32 + 3 * 2 + 1,
            ["Transpose", "Pad", "Transpose", "host"],
        ),
        ("15-tcg-nd", "outWeight", (5, 3), (3 * 64 + 5) // 2, ["memcpy", "host"]),
        ("view-copy", "dst", (4, 7), (4 * 16 + 7) * 2, ["ViewCopy", "host"]),
        ("trans-data-to-nd", "dst", (17, 20), (17 * 24 + 20) * 2, ["TransData", "host"]),
    ],
)
def test_every_layout_leads_back_to_the_same_element(id, name, index, byte, kernels):
    found = locate(GOLDEN / id, name, index=index)
    assert found.byte == byte
    assert [hop.kernel for hop in (found, *found.trail)] == kernels
    assert index in found.elements
    assert found.origin.elements == found.elements


def test_the_generated_fill_of_an_output_has_no_writer(tmp_path):
    src = {"dtype": "INT8", "shape": [2]}
    dst = src | {"strides": [2], "storage_shape": [4]}
    case = write_cases(tmp_path / "c.json", {"op": "ViewCopy", "tensors": {"src": src, "dst": dst}})
    assert davsim("run", case, "-o", tmp_path / "t").status == 0
    gap = locate(tmp_path / "t", "dst", byte=1)
    assert (gap.kernel, gap.step, gap.origin, gap.never_written) == (None, None, None, True)


def test_a_gap_belongs_to_whoever_wrote_it_before(tmp_path):
    with Device(trace=tmp_path / "t") as device:
        whole = device.empty(Descriptor.of("INT8", [6]))
        src = device.tensor(np.array([1, 2], np.int8))
        for offset in (0, 1):
            dst = whole.view(Descriptor.of("INT8", [2], [3], offset, storage_shape=[6]))
            device.call("ViewCopy", {"src": src, "dst": dst})
    first, second = (call.launches[0].step for call in read_trace(tmp_path / "t").calls)
    found = [locate(tmp_path / "t", "1:dst", byte=byte) for byte in range(6)]
    assert [each.step for each in found] == [first, second, None] * 2
    assert [each.never_written for each in found] == [False, False, True] * 2
    assert "pick 0:dst, 1:dst" in error_of("locate", tmp_path / "t", "dst", "--byte", 0)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (("outWeight", "--byte", 2048), "byte 2048 is outside outWeight, which has 2048 bytes"),
        (("outWeight", "--index", "64,0"), "index [64, 0] is outside outWeight, of shape [64, 40]"),
        (("outWieght", "--byte", 0), "did you mean 'outWeight'"),
        (("outWeight",), "exactly one of"),
        (("--address", 5), "holds address 0x5"),
    ],
)
def test_bad_questions(trace, args, message):
    assert message in error_of("locate", trace, *args)
