"""The runtime, tensors and executors, as a C++ program sees them."""

import re
import signal

import numpy as np
import pytest

from davsim import DType, Format, read_trace, replay
from support.cli import davsim
from support.cpp import EXAMPLES, build, run, unwrapped


def passes(ran):
    assert (ran.returncode, ran.stdout) == (0, ""), ran.stdout + ran.stderr
    return ran.stderr


@pytest.mark.parametrize(
    "name", ["lifecycle", "copies", "descriptors", "executors", "reuse", "threads", "forks"]
)
def test_statuses_and_values(scenarios, name, tmp_path):
    passes(run(scenarios, name, DAVSIM_TRACE=tmp_path / "trace"))
    assert replay(tmp_path / "trace").result.equal


@pytest.mark.parametrize(
    ("name", "function", "rule", "words"),
    [
        ("copy_overrun", "aclrtMemcpy", "overrun", "dst covers bytes [0, 65) of allocation 0"),
        ("copy_underrun", "aclrtMemcpy", "overrun", "src covers bytes [-8, 8) of allocation 0"),
        ("storage_overrun", "aclnnInplaceCopy", "overrun", "fix: make storageDims hold"),
        ("padding_overrun", "aclrtMemcpy", "overrun", "[0, 64) of allocation 0 (40 bytes"),
        ("kernel_overrun", "aclnnInplaceCopy", "overrun", "selfRef in"),
        ("copy_after_free", "aclrtMemcpy", "use-after-free", "freed by aclrtFree"),
        ("launch_after_free", "aclnnInplaceCopy", "use-after-free", "of allocation 2"),
        ("host_tensor", "aclnnInplaceCopy", "not-device-memory", "a pointer from aclrtMalloc"),
        ("second_launch", "aclnnInplaceCopy", "stale-executor", "already launched"),
        ("tensor_destroyed", "aclnnInplaceCopy", "stale-executor", "src was destroyed"),
        ("never_written", "aclrtMemcpy", "never-written", "2 of the 32 bytes"),
        ("copy_before_synchronize", "aclrtMemcpy", "missing-synchronize", "writing bytes [0, 32)"),
        ("free_before_synchronize", "aclrtFree", "missing-synchronize", "stream 1"),
        ("two_streams", "aclnnInplaceCopy", "missing-synchronize", "of allocation 1"),
    ],
)
def test_what_a_card_lets_pass_is_named_once(scenarios, tmp_path, name, function, rule, words):
    said = passes(run(scenarios, name, DAVSIM_TRACE=tmp_path / "trace"))
    heads = re.findall(r"^davsim: [\w ]+: (\w+): ([\w-]+)$", said, re.M)
    assert [head for head in heads if "Synchronize" not in head[0]] == [(function, rule)]
    assert words in unwrapped(said)
    assert max(map(len, said.splitlines())) <= 100
    assert replay(tmp_path / "trace").result.equal


def test_a_pool_is_carved_up_in_silence_and_only_its_used_parts_are_traced(scenarios, tmp_path):
    assert passes(run(scenarios, "pool", DAVSIM_TRACE=tmp_path / "trace")) == ""
    assert sum(path.stat().st_size for path in (tmp_path / "trace").rglob("*")) < 100_000
    assert replay(tmp_path / "trace").result.equal


def test_freed_addresses_are_given_back_under_an_address_limit(scenarios):
    passes(run("/bin/sh", "-c", 'ulimit -v 4000000; exec "$0" churn', scenarios))


def test_a_small_file_size_limit_is_named(scenarios):
    ran = run("/bin/sh", "-c", 'ulimit -f 8; exec "$0" copies', scenarios)
    assert ran.returncode != -signal.SIGXFSZ
    assert "raise `ulimit -f`" in unwrapped(ran.stderr)


def test_a_refusal_gives_the_rule_and_the_fix_and_is_traced(scenarios, tmp_path):
    ran = run(scenarios, "refused", DAVSIM_TRACE=tmp_path / "trace")
    assert ran.returncode == 0, ran.stdout
    assert re.match(r"aclnnQuantMatmulV5GetWorkspaceSize: tcg-k-align: .*48.*; fix: ", ran.stdout)
    assert read_trace(tmp_path / "trace").calls[0].ending.status == 161002
    assert replay(tmp_path / "trace").result.equal


def test_a_host_dereference_crashes_and_the_trace_is_still_written(scenarios, tmp_path):
    assert run(scenarios, "crash", DAVSIM_TRACE=tmp_path / "t").returncode == -signal.SIGSEGV
    assert len(read_trace(tmp_path / "t").calls) == 1
    result = replay(tmp_path / "t").result
    assert (result.equal, result.outcome) == (True, "crashed")
    for command in ("inspect", "replay"):
        assert "crashed" in davsim(command, tmp_path / "t").out.splitlines()[1]


def test_one_trace_spans_a_second_init_in_a_static_destructor(scenarios, tmp_path):
    passes(run(scenarios, "two_sessions", cwd=tmp_path, DAVSIM_TRACE="a 痕迹"))
    trace = read_trace(tmp_path / "a 痕迹")
    assert (len(trace.calls), trace.outcome) == (3, "completed")


