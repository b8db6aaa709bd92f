"""These checks need the npu backend, which is process-wide: test_launcher.py runs them."""

import pytest


@pytest.fixture
def calls():
    """The aclnn calls that a check makes."""
    from davsim import Observer
    from davsim_ops.frontends.torch_npu import install

    made, observer = [], Observer()
    observer.call_started = lambda outcome: made.append(outcome.call)
    install().observers.append(observer)
    yield made
    install().observers.remove(observer)


@pytest.fixture(autouse=True)
def after_the_warnings_that_come_once(monkeypatch):
    """Otherwise the first check to run would get them."""
    from davsim_ops.frontends.torch_npu import releases

    given = {releases.UNPUBLISHED_FLOW, releases.NATIVE_FP4_WEIGHT, releases.TORCH_FP4_DTYPE}
    monkeypatch.setattr(releases, "given", given)
