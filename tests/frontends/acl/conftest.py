import shutil
import sys
from pathlib import Path

import pytest

from davsim_ops.frontends.acl import acl_home
from support.cpp import build


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("g++"):
        pytest.skip("the C front door needs Linux and g++")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DAVSIM_CACHE", str(tmp_path_factory.mktemp("cache") / "a, b 缓存"))
        return acl_home()


@pytest.fixture(scope="session")
def scenarios(home, tmp_path_factory):
    """`scenarios NAME` runs one function of scenarios.cpp."""
    source = Path(__file__).with_name("scenarios.cpp")
    return build(home, source, tmp_path_factory.mktemp("built") / "scenarios", "-pthread")
