"""`davsim acl-home`."""

import sys

import pytest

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
