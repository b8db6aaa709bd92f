"""What a release stored still opens, whole. The files in 36da27d/ were written by that release."""

import pytest

from davsim import compare_files, inspect, read_cases, read_trace, replay, run_cases, verify
from davsim_ops.checkpoint import read_manifest
from support.surface import STORED


@pytest.fixture(autouse=True)
def among_the_files(monkeypatch):
    monkeypatch.chdir(STORED)


def test_a_trace_replays():
    result = replay("program.trace").result
    assert (result.equal, result.steps) == (True, len(read_trace("program.trace").records))


def test_case_files_meet_what_they_expect():
    assert [each.exit_status for each in run_cases(read_cases("cases.jsonl"))] == [0, 0, 0]


@pytest.mark.parametrize(
    "sides",
    [
        ("program.trace", "dump"),
        ("digests.trace", "dump"),
        ("program.trace", "digests.trace"),
        ("dump", "dump"),
        ("prepared", "model.dump"),
    ],
    ids=" ".join,
)
def test_each_pair_of_sides_is_equal(sides):
    result = compare_files(*sides)
    assert (result.verdict, result.not_compared) == ("equal", ())


@pytest.mark.parametrize("folder", ["dump", "model.dump", "kit"])
def test_dumps_and_kits_verify(folder):
    assert {call.verdict for call in verify(folder).calls} == {"match"}


def test_a_wrong_dump_is_still_wrong():
    (call,) = verify("wrong.dump").calls
    assert call.tensors[0].faults == ("nibbles-swapped",)


def test_a_manifest_keeps_its_calls_and_saved_tensors():
    (weight,) = read_manifest("prepared").weights
    saved = {each.name: each.sha256 for each in inspect(f"prepared/{weight.file}").tensors}
    assert (len(saved), saved) == (4, weight.sha256)
