"""`davsim python` and `install`. The backend is process-wide, so each runs in a process."""

import subprocess
import sys
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

import davsim
from davsim_ops.frontends.torch_npu import api, errors, install, version
from support.cli import error_of

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="the torch extra is not installed")
LAUNCHER = ("-m", "davsim", "python")
CALL = "torch.ops.npu.npu_trans_quant_param(torch.ones(4).npu())"


def python(*args, cwd):
    command = [sys.executable, *map(str, args)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True)


@needs_torch
def test_the_checks_on_the_npu_pass_and_their_trace_replays(tmp_path, monkeypatch):
    monkeypatch.setenv("DAVSIM_PYTHON", "/the/users/python")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # On small tensors, more threads only spin.
    checks = sorted(Path(__file__).with_name("on_npu").glob("check_*.py"))
    options = ("-q", "-W", "error", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'tmp'}")
    ran = python(*LAUNCHER, "-o", "all.trace", "-m", "pytest", *options, *checks, cwd=tmp_path)
    assert (ran.returncode, ran.stderr) == (0, ""), ran.stdout
    assert len(davsim.read_trace(tmp_path / "all.trace").calls) > 100
    assert davsim.replay(tmp_path / "all.trace").result.equal


@needs_torch
def test_a_script_that_forks_spawns_and_fails_leaves_its_trace(tmp_path):
    (tmp_path / "script.py").write_text(f"""
import os, subprocess, sys, torch
print(sys.argv[1:], torch.npu.get_device_name(), flush=True)
{CALL}
if not os.fork():
    {CALL}
    sys.exit()
os.wait()
subprocess.run([sys.executable, "-c", "import torch_npu, torch; {CALL}"], check=True)
os.chdir("..")
torch.ops.npu.npu_trans_quant_param(torch.ones(4).half().npu())
""")
    args = ("-o", "t", "--soc=Ascend950DT", "-Wignore", "script.py", "-o", "--help")
    ran = python(*LAUNCHER, *args, cwd=tmp_path)
    assert (ran.returncode, ran.stdout) == (1, "['-o', '--help'] Ascend950DT_9591\n")
    assert ran.stderr.endswith("ERR00100\n") and ran.stderr.count("is a family") == 1
    trace, (of_child,) = davsim.read_trace(tmp_path / "t"), tmp_path.glob("t.*")
    assert (len(trace.calls), trace.outcome) == (2, "refused")
    assert davsim.replay(trace).result.equal
    assert '"script.py:4"' in (tmp_path / "t" / "trace.jsonl").read_text()
    assert len(davsim.read_trace(of_child).calls) == 1


@needs_torch
def test_only_the_explicit_call_provides_torch_npu(tmp_path):
    script = f"""
import importlib.util, torch
from davsim_ops.frontends.torch_npu import install
assert not importlib.util.find_spec("torch_npu") and not hasattr(torch, "npu")
with install(trace="first") as device:
    import torch_npu
    assert install() is device
    old = {CALL}
install(trace="second")
print({CALL}.cpu().equal(old.cpu()))
try:
    torch_npu.npu_format_cast(old.view(2, 2), 29)
except RuntimeError as error:
    print(error)
"""
    ran = python("-c", script, cwd=tmp_path)
    assert (ran.stdout[:5], ran.stderr) == ("True\n", "") and "since been closed" in ran.stdout
    for name in ("first", "second"):
        assert len(davsim.read_trace(tmp_path / name).calls) == 1


@needs_torch
def test_bad_options_are_refused_before_python_starts(tmp_path):
    (tmp_path / "notes.txt").touch()
    assert "is not a trace" in error_of("python", "-o", tmp_path, "script.py")
    assert "is not modelled" in error_of("python", "--soc", "Ascend910", "script.py")


@needs_torch
def test_a_real_torch_npu_is_never_replaced(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_npu", SimpleNamespace(__file__="torch_npu.py"))
    with pytest.raises(davsim.InputError, match="another torch_npu"):
        install()


def test_a_refusal_in_torchs_words_ends_a_trace_as_refused(tmp_path):
    with pytest.raises(RuntimeError), davsim.Device(trace=tmp_path / "t"):
        raise errors.AclnnError(161002, "a-rule", "a message")
    assert davsim.read_trace(tmp_path / "t").outcome == "refused"


def test_a_missing_torch_names_the_extra(monkeypatch):
    monkeypatch.setattr(api, "find_spec", lambda name: None)
    assert "davsim[torch]" in error_of("python", "script.py")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("supported", ["2.10.0", "2.11.0a0+git1", "2.12.1", "2.14.1+cu130"])
def test_a_supported_torch_gets_no_warning(supported):
    version.check(MagicMock(__version__=supported))


@pytest.mark.parametrize(
    ("installed", "expected"),
    [
        *((f"{series}.1+cpu", series) for series in version.SUPPORTED),
        ("2.11.0a0+git1", "2.11"),
        ("2.15.0", "2.14"),
    ],
)
def test_the_package_metadata_follows_torch(installed, expected, tmp_path, monkeypatch):
    info = tmp_path / f"torch-{installed}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: torch\nVersion: {installed}\n")
    monkeypatch.syspath_prepend(tmp_path)
    found = distributions(name="torch-npu", path=api.stand_in_paths())
    assert [each.version for each in found] == [f"{expected}.0+davsim"]


@pytest.mark.parametrize("untested", ["2.15.0", "2.1.0", "3.10.0"])
def test_another_torch_is_told_of_the_supported_ones(untested):
    with pytest.warns(RuntimeWarning, match=rf"torch {untested} is untested.*2\.10 to 2\.14"):
        version.check(MagicMock(__version__=untested))
    with pytest.raises(davsim.InputError, match=rf"torch {untested} has no .*2\.10 to 2\.14"):
        version.check(SimpleNamespace(__version__=untested))
