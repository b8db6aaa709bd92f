"""Verdicts that rest on one nibble, or on bytes that were never written."""

import hashlib
import zlib

import numpy as np
import pytest

from davsim import Descriptor, Expected, Ranges, TensorComparison
from davsim.compare import compare_tensor, overall
from davsim.files import Digest
from support.injected import stored


def compared(count, actual):
    """Hold bytes against the 4-bit codes 1, 2, 3 and so on."""
    storage = np.array([0x21, 0x43, 0x65], np.uint8)
    expected = Expected(name="w", descriptor=Descriptor.of("int4", [count]), load=lambda: storage)
    return compare_tensor(expected, stored(np.array(actual, np.uint8)))


@pytest.mark.parametrize("bit", range(4))
def test_the_last_element_of_an_odd_tensor_counts_and_the_nibble_after_it_does_not(bit):
    wrong = compared(5, [0x21, 0x43, 0x65 ^ (0x01 << bit)])
    assert (wrong.verdict, wrong.first.index, wrong.first.nibble) == ("different", (4,), "low")
    assert compared(5, [0x21, 0x43, 0x65 ^ (0x10 << bit)]).verdict == "equal"


def test_every_other_high_nibble_counts():
    assert compared(5, [0x21, 0x53, 0x65]).first.index == (3,)
    assert compared(6, [0x21, 0x43, 0x75]).first.index == (5,)


DATA = np.arange(8, dtype=np.uint8)
OTHER = DATA[::-1].copy()


@pytest.mark.parametrize("kind", ["sha256", "crc32"])
@pytest.mark.parametrize(
    ("unwritten", "actual", "verdict"),
    [
        (0, DATA, "equal"),
        (0, OTHER, "different"),
        (3, DATA, "equal"),
        (3, OTHER, "not_compared"),  # The difference may lie in the arbitrary bytes.
        (8, DATA, "not_compared"),  # Agreement on arbitrary bytes shows nothing.
        (8, OTHER, "not_compared"),
    ],
)
def test_a_digest_over_never_written_bytes(kind, unwritten, actual, verdict):
    digests = {
        "sha256": {"sha256": hashlib.sha256(DATA).hexdigest()},
        "crc32": {"checksum": Digest("crc32", zlib.crc32(DATA))},
    }
    expected = Expected(
        name="w",
        descriptor=Descriptor.of("uint8", [8]),
        load=None,
        unwritten=Ranges.span(0, unwritten),
        **digests[kind],
    )
    result = compare_tensor(expected, stored(actual))
    assert (result.verdict, result.equal) == (verdict, verdict == "equal")
    assert result.compared_bytes == (0 if verdict == "not_compared" else 8 - unwritten)


@pytest.mark.parametrize(
    ("verdicts", "worst"),
    [
        ("equal close equal", "close"),
        ("close different", "different"),
        ("not_compared close", "close"),
        ("equal equal", "equal"),
        ("not_compared", "not_compared"),
        ("", "not_compared"),
    ],
)
def test_the_worst_verdict_is_the_overall_one(verdicts, worst):
    assert overall(TensorComparison(name="t", verdict=each) for each in verdicts.split()) == worst