def test_a_folder_of_the_users_is_not_replaced_by_a_trace(scenarios, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    ran = run(scenarios, "init", "", DAVSIM_TRACE=tmp_path)
    assert (ran.stdout, "is not a trace" in unwrapped(ran.stderr)) == ("500000\n", True)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_simulator_that_cannot_start_says_why(scenarios, tmp_path):
    ran = run(scenarios, "init", "", DAVSIM_PYTHON=tmp_path / "absent")
    assert (ran.stdout, "cannot start the simulator" in ran.stderr) == ("500000\n", True)


def test_a_simulator_that_dies_fails_the_calls_and_not_the_program(scenarios):
    ran = run(scenarios, "simulator_dies")
    if ran.returncode == 77:
        pytest.skip("this kernel does not list a process's children")
    assert "process has ended" in passes(ran)


def test_the_programs_python_variables_do_not_reach_the_simulator(scenarios, tmp_path):
    (tmp_path / "numpy.py").write_text("raise SystemExit")
    ran = run(scenarios, "init", "", cwd=tmp_path, PYTHONHOME=tmp_path, PYTHONPATH=tmp_path)
    assert ran.stdout == "0\n"


def test_host_conversions(scenarios, tmp_path):
    halves = np.arange(65536, dtype=np.uint16).view(np.float16).astype(np.float32)
    finite = halves[:0x7C00]
    marks = np.concatenate([finite, (finite[1:] + finite[:-1]) / 2, np.float32([65520, 1e30])])
    sizes = np.concatenate([marks, *(np.nextafter(marks, np.float32(to)) for to in (0, np.inf))])
    sizes = np.append(sizes, np.float32(np.inf))
    np.concatenate([sizes, -sizes, np.float32([np.nan, -np.nan])]).tofile(tmp_path / "floats.bin")
    passes(run(scenarios, "conversions", cwd=tmp_path))

    with np.errstate(over="ignore"):
        rounded = np.fromfile(tmp_path / "floats.bin", np.float32).astype(np.float16)
    assert (tmp_path / "halves.bin").read_bytes() == rounded.tobytes()
    assert np.array_equal(np.fromfile(tmp_path / "widened.bin", np.float32), halves, equal_nan=True)
    below = [sizes < 0.4375, sizes < 0.875, sizes <= 1.25, sizes < 1.75, sizes <= 2.5, sizes < 3.5]
    codes = np.select([*below, sizes <= 5], range(7), 7)
    assert np.array_equal(np.fromfile(tmp_path / "codes.bin", np.uint8), [*codes, *codes + 8, 7, 7])


def test_the_headers_are_c_and_every_function_links(home, tmp_path):
    headers = [path for path in (home / "include").rglob("*.h") if "float4" not in path.name]
    text = "".join(path.read_text() for path in headers)
    functions = set(re.findall(r"\b(acl\w+)\(", text))
    assert len(functions) >= 70
    lines = [f'#include "{path.relative_to(home / "include")}"' for path in headers]
    lines += [f"void (*use_{name})(void) = (void (*)(void)){name};" for name in functions]
    source = tmp_path / "all.c"
    source.write_text("\n".join([*lines, "int main(void) { return aclFloatToFloat16(0); }\n"]))
    for library in ("acl_rt", "opapi"):
        flags = ("-std=c99", "-pedantic")
        built = build(
            home, source, tmp_path / "all", *flags, compiler="gcc", libraries=[f"-l{library}"]
        )
        passes(run(built))


def test_the_runtime_header_alone_is_enough(home, tmp_path):
    source = tmp_path / "rt.c"
    body = "return aclInit(NULL) || aclGetRecentErrMsg() || aclFinalize();"
    source.write_text(f'#include "acl/acl_rt.h"\nint main(void) {{ {body} }}\n')
    passes(run(build(home, source, tmp_path / "rt", compiler="gcc", libraries=["-lacl_rt"])))


def test_the_headers_agree_with_the_model(home):
    base = (home / "include/acl/acl_base.h").read_text()
    for table, name in ((DType, "aclDataType"), (Format, "aclFormat")):
        rows = re.findall(r"(\w+) = (-?\d+)", re.search(rf"enum {name} {{(.*?)}}", base, re.S)[1])
        assert len(rows) > 15
        assert [table.parse(key).number for key, _ in rows] == [int(value) for _, value in rows]


def test_the_tcg_example_is_clean_under_address_sanitizer(home, tmp_path):
    program = build(home, EXAMPLES / "tcg_preprocess.cpp", tmp_path / "tcg", "-fsanitize=address")
    ran = run(program)
    assert (ran.returncode, ran.stderr, ran.stdout.count("every byte is right")) == (0, "", 2)


def test_the_chain_example_needs_the_older_mx_entry(home, tmp_path):
    program = build(home, EXAMPLES / "preprocess_matmul.cpp", tmp_path / "chain")
    ran = run(program, DAVSIM_TRACE=tmp_path / "trace")
    assert (ran.returncode, ran.stdout.count("256 of 256")) == (0, 2)
    calls = [call.record for call in read_trace(tmp_path / "trace").calls]
    assert [call.attrs.get("ndMxScale") for call in calls] == [False, None, None, True, None]
    assert calls[4].inputs["x2"].descriptor.c0_axis == -2
    assert replay(tmp_path / "trace").result.equal
    newest = run(program, DAVSIM_ND_MX_SCALE="0")
    assert (newest.returncode, "out-scale-nz-format" in newest.stderr) == (1, True)
