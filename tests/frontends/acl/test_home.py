"""`davsim acl-home`."""

import sys

import pytest

from davsim import find_op
from davsim_ops.frontends.acl import acl_home
from support.cli import davsim, error_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the C front door needs Linux")


def test_a_second_use_builds_nothing(home, monkeypatch):
    monkeypatch.setenv("DAVSIM_CACHE", str(home.parent))
    library = home / "lib64/libascendcl.so"
    before = library.stat()
    assert davsim("acl-home") == (0, f"{home}\n", "")
    assert library.stat().st_mtime_ns == before.st_mtime_ns
    assert len({path.resolve() for path in (home / "lib64").iterdir()}) == 1


def test_no_compiler(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    assert "no C++ compiler was found" in error_of("acl-home")


def test_a_compiler_that_fails_leaves_nothing(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", "false")
    monkeypatch.setenv("DAVSIM_CACHE", str(tmp_path))
    assert "cannot build the shim" in error_of("acl-home")
    assert list(tmp_path.iterdir()) == []


def test_the_folder_depends_on_the_set_of_ops(home, monkeypatch):
    monkeypatch.setenv("DAVSIM_CACHE", str(home.parent))
    monkeypatch.setattr(find_op("aclnnInplaceCopy"), "c_api", None)
    fewer = acl_home()
    assert fewer != home
    assert (home / "include/aclnnop/aclnn_copy.h").exists()
    assert not (fewer / "include/aclnnop/aclnn_copy.h").exists()
