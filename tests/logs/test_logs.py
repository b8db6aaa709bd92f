"""`davsim check LOG`, on logs that the tests write."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from davsim import InputError, PassedOver, check_file
from davsim.files.logs import reader
from support.cli import davsim, error_of
from support.logs import LISTS, Thread, mx_matmul

CONFORMANCE = Path(__file__).parents[1] / "conformance"
V5 = "aclnnQuantMatmulV5"
GOOD, BAD = mx_matmul(), mx_matmul(bias={"dtype": "BF16", "shape": [64]})
SENTENCE = "The dimension of bias should be 2. Actual bias dimension: 1."
HALF = {"dtype": "FLOAT16", "shape": [32, 32]}
CAST = {"op": "aclnnCast", "tensors": {"self": HALF, "out": HALF}}


@pytest.fixture
def log(tmp_path):
    def write(*parts, name="run.txt"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(line for part in parts for line in part), encoding="utf-8")
        return path

    return write


def verdicts(path, **options):
    return [(each.status, each.rule, each.exit_status) for each in check_file(path, **options)]


def only(path, **options):
    (result,) = check_file(path, **options)
    return result


def test_the_samples(shared):
    folder = shared / "samples/logs"
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        ran = davsim("check", folder / name, "--json")
        found = [{key: each[key] for key in ("op", "status", "rule")} for each in ran.objects]
        assert (found, ran.status) == (expected, 1)
        assert [each["id"] for each in ran.objects if each["log"]["disagreement"]] == []


@pytest.mark.parametrize("path", sorted(CONFORMANCE.glob("*.jsonl")), ids=lambda path: path.stem)
def test_conformance_cases_read_back_from_mixed_threads(path, log):
    rng = random.Random(0)
    cases = [json.loads(line) for line in path.read_text().splitlines()[::7]]
    cases = [
        case
        for case in cases
        if case["op"] in LISTS
        and case["expect"].get("status") is not None
        and "auto" not in case["tensors"].values()
        and [None] not in case["tensors"].values()  # It prints as a null list does.
        and not case["attrs"].keys() & {"ndMxScale", "antiquantGroupSize", "innerPrecise"}
    ]
    if not cases:
        pytest.skip("no op of this file logs a list with all of its arguments")
    threads = [Thread(7, 7), Thread(7, 8, piece=768), Thread(9, 7, piece=53)]
    threads[1].calls = 10_000
    queues, expected = [[] for _ in threads], {}
    for at, case in enumerate(cases):
        thread, rule = threads[at % 3], case["expect"].get("rule")
        expected[f"{thread.pid}:{case['op']}_{thread.calls}"] = (case["expect"]["status"], rule)
        queues[at % 3] += thread.call(case, rule and "No.", [("Contiguous", "x: nullptr")])
    turns = [at for at, queue in enumerate(queues) for _ in queue]
    rng.shuffle(turns)
    lines = list(map(iter, queues))
    results = list(check_file(log(f"(worker) {next(lines[at])}" for at in turns)))
    assert {each.id: (each.status, each.rule) for each in results} == expected
    assert [each.id for each in results if each.log.disagreement] == []


def test_the_report_leads_with_refusals_and_folds_repeats(log):
    thread = Thread()
    calls = [thread.call(GOOD) for _ in range(3)] + [thread.call(CAST)]
    status, out, _ = davsim("check", log(*calls, *(thread.call(BAD, SENTENCE) for _ in range(2))))
    assert status == 1 and out.startswith(f"REFUSED: 100:{V5}_4 ")
    assert f"the log says: {SENTENCE}\n  violation bias-rank" in out
    assert "fix: pass bias as dense [1, 64]" in out and "DISAGREEMENT" not in out
    assert out.index("and 1 more call like it") < out.index("OK: ") < out.index("and 2 more calls")
    assert out.endswith("5 calls: 3 fine, 2 findings, 0 not judged; not modelled: aclnnCast (1)\n")


def test_many_values_of_one_mistake_do_not_hide_another(log):
    thread = Thread()
    cases = [mx_matmul(bias={"dtype": "BF16", "shape": [n]}) for n in range(1, 30)]
    out = davsim("check", log(*(thread.call(c, "No.") for c in [*cases, mx_matmul(out=None)]))).out
    assert out.count("violation bias-rank") == 5 and "24 more calls with other values" in out
    assert "violation required-not-null" in out


def test_a_disagreement_is_said_and_is_a_finding(log):
    thread = Thread()
    path = log(
        thread.call(GOOD, "No."),
        thread.call(BAD),
        thread.call(BAD, SENTENCE),
        thread.exception(V5, 561103, SENTENCE),
    )
    assert [(each.exit_status, each.log.disagreement) for each in check_file(path)] == [
        (1, "the log refuses this call, and davsim accepts it"),
        (1, "the log accepts this call, and davsim refuses it"),
        (1, "the exception has the status 561103, and davsim gives 161002"),
    ]
    assert davsim("check", path).out.count("DISAGREEMENT") == 3


def test_strict_mode_is_no_disagreement(log):
    case = mx_matmul(x2={"dtype": "FLOAT4_E2M1", "shape": [64, 128], "offset": 1})
    case["tensors"]["x2"]["storage_shape"] = [8200]
    result = only(log(Thread().call(case)), strict=True)
    assert (result.rule, result.log.disagreement) == ("x2-offset-misread", None)


def test_an_error_at_the_launch_counts_though_another_thread_prints_it(log):
    error = Thread(tid=101).line("No kernel.", f"{V5}_0", "ERROR", 561112)
    result = only(log(Thread().call(GOOD), error))
    assert (result.status, result.exit_status, result.log.error) == (0, 1, "No kernel.")
    assert "fails after GetWorkspaceSize" in result.log.disagreement


def test_an_error_without_a_tag_belongs_to_the_launch_that_its_thread_is_in(log):
    queue = Thread(tid=101)
    launch = [queue.line(f"{verb} function {V5}", f"{V5}_0") for verb in ("Entering", "Leaving")]
    error = queue.line("No kernel.", level="ERROR")
    assert verdicts(log(Thread().call(GOOD), launch[0], error, launch[1])) == [(0, None, 1)]
    assert verdicts(log(Thread().call(GOOD), launch, error)) == [(0, None, 0)]


def test_errors_of_other_threads_and_modules_do_not_count(log):
    lines = Thread().call(GOOD)
    lines[4:4] = [
        "[ERROR] RUNTIME(100,python3):2026-09-21-14:13:20.123.550 [a.cc:1]100 ErrCode=207000\n",
        *Thread(tid=101).call(CAST, "No cast."),
    ]
    status, out, _ = davsim("check", log(lines))
    assert status == 0 and "not modelled: aclnnCast (1)\n  aclnnCast fails at" in out
    assert "No cast" in " ".join(out.split())


def test_a_cut_log_never_passes_and_never_gets_another_verdict(log):
    text = "".join(Thread().call(BAD, SENTENCE))
    for end in range(text.index("GetWorkspaceSize.") + 17, len(text), 23):
        result = only(log(text[:end]))
        assert result.exit_status and result.rule in (None, "bias-rank")
        assert bool(result.rule) == ("out params end" in text[:end])
    assert verdicts(log(Thread().call(GOOD)[:-1])) == [(0, None, 2)]


@pytest.mark.parametrize("piece", [700, 31])
def test_a_call_with_a_lost_or_repeated_line_is_not_judged(piece, log):
    lines = Thread(piece=piece).call(GOOD)
    for at in range(1, len(lines) - 1):
        for damaged in (lines[:at] + lines[at + 1 :], lines[: at + 1] + lines[at:]):
            found = verdicts(log(damaged))
            assert (None, None, 2) in found, lines[at]


def test_a_call_may_go_on_in_the_next_file(log, tmp_path):
    lines = Thread().call(BAD, SENTENCE)
    first = log(lines[:3], name="log/debug/plog/plog-100_20260921141320123.log")
    second = log(lines[3:], name="log/debug/plog/plog-100_20260921150000000.log")
    log(Thread().exception(V5, 161002, SENTENCE), name="log/a_console.txt")
    log("notes", name="log/readme.txt")
    assert only(tmp_path / "log").log.status == 161002
    assert davsim("check", second, first, "--json").object["rule"] == "bias-rank"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_output_as_terminals_and_launchers_leave_it(encoding, tmp_path):
    lines = ['{"config": 1}', "加载 50%\r", *Thread().call(BAD, SENTENCE)]
    text = "".join(f"\x1b[36m(加载)\x1b[0m {line.rstrip(chr(10))}\x1b[0m \r\n" for line in lines)
    (tmp_path / "out.json").write_bytes((lines[0] + text).encode(encoding))
    result = only(tmp_path / "out.json")
    assert (result.rule, result.log.error) == ("bias-rank", SENTENCE)


def test_text_copied_from_a_web_page(log):
    lines = Thread().call(BAD, SENTENCE) + Thread().exception(V5, 161002, SENTENCE)
    result = only(log(line.replace(" ", "\xa0") for line in lines))
    assert (result.rule, result.log.error, result.log.status) == ("bias-rank", SENTENCE, 161002)


def test_a_compressed_log_in_a_folder_is_not_passed_over(log, tmp_path):
    log(Thread().call(GOOD))
    log("", name="run.log.1.gz")
    assert "run.log.1.gz is a compressed log" in error_of("check", tmp_path)


def test_a_dump_names_its_ops_that_are_not_modelled(tmp_path):
    (tmp_path / "case.json").write_text(json.dumps(GOOD))
    davsim("run", tmp_path / "case.json", "-o", tmp_path / "trace")
    davsim("export", tmp_path / "trace", "-o", tmp_path / "dump")
    for path in list((tmp_path / "dump").rglob("*_L2.*")):
        shutil.copy(path, path.with_name(path.name.replace(f"{V5}_0", "aclnnAdd_1")))
    assert davsim("check", tmp_path / "dump").out.endswith("; not modelled: aclnnAdd (1)\n")


def test_standard_input():
    ran = subprocess.run(
        [sys.executable, "-m", "davsim", "check", "-", "--json", "--soc", "Ascend950DT"],
        input="".join(Thread().call(BAD, SENTENCE) + Thread().call(CAST)),
        capture_output=True,
        text=True,
    )
    assert (ran.returncode, json.loads(ran.stdout)["log"]["where"]) == (1, "standard input:2")
    assert "not modelled: aclnnCast (1)" in ran.stderr and "taking Ascend950DT_9591" in ran.stderr


def test_a_pasted_exception(log):
    path = log(Thread().exception(V5, 161002, SENTENCE))
    result = davsim("check", path, "--json").object
    assert [result[key] for key in ("op", "status", "rule", "exit_status")] == [V5, 161002, None, 1]
    rules = [each["rule"] for each in result["log"]["possible_rules"]]
    assert rules[0] == "bias-rank" and "k-match" in rules and "required-not-null" not in rules
    out = davsim("check", path).out
    assert "export ASCEND_GLOBAL_LOG_LEVEL=1" in out and "export DISABLE_L2_CACHE=1" in out


@pytest.mark.parametrize(
    ("text", "status", "error"),
    [
        (f"call {V5} failed, error code is 161002", 161002, None),
        (f"RuntimeError: call {V5} failed, detail:EZ1001: Bad.", None, "Bad."),
        (f"call {V5} failed, detail:EZ1001: [PID: 5] 2025-01-02-03:04:05.6.7 Bad.", None, "Bad."),
        (f"and the current working operator name is {V5}.\n(PID:5, Device:0)", None, None),
        (
            f"[PID: 5] 2026-09-21-14:13:20.1.2 Invalid_Argument(EZ0012): x of {V5}GetWorkspaceSize",
            None,
            f"x of {V5}GetWorkspaceSize",
        ),
        (
            f'{{"error": "call {V5} failed, error code is 161002\\n'
            '[PID: 5] 2026-09-21-14:13:20.1.2 AclNN_Parameter_Error(EZ1001): Bad.\\n"}',
            161002,
            "Bad.",
        ),
    ],
)
def test_other_forms_of_the_exception(text, status, error, log):
    result = only(log(text))
    assert (result.op, result.status, result.rule, result.exit_status) == (V5, status, None, 1)
    assert result.log.error == error


def test_an_exception_belongs_to_the_latest_refusal_of_its_process(log):
    one, other = Thread(1), Thread(2)
    raised = zip(
        one.exception(V5, 161002, "One."), Thread(3).exception(V5, 7, "Three."), strict=True
    )
    path = log(
        one.call(BAD, "a"),
        one.call(BAD, "b"),
        other.call(BAD, "c"),
        one.call(GOOD),
        (f"[rank0]: {first}[rank2]: {second}" for first, second in raised),
    )
    assert [(each.log.pid, each.log.status, each.log.error) for each in check_file(path)] == [
        (1, None, "a"),
        (1, 161002, "b"),
        (2, None, "c"),
        (1, None, None),
        (3, 7, "Three."),
    ]


def test_an_exception_after_an_accepted_call_is_a_call_of_its_own(log):
    path = log(Thread().call(GOOD), Thread().exception(V5, 161002, SENTENCE))
    assert verdicts(path) == [(0, None, 0), (161002, None, 1)]


def test_a_log_at_the_default_level_has_only_the_errors(log):
    thread = Thread()
    lines = [thread.line("An old trouble.", level="ERROR", second=10)]
    lines += thread.call(BAD, SENTENCE) + thread.call(GOOD) + thread.call(BAD, "Again.")
    path = log((e for e in lines if "[ERROR]" in e), thread.exception(V5, 161002, "Again."))
    passed_over = PassedOver()
    results = list(check_file(path, passed_over=passed_over))
    assert [(each.id, each.status, each.exit_status, each.log.error) for each in results] == [
        (f"100:{V5}_0", None, 1, SENTENCE),
        (f"100:{V5}_2", 161002, 1, "Again."),
    ]
    assert "ASCEND_GLOBAL_LOG_LEVEL=1" in results[0].log.advice
    assert "An old trouble" in passed_over.remarks()[0]


def test_a_refusal_of_an_op_that_nothing_names_does_not_pass(log):
    error = Thread().line("scale is empty.", level="ERROR", errno=161002)
    assert verdicts(log(Thread().call(GOOD), error)) == [(0, None, 0), (None, None, 1)]
    raised = Thread().exception("aclnnTransQuantParamV2", 161002, "scale is empty.")
    assert only(log(error, raised)).op == "aclnnTransQuantParamV2"


def test_an_error_line_of_another_form_still_counts(log):
    lines = Thread().call(GOOD)
    lines.insert(-1, "[ERROR] OP(100,python3):2026-09-21-14:13:20.1.2 [a.cpp:1]100 No.\n")
    assert verdicts(log(lines)) == [(0, None, 1)]


def test_a_log_without_a_modelled_call_is_not_judged(log):
    message = error_of("check", log(Thread().exception("aclnnMatmul", 161002, "No.")))
    assert "not modelled: aclnnMatmul (1); aclnnMatmul fails with status 161002" in message
    message = error_of("check", log(f"I0921 14:13:20.1 5] {V5} EXEC_NPU_CMD stream_id=1\n"))
    assert "torch_npu's own log" in message and "ASCEND_GLOBAL_LOG_LEVEL=1" in message
    assert "no call of a modelled op" in error_of("check", log("", name="plog-1_2.log"))


def test_a_case_file_is_no_log_whatever_it_quotes(log):
    text = json.dumps({"id": f"call {V5} failed, error code is 161002", **GOOD})
    assert verdicts(log(text)) == [(0, None, 0)]
    assert "this is not JSON" in error_of("check", log(text[:-9]))
    assert "this is not JSON" in error_of("check", log("some text", name="a.log"))


def test_a_generated_entry(log):
    scale, out = {"dtype": "FLOAT", "shape": [1, 72]}, {"dtype": "UINT64", "shape": [1, 72]}
    strided = scale | {"strides": [144, 2], "offset": 3}
    thread = Thread()
    calls = [
        thread.generated("TransQuantParamV2", [each, None], [mode], [out])
        for each, mode in ((scale, 0), (strided, 1), (scale, 0))
    ]
    results = list(check_file(log(*calls[:2], calls[2][:-1])))
    assert [(each.op[-2:], each.status, each.exit_status) for each in results] == [
        ("V2", 0, 0),
        ("V3", 0, 0),
        ("V2", None, 2),
    ]
    assert {each.rule for each in results[0].warnings} == {"assumed"}


def a16_matmul(rows):
    tensors = {
        "x": {"dtype": "FLOAT16", "shape": [16, 256]},
        "weight": {"dtype": "INT8", "shape": [256, 256]},
        "antiquantScale": {"dtype": "FLOAT16", "shape": [rows, 256]},
        "y": {"dtype": "FLOAT16", "shape": [16, 256]},
    }
    return {"op": "aclnnWeightQuantBatchMatmulV2", "tensors": tensors}


def test_a_group_size_comes_from_an_inner_step(log):
    step = ("WeightQuantBatchMatmulV2", "x: nullptr, antiquantGroupSize: 160, dtype: -1")
    result = only(log(Thread(piece=33).call(a16_matmul(2), steps=[step])))
    assert (result.exit_status, result.log.attrs["antiquantGroupSize"]) == (0, 160)
    assert not result.warnings


def test_a_group_size_that_is_not_logged_is_inferred_and_marked(log):
    case = a16_matmul(2)
    case["tensors"]["y"]["dtype"] = "BF16"
    result = only(log(Thread().call(case, "No.")))
    assert result.rule and result.log.attrs["antiquantGroupSize"] == 128
    assert "antiquantGroupSize is 128: it is not logged" in result.warnings[-1].message


def test_a_group_size_that_may_be_the_fault_is_asked_for(log):
    path = log(Thread().call(a16_matmul(2), "No."))
    result = only(path)
    assert (result.status, result.rule, result.exit_status) == (None, None, 1)
    assert "add --given antiquantGroupSize=VALUE" in result.not_modelled
    ran = davsim("check", path, "--json", "--given", "antiquantGroupSize=64")
    assert (ran.object["rule"], ran.object["warnings"]) == ("scale-shape", [])


def test_a_dtype_without_a_name(log):
    weight = {"dtype": "FLOAT4_E2M1", "shape": [64, 40]}
    tensors = dict.fromkeys(("weight", "weightScale", "outWeight", "outWeightScale"), weight)
    case = {"op": "aclnnWeightQuantPreprocess", "tensors": tensors, "attrs": {"xDtype": "INT4"}}
    result = only(log(Thread().call(case, "No.")))
    assert result.rule == "flow-supported" and "Unknown aclDataType" in result.warnings[-1].message


def test_an_op_without_outputs(log):
    case = {"op": "aclnnInplaceCopy", "tensors": {"selfRef": HALF, "src": HALF | {"shape": [3]}}}
    assert verdicts(log(Thread().call(case, "No."))) == [(161002, "inplace-shape", 1)]


def test_an_older_cann_is_named_and_can_be_given(log):
    weight = {"dtype": "FLOAT4_E2M1", "shape": [128, 64], "strides": [1, 128]}
    scale = {"dtype": "FLOAT8_E8M0", "shape": [2, 64, 2], "strides": [2, 4, 1]}
    fractal = weight | {"format": "FRACTAL_NZ_C0_32", "storage_shape": [4, 4, 16, 32]}
    case = {
        "op": "aclnnWeightQuantPreprocess",
        "tensors": {
            "weight": weight,
            "weightScale": scale,
            "outWeight": fractal,
            "outWeightScale": scale,
        },
        "attrs": {"xDtype": "FLOAT8_E4M3FN", "xScaleDtype": "FLOAT8_E8M0", "kGroupSize": 32},
    }
    path = log(Thread().call(case))
    assert "--given ndMxScale=true" in only(path).log.disagreement
    assert davsim("check", path, "--given", "ndMxScale=true").status == 0
    assert "--given takes" in error_of("check", path, "--given", "groupSize=32")


def test_calls_are_given_out_while_the_log_is_still_being_read(log, monkeypatch, tmp_path):
    monkeypatch.setattr(reader, "HELD_CHARS", 10_000)
    thread = Thread()
    never_returns = Thread(tid=5).call(GOOD)[:3]
    first = log(never_returns, *(thread.call(GOOD) for _ in range(20)))
    second = log(thread.call(GOOD), name="second.txt")
    results = check_file([first, second])
    assert [next(results).exit_status for _ in range(10)] == [2] + [0] * 9
    second.unlink()
    with pytest.raises(InputError, match=r"second\.txt"):
        list(results)


def test_no_damage_to_a_log_crashes_the_reader(log):
    rng, thread = random.Random(1), Thread()
    text = "".join(thread.call(BAD, SENTENCE) + thread.exception(V5, 161002, SENTENCE))
    for _ in range(200):
        at, junk = rng.randrange(len(text)), rng.choice(["", "\n", "]", ", ", "9" * 30, "-", "_"])
        results = check_file(log(text[:at], junk, text[at + rng.choice([0, 1, 40]) :]))
        assert 1 in [each.exit_status for each in results]
