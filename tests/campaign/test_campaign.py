"""The quick form of the tampering campaign. `make campaign` is the large one."""

import pytest

from campaign import judging, plan, programs


def complaints(trials):
    verdicts = [verdict for trial in trials for verdict in trial.run()]
    assert {each.status for each in verdicts} > {0}
    return [f"{each.pair}: {each.kind}: {each.complaint}" for each in verdicts if each.complaint]


@pytest.mark.parametrize("op", plan.ops_that_run())
def test_no_verdict_on_an_op_is_wrong(op):
    assert complaints(plan.trials_of_op(op, plan.QUICK, seed=0)) == []


@pytest.mark.parametrize("program", programs.SEVERAL_CALLS, ids=lambda each: each.name)
def test_no_verdict_on_a_program_is_wrong(program):
    assert complaints(plan.trials_of_program(program, plan.QUICK, seed=0)) == []


def test_no_verdict_on_a_manifest_is_wrong():
    assert complaints(plan.trials_of_manifests(plan.QUICK, seed=0)) == []


def test_an_op_without_a_case_fails_the_campaign():
    with pytest.raises(AssertionError, match="aclnnLater has no case"):
        list(plan.trials_of_op("aclnnLater", plan.QUICK, seed=0))


@pytest.mark.parametrize("status", [0, 1, 2, judging.RAISED])
def test_a_judge_that_always_says_the_same_is_caught(monkeypatch, status):
    monkeypatch.setattr(judging, "ask", lambda *_: (status, ["a reason"]))
    trial = next(plan.trials_of_op("TransData", plan.QUICK, seed=0))
    assert any(each.complaint for each in trial.run())
