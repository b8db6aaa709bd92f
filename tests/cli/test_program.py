"""What holds for every command: help, errors, signals and broken plugins."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from davsim.cli.group import davsim as program
from support.cli import davsim, error_of
from support.formulas import tcg_case, write_cases

COMMANDS = program.list_commands(None)
MANY_CASES = Path(__file__).parents[1] / "conformance/weight_quant_preprocess.jsonl"


def start(*args, **options):
    command = [sys.executable, "-m", "davsim", *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, **(pipes | options))


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_an_example_and_fits(command):
    ran = davsim(command, "--help")
    assert ran.status == 0
    assert f"davsim {command}" in ran.out.partition("Example")[2]
    assert max(map(len, ran.out.splitlines())) <= 100


def test_help_is_a_word_too():
    assert davsim("help") == davsim("--help")
    assert davsim("help", "run") == davsim("run", "--help")


def test_help_loads_nothing_heavy():
    script = "import sys, davsim.cli\ntry: davsim.cli.main(['-h'])\nfinally: print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    heavy = {
        "numpy",
        "ml_dtypes",
        "torch",
        "dask",
        "google.protobuf",
        "elftools",
        "tqdm",
        "tabulate",
    }
    assert heavy.isdisjoint(loaded.stdout.split())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("rnu", "did you mean 'run'"),
        ("run", "Missing argument"),
        ("run none.json", "none.json: No such file"),
        ("run .", "is a folder"),
        ("run none.json --sock x", "--sock"),
        ("replay a b", "(b). See davsim replay --help."),
        ("replay .", "is not a trace"),
        ("locate none x --byte z", "'z' is not a decimal or 0x number"),
        ("extract none.bin -o out.bin", "none.bin: No such file"),
    ],
)
def test_bad_usage_gets_one_line(args, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in error_of(*args.split())
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_cannot_be_written(tmp_path):
    case = write_cases(tmp_path / "c.json", tcg_case())
    assert f"cannot write {case / 't'}" in error_of("run", case, "-o", case / "t")


def test_a_closed_pipe_ends_quietly():
    with start("run", MANY_CASES, "--json") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 141)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_standard_output_is_an_error():
    with Path("/dev/full").open("w") as full, start("run", MANY_CASES, stdout=full) as process:
        assert "No space left" in process.stderr.read()
        assert process.wait() == 2


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="there is no /dev/full")
def test_a_full_standard_error_keeps_the_status():
    with Path("/dev/full").open("w") as full, start("rnu", stderr=full) as process:
        assert process.wait() == 2


def test_a_command_needs_no_standard_error(tmp_path):
    case = write_cases(tmp_path / "c.json", tcg_case())
    with start("run", case, preexec_fn=lambda: os.close(2)) as process:
        assert (process.stdout.read()[:2], process.wait()) == ("OK", 0)


def test_an_ascii_locale_asks_for_utf8_and_then_opens_chinese_names(tmp_path):
    cases = write_cases(tmp_path / "用 例.json", *(tcg_case() | {"id": id} for id in "甲乙"))
    env = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with start("run", cases, "-o", tmp_path / "跟踪", env=env) as process:
        _, error = process.communicate()
    assert (process.returncode, error.endswith("set PYTHONUTF8=1\n")) == (2, True)
    with start("run", cases, "-o", tmp_path / "跟踪", env=env | {"PYTHONUTF8": "1"}) as process:
        out, error = process.communicate()
    assert (process.returncode, error) == (0, "")
    assert out.startswith("OK: 甲")
    assert davsim("replay", tmp_path / "跟踪" / "乙").status == 0


def test_a_name_that_the_locale_lacks_is_no_bug(monkeypatch):
    monkeypatch.setattr("davsim.cli.run.read_cases", lambda path: "权重.bin".encode("latin-1"))
    assert "'权重.bin': set PYTHONUTF8=1" in error_of("run", "any.json")


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_only_whole_traces(tmp_path, sent):
    with start("run", MANY_CASES, "-o", tmp_path, "--json") as process:
        process.stdout.readline()
        process.send_signal(sent)
        _, error = process.communicate()
    assert (error, process.returncode) == ("davsim: error: interrupted\n", 130)
    assert {davsim("replay", trace).status for trace in tmp_path.glob("[!.]*")} == {0}


CUTS_ITS_INPUT = """
import os, davsim.cli, davsim.files.source as source
map_range = source.map_range
def map_and_cut(path, *extent):
    data = map_range(path, *extent)
    os.truncate(path, 1000)
    return data
source.map_range = map_and_cut
davsim.cli.main()
"""


@pytest.mark.parametrize(
    "args", ["inspect a.bin", "compare a.bin b.bin --dtype u8 --shape 8388608"]
)
def test_an_input_that_shrinks_while_it_is_mapped_is_an_error(tmp_path, args):
    for name in ("a.bin", "b.bin"):
        (tmp_path / name).write_bytes(b"\1" * (8 << 20))
    command = [sys.executable, "-c", CUTS_ITS_INPUT, *args.split()]
    ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (2, "", 1)
    assert "became shorter" in ran.stderr


@pytest.mark.parametrize("name", ["a\ud800.npy", "a\0.npy", "~\0", "~\ud800"])
def test_a_name_that_no_file_can_have_is_an_error(tmp_path, name):
    case = tcg_case()
    case["tensors"]["weight"]["file"] = name
    (tmp_path / "c.json").write_text(json.dumps(case))
    assert "a path cannot hold" in error_of("run", tmp_path / "c.json")
    assert "a path cannot hold" in error_of("run", name)


def test_text_that_cannot_be_encoded_is_no_bug(monkeypatch):
    monkeypatch.setattr("davsim.cli.run.read_cases", lambda path: "a\ud800".encode())
    assert "lone surrogate" in error_of("run", "any.json")


def test_a_broken_plugin_explains_itself_and_the_rest_work(tmp_path):
    (info := tmp_path / "broken-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[davsim.ops]\nBad = gone:OP\n[davsim.commands]\nbad = gone:c\n"
    )
    cases = [
        write_cases(tmp_path / f"{op}.json", tcg_case() | {"op": op})
        for op in ("Bad", "WeightQuantPreprocess")
    ]

    def ran(*args):
        with start(*args, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as process:
            return "".join(process.communicate())

    assert "Unavailable: ModuleNotFoundError" in ran("--help")
    assert "No module named 'gone'" in ran("bad", "--anything")
    assert "the plugin for Bad fails to load" in ran("run", cases[0])
    assert ran("run", cases[1]).startswith("OK")


def test_a_bug_is_never_reported_as_a_finding(monkeypatch):
    monkeypatch.setattr("davsim.cli.run.read_cases", lambda path: 1 / 0)
    ran = davsim("run", "any.json")
    assert (ran.status, "ZeroDivisionError" in ran.err) == (2, True)
